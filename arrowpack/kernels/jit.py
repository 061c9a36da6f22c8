"""How kernels are compiled, and the loads through which they read mapped files.

Values in a Parquet page start at any byte, so kernels take addresses and load without alignment.
Whoever passes an address keeps its memory alive during the call.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.extending import intrinsic
from numpy.typing import NDArray

Ints = NDArray[np.int64]
F = TypeVar("F", bound=Callable[..., Any])


def kernel(function: F) -> F:
    """Compile on first use, release the GIL, and cache wherever a folder is writable."""
    try:
        return cast(F, numba.njit(cache=True, nogil=True, error_model="numpy")(function))
    except RuntimeError:  # numba found nowhere to keep its cache
        return cast(F, numba.njit(nogil=True, error_model="numpy")(function))


def _load(kind: Any) -> Callable[[int, int], int]:
    @intrinsic
    def load(typing_context: Any, address: Any, index: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            base = builder.inttoptr(arguments[0], context.get_value_type(kind).as_pointer())
            value = builder.load(builder.gep(base, [arguments[1]]), align=1)
            return context.cast(builder, value, kind, numba.int64)

        return numba.int64(numba.int64, numba.int64), generate

    return load


# load_T(address, index) is element `index` of the array of T at `address`, as an int64.
load_u8 = _load(numba.uint8)
load_u32 = _load(numba.uint32)
load_i64 = _load(numba.int64)
