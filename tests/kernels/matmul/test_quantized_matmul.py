"""Matmul of FP8, of integers, and with quantized weights."""

import numpy as np
import pytest

import kernelwire as kw
from reference import matmul as reference
from reference.accuracy import assert_accurate
from reference.quantization import saturate
from support.one_call import (
    BFLOAT16,
    E2M1,
    E2M3,
    E3M2,
    E4M3,
    E5M2,
    E8M0,
    INT4,
    INTEGERS,
    assert_same_bits,
    both_layouts,
    random_codes,
)

# Aligned, odd and batched.
SHAPES = [((32, 64), (64, 48)), ((1, 64), (64, 16)), ((5, 37), (37, 19)), ((4, 3, 32), (2, 32, 16))]


def values(rng, shape, dtype):
    if dtype in INTEGERS:
        return random_codes(rng, shape, dtype)
    return saturate(rng.standard_normal(shape) * 2, dtype)


def scales(rng, shape, dtype=np.float32):
    return rng.uniform(0.01, 0.1, shape).astype(dtype)


def check(client, a, b, rounding, bias=None, activation=None, **options):
    """Holds the result to a baseline that dequantizes to, and computes in, `rounding`."""
    __tracebackhide__ = True
    y = client.matmul(a, b, bias, activation, **options)
    explanation = client.explain_matmul(a, b, bias, activation, **options)
    terms = (
        reference.scaled(a, options.get("a_scale")),
        reference.scaled(b, options.get("b_scale"), options.get("b_zero_point")),
        bias,
        activation,
    )
    shapes = {name: getattr(option, "shape", option) for name, option in options.items()}
    assert_accurate(
        y,
        reference.matmul(*terms),
        reference.matmul(*terms, rounding=rounding),
        sum_length=a.shape[-1],
        label=f"{[(x.dtype, x.shape, x.strides) for x in (a, b)]}, {shapes}\n{explanation}",
    )
    return explanation.kernels


@pytest.mark.parametrize("a_type", [E4M3, E5M2])
@pytest.mark.parametrize("b_type", [E4M3, E5M2])
@pytest.mark.parametrize(("a_shape", "b_shape"), SHAPES)
def test_fp8(client, rng, a_type, b_type, a_shape, b_shape):
    a, b = values(rng, a_shape, a_type), values(rng, b_shape, b_type)
    per_tensor = {"a_scale": scales(rng, 1), "b_scale": scales(rng, 1)}
    per_row = {"a_scale": scales(rng, (*a_shape[:-1], 1)), "b_scale": scales(rng, b_shape[-1])}
    bias = values(rng, b_shape[-1], BFLOAT16)
    for stored in both_layouts(b):
        check(client, a, stored, BFLOAT16, **per_tensor)
        check(client, a, stored, BFLOAT16, bias, "relu", **per_tensor)
        check(client, a, stored, np.float16, dtype=np.float16, **per_row)
    # FP8 tensor cores keep fewer bits of a sum than float32 does, but more than float16.
    check(client, both_layouts(a)[1], b, np.float16, dtype=np.float32)


def test_fp8_at_sizes_that_vary(client, rng):
    g = kw.Graph(BFLOAT16)
    k, n = g.dim("k", 64), g.dim("n", 64)
    g.output("y", g.matmul(g.input("a", [6, k], E4M3), g.input("b", [k, n], E4M3)))
    plan = client.compile(g)
    for k, n in [(64, 64), (33, 47), (3, 1)]:
        a, b = values(rng, (6, k), E4M3), values(rng, (k, n), E4M3)
        baseline = reference.matmul(a, b, rounding=BFLOAT16)
        assert_accurate(plan(a=a, b=b)["y"], reference.matmul(a, b), baseline, label=(k, n))


@pytest.mark.parametrize("dtype", [E4M3, E5M2, np.int8, np.float16, np.float32])
def test_the_output_scale_is_applied_and_saturates(client, rng, dtype):
    # Small integers and powers of two, so that nothing but the result is rounded.
    a, b = (rng.integers(-3, 4, shape).astype(E4M3) for shape in [(16, 32), (32, 16)])
    for c_scale in (np.float32([4]), np.float32(2.0 ** -np.arange(16)).reshape(16, 1)):
        y = client.matmul(a, b, a_scale=np.float32([0.5]), c_scale=c_scale, dtype=dtype)
        expected = saturate(reference.matmul(a, b) * 0.5 / c_scale, dtype)
        np.testing.assert_array_equal(y.astype(np.float64), expected.astype(np.float64))


