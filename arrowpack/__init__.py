"""From raw text to correct, full, reproducible batches for language-model training.

Names load on first use, so importing the package loads neither torch nor transformers.
"""

from importlib import import_module
from typing import Any

_HOMES = {
    "ArrowpackError": "errors",
}

__all__ = [
    "ArrowpackError",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted(__all__)
