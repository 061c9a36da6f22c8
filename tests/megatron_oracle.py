"""megatron-core's writer and datasets, as the truth for Megatron's files and order."""

import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np

with warnings.catch_warnings(action="ignore"):  # about GPU libraries that are absent
    from megatron.core.datasets.blended_megatron_dataset_builder import (
        BlendedMegatronDatasetBuilder,
    )
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

EOD = 50256
TOKENIZER = SimpleNamespace(eod=EOD, vocab_size=50257, unique_identifiers={})


def build(prefix, documents, dtype=np.uint16):
    """Write documents, each a list of ids or a list of sentences, and return the prefix."""
    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype=dtype)
    for document in documents:
        sentences = [document] if document and isinstance(document[0], int) else document
        builder.add_document([i for ids in sentences for i in ids], list(map(len, sentences)))
    builder.finalize(f"{prefix}.idx")
    return str(prefix)


def files_of(prefix):
    return Path(f"{prefix}.bin").read_bytes(), Path(f"{prefix}.idx").read_bytes()


def datasets(prefixes, weights, sizes, *, seq_len, split, seed=1234):
    """Return the training and validation datasets, with the settings that PackTron uses."""
    config = GPTDatasetConfig(
        random_seed=seed,
        sequence_length=seq_len,
        blend=(prefixes, weights),
        split=split,
        tokenizer=TOKENIZER,
        reset_position_ids=True,
        reset_attention_mask=True,
        eod_mask_loss=True,
        mid_level_dataset_surplus=0.005,
    )
    builder = BlendedMegatronDatasetBuilder(_Uncached, [*sizes, 0], lambda: True, config)
    return builder.build()[:2]


class _Uncached(GPTDataset):
    """With no cache folder, a dataset that is no mock would write one beside its files."""

    def _build_document_sample_shuffle_indices(self):
        self.config.mock = True
        try:
            return super()._build_document_sample_shuffle_indices()
        finally:
            self.config.mock = False
