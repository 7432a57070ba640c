"""Reduce and argmax."""

import numpy as np
import pytest

import kernelwire as kw
from reference.accuracy import assert_accurate
from support.one_call import ALL_TYPES, BFLOAT16, WIDE_FLOATS, assert_same_bits, call, random_codes

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

MODES = ["sum", "mean", "min", "max", "prod"]
# A shape and its reduced axes. The last five are long enough to be split into parts.
CASES = [
    ((5, 7), (1,)),
    ((300, 9), (0,)),
    ((4, 5, 6), (0, 2)),
    ((2, 3, 520), (-1, 1)),
    ((66_000, 2), (1,)),
    ((3, 150, 70), (1,)),
    ((4200, 256), (1,)),
    ((2800, 384), (1,)),
    ((7, 136), (1,)),
    ((300, 4), (1,)),
    ((90, 77), (1,)),
    ((5400, 197), (1,)),
    ((21_403, 49), (1,)),
    ((3, 9, 136), (1,)),
    ((2, 40_001), (1,)),
    ((136, 264), None),
    ((600, 70), (0,)),
    ((700, 72), (0,)),
    ((11_000, 3), (0,)),
]


def reduce(client, mode, x, axes, keep_dims=False):
    dtype = x.dtype if x.dtype in WIDE_FLOATS else np.float32
    return call(client, lambda g, x: g.reduce(mode, x, axes, keep_dims=keep_dims), x, dtype=dtype)


@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16, np.float64])
@pytest.mark.parametrize("mode", MODES)
def test_reduce_floats(client, rng, mode, dtype):
    for turn, (shape, axes) in enumerate(CASES):
        x = (1 + rng.standard_normal(shape) / 100).astype(dtype)
        keep_dims = turn % 2 == 1
        # In float64 itself, a long product would be as far from exact as the kernel's.
        exact = getattr(np, mode)(x.astype(np.longdouble), axes, keepdims=keep_dims)
        expected = np.atleast_1d(exact).astype(np.float64)
        result = reduce(client, mode, x, axes, keep_dims)
        assert_accurate(result.y, expected, sum_length=x.size // expected.size, label=(shape, axes))


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("mode", ["sum", "min", "max", "prod"])
def test_reduce_integers_exactly(client, rng, mode, dtype):
    for shape, axes in CASES:
        x = random_codes(rng, shape, dtype) | 1
        expected = np.atleast_1d(getattr(np, mode)(x, axes))  # Sums and products are int64.
        assert_same_bits(reduce(client, mode, x, axes).y, expected, (shape, axes))


def test_a_mean_of_integers_keeps_its_fraction(client):
    assert reduce(client, "mean", np.int32([[1, 2], [-7, 2]]), 1).y.tolist() == [1.5, -2.5]


@pytest.mark.parametrize("mode", ["min", "max"])
def test_nan_wins_a_minimum_and_a_maximum(client, mode):
    x = np.ones((3, 500), np.float32)
    x[0, 0] = x[1, 499] = np.nan
    np.testing.assert_array_equal(reduce(client, mode, x, 1).y, [np.nan, np.nan, 1])


def test_reducing_nothing_gives_the_identity(client):
    g = kw.Graph(np.float32)
    x = g.input("x", [1, g.dim("n", 8)])
    for mode in MODES:
        g.output(mode, g.reduce(mode, x, 1))
    outputs = client.compile(g)(x=np.zeros((1, 0), np.float32))
    np.testing.assert_array_equal([outputs[m][0] for m in MODES], [0, np.nan, np.inf, -np.inf, 1])


@pytest.mark.parametrize("dtype", ALL_TYPES)
def test_argmax_takes_the_first_largest_of_any_type(client, rng, dtype):
    # Random codes bring ties and NaNs, both of which NumPy treats as we do.
    for shape, axis in [
        ((40, 9), 1),
        ((7, 136), 1),
        ((2800, 376), 1),
        ((50_001, 21), 1),
        ((300, 5), 0),
        ((600, 70), 0),
        ((700, 72), 0),
        ((2, 33_001), -1),
    ]:
        x = random_codes(rng, shape, dtype)
        expected = np.argmax(x if dtype == np.int64 else x.astype(np.float64), axis)
        result = call(client, lambda g, x, axis=axis: g.argmax(x, axis), x)
        assert_same_bits(result.y, expected, shape)


def test_argmax_over_a_large_vocabulary(client, rng):
    winners = [0, 8551, 8552, 128_255]
    x = rng.standard_normal((5, 128_256)).astype(BFLOAT16)
    x[range(4), winners] = x[:4, -1] = 9
    x[4] = -np.inf
    result = call(client, lambda g, x: g.argmax(x, keep_dims=True, dtype=np.int32), x)
    assert_same_bits(result.y, np.int32([*winners, 0])[:, None])
