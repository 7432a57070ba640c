"""Quantized weights that are contiguous along K, with any number of rows."""

import numpy as np
import pytest

import kernelwire as kw
from support.linear_layers import (
    ACTIVATIONS,
    HALVES,
    QUANTIZED,
    SKINNY,
    SWAP_AB,
    compile_formula,
    every_code,
    normal,
    product,
    quantized,
    scaled_product,
    swiglu,
    weights,
)
from support.one_call import BFLOAT16, E2M1, E4M3, E8M0, INT4, assert_same_bits

KINDS = [*QUANTIZED, "int8"]
FOUR_BIT_KINDS = ["int4", "int4_zero_points", "fp4"]


def scaled_swiglu(g, x, w, scale):
    h = g.matmul(x, w.T, b_scale=scale)
    return {"y": g.swish(h[:, :192]) * h[:, 192:]}


def usual(rng, kind, x, columns, order="F"):
    """With a scale for each 32 weights of 4 bits, or for each column of 8 bits."""
    blocks = x.shape[-1] // 32 if kind in FOUR_BIT_KINDS else 1
    return quantized(rng, kind, x, columns, (blocks, columns), order)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("rows", "columns", "k"),
    [
        # One for each height of a tile, and then ragged edges and splits of every size.
        pytest.param(17, 136, 608, marks=pytest.mark.sanitize),
        pytest.param(31, 8456, 288, marks=pytest.mark.sanitize),
        pytest.param(63, 8456, 544, marks=pytest.mark.sanitize),
        pytest.param(120, 16648, 1056, marks=pytest.mark.gpu),
        pytest.param(180, 24008, 1056, marks=pytest.mark.gpu),
        pytest.param(150, 3080, 8224, marks=pytest.mark.gpu),
        pytest.param(500, 8200, 1312, marks=pytest.mark.gpu),
        pytest.param(300, 8200, 96, marks=pytest.mark.sanitize),
        (40, 8, 32),
        (33, 264, 2880),
        (100, 72, 14336),
        pytest.param(48, 4096, 4096, marks=pytest.mark.gpu),
        pytest.param(2500, 520, 1024, marks=pytest.mark.gpu),
    ],
)
def test_every_tiling(layers, rng, dtype, kind, rows, columns, k):
    layers.check(
        scaled_product, [SWAP_AB], **usual(rng, kind, normal(rng, dtype, rows, k), columns)
    )


@pytest.mark.parametrize("rows", [2, 16])
def test_int8_weights_with_few_rows(layers, rng, rows):
    layers.check(
        scaled_product, [SWAP_AB], **usual(rng, "int8", normal(rng, BFLOAT16, rows, 400), 72)
    )


