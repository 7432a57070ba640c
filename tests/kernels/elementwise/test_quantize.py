"""Quantize and dequantize, with every layout of scales."""

import numpy as np
import pytest

from reference import quantization as reference
from support.one_call import (
    BFLOAT16,
    E2M1,
    E2M3,
    E3M2,
    E4M3,
    E5M2,
    E8M0,
    INT4,
    WIDE_FLOATS,
    assert_same_bits,
    call,
    random_codes,
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

SHAPE = (3, 70, 13)
VECTOR_SHAPE = (3, 70, 40)  # A GPU has kernels of its own for rows of whole vectors.
INTEGER_TYPES = [np.int8, np.uint8, INT4]
QUANTIZED_TYPES = [*INTEGER_TYPES, E4M3, E5M2, E2M3, E3M2, E2M1]
# The shape of x, the scale's shape, the axis and the block size.
LAYOUTS = [
    (SHAPE, (1,), -1, 0),
    (SHAPE, (3,), 0, 0),
    (SHAPE, (70,), 1, 0),
    (SHAPE, (13,), -1, 0),
    (SHAPE, (2, 70, 13), 0, 2),
    (SHAPE, (3, 3, 13), 1, 32),
    (SHAPE, (3, 70, 3), 2, 5),
    (SHAPE, (3, 70, 1), 2, 16),
    (VECTOR_SHAPE, (1,), -1, 0),
    (VECTOR_SHAPE, (70,), 1, 0),
    (VECTOR_SHAPE, (40,), -1, 0),
    (VECTOR_SHAPE, (3, 3, 40), 1, 32),
    (VECTOR_SHAPE, (3, 70, 3), 2, 16),
    (VECTOR_SHAPE, (3, 70, 8), 2, 5),
]


def cases(rng, dtype):
    """Each layout with a scale, a zero point and a wide type. The types take turns."""
    scale_types = [*WIDE_FLOATS[:3], E8M0, E4M3]
    for turn, (x_shape, shape, axis, block_size) in enumerate(LAYOUTS, rng.integers(15)):
        scale = rng.uniform(0.03, 2, shape).astype(scale_types[turn % 5])
        has_zero_point = dtype in INTEGER_TYPES and turn % 4 != 0
        zero_point = random_codes(rng, shape, dtype) if has_zero_point else None
        yield (
            x_shape,
            scale,
            zero_point,
            WIDE_FLOATS[turn % 3],
            {"axis": axis, "block_size": block_size},
        )


@pytest.mark.parametrize("dtype", QUANTIZED_TYPES)
def test_quantize(client, rng, dtype):
    for shape, scale, zero_point, wide, layout in cases(rng, dtype):
        x = (rng.standard_normal(shape) * rng.choice([0.1, 3, 300, 1e4], shape)).astype(wide)
        x.flat[:3] = [np.inf, -np.inf, -0.0]
        result = call(
            client,
            lambda g, *xs, at=layout: g.quantize(*xs, dtype=dtype, **at),
            x,
            scale,
            zero_point,
        )
        expected = reference.quantize(x, scale, zero_point, dtype, **layout)
        assert_same_bits(result.y, expected, f"{x.dtype}, {scale.dtype} scales, {layout}", inputs=x)


@pytest.mark.parametrize("dtype", QUANTIZED_TYPES)
def test_dequantize(client, rng, dtype):
    for shape, scale, zero_point, wide, layout in cases(rng, dtype):
        x = random_codes(rng, shape, dtype)
        result = call(
            client,
            lambda g, *xs, t=wide, at=layout: g.dequantize(*xs, dtype=t, **at),
            x,
            scale,
            zero_point,
        )
        expected = (
            reference.dequantize(x, scale, zero_point, **layout).astype(np.float32).astype(wide)
        )
        assert_same_bits(
            result.y, expected, f"{scale.dtype} scales, {layout}", inputs=x, any_nan=True
        )


def test_ties_go_to_even_before_the_zero_point_is_added(client):
    x = np.float32([1, 3, 5, -1, -3, 1000, -1000, np.nan])
    result = call(client, lambda g, *xs: g.quantize(*xs), x, np.float32([2]), np.int8([1]))
    assert result.y.tolist() == [1, 3, 3, 1, -1, 127, -128, 0]


@pytest.mark.parametrize("dtype", [np.int8, E4M3])
def test_quotients_next_to_a_tie_round_as_a_division_does(client, rng, dtype):
    scale = np.ldexp(rng.uniform(-2, 2, 500), rng.integers(-140, 120, 500)).astype(np.float32)
    ties = scale[:, None] * (np.arange(-64, 64, dtype=np.float32) + 0.5)
    x = np.hstack([np.nextafter(ties, -np.inf), ties, np.nextafter(ties, np.inf)])
    result = call(client, lambda g, *xs: g.quantize(*xs, axis=0, dtype=dtype), x, scale)
    expected = reference.quantize(x, scale, None, dtype, axis=0, block_size=0)
    assert_same_bits(result.y, expected, inputs=x)


def test_nan_stays_nan_in_fp8(client):
    x = np.full(11, np.nan, BFLOAT16)
    assert np.isnan(call(client, lambda g, x: g.quantize(x, 2.0, dtype=E4M3), x).y).all()


def test_int32_and_float64_keep_their_bits(client):
    x = np.array([2.0**30 + 2, -(2.0**40), 2.0**40])
    quantized = call(client, lambda g, x: g.quantize(x, 2.0, dtype=np.int32), x).y
    assert quantized.tolist() == [2**29 + 1, -(2**31), 2**31 - 1]
    back = call(client, lambda g, x: g.dequantize(x, 2.0, dtype=np.float64), quantized).y
    assert back.tolist() == [2**30 + 2, -(2**32), 2**32 - 2]


def test_strided_operands(client, rng):
    x = rng.standard_normal((40, 6), np.float32).T
    scale = rng.uniform(0.01, 0.1, (5, 6)).astype(np.float32).T
    result = call(client, lambda g, *xs: g.quantize(*xs, block_size=8), x, scale, strides=[1, 6])
    assert_same_bits(result.y, reference.quantize(x, scale, None, np.int8, block_size=8), result)
