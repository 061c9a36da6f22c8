"""Which documents go to which part of a split.

The documents are cut into periods, and each period gives a stripe to each part. Periods grow with
the document number, 64 to each doubling, so there are few stripes, they lie all through the corpus,
and appending moves no document. At each period's end every part has its share to within a
document; the last, unfinished period can put it off by a 64th of that share.
"""

from collections.abc import Sequence

import numpy as np

from arrowpack.errors import OptionError
from arrowpack.kernels.blend import counts
from arrowpack.store.ragged import running_total
from arrowpack.store.view import View
from arrowpack.store.weights import whole_weights

_PERIODS_BITS = 6


def split(view: View, shares: Sequence[float]) -> list[View]:
    if len(shares) < 2:
        raise OptionError(f"A split needs two or more shares, as in split(98, 2), not {shares!r}.")
    weights = whole_weights({f"part {i + 1}": share for i, share in enumerate(shares)})
    if len(weights) < len(shares):
        raise OptionError(f"split{tuple(shares)}: a share of 0 gives an empty part. Leave it out.")
    totals = running_total(list(weights.values()))
    edges = [0]
    while edges[-1] < view.documents:
        edges.append(edges[-1] + (1 << max(edges[-1].bit_length() - 1 - _PERIODS_BITS, 0)))
    sizes = np.diff(np.array([counts(totals, edge) for edge in edges], np.int64), axis=0)
    bounds = np.minimum(running_total(sizes.ravel()), view.documents)
    parts = []
    for part in range(len(shares)):
        firsts, stops = bounds[part : -1 : len(shares)], bounds[part + 1 :: len(shares)]
        filled = stops > firsts
        if not filled.any():
            raise OptionError(
                f"{view.store.name}: split{tuple(shares)} of {view.documents:,} documents leaves "
                f"part {part + 1} empty. Give it a larger share."
            )
        parts.append(view.select(firsts[filled], stops[filled]))
    return parts
