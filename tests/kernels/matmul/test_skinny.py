"""Matmuls of one row, or of a few with 16-bit weights, that are contiguous along K."""

import numpy as np
import pytest

import kernelwire as kw
from reference.accuracy import assert_accurate
from reference.layers import ArrayOps, widen
from support.linear_layers import (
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
    weights,
)
from support.one_call import BFLOAT16, E2M1, E4M3, E8M0, INT4, assert_same_bits


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("rows", [1, 3, 11])
def test_16_bit_weights(layers, rng, dtype, rows):
    x, w = normal(rng, dtype, rows, 1152), weights(rng, dtype, 37, 1152)
    layers.check(product, [SKINNY], x=x, w=w)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("kind", QUANTIZED)
def test_one_row_takes_quantized_weights(layers, rng, dtype, kind):
    columns, k = 37, 1152
    for block in (QUANTIZED[kind][2], 128):
        inputs = quantized(rng, kind, normal(rng, dtype, 1, k), columns, (k // block, columns))
        layers.check(scaled_product, [SKINNY], **inputs)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(("columns", "k", "blocks"), [(72, 400, 1), (40003, 128, 2), (35, 2304, 9)])
def test_one_row_takes_int8_weights(layers, rng, dtype, columns, k, blocks):
    inputs = quantized(rng, "int8", normal(rng, dtype, 1, k), columns, (blocks, columns))
    layers.check(scaled_product, [SKINNY], **inputs)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    ("rows", "columns", "k"),
    [
        (1, 32, 8),
        (16, 32, 4096),
        (8, 33, 264),
        (9, 131, 8),
        (1, 47, 1000),
        (2, 265, 1000),
        (1, 4099, 520),
        (16, 3001, 72),
        (1, 300, 14336),
        (1, 40, 32776),
        (15, 35, 40008),
    ],
)
def test_awkward_sizes(layers, rng, dtype, rows, columns, k):
    x, w = normal(rng, dtype, rows, k), weights(rng, dtype, columns, k)
    layers.check(product, [SKINNY], x=x, w=w)


@pytest.mark.parametrize("kind", QUANTIZED)
@pytest.mark.parametrize(
    ("columns", "k"), [(32, 32), (33, 96), (4357, 160), (133, 2080), (70, 14336)]
)
def test_awkward_sizes_with_quantized_weights(layers, rng, kind, columns, k):
    blocks = k // QUANTIZED[kind][2] if k % QUANTIZED[kind][2] == 0 else 1
    inputs = quantized(rng, kind, normal(rng, BFLOAT16, 1, k), columns, (blocks, columns), "F")
    layers.check(scaled_product, [SKINNY], **inputs)


@pytest.mark.parametrize(
    ("kind", "block"),
    [(kind, 2**n) for kind in QUANTIZED for n in range(5, 11) if QUANTIZED[kind][2] <= 2**n],
)
def test_blocks_of_scales_in_both_layouts(layers, rng, kind, block):
    columns, k = 45, 3072
    for dtype, order in [(BFLOAT16, "C"), (np.float16, "F")]:
        x = normal(rng, dtype, 1, k)
        inputs = quantized(rng, kind, x, columns, (k // block, columns), order)
        layers.check(scaled_product, [SKINNY], **inputs)


@pytest.mark.parametrize("kind", QUANTIZED)
@pytest.mark.parametrize("scale_shape", [(1,), (39,), (1, 39), (9, 1)], ids=str)
def test_scales_that_do_not_vary_both_ways(layers, rng, kind, scale_shape):
    inputs = quantized(rng, kind, normal(rng, BFLOAT16, 1, 1152), 39, scale_shape)
    layers.check(scaled_product, [SKINNY], **inputs)


@pytest.mark.parametrize("scale_type", [np.float16, BFLOAT16, np.float32, E4M3, E8M0])
@pytest.mark.parametrize(
    ("kind", "block"), [("e4m3", 64), ("int4", 128), ("int4", 64), ("fp4", 32)]
)
def test_every_type_of_scale(layers, rng, kind, block, scale_type):
    x = normal(rng, np.float16, 1, 2880 // block * block)
    for order in "CF":
        inputs = quantized(rng, kind, x, 39, (2880 // block, 39), order, scale_type)
        layers.check(scaled_product, [SKINNY], **inputs)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(("kind", "block"), [("int4", 128), ("fp4", 32)])
def test_a_nan_scale_stays_in_its_own_column(layers, rng, kind, block, order):
    x = normal(rng, BFLOAT16, 1, 1152)
    inputs = quantized(rng, kind, x, 40, (1152 // block, 40), order)
    inputs["scale"][0, 5] = inputs["scale"][-1, 20] = np.nan
    y = compile_formula(layers.client, scaled_product, inputs)(inputs)["y"]
    assert np.flatnonzero(np.isnan(y.astype(np.float32))).tolist() == [5, 20]


@pytest.mark.parametrize(("kind", "rows", "blocks"), [("e4m3", 1, 8), ("int4", 2, 2)])
def test_the_portable_kernel_takes_the_other_quantized_products(layers, rng, kind, rows, blocks):
    inputs = quantized(rng, kind, normal(rng, np.float16, rows, 256), 44, (blocks, 44))
    layers.check(scaled_product, ["packed_matmul"], **inputs)


def test_a_gate_whose_tables_differ_in_layout(layers, rng):
    def formula(g, x, w, scale, up, up_scale):
        gate, up = g.matmul(x, w.T, b_scale=scale), g.matmul(x, up.T, b_scale=up_scale.T)
        return {"y": g.swish(gate) * up}

    x = normal(rng, BFLOAT16, 1, 1024)
    gate, up = (quantized(rng, "int4", x, 64, (8, 64)) for _ in range(2))
    up_scale = np.ascontiguousarray(up["scale"].T)
    layers.check(formula, [SWAP_AB], **gate, up=up["w"], up_scale=up_scale)


def test_quantized_weights_need_no_scale(layers, rng):
    inputs = quantized(rng, "int4_zero_points", normal(rng, BFLOAT16, 1, 256), 39, (2, 39))
    for unwanted in ("scale", "zero"):
        del inputs[unwanted]
        layers.check(scaled_product, [SKINNY], **inputs)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("w_type", [E4M3, np.int8, INT4, E2M1])
def test_one_row_meets_each_code_in_each_place_exactly(layers, dtype, w_type):
    w = every_code(w_type, 544)
    rows = np.eye(544, dtype=np.float32).astype(dtype)
    plan = compile_formula(layers.client, product, {"x": rows[:1], "w": w})
    for k in range(0, 544, 17):
        y = plan(x=rows[k : k + 1], w=w)["y"]
        np.testing.assert_array_equal(y[0].astype(np.float32), w[:, k].astype(np.float32))


@pytest.mark.sanitize
@pytest.mark.parametrize("scale_type", [BFLOAT16, np.float32, E4M3, E8M0])
@pytest.mark.parametrize("order", "CF")
def test_one_row_reads_tables_that_start_inside_a_word(layers, rng, scale_type, order):
    def formula(g, x, w, scale, zero):
        return scaled_product(g, x, w[1:], scale[:, 1:], zero)

    x = normal(rng, BFLOAT16, 1, 896)
    inputs = quantized(rng, "int4_zero_points", x, 44, (7, 44), order, scale_type)
    inputs["zero"] = np.array(inputs["zero"][:, 1:], order=order)
    layers.check(formula, [SKINNY], **inputs)


@pytest.mark.gpu
@pytest.mark.parametrize(("columns", "k"), [(35000, 544), (4500, 7200), (72, 32768)])
def test_one_row_with_many_tiles_or_the_longest_k(layers, rng, columns, k):
    x = normal(rng, BFLOAT16, 1, k)
    inputs = quantized(rng, "int4_zero_points", x, columns, (k // 32, columns), "F")
    layers.check(scaled_product, [SKINNY], **inputs)


@pytest.mark.parametrize("dtype", HALVES)
def test_a_float32_result_is_not_rounded_on_its_way(layers, rng, dtype):
    def formula(g, x, w):
        return {"y": g.matmul(x, w.T, dtype=np.float32)}

    layers.check(formula, [SKINNY], x=normal(rng, dtype, 10, 776), w=weights(rng, dtype, 77, 776))


@pytest.mark.parametrize("columns", [1, 31])
def test_very_few_columns_stay_with_cublaslt(layers, rng, columns):
    x, w = normal(rng, BFLOAT16, 3, 264), weights(rng, BFLOAT16, columns, 264)
    layers.check(product, ["cublaslt"], x=x, w=w)


def test_strided_rows_and_columns(layers, rng):
    def formula(g, x, w):
        return {"y": g.matmul(x[::2, 8:272], w[1::3, 16:280].T)}

    x, w = normal(rng, BFLOAT16, 14, 320), weights(rng, BFLOAT16, 100, 288)
    # What lies between the rows and between the columns must not reach a sum.
    x[1::2], x[:, :8], x[:, 272:], w[::3], w[:, :16], w[:, 280:] = (np.nan,) * 6
    layers.check(formula, [SKINNY], x=x, w=w)
    layers.check(formula, [SKINNY], x=x[:2], w=w)


def test_batch_dimensions_fold_into_rows(layers, rng):
    x, w = normal(rng, np.float16, 2, 3, 2, 64), weights(rng, np.float16, 40, 64)
    layers.check(product, [SKINNY], x=x, w=w)


def test_a_nan_stays_in_its_own_row_or_column(layers, rng):
    x, w = normal(rng, BFLOAT16, 5, 264), weights(rng, BFLOAT16, 40, 264)
    x[3, 263], w[39, 0] = np.nan, np.nan
    layers.check(product, [SKINNY], x=x, w=w)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("rows", [1, 2])
def test_an_infinite_weight_gives_an_infinite_result(layers, dtype, rows):
    inputs = {"x": np.ones((rows, 264), dtype), "w": np.zeros((40, 264), dtype)}
    inputs["w"][7, 100] = -np.inf
    y = compile_formula(layers.client, product, inputs)(inputs)["y"]
    assert (y.astype(np.float32) == np.where(np.arange(40) == 7, -np.inf, 0)).all()


def test_one_plan_serves_every_number_of_rows(layers, rng):
    g = kw.Graph(BFLOAT16)
    x = g.input("x", [g.dim("batch", 64), 1, 136])
    g.output("y", g.rms_norm(x) @ g.input("w", [136, 136]).T + x)
    plan = layers.client.compile(g)

    def formula(ops, x, w):
        return ops.matmul(ops.rms_norm(x), w.T) + x

    w = weights(rng, BFLOAT16, 136, 136)
    for batch in (0, 1, 2, 7, 8, 9, 16, 17):
        x = normal(rng, BFLOAT16, batch, 1, 136)
        explanation = plan.explain(batch=batch)
        expected = formula(ArrayOps(), widen(x), widen(w)), formula(ArrayOps(), x, w)
        assert_accurate(plan(x=x, w=w)["y"], *expected, label=explanation)
        if layers.on_hopper:
            assert (explanation.kernels[-1:] == [SKINNY]) == (1 <= batch <= 16), explanation


@pytest.mark.sanitize
def test_each_launch_of_a_chain_waits_for_what_the_last_one_wrote(layers, rng):
    def formula(g, x, w, narrow, wide):
        for _ in range(3):
            # The next product's weights, which a reshape makes 32 columns with a K of 512.
            computed = g.matmul(narrow, w.T).reshape(32, 512)
            bias = g.matmul(x[:1], w[:32, :512].T)
            x = g.matmul(g.relu(g.matmul(x, computed.T) + bias), wide.T)
        return {"y": x}

    inputs = {
        "x": normal(rng, np.float16, 4, 512),
        "w": weights(rng, np.float16, 1024, 1024),
        "narrow": weights(rng, np.float16, 16, 1024),
        "wide": weights(rng, np.float16, 512, 32),
    }
    layers.check(formula, [SKINNY] * 12, **inputs)

    plan = compile_formula(layers.client, formula, inputs).bind(inputs)
    first = plan()["y"]
    for _ in range(5):
        assert_same_bits(plan()["y"], first)
