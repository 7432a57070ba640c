"""Products of small integers, whose sums are exact in any order. No lost term can hide in them."""

import itertools

import numpy as np
import pytest

from support.one_call import BFLOAT16, E4M3, assert_same_bits, both_layouts


def sparse_signs(rng, shape, nonzero):
    """Rows with about that many of 1 and -1, and ones in the last 16 places."""
    signs = rng.choice([-1, 1], shape) * (rng.random(shape) < nonzero / shape[-1])
    signs[..., -16:] = 1
    return signs.astype(np.float32)


# Just past what divides into whole pipeline stages, for many numbers of splits.
SPLIT_KS = [11528, 23048, *(splits * 1280 + 8 for splits in (2, 3, 5, 12, 16, 24, 33))]


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16])
@pytest.mark.parametrize(
    "k", [pytest.param(k, marks=[] if k == SPLIT_KS[0] else pytest.mark.gpu) for k in SPLIT_KS]
)
def test_a_long_sum_keeps_its_end(client, rng, dtype, k):
    for m, n in itertools.product([1, 17, 64, 128], [8, 64, 256]):
        a, b = sparse_signs(rng, (m, k), 100), rng.integers(0, 2, (k, n)).astype(np.float32)
        b[-16:] = 1
        for stored in both_layouts(b.astype(dtype)):
            y = client.matmul(a.astype(dtype), stored)
            assert_same_bits(y, (a @ b).astype(dtype), f"{m} x {k} x {n}, {stored.strides}")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16, np.float32, np.float64, E4M3, np.int8])
def test_a_sweep_of_sizes(client, rng, dtype):
    for _ in range(60):
        batch, multiple = rng.choice([1, 1, 1, 3]), rng.choice([1, 8, 8, 16])
        m, n, k = (int(2 ** rng.uniform(0, bits)) * multiple for bits in (6, 6, 11))
        a = sparse_signs(rng, (batch, m, k), 100)
        b = rng.integers(0, 2, (rng.choice([1, batch]), k, n)).astype(np.float32)
        x, w = (both_layouts(array.astype(dtype))[rng.integers(2)] for array in (a, b))
        y = client.matmul(x, w)
        label = f"{[(array.shape, array.strides) for array in (x, w)]}"
        assert_same_bits(y, (a @ b).astype(y.dtype), label)


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [((70_000, 32), (32, 16)), ((16, 32), (32, 70_000)), ((5, 20, 32), (5, 32, 16))],
    ids=str,
)
def test_int8_with_a_long_side_or_a_batch(client, rng, a_shape, b_shape):
    a, b = (rng.integers(-128, 128, shape, np.int8) for shape in (a_shape, b_shape))
    assert_same_bits(client.matmul(a, b), a.astype(np.int32) @ b)


def test_a_batch_that_outgrows_a_grid(client, rng):
    a, b = (rng.integers(-3, 4, (140_000, 2, 2)).astype(np.float16) for _ in "ab")
    assert_same_bits(client.matmul(a, b), a @ b)
