"""Top-k, against a stable sort."""

import numpy as np
import pytest

import kernelwire as kw
from reference import rowwise as reference
from support.one_call import (
    ALL_TYPES,
    BFLOAT16,
    assert_same_bits,
    both_layouts,
    call,
    random_codes,
)


def check(client, x, k, axis=-1, *, smallest=False, index_dtype="int64"):
    __tracebackhide__ = True
    g = kw.Graph()
    values, indices = g.top_k(
        g.input_like("x", x), k, axis, smallest=smallest, index_dtype=index_dtype
    )
    g.output("values", values)
    g.output("indices", indices)
    result = client.compile(g)(x=x)
    expected_values, expected_indices = reference.top_k(x, k, axis, smallest)
    assert_same_bits(result["indices"], expected_indices.astype(index_dtype))
    assert_same_bits(result["values"], expected_values, any_nan=True)


@pytest.mark.parametrize("smallest", [False, True])
@pytest.mark.parametrize(
    ("shape", "k"),
    [
        ((1000, 128), 8),
        ((33, 256), 256),
        ((3, 128_256), 20),
        ((2, 257), 257),
        ((3, 2051), 300),
        ((40_001,), 40_001),
        ((5, 1), 1),
    ],
    ids=str,
)
def test_rows_with_many_ties(client, rng, shape, k, smallest):
    x = rng.standard_normal(shape).astype(BFLOAT16)
    check(client, x, k, smallest=smallest, index_dtype="int32")


@pytest.mark.parametrize("dtype", ALL_TYPES, ids=lambda dtype: np.dtype(dtype).name)
@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")
def test_any_bits_of_any_type(client, rng, dtype):
    x = random_codes(rng, (3, 300), dtype)
    check(client, x, 7)
    check(client, x, 299, smallest=True)


def test_nan_is_the_largest_and_zeros_are_equal(client):
    x = np.float32([0, -0.0, -np.nan, np.inf, -np.inf, np.nan, 0, 1])
    assert call(client, lambda g, x: g.top_k(x, 8)[1], x).y.tolist() == [2, 5, 3, 7, 0, 1, 6, 4]
    check(client, x, 8, smallest=True)


def test_integers_are_compared_exactly(client):
    limits = np.iinfo(np.int64)
    x = np.int64([limits.min, 2**60, limits.max, 2**60 + 1, limits.min, limits.max])
    check(client, x, 6)
    check(client, x, 6, smallest=True)


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_any_axis_of_any_layout(client, rng, axis):
    for x in both_layouts(rng.standard_normal((4, 270, 5), np.float32)):
        check(client, x, 3, axis)


def test_sizes_that_vary_must_leave_k_elements(client, rng):
    g = kw.Graph()
    x = g.input("x", [g.dim("rows", 4), g.dim("length", 3000)])
    g.output("y", g.top_k(x, 5)[0])
    plan = client.compile(g)
    for shape in [(4, 3000), (1, 5), (0, 700), (3, 700)]:
        x = rng.standard_normal(shape, np.float32)
        assert_same_bits(plan(x=x)["y"], reference.top_k(x, 5)[0])
    with pytest.raises(kw.Error, match="top_k k is 5; expected at most length"):
        plan(x=np.zeros((2, 4), np.float32))
