"""mosaicml-streaming, on uncompressed local shards of samples packed beforehand."""

import sys
from unittest.mock import MagicMock

from benchmarks.contenders.checks import batch_rate, endless, flat_rows, inputs_and_targets
from benchmarks.contenders.checks import versions as versions

# The package imports its image and text datasets on loading. Tokens need neither.
for unused in ("vision", "text", "multimodal"):
    sys.modules[f"streaming.{unused}"] = MagicMock()


def store_rows(flat: str, seq_len: int, folder: str) -> None:
    import numpy as np
    from streaming import MDSWriter

    with MDSWriter(out=folder, columns={"ids": f"ndarray:int32:{seq_len + 1}"}) as writer:
        for row in flat_rows(flat, seq_len):
            writer.write({"ids": np.asarray(row, "i4")})


def load(folder: str, flat: str, shape: list[int]) -> dict:
    from streaming import StreamingDataset
    from torch.utils.data import DataLoader

    data = StreamingDataset(local=folder, shuffle=True, batch_size=shape[0])
    loader = DataLoader(data, shape[0], drop_last=True)
    return batch_rate((inputs_and_targets(batch["ids"]) for batch in endless(loader)), flat, shape)
