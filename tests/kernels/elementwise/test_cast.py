"""Casts between all sixteen types, bit for bit against ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest

import kernelwire as kw
from support.one_call import (
    ALL_TYPES,
    BFLOAT16,
    E8M0,
    INT4,
    INTEGERS,
    NARROW_FLOATS,
    WIDE_FLOATS,
    assert_same_bits,
    call,
    random_codes,
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

ROUNDED_TYPES = [np.float16, BFLOAT16, *NARROW_FLOATS]


def every_code(dtype):
    if dtype == np.bool_:
        return np.array([False, True])
    bits = (ml_dtypes.iinfo if dtype in INTEGERS else ml_dtypes.finfo)(dtype).bits
    return np.arange(2**bits, dtype=f"u{np.dtype(dtype).itemsize}").view(dtype)


def cast_to_all(client, x):
    graph = kw.Graph()
    tensor = graph.input_like("x", x)
    for dtype in ALL_TYPES:
        graph.output(np.dtype(dtype).name, tensor.astype(dtype))
    results = client.compile(graph)(x=x)
    return {dtype: results[np.dtype(dtype).name] for dtype in ALL_TYPES}


def assert_cast(actual, x, wide):
    """`wide` holds the values of `x` in a type that ml_dtypes can convert to every other."""
    __tracebackhide__ = True
    if actual.dtype in INTEGERS and wide.dtype.kind == "f":
        # Beyond int32, what NumPy does depends on the processor.
        defined = np.abs(wide) < 2**31
        actual, x, wide = actual[defined], x[defined], wide[defined].astype(np.int64)
    any_nan = actual.dtype in WIDE_FLOATS or actual.dtype == x.dtype
    label = f"{x.dtype} to {actual.dtype}"
    assert_same_bits(actual, wide.astype(actual.dtype), label, inputs=x, any_nan=any_nan)


@pytest.mark.parametrize("dtype", [*ROUNDED_TYPES, np.uint8, np.int8, INT4, np.bool_])
def test_every_code_to_every_type(client, dtype):
    x = every_code(dtype)
    for actual in cast_to_all(client, x).values():
        assert_cast(actual, x, x.astype(np.float32))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32, np.int64])
def test_wide_types_to_every_type(client, rng, dtype):
    if dtype in INTEGERS:
        x = random_codes(rng, 4001, dtype) >> rng.integers(0, 8 * dtype().itemsize, 4001, dtype)
    else:
        x = (rng.standard_normal(4001) * 2.0 ** rng.integers(-150, 130, 4001)).astype(dtype)
    for target, actual in cast_to_all(client, x).items():
        # ml_dtypes rounds to float32 first, which a cast does not.
        same_either_way = (x.astype(np.float32) == x) | (target not in ROUNDED_TYPES)
        assert_cast(actual[same_either_way], x[same_either_way], x[same_either_way])


def midpoints(dtype):
    """Halfway between each two neighbours, and from the largest to where the next would be."""
    values = np.unique(every_code(dtype).astype(np.float64))
    values = values[np.isfinite(values) & (values >= 0)]
    beyond = 2 * values[-1] if dtype == E8M0 else 2 * values[-1] - values[-2]
    return (values + np.append(values[1:], beyond)) / 2


@pytest.mark.parametrize("dtype", ROUNDED_TYPES)
def test_float32_at_every_rounding_boundary(client, dtype):
    ties = np.append(midpoints(dtype), 2.0**-127).astype(np.float32)
    x = np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    x = np.append(x, np.float32([0, 1e-45, 3.4e38, np.inf, np.nan]))
    x = np.append(x, -x)
    assert_cast(call(client, lambda g, x: x.astype(dtype), x).y, x, x)


@pytest.mark.parametrize("dtype", [dtype for dtype in ROUNDED_TYPES if dtype != E8M0])
def test_float64_rounds_once(client, dtype):
    ties = midpoints(dtype)
    for direction in [0, np.inf]:
        x = np.nextafter(ties, direction)
        expected = np.nextafter(ties.astype(np.float32), direction).astype(dtype)
        assert_same_bits(call(client, lambda g, x: x.astype(dtype), x).y, expected, inputs=x)


def test_floats_beyond_an_integer_type(client):
    x = np.array([np.nan, np.inf, -np.inf, 1e30, 2.0**32 + 5, -300.9])
    results = cast_to_all(client, x)
    assert results[np.int64].tolist() == [0, 2**63 - 1, -(2**63), 2**63 - 1, 2**32 + 5, -300]
    assert results[np.int32].tolist() == [0, 0, 0, 0, 5, -300]
    assert results[np.int8].tolist() == [0, 0, 0, 0, 5, -44]


def test_the_bits_after_the_last_element_are_zero(client):
    graph = kw.Graph()
    graph.output("y", graph.input("x", [3]).astype(INT4))
    with client.allocate([3], INT4) as y:
        storage = y.view([4])
        storage.write(np.full(4, -1).astype(INT4))
        client.compile(graph)(x=np.float32([1, 2, 3]), y=y)
        assert storage.numpy().tolist() == [1, 2, 3, 0]
