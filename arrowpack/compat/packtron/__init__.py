"""PackTron's interface, with samples in Megatron's order. Switch by changing the import.

Importing this loads neither torch nor transformers, which preprocessing does without.
"""

from arrowpack.compat.packtron.config import PackTronConfig
from arrowpack.compat.packtron.entry_points import create_dataloader, log_single_rank
from arrowpack.compat.packtron.tokenizer import build_tokenizer

__all__ = ["PackTronConfig", "build_tokenizer", "create_dataloader", "log_single_rank"]