@pytest.mark.parametrize(("a_shape", "b_shape"), [*SHAPES, ((3, 5000), (5000, 2))])
@pytest.mark.parametrize("a_type", [np.int8, np.uint8])
def test_int8_gives_exact_int32(client, rng, a_type, a_shape, b_shape):
    a, b = values(rng, a_shape, a_type), values(rng, b_shape, np.int8)
    expected = reference.product(a.astype(np.int64), b.astype(np.int64)).astype(np.int32)
    for a_stored in both_layouts(a):
        for b_stored in both_layouts(b):
            explanation = client.explain_matmul(a_stored, b_stored)
            assert_same_bits(client.matmul(a_stored, b_stored), expected, explanation)


def test_int8_with_scales_and_with_a_zero_point(client, rng):
    a, b = values(rng, (20, 64), np.int8), values(rng, (64, 32), np.int8)
    per_row = {"a_scale": scales(rng, (20, 1)), "b_scale": scales(rng, 32)}
    check(client, a, b, np.float32, dtype=np.float32, **per_row)
    zero_point = values(rng, 32, np.int8)
    expected = a.astype(np.int32) @ (b.astype(np.int32) - zero_point)
    assert_same_bits(client.matmul(a, b, b_zero_point=zero_point), expected)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_wide_integers_are_exact_and_wrap(client, rng, dtype):
    a, b = values(rng, (2, 5, 33), dtype), values(rng, (33, 11), dtype)
    assert_same_bits(client.matmul(a, b), a @ b)


# The weights' type, their scales' type, and whether they have zero points.
WEIGHTS = [
    (INT4, np.float16, True),
    (INT4, BFLOAT16, False),
    (np.uint8, np.float32, True),
    (np.int8, np.float32, False),
    (E4M3, np.float32, False),
    (E4M3, E8M0, False),
    (E5M2, E8M0, False),
    (E2M3, E8M0, False),
    (E3M2, E8M0, False),
    (E2M1, E8M0, False),
]


@pytest.mark.parametrize(("b_type", "scale_type", "has_zero_point"), WEIGHTS)
@pytest.mark.parametrize(
    ("rows", "a_type"),
    [(1, BFLOAT16), (3, np.float32), (7, np.float16), (16, np.float32), (40, BFLOAT16)],
)
def test_quantized_weights(client, rng, b_type, scale_type, has_zero_point, rows, a_type):
    k, n = 1152, 24
    a, b = values(rng, (rows, k), a_type), values(rng, (k, n), b_type)
    for stored, scale_shape in zip(
        2 * both_layouts(b), [(k // 32, n), (k // 128, n), (1,), (n,)], strict=True
    ):
        options = {"b_scale": scales(rng, scale_shape, scale_type)}
        if has_zero_point:
            options["b_zero_point"] = values(rng, scale_shape, b_type)
        kernels = check(client, a, stored, a_type, **options)
        assert kernels != ["plain_matmul"]


@pytest.mark.parametrize(
    ("a_shape", "b_shape", "scale_shape"),
    [
        ((3, 2, 64), (64, 16), (2, 2)),
        ((4, 5, 64), (2, 64, 16), (2, 4, 16)),
        ((3, 21), (21, 5), (7, 5)),
        ((3, 48), (48, 8), (4, 1)),
        ((2, 2100), (2100, 3), (7, 3)),  # Blocks that straddle the tiles, along k and along n.
        ((2, 6), (6, 400), (1, 8)),
    ],
)
@pytest.mark.parametrize("b_type", [INT4, E2M3])
def test_quantized_weights_in_batches_and_odd_blocks(
    client, rng, a_shape, b_shape, scale_shape, b_type
):
    a, b = values(rng, a_shape, np.float16), values(rng, b_shape, b_type)
    bias = values(rng, b_shape[-1], np.float16)
    for stored in both_layouts(b):
        check(client, a, stored, np.float16, bias, "swish", b_scale=scales(rng, scale_shape))


@pytest.mark.parametrize("scale_type", [E8M0, np.float32])
def test_block_scales_on_both_inputs_lose_nothing(client, rng, scale_type):
    a, b = values(rng, (20, 128), E4M3), values(rng, (128, 24), E2M1)
    blocks = {
        "a_scale": scales(rng, (20, 4), scale_type),
        "b_scale": scales(rng, (4, 24), scale_type),
    }
    check(client, a, b, np.float32, dtype=np.float32, **blocks)


@pytest.mark.gpu
def test_few_rows_need_no_room_for_dequantized_weights(client, rng):
    a, b = values(rng, (4, 256), BFLOAT16), values(rng, (256, 64), INT4)
    assert client.explain_matmul(a, b, b_scale=scales(rng, (2, 64))).workspace_bytes == 0
