"""Gates, activations and residuals after matmuls of more than 16 rows."""

import numpy as np
import pytest

import kernelwire as kw
from reference.accuracy import assert_accurate
from reference.layers import ArrayOps, widen
from support.linear_layers import ACTIVATIONS, HALVES, NORM, TILED, normal, swiglu, weights
from support.one_call import BFLOAT16


@pytest.mark.parametrize(
    ("dtype", "rows", "columns", "k"),
    [
        pytest.param(BFLOAT16, 129, 8328, 72, marks=pytest.mark.sanitize),
        pytest.param(np.float16, 28161, 8, 8, marks=pytest.mark.sanitize),
        (np.float16, 1281, 1288, 520),
        pytest.param(np.float16, 200, 48, 64, marks=pytest.mark.sanitize),
        pytest.param(BFLOAT16, 1400, 1032, 72, marks=pytest.mark.sanitize),
        (np.float16, 2400, 776, 40),
        pytest.param(BFLOAT16, 256, 8448, 64, marks=pytest.mark.gpu),
        pytest.param(BFLOAT16, 2687, 2040, 1096, marks=pytest.mark.gpu),
    ],
)
def test_a_gate_at_the_edges_of_tiles(layers, rng, dtype, rows, columns, k):
    x, w = normal(rng, dtype, rows, k), weights(rng, dtype, 2 * columns, k)
    layers.check(swiglu, [TILED], x=x, w=w)


@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
def test_a_gate_of_two_matmuls_with_biases_and_a_residual(layers, rng, activation):
    def formula(g, x, gate, up, biases, residual):
        h = g.matmul(x, gate.T) + biases[1:137]
        h = ACTIVATIONS[activation](g, h) if activation else h
        return {"y": h * (g.matmul(x, up.T) + biases[137:]) + residual[..., 8:]}

    dtype, batch, k = np.float16, (2, 4200), 40
    layers.check_fusion(
        formula,
        [TILED],
        x=normal(rng, dtype, *batch, k),
        gate=weights(rng, dtype, 136, k),
        up=weights(rng, dtype, 136, k),
        biases=normal(rng, dtype, 273),
        residual=normal(rng, dtype, *batch, 144),
    )


@pytest.mark.parametrize(
    ("dtype", "activation", "has_residual"),
    [
        pytest.param(BFLOAT16, "swish", False, marks=pytest.mark.sanitize),
        pytest.param(np.float16, "clamp", True, marks=pytest.mark.sanitize),
        pytest.param(np.float16, "swish", False, marks=pytest.mark.gpu),
        pytest.param(BFLOAT16, "clamp", True, marks=pytest.mark.gpu),
    ],
)
def test_clamp_and_swish_need_no_second_pass(layers, rng, dtype, activation, has_residual):
    def formula(g, x, w, bias, residual=None):
        y = ACTIVATIONS[activation](g, g.matmul(x[:, 8:144], w[:, :136].T) + bias)
        return {"y": y + residual if has_residual else y}

    rows, columns = 8330, 264
    x, w = normal(rng, dtype, rows, 152), weights(rng, dtype, columns, 144)
    x[:, 144:], w[:, 136:] = np.nan, np.nan
    optional = {"residual": normal(rng, dtype, rows, columns)} if has_residual else {}
    layers.check_fusion(formula, [TILED], x=x, w=w, bias=normal(rng, dtype, columns), **optional)


