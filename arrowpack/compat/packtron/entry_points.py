"""The functions that a PackTron training script calls. Each loads torch only when it is called."""

import logging
from typing import TYPE_CHECKING, Any

from arrowpack.compat.packtron.config import PackTronConfig, check
from arrowpack.errors import OptionError

if TYPE_CHECKING:
    from arrowpack.compat.packtron.loader import PackTronLoader


def create_dataloader(
    tokenizer: Any,
    config: PackTronConfig,
    rank: int = 0,
    world_size: int = 1,
    consumed_samples: int = 0,
) -> "tuple[PackTronLoader, PackTronLoader | None]":
    """Return this rank's training loader, and its validation loader if the config has one.

    `tokenizer` is `build_tokenizer`'s or an `AutoTokenizer`. `consumed_samples` counts the training
    samples of all ranks. No process group is needed.
    """
    from arrowpack.compat.packtron.loader import make_loaders

    if not isinstance(config, PackTronConfig):
        raise OptionError(f"config must be a PackTronConfig, not {config!r:.60}.")
    check(config)  # Its fields may have been set since it was made.
    return make_loaders(tokenizer, config, rank, world_size, consumed_samples)


def log_single_rank(logger: logging.Logger, *args: Any, rank: int = 0, **kwargs: Any) -> None:
    """Call `logger.log`, unless this is another rank of a process group."""
    import torch.distributed as dist

    if not (dist.is_available() and dist.is_initialized()) or dist.get_rank() == rank:
        logger.log(*args, **kwargs)
