"""Running sums."""

import itertools

import numpy as np
import pytest

import kernelwire as kw
from support.one_call import BFLOAT16, INT4, assert_same_bits, call, random_codes

# A shape and its axis. Long rows are scanned in parts, whose totals are scanned in turn.
CASES = [
    ((1,), 0),
    ((3, 32), 1),
    ((33, 5), 0),
    ((2, 1025, 3), -2),
    ((70_000, 2), 1),
    ((2, 33_000), -1),
    ((700, 72), 0),
    ((5, 4096), 1),
    ((600, 2056), 1),
    ((300_000,), 0),
    ((1500, 40), 0),
]
DIRECTIONS = list(itertools.product([False, True], repeat=2))


def expected_sums(x, axis, exclusive=False, reverse=False):
    x = np.flip(x, axis) if reverse else x
    sums = np.cumsum(x, axis) - (x if exclusive else 0)
    return np.flip(sums, axis) if reverse else sums


def cumsum(client, x, axis=-1, strides=None, **options):
    return call(client, lambda g, x: g.cumsum(x, axis, **options), x, strides=strides).y


@pytest.mark.parametrize(("exclusive", "reverse"), DIRECTIONS)
def test_integers_are_exact_and_wrap_around(client, rng, exclusive, reverse):
    for shape, axis in CASES:
        x = random_codes(rng, shape, np.int64)
        y = cumsum(client, x, axis, exclusive=exclusive, reverse=reverse)
        assert_same_bits(y, expected_sums(x, axis, exclusive, reverse), (shape, axis))


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [np.bool_, np.uint8, np.int8, np.int32, INT4])
def test_narrow_integers_sum_to_int64(client, rng, dtype):
    x = random_codes(rng, (3, 70_001), dtype)
    assert_same_bits(cumsum(client, x), np.cumsum(x.astype(np.int64), -1))


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16, np.float32, np.float64])
def test_floats_are_rounded_once(client, rng, dtype):
    for (shape, axis), (exclusive, reverse) in zip(CASES, itertools.cycle(DIRECTIONS)):
        # Float64 holds these sums exactly, in any order.
        x = (rng.integers(-128, 128, shape) / 64).astype(dtype)
        y = cumsum(client, x, axis, exclusive=exclusive, reverse=reverse, dtype=dtype)
        expected = expected_sums(x.astype(np.float64), axis, exclusive, reverse).astype(dtype)
        np.testing.assert_array_equal(y, expected, strict=True)


def test_a_large_sum_does_not_swallow_small_terms(client):
    x = np.float32([2**30, *[1] * 2000, -(2**30)])
    assert cumsum(client, x)[-1] == 2000


def test_an_exclusive_sum_does_not_see_its_own_element(client):
    x = np.ones(100, np.float32)
    x[40], x[70] = np.inf, np.nan
    expected = [*range(41), *[np.inf] * 30, *[np.nan] * 29]
    np.testing.assert_array_equal(cumsum(client, x, exclusive=True), expected)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_operands_may_have_any_strides(client, rng, axis):
    x = rng.integers(-9, 9, (80, 1, 70))

    def formula(g, x):
        return g.cumsum(g.broadcast(x, [80, 35, 70])[::2].transpose([2, 1, 0]), axis, reverse=True)

    y = call(client, formula, x, strides=[1, 70, 70 * 35]).y
    view = np.broadcast_to(x, (80, 35, 70))[::2].transpose()
    np.testing.assert_array_equal(y, expected_sums(view, axis, reverse=True))


def test_an_output_may_share_bytes(client):
    x = np.int8([[1, -1, 1], [2, 2, -7]])
    assert cumsum(client, x, dtype=INT4).astype(int).tolist() == [[1, 0, 1], [2, 4, -3]]


@pytest.mark.parametrize("reverse", [False, True])
def test_a_sum_depends_on_the_elements_before_it_alone(client, rng, reverse):
    g = kw.Graph(np.float64)
    g.output("y", g.cumsum(g.input("x", [g.dim("rows", 9), g.dim("n", 2**40)]), reverse=reverse))
    plan = client.compile(g)
    x = rng.standard_normal((3, 5000))
    whole = plan({"x": x})["y"]
    np.testing.assert_allclose(whole, expected_sums(x, 1, reverse=reverse), atol=1e-10)
    for rows, n in [(0, 40), (2, 0), (1, 1), (3, 32), (2, 33), (1, 1024), (3, 1025), (2, 4097)]:
        part = np.s_[:rows, 5000 - n :] if reverse else np.s_[:rows, :n]
        assert_same_bits(plan({"x": x[part].copy()})["y"], whole[part], (rows, n))