# tests/kernels/matmul/tiled_shapes_test.cc has the tiles that each gets.
@pytest.mark.parametrize(
    ("dtype", "rows", "columns", "k"),
    [
        pytest.param(BFLOAT16, 17, 8, 8, marks=pytest.mark.sanitize),
        pytest.param(np.float16, 65, 72, 520, marks=pytest.mark.sanitize),
        pytest.param(BFLOAT16, 705, 776, 328, marks=pytest.mark.sanitize),
        pytest.param(np.float16, 1400, 2056, 72, marks=pytest.mark.sanitize),
        pytest.param(BFLOAT16, 2400, 1544, 24, marks=pytest.mark.sanitize),
        pytest.param(np.float16, 2400, 1544, 456, marks=pytest.mark.gpu),
        (BFLOAT16, 8400, 264, 24),
    ],
)
def test_the_exact_gelu_and_a_residual_in_tiles_of_each_shape(layers, rng, dtype, rows, columns, k):
    def formula(g, x, w, bias, residual):
        return {"y": residual + g.gelu(g.matmul(x, w.T) + bias)}

    x, w = normal(rng, dtype, rows, k), weights(rng, dtype, columns, k)
    others = {"bias": normal(rng, dtype, columns), "residual": normal(rng, dtype, rows, columns)}
    layers.check_fusion(formula, [TILED], x=x, w=w, **others)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(("rows", "width"), [(20, 256), (390, 384), (70, 520), (33, 1032)])
def test_an_encoder_s_layers_follow_each_other(layers, rng, dtype, rows, width):
    def formula(g, x, w, affine):
        for layer in range(2):
            h = g.gelu(g.matmul(x, w[layer, 0].T) + affine[2])
            x = g.layer_norm(x + g.matmul(h, w[layer, 1].T), affine[0], affine[1])
        return {"y": x}

    w = weights(rng, dtype, 4 * width, width).reshape(2, 2, width, width)
    inputs = {"x": normal(rng, dtype, rows, width), "affine": normal(rng, dtype, 3, width)}
    layers.check_fusion(
        formula, 2 * [TILED, TILED if width <= 1024 else "cublaslt", NORM], w=w, **inputs
    )


@pytest.mark.sanitize
def test_weights_that_the_kernel_before_writes_are_not_fetched_early(layers, rng):
    def formula(g, x, w, other):
        made = g.matmul(other, w.T)
        return {"y": g.gelu(g.matmul(x, made.T) + made[0])}

    x, other = normal(rng, np.float16, 40, 256), weights(rng, np.float16, 256, 512)
    layers.check(
        formula, [TILED, TILED], x=x, w=normal(rng, np.float16, 256, 512) / 16, other=other
    )


@pytest.mark.parametrize("rows", [17, 200])
@pytest.mark.parametrize("first", [0, 1])
def test_a_bias_that_the_graph_computes_reaches_every_row(layers, rng, rows, first):
    def formula(g, x, w, halves):
        return {"y": g.matmul(x, w.T) + (halves[0] + halves[1])[first : first + 256]}

    x, w = normal(rng, np.float16, rows, 72), weights(rng, np.float16, 256, 72)
    halves = normal(rng, np.float16, 2, 264)
    layers.check_fusion(formula, ["pointwise", TILED], x=x, w=w, halves=halves)


def test_each_call_of_one_plan_gets_tiles_for_its_own_rows(client, rng):
    def formula(g, x, w, residual):
        return residual + g.matmul(x, w.T)

    g = kw.Graph(np.float16, compute=np.float32)
    w = weights(rng, np.float16, 1544, 24)
    sizes = g.dim("batch", 64), g.dim("seq", 64)
    x, residual = g.input("x", [*sizes, 24]), g.input("residual", [*sizes, 1544])
    g.output("y", formula(g, x, g.input_like("w", w), residual))
    plan = client.compile(g)
    for sizes in [(3, 5), (0, 9), (17, 17), (20, 20), (33, 33), (40, 55), (40, 60)]:
        inputs = {"x": normal(rng, np.float16, *sizes, 24), "w": w}
        inputs["residual"] = normal(rng, np.float16, *sizes, 1544)
        exact = formula(ArrayOps(), **{name: widen(array) for name, array in inputs.items()})
        baseline = formula(ArrayOps(), **inputs)
        assert_accurate(plan(inputs)["y"], exact, baseline, sum_length=24, label=str(sizes))


@pytest.mark.parametrize("dtype", HALVES)
def test_a_long_k_of_too_few_tiles_stays_with_cublaslt(layers, rng, dtype):
    x, w = normal(rng, dtype, 200, 2056), weights(rng, dtype, 96, 2056)
    layers.check_fusion(swiglu, ["cublaslt", "pointwise"], x=x, w=w)
