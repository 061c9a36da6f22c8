import random

import numpy as np

from arrowpack.kernels.best_fit import best_fit, group_by_row, sort_decreasing

NONE = np.empty(0, np.int64)


def model_rooms(sizes, limit):
    rooms = []
    for size in sorted(sizes, reverse=True):
        fitting = [room for room in rooms if room >= size]
        if fitting:
            rooms.remove(min(fitting))
        rooms.append(min(fitting, default=limit) - size)
    return sorted(rooms)


def test_rows_are_those_of_plain_best_fit_decreasing():
    rng = random.Random(0)
    for _ in range(300):
        limit = rng.choice([1, 5, 63, 64, 65, 300, 2048])
        kinds = [rng.randint(1, limit) for _ in range(rng.choice([2, 10, 200]))]
        sizes = np.array(rng.choices(kinds, k=rng.randint(1, 150)))
        order = sort_decreasing(np.arange(len(sizes)), sizes, limit)
        assert order.tolist() == sorted(range(len(sizes)), key=lambda i: -sizes[i])
        starts, slots = group_by_row(*best_fit(sizes[order], limit, NONE, 0))
        assert sorted(slots) == list(range(len(sizes)))
        rooms = limit - np.add.reduceat(sizes[order][slots], starts[:-1])
        assert sorted(rooms) == model_rooms(sizes.tolist(), limit)


def test_pairs_fit_under_both_limits_and_fill_the_tighter_one():
    rng = np.random.default_rng(0)
    first = np.sort(rng.integers(1, 40, 5000))[::-1].copy()
    second = (first * rng.uniform(0.5, 1.2, 5000)).astype(np.int64) + 1
    row_of, rows = best_fit(first, 128, second, 128)
    assert np.bincount(row_of, first).max() <= 128
    assert np.bincount(row_of, second).max() <= 128
    assert first.sum() / (rows * 128) > 0.97
