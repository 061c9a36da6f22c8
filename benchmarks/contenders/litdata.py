"""litdata's TokensLoader, its path for language models."""

from benchmarks.contenders.checks import batch_rate, endless, flat_rows, inputs_and_targets
from benchmarks.contenders.checks import versions as versions


def store_rows(flat: str, seq_len: int, folder: str) -> None:
    import torch
    from litdata import TokensLoader
    from litdata.streaming import Cache

    cache = Cache(folder, chunk_bytes="64MB", item_loader=TokensLoader(seq_len + 1))
    for index, row in enumerate(flat_rows(flat, seq_len)):
        cache[index] = torch.from_numpy(row.astype("i4"))
    cache.done()
    cache.merge()


def load(folder: str, flat: str, shape: list[int]) -> dict:
    from litdata import StreamingDataLoader, StreamingDataset, TokensLoader

    data = StreamingDataset(folder, item_loader=TokensLoader(shape[1] + 1), shuffle=True)
    loader = StreamingDataLoader(data, batch_size=shape[0], drop_last=True)
    return batch_rate(map(inputs_and_targets, endless(loader)), flat, shape)