@pytest.mark.parametrize("kind", FOUR_BIT_KINDS)
@pytest.mark.parametrize("block", [32, 64, 128, 256, 1024])
@pytest.mark.parametrize("order", "CF")
def test_blocks_of_scales_in_both_layouts(layers, rng, kind, block, order):
    x = normal(rng, BFLOAT16, 20, 3072)
    layers.check(
        scaled_product, [SWAP_AB], **quantized(rng, kind, x, 200, (3072 // block, 200), order)
    )


@pytest.mark.parametrize("scale_type", [np.float16, BFLOAT16, np.float32, E4M3, E8M0])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("scale_shape", [(1,), (40,)], ids=str)
def test_scales_that_do_not_vary_along_k_have_any_type(layers, rng, kind, scale_type, scale_shape):
    x = normal(rng, BFLOAT16, 20, 96)
    layers.check(
        scaled_product, [SWAP_AB], **quantized(rng, kind, x, 40, scale_shape, "C", scale_type)
    )


@pytest.mark.parametrize("kind", ["e4m3", "int8"])
@pytest.mark.parametrize(
    ("dtype", "rows", "columns", "k", "block", "scale_type", "order"),
    [
        pytest.param(BFLOAT16, 3, 136, 1280, 128, np.float32, "F", marks=pytest.mark.sanitize),
        (np.float16, 16, 72, 4096, 256, np.float32, "C"),
        (BFLOAT16, 30, 264, 1152, 128, BFLOAT16, "C"),
        (np.float16, 60, 1032, 768, 128, E8M0, "F"),
        (BFLOAT16, 256, 40, 256, 128, np.float16, "F"),
        pytest.param(BFLOAT16, 120, 30000, 640, 128, np.float32, "F", marks=pytest.mark.gpu),
        pytest.param(BFLOAT16, 190, 24000, 768, 256, np.float32, "C", marks=pytest.mark.gpu),
        pytest.param(np.float16, 1000, 4224, 1024, 128, np.float32, "F", marks=pytest.mark.gpu),
    ],
)
def test_8_bit_weights_with_blocks_of_scales(
    layers, rng, kind, dtype, rows, columns, k, block, scale_type, order
):
    x = normal(rng, dtype, rows, k)
    inputs = quantized(rng, kind, x, columns, (k // block, columns), order, scale_type)
    layers.check(scaled_product, [SWAP_AB], **inputs)


@pytest.mark.parametrize(("rows", "kernel"), [(1, SKINNY), (5, SWAP_AB), (70, SWAP_AB)])
@pytest.mark.parametrize("scale_shape", [(4, 3), (4, 96), (1, 6)], ids=str)
def test_a_scale_of_fp8_weights_may_span_columns(layers, rng, rows, kernel, scale_shape):
    x = normal(rng, BFLOAT16, rows, 512)
    inputs = quantized(rng, "e4m3", x, 384, scale_shape, "F", np.float32)
    layers.check(scaled_product, [kernel], **inputs)
    layers.check(scaled_swiglu, [kernel, "pointwise"], **inputs)


@pytest.mark.parametrize(("kind", "blocks"), [("int4_zero_points", 10), ("e4m3", 20)])
def test_other_block_scales_are_left_to_the_portable_kernel(layers, rng, kind, blocks):
    inputs = quantized(
        rng, kind, normal(rng, BFLOAT16, 20, 1280), 88, (blocks, 88), "F", np.float32
    )
    layers.check(scaled_product, ["packed_matmul"], **inputs)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("w_type", [E4M3, np.int8, INT4, E2M1])
def test_every_code_is_decoded_exactly(layers, dtype, w_type):
    w = every_code(w_type, 288)
    inputs = {"x": np.eye(288, dtype=np.float32).astype(dtype), "w": w}
    y = compile_formula(layers.client, product, inputs)(inputs)["y"]
    np.testing.assert_array_equal(y.astype(np.float32), w.T.astype(np.float32))


@pytest.mark.parametrize("rows", [8, 32, 64])
@pytest.mark.parametrize("scale_type", [BFLOAT16, E8M0])
def test_fp4_takes_tiny_and_huge_scales_side_by_side(layers, rng, rows, scale_type):
    w = every_code(E2M1, 512)
    exponents = rng.integers(-100, 2, (16, 256))
    exponents[::5, ::23] = rng.integers(2, 100, (4, 12))
    scale = (2.0**exponents).astype(scale_type)
    picked = rng.choice(512, rows, replace=False)
    inputs = {"x": np.eye(512)[picked].astype(BFLOAT16), "w": w, "scale": scale}
    y = compile_formula(layers.client, scaled_product, inputs)(inputs)["y"]
    expected = w.T.astype(np.float64)[picked] * 2.0 ** exponents[picked // 32]
    np.testing.assert_array_equal(y.astype(np.float64), expected)


@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
@pytest.mark.parametrize("kind", ["int4_zero_points", "e4m3"])
def test_a_gate_with_biases_and_a_residual(layers, rng, activation, kind):
    def formula(g, x, w, scale, up_w, up_scale, biases, residual, zero=None, up_zero=None):
        h = g.matmul(x, w.T, b_scale=scale, b_zero_point=zero) + biases[:136]
        h = ACTIVATIONS[activation](g, h) if activation else h
        up = g.matmul(x, up_w.T, b_scale=up_scale, b_zero_point=up_zero) + biases[136:]
        return {"y": h * up + residual[..., 8:]}

    x = normal(rng, np.float16, 2, 75, 1024)
    up = {f"up_{name}": array for name, array in usual(rng, kind, x, 136).items() if name != "x"}
    others = {"biases": normal(rng, x.dtype, 272), "residual": normal(rng, x.dtype, 2, 75, 144)}
    layers.check_fusion(formula, [SWAP_AB], **usual(rng, kind, x, 136), **up, **others)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("rows", [2, 16, 30, 64, 128])
def test_large_16_bit_weights_with_a_gate_or_a_residual(layers, rng, dtype, rows):
    def with_residual(g, x, w, residual):
        return {"y": g.matmul(x, w.T) + residual}

    x, w = normal(rng, dtype, rows, 2120), weights(rng, dtype, 4112, 2120)
    layers.check(swiglu, [SWAP_AB], x=x, w=w)
    layers.check(with_residual, [SWAP_AB], x=x, w=w, residual=normal(rng, dtype, rows, 4112))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("rows", "dtype"), [(2, BFLOAT16), (16, np.float16), (30, BFLOAT16)])
def test_few_rows_of_a_large_product(layers, rng, kind, rows, dtype):
    x = normal(rng, dtype, rows, 2176)
    blocks = 17 if kind in FOUR_BIT_KINDS else 1
    layers.check(scaled_product, [SWAP_AB], **quantized(rng, kind, x, 2056, (blocks, 2056), "F"))


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [17, 60, 700])
def test_a_block_goes_on_to_further_tiles(layers, rng, rows):
    x = normal(rng, BFLOAT16, rows, 384)
    columns = 70000 if rows < 100 else 12000
    inputs = quantized(rng, "int4_zero_points", x, columns, (3, columns), "F")
    layers.check(scaled_product, [SWAP_AB], **inputs)


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "columns", "k"), [(1000, 9000, 512), (250, 4096, 4096)])
def test_the_tallest_tiles_with_a_residual(layers, rng, rows, columns, k):
    def formula(g, x, w, scale, residual):
        return {"y": g.matmul(x, w.T, b_scale=scale) + residual}

    inputs = usual(rng, "int4", normal(rng, BFLOAT16, rows, k), columns)
    layers.check(formula, [SWAP_AB], **inputs, residual=normal(rng, BFLOAT16, rows, columns))


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [60, pytest.param(120, marks=pytest.mark.sanitize), 700])
def test_tall_tiles_with_a_gate_biases_and_a_residual(layers, rng, rows):
    def formula(g, x, w, scale, bias, residual):
        h = g.matmul(x, w.T, b_scale=scale) + bias
        return {"y": g.gelu(h[:, :20008]) * h[:, 20008:] + residual}

    inputs = usual(rng, "int4", normal(rng, np.float16, rows, 160), 40016)
    others = {
        "bias": normal(rng, np.float16, 40016),
        "residual": normal(rng, np.float16, rows, 20008),
    }
    layers.check(formula, [SWAP_AB], **inputs, **others)


