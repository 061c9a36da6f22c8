"""Dealing a stream's records to its lanes: in every epoch, each record to exactly one.

An epoch's inputs are laid end to end, and each lane gets an equal stretch of their bytes. Where a
stretch ends inside an input that cannot be read from the middle, the lanes on both sides read it
and keep their own share of its records, unparsed.
"""

from bisect import bisect_right
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from arrowpack.errors import InputError
from arrowpack.kernels.permute import derive, shuffled
from arrowpack.sources.reader import divisible, read
from arrowpack.sources.records import Chunk, Input, Piece, ReadOptions
from arrowpack.store.ragged import running_total

# Where a lane stands in an epoch: the number of its share, a reader's cursor in that share, and
# the number of the last record that it took. Plain JSON.
Mark = tuple[int, Any, int]
START: Mark = (0, None, 0)

# Multiples of the golden ratio spread any run of record numbers evenly over the shares.
_GOLDEN, _WHOLE = 0x9E3779B9, 1 << 32


@dataclass(frozen=True)
class Share:
    """The records of a piece whose numbers hash into a range."""

    piece: Piece
    low: int = 0
    high: int = _WHOLE
    after: tuple[Any, int] = (None, 0)  # the cursor and number that `skip` left off at


@dataclass(frozen=True)
class Dealer:
    inputs: list[Input]
    reading: ReadOptions
    skip: int
    seed: int | None  # None: inputs stay in order

    def chunks(
        self, lane: int, lanes: int, epoch: int, mark: Mark
    ) -> Generator[tuple[int, Piece, Chunk], None, None]:
        """Yield a lane's records after `mark`, with the number and the piece of their share."""
        # What can be read only once cannot be counted beforehand, and is skipped as it passes.
        to_skip = self.skip if self.is_one_shot else 0
        for index, share in enumerate(self._shares(lane, lanes, epoch)):
            if index < mark[0]:
                continue
            cursor, last = mark[1:] if index == mark[0] and mark[2] else share.after
            with closing(read(share.piece, self.reading, cursor)) as chunks:
                for chunk in chunks:
                    if to_skip:
                        chunk, to_skip = _without(chunk, to_skip)
                    numbers = np.asarray(chunk.numbers, np.int64)
                    hashes = numbers * _GOLDEN % _WHOLE
                    own = (numbers > last) & (share.low <= hashes) & (hashes < share.high)
                    if own.any():
                        mine = chunk if own.all() else chunk.take(np.flatnonzero(own).tolist())
                        yield index, share.piece, mine

    @cached_property
    def _after_skip(self) -> tuple[int, tuple[Any, int]]:
        """Return the first input with records left, and the cursor and number to go on from."""
        left = self.skip
        if not left or self.is_one_shot:
            return 0, (None, 0)
        for index, input in enumerate(self.inputs):
            with closing(read(Piece(input), self.reading)) as chunks:
                for chunk in chunks:
                    if left < len(chunk.items):
                        return index, (chunk.cursor, int(chunk.numbers[left]) - 1)
                    left -= len(chunk.items)
        raise InputError(
            f"skip={self.skip:,} leaves nothing of the {self.skip - left:,} records in "
            f"{self.inputs[0].name}{' and the rest' if len(self.inputs) > 1 else ''}. Lower it."
        )

    @cached_property
    def is_one_shot(self) -> bool:
        """Whether some input, such as a pipe or a generator, can be read only once."""
        return any(
            isinstance(input.records, Iterator)
            or (input.records is None and not input.stamp and "://" not in input.location)
            for input in self.inputs
        )

    def _shares(self, lane: int, lanes: int, epoch: int) -> Iterator[Share]:
        first, after = self._after_skip
        order = np.arange(first, len(self.inputs))
        if self.seed is not None:
            order = order[shuffled(len(order), derive(self.seed, epoch))]
        sizes = np.maximum([input.size for input in self.inputs], 1)[order]
        bounds = running_total(sizes).tolist()
        # Lanes take turns at the stretches, so that one with no record now has some later.
        turn = (lane + epoch) % lanes
        low, high = bounds[-1] * turn, bounds[-1] * (turn + 1)  # in bytes times lanes
        for k in range(bisect_right(bounds, low // lanes) - 1, len(order)):
            begin, size = bounds[k] * lanes, int(sizes[k]) * lanes
            if begin >= high:
                return
            start, stop = max(low - begin, 0), min(high - begin, size)
            input = self.inputs[order[k]]
            skipped = after if order[k] == first else (None, 0)
            if (
                stop - start < size
                and not skipped[1]
                and divisible(input, self.reading, finely=True)
            ):
                if start // lanes < stop // lanes:
                    yield Share(Piece(input, start // lanes, stop // lanes))
            else:
                yield Share(Piece(input), start * _WHOLE // size, stop * _WHOLE // size, skipped)


def _without(chunk: Chunk, count: int) -> tuple[Chunk, int]:
    """Drop up to `count` records. Return the rest, and how many are still to be dropped."""
    return chunk.take(slice(count, None)), max(count - len(chunk.items), 0)
