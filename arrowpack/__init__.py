"""From raw text to correct, full, reproducible batches for language-model training.

Names load on first use, so importing the package loads neither torch nor transformers.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from arrowpack.analysis.plan import plan
    from arrowpack.analysis.show import show
    from arrowpack.analysis.stats import stats
    from arrowpack.analysis.steps import steps_of
    from arrowpack.conversion.convert import convert
    from arrowpack.conversion.exporting import export
    from arrowpack.conversion.importing import import_corpus
    from arrowpack.errors import ArrowpackError
    from arrowpack.sources.listing import write_manifest
    from arrowpack.store.corpus import Corpus
    from arrowpack.store.scan import scan
    from arrowpack.store.verify import verify
    from arrowpack.training.batch import Batch, collate
    from arrowpack.training.best_fit import BestFitDataset
    from arrowpack.training.blended import BlendedDataset
    from arrowpack.training.isolation import check_isolation
    from arrowpack.training.loader import Loader
    from arrowpack.training.packed import PackedDataset
    from arrowpack.training.recipe.load import Recipe, load_recipe
    from arrowpack.training.stream.dataset import StreamingDataset

_HOMES = {
    "ArrowpackError": "errors",
    "Batch": "training.batch",
    "BestFitDataset": "training.best_fit",
    "BlendedDataset": "training.blended",
    "Corpus": "store.corpus",
    "Loader": "training.loader",
    "PackedDataset": "training.packed",
    "Recipe": "training.recipe.load",
    "StreamingDataset": "training.stream.dataset",
    "check_isolation": "training.isolation",
    "collate": "training.batch",
    "convert": "conversion.convert",
    "export": "conversion.exporting",
    "import_corpus": "conversion.importing",
    "load_recipe": "training.recipe.load",
    "plan": "analysis.plan",
    "scan": "store.scan",
    "show": "analysis.show",
    "stats": "analysis.stats",
    "steps_of": "analysis.steps",
    "verify": "store.verify",
    "write_manifest": "sources.listing",
}

__all__ = [
    "ArrowpackError",
    "Batch",
    "BestFitDataset",
    "BlendedDataset",
    "Corpus",
    "Loader",
    "PackedDataset",
    "Recipe",
    "StreamingDataset",
    "check_isolation",
    "collate",
    "convert",
    "export",
    "import_corpus",
    "load_recipe",
    "plan",
    "scan",
    "show",
    "stats",
    "steps_of",
    "verify",
    "write_manifest",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted(__all__)
