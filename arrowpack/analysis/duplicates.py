"""Finding documents with the very same ids, in memory that does not grow with the corpus.

Each document leaves a 128-bit hash in one of several temporary files, chosen by that hash, so equal
documents meet in one file. There are enough files for each to be grouped in memory.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import polars as pl
import xxhash

from arrowpack.store.ragged import Ints, Ragged

AT_ONCE = 1 << 20  # documents in memory, whether waiting to be written or being grouped

_RECORD = np.dtype(
    [("high", "u8"), ("low", "u8"), ("document", "i8"), ("copies", "i8"), ("tokens", "i8")]
)


class Duplicates:
    def __init__(self, folder: Path, documents: int) -> None:
        self._files = [folder / str(part) for part in range(documents // AT_ONCE + 1)]
        self._waiting: list[np.ndarray] = []
        self._count = 0

    def add(self, documents: Ints, sides: Sequence[Ragged]) -> None:
        records = np.zeros(len(documents), _RECORD)
        records["document"], records["copies"] = documents, 1
        for side in sides:
            values, edges = memoryview(np.ascontiguousarray(side.values)), side.offsets.tolist()
            rows = map(values.__getitem__, map(slice, edges, edges[1:]))
            hashes = np.frombuffer(b"".join(map(xxhash.xxh3_128_digest, rows)), np.uint64)
            # The odd factor keeps a pair apart from its reverse.
            records["high"] = records["high"] * 0x9E3779B97F4A7C15 + hashes[::2]
            records["low"] = records["low"] * 0x9E3779B97F4A7C15 + hashes[1::2]
            records["tokens"] += side.lengths
        self._waiting.append(records)
        self._count += len(records)
        if self._count >= AT_ONCE:
            self._write()

    def _write(self) -> None:
        # Merged first, so that a document with countless copies does not swell its file.
        merged = _merged(np.concatenate(self._waiting))
        self._waiting, self._count = [], 0
        parts = merged.with_columns(part=pl.col("high") % len(self._files))
        for (part,), rows in parts.partition_by("part", as_dict=True, include_key=False).items():
            with self._files[part].open("ab") as file:
                file.write(rows.to_numpy(structured=True).data)

    def finish(self, top: int) -> tuple[int, int, pl.DataFrame]:
        """Return the documents that repeat an earlier one, their tokens, and the most repeated."""
        if self._waiting:
            self._write()
        documents = tokens = 0
        most = _merged(np.zeros(0, _RECORD))
        for file in filter(Path.exists, self._files):
            repeated = _merged(np.fromfile(file, _RECORD)).filter(pl.col("copies") > 1)
            documents += int((repeated["copies"] - 1).sum())
            tokens += int(((repeated["copies"] - 1) * repeated["tokens"]).sum())
            both = pl.concat([most, repeated])
            most = both.sort("copies", "document", descending=[True, False]).head(top)
        return documents, tokens, most.drop("high", "low")


def _merged(records: np.ndarray) -> pl.DataFrame:
    frame = pl.DataFrame({name: records[name].copy() for name in _RECORD.names or ()})
    return frame.group_by("high", "low").agg(
        pl.col("document").min(), pl.col("copies").sum(), pl.col("tokens").first()
    )
