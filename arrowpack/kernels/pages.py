"""Look-ups in the mapped pages of Parquet shards.

A column of a shard is described by a table of four rows, with an entry for each row group and one
for the end: its first document, its first value (both counted over the corpus), the address of
its values, and the address of its offsets. `tables[s]` is that table's address and its number of
row groups, for every shard `s` that a call can reach.
"""

import numpy as np

from arrowpack.kernels.jit import Ints, kernel, load_i64, load_u8
from arrowpack.kernels.ranges import last_at_most

DOCUMENT, VALUE, VALUES_AT, OFFSETS_AT = range(4)
_PAGE = 4096


@kernel
def _group(bounds: Ints, tables: Ints, row: int, value: int) -> tuple[int, int, int]:
    """Return the address of the table entry that holds `value`, the row stride, and the base."""
    shard = last_at_most(bounds.ctypes.data, len(bounds) - 1, value)
    table, groups = tables[shard, 0], tables[shard, 1]
    stride = groups + 1
    entry = table + 8 * last_at_most(table + 8 * row * stride, groups, value)
    return entry, stride, load_i64(table, VALUE * stride)


@kernel
def starts_of(bounds: Ints, tables: Ints, documents: Ints) -> Ints:
    """Return where each document starts in the column. One past the last gives the total."""
    starts = np.empty(len(documents), np.int64)
    first = stop = offsets = base = end = 0
    for i in range(len(documents)):
        document = documents[i]
        if not first <= document < stop:
            entry, stride, base = _group(bounds, tables, DOCUMENT, document)
            first, stop = load_i64(entry, 0), load_i64(entry, 1)
            offsets = load_i64(entry, OFFSETS_AT * stride)
            end = load_i64(entry, VALUE * stride + 1)
        starts[i] = base + load_i64(offsets, document - first) if document < stop else end
    return starts


@kernel
def documents_at(bounds: Ints, tables: Ints, positions: Ints) -> Ints:
    """Return the document that holds each position. `bounds` are the shards' first values."""
    documents = np.empty(len(positions), np.int64)
    for i in range(len(positions)):
        entry, stride, base = _group(bounds, tables, VALUE, positions[i])
        first, offsets = load_i64(entry, 0), load_i64(entry, OFFSETS_AT * stride)
        count = load_i64(entry, 1) - first
        documents[i] = first + last_at_most(offsets, count, positions[i] - base)
    return documents


@kernel
def addresses_of(bounds: Ints, tables: Ints, documents: Ints, starts: Ints, lengths: Ints) -> Ints:
    """Return the address of each span, or 0 where damaged offsets put it outside its page."""
    addresses = np.zeros(len(documents), np.int64)
    for i in range(len(documents)):
        entry, stride, base = _group(bounds, tables, DOCUMENT, documents[i])
        first, end = load_i64(entry, VALUE * stride), load_i64(entry, VALUE * stride + 1)
        offsets = load_i64(entry, OFFSETS_AT * stride)
        start = base + load_i64(offsets, documents[i] - load_i64(entry, 0)) + starts[i]
        if first <= start <= end and 0 <= lengths[i] <= end - start:
            addresses[i] = load_i64(entry, VALUES_AT * stride) + 4 * (start - first)
    return addresses


@kernel
def touch(addresses: Ints, lengths: Ints) -> int:
    """Read a byte of every page under the spans. The sum only keeps the loads from being cut."""
    total = 0
    for i in range(len(addresses)):
        if lengths[i]:
            for at in range(0, 4 * lengths[i], _PAGE):
                total += load_u8(addresses[i], at)
            total += load_u8(addresses[i], 4 * lengths[i] - 1)
    return total
