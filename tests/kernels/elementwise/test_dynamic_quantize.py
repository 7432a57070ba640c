"""Quantization with scales that the graph finds, alone or after a norm or a gate."""

import numpy as np
import pytest

import kernelwire as kw
from reference import matmul, pointwise, quantization, rowwise
from reference.accuracy import assert_accurate
from support.one_call import BFLOAT16, E4M3, E5M2, assert_same_bits


def quantized(client, formula, *inputs, **options):
    """The values and scales of formula(graph, *tensors)."""
    g = kw.Graph(inputs[0].dtype)
    values = {f"x{i}": x for i, x in enumerate(inputs)}
    tensors = (g.input_like(name, x) for name, x in values.items())
    y, scales = g.quantize_dynamic(formula(g, *tensors), **options)
    g.output("y", y)
    g.output("scales", scales)
    results = client.compile(g)(values)
    return results["y"], results["scales"]


def uneven(rng, shape, dtype):
    """Each run of 8 has a size of its own, so that a misplaced scale shows."""
    sizes = np.exp2(rng.integers(-6, 7, (*shape[:-1], -(-shape[-1] // 8))))
    return (rng.standard_normal(shape) * sizes.repeat(8, -1)[..., : shape[-1]]).astype(dtype)


@pytest.mark.parametrize("dtype", [BFLOAT16, np.float16, np.float32])
@pytest.mark.parametrize(
    ("shape", "block_size", "target"),
    [
        ((5, 4096), 0, E4M3),
        ((2, 3, 2880), 0, E4M3),
        ((200, 1160), 0, E4M3),  # More rows than multiprocessors.
        ((200, 1152), 128, E4M3),
        ((2, 32768), 128, E4M3),
        ((3, 18944), 0, E4M3),
        ((8,), 0, E4M3),
        ((3, 96), 8, E4M3),
        ((3, 768), 256, E4M3),
        ((3, 21), 7, E4M3),
        ((3, 256), 128, E5M2),
    ],
)
def test_scales_and_values_follow_the_formula(client, rng, dtype, shape, block_size, target):
    x = uneven(rng, shape, dtype)
    y, scales = quantized(client, lambda _, x: x, x, block_size=block_size, dtype=target)
    assert_accurate(scales, quantization.dynamic_scales(x, target, block_size))
    expected = quantization.quantize(x, scales, None, target, block_size=block_size or shape[-1])
    assert_same_bits(y, expected)


@pytest.mark.parametrize("block_size", [0, 128])
def test_zeros_stay_zeros_and_nan_spoils_only_its_block(client, block_size):
    x = np.zeros((3, 256), BFLOAT16)
    x[1, [0, 1, 128]] = -896, 3, 896
    x[2, 200] = np.nan
    y, scales = quantized(client, lambda _, x: x, x, block_size=block_size)
    assert (scales[0] > 0).all()
    assert (scales[1] == 2).all()
    expected = x.astype(np.float64)
    expected[2, block_size:] = np.nan
    np.testing.assert_array_equal(matmul.scaled(y, scales), expected)


def swiglu(g, x):
    half = x.shape[-1] // 2
    return g.swish(x[:, :half]) * x[:, half:]


@pytest.mark.parametrize("dtype", [BFLOAT16, np.float16])
@pytest.mark.parametrize(("rows", "block_size"), [(3, 0), (150, 0), (150, 128)])
@pytest.mark.parametrize("prologue", ["norm", "norm without a scale", "gate"])
def test_after_a_norm_or_a_gate(client, rng, dtype, rows, block_size, prologue):
    x, weight = (rng.standard_normal(shape).astype(dtype) for shape in [(rows, 2304), 2304])
    if prologue == "gate":
        gate, up = np.split(x.astype(np.float64), 2, axis=-1)
        formula, inputs, exact = swiglu, [x], pointwise.swish(gate) * up
    else:
        formula, inputs = kw.Graph.rms_norm, [x, weight] if prologue == "norm" else [x]
        exact = rowwise.layer_norm(*inputs, centered=False)[0]
    y, scales = quantized(client, formula, *inputs, block_size=block_size)

    # The prologue may round twice to 8 bits. E4M3 then keeps 4, down to its least step of 2^-9.
    np.testing.assert_allclose(scales, quantization.dynamic_scales(exact, E4M3, block_size), 2**-7)
    bound = np.abs(exact) * (2**-4 + 2**-7) + matmul.repeat_to(scales, exact.shape) * 2**-10
    assert (np.abs(matmul.scaled(y, scales) - exact) <= bound).all()


@pytest.mark.parametrize("block_size", [0, 128])
def test_a_matmul_takes_the_results_at_any_number_of_rows(client, rng, block_size):
    w = rng.integers(-1, 2, (128, 256)).astype(E4M3)
    g = kw.Graph(BFLOAT16)
    a, a_scale = g.quantize_dynamic(g.input("x", [g.dim("rows", 64), 256]), block_size=block_size)
    g.output("y", g.matmul(a, g.input_like("w", w).T, a_scale=a_scale), np.float32)
    plan = client.compile(g)
    for rows in (0, 1, 13, 64):
        # Each block's largest magnitude is 448 times a power of two, so nothing is rounded.
        codes = rng.choice([-448, -224, 0, 224, 448], (rows, 256))
        codes[:, ::128] = 448
        x = (codes * np.exp2(rng.integers(-9, -6, (rows, 2))).repeat(128, 1)).astype(BFLOAT16)
        np.testing.assert_array_equal(plan(x=x, w=w)["y"], matmul.scaled(x) @ matmul.scaled(w.T))


@pytest.mark.parametrize(
    ("length", "options", "message"),
    [
        (256, {"block_size": 96}, "a divisor of 256"),
        (256, {"block_size": -128}, "a divisor of 256"),
        (256, {"dtype": "int8"}, "fp8_e4m3 or fp8_e5m2"),
        ("n", {}, "a fixed length"),
    ],
)
def test_bad_arguments_are_named(length, options, message):
    g = kw.Graph()
    g.dim("n", 256)
    with pytest.raises(kw.Error, match=message):
        g.quantize_dynamic(g.input("x", [4, length]), **options)
