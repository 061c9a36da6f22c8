"""Blending with no table.

The sources are the leaves of a balanced binary tree. Of a node's first n samples,
round(n * left share) go left, halves up. Each level is off by half a sample at most, so a source
is within ceil(log2 K) / 2 samples of its share at every prefix. `totals` are running sums of
positive whole weights, from 0 to at most MOST_WEIGHT.
"""

import numpy as np

from arrowpack.kernels.jit import Ints, kernel

MOST_WEIGHT = 1 << 48


@kernel
def _share(n: int, part: int, whole: int) -> int:
    """Return round(n * part / whole) exactly, although the product may not fit 64 bits."""
    guess = np.int64(np.float64(n) * (np.float64(part) / np.float64(whole)))
    # The products wrap, but their true difference is small, so it comes out right.
    rest = np.int64(np.uint64(n) * np.uint64(part) - np.uint64(guess) * np.uint64(whole))
    return guess + (2 * rest + whole) // (2 * whole)  # type: ignore[return-value]


@kernel
def pick(totals: Ints, n: int) -> tuple[int, int]:
    """Return the source of sample `n`, and how many samples that source gave before it."""
    low, high = 0, len(totals) - 1
    while high - low > 1:
        middle = (low + high) // 2
        part, whole = totals[middle] - totals[low], totals[high] - totals[low]
        left = _share(n, part, whole)
        if _share(n + 1, part, whole) > left:
            high, n = middle, left
        else:
            low, n = middle, n - left
    return low, n


@kernel
def count_of(totals: Ints, source: int, n: int) -> int:
    """Return how many of the first `n` samples come from `source`."""
    low, high = 0, len(totals) - 1
    while high - low > 1:
        middle = (low + high) // 2
        left = _share(n, totals[middle] - totals[low], totals[high] - totals[low])
        if source < middle:
            high, n = middle, left
        else:
            low, n = middle, n - left
    return n


@kernel
def counts(totals: Ints, n: int) -> Ints:
    """Return how many of the first `n` samples come from each source."""
    found = np.empty(len(totals) - 1, np.int64)
    for source in range(len(found)):
        found[source] = count_of(totals, source, n)
    return found


@kernel
def picks(totals: Ints, samples: Ints) -> tuple[Ints, Ints]:
    sources, numbers = np.empty(len(samples), np.int64), np.empty(len(samples), np.int64)
    for i in range(len(samples)):
        sources[i], numbers[i] = pick(totals, samples[i])
    return sources, numbers
