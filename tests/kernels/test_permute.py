import random
from collections import Counter

import numpy as np
import pytest

from arrowpack.kernels.permute import derive, permute, permute_all, shuffled, unpermute


def model_derive(key, label):
    x = (key + (label + 1) * 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return (x ^ x >> 31) >> 1


def model_permute(index, size, key):
    bits = max((size - 1).bit_length(), 6)
    lows, highs = 2 ** (bits // 2), 2 ** (bits - bits // 2)
    while True:
        high, low = divmod(index, lows)
        for turn in range(0, 8, 2):
            low ^= model_derive(key, high * 8 + turn) % lows
            high ^= model_derive(key, low * 8 + turn + 1) % highs
        if (index := high * lows + low) < size:
            return index


def test_keys_are_splitmix64():
    # The generator's published first output for seed 0.
    assert derive(0, 0) == 0xE220A8397B1DCDAF >> 1


@pytest.mark.parametrize("size", [1, 2, 3, 63, 64, 65, 1000, 4097])
def test_every_index_goes_to_a_place_of_its_own(size):
    assert sorted(permute_all(np.arange(size), size, 7)) == list(range(size))
    assert sorted(shuffled(size, 7)) == list(range(size))


def test_permutation_equals_its_model_and_can_be_undone_at_any_size():
    rng = random.Random(0)
    for _ in range(2000):
        size = rng.randint(1, 2 ** rng.randint(1, 60))
        index, key = rng.randrange(size), rng.getrandbits(63)
        assert permute(index, size, key) == model_permute(index, size, key)
        assert unpermute(permute(index, size, key), size, key) == index


@pytest.mark.parametrize(
    "order", [lambda k: permute_all(np.arange(4), 4, k), lambda k: shuffled(4, k)]
)
def test_all_orders_of_a_few_items_are_about_equally_likely(order):
    seen = Counter(tuple(order(derive(1, key))) for key in range(24_000))
    assert len(seen) == 24
    assert all(850 < count < 1150 for count in seen.values())