@pytest.mark.parametrize("offset", [0, 1])
def test_a_computed_bias_has_any_alignment(layers, rng, offset):
    def formula(g, x, w, scale, terms):
        return {"y": g.matmul(x, w.T, b_scale=scale) + g.relu(terms)[offset : offset + 136]}

    inputs = usual(rng, "int4", normal(rng, BFLOAT16, 4, 256), 136)
    layers.check(formula, ["pointwise", SWAP_AB], **inputs, terms=normal(rng, BFLOAT16, 144))


def test_a_nan_stays_in_its_own_row_or_column(layers, rng):
    inputs = usual(rng, "int4", normal(rng, BFLOAT16, 21, 288), 136)
    inputs["x"][20, 287] = inputs["scale"][8, 135] = np.nan
    layers.check(scaled_product, [SWAP_AB], **inputs)


def test_one_plan_serves_every_number_of_rows_and_repeats_its_bits(client, rng):
    g = kw.Graph(np.float16)
    g.output("y", g.input("x", [g.dim("rows", 300), 2048]) @ g.input("w", [64, 2048], INT4).T)
    w = rng.integers(-2, 3, (64, 2048))
    plan = client.compile(g).bind(w=w.astype(INT4))
    for rows in (0, 1, 16, 17, 33, 65, 129, 300):
        x = rng.integers(-1, 2, (rows, 2048))
        assert_same_bits(plan(x=x.astype(np.float16))["y"], (x @ w.T).astype(np.float16))
    x = normal(rng, np.float16, 40, 2048)
    assert_same_bits(plan(x=x)["y"], plan(x=x)["y"])


@pytest.mark.sanitize
def test_each_launch_of_a_chain_waits_for_what_the_last_one_wrote(layers, rng):
    def formula(g, x, w, scale):
        for _ in range(4):
            x = g.matmul(x, w.T, b_scale=scale) + x
        return {"y": x}

    layers.check(formula, [SWAP_AB] * 4, **usual(rng, "fp4", normal(rng, BFLOAT16, 24, 1024), 1024))
