"""Prologue and epilogue fusion: norms, gates and residuals around a matmul of few rows."""

import numpy as np
import pytest

from reference.quantization import saturate
from support.linear_layers import (
    ACTIVATIONS,
    HALVES,
    NORM,
    SKINNY,
    compile_formula,
    normal,
    weights,
)
from support.one_call import BFLOAT16, E2M1, E4M3, INT4, random_codes

K, COLUMNS = 264, 45
NORMS = {
    "rms": lambda g, x, scale, bias: g.rms_norm(x, scale, epsilon=0.01),
    "rms_without_scale": lambda g, x, scale, bias: g.rms_norm(x),
    "layer": lambda g, x, scale, bias: g.layer_norm(x, scale, bias),
    "layer_without_scale": lambda g, x, scale, bias: g.layer_norm(x, None, bias),
}


def operands(rng, rows, columns=COLUMNS, dtype=BFLOAT16, k=K):
    return {"x": normal(rng, dtype, rows, k), "w": weights(rng, dtype, columns, k)}


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize(
    ("dtype", "rows", "k", "kernels"),
    [
        pytest.param(BFLOAT16, 1, 4104, [SKINNY], marks=pytest.mark.sanitize),
        (np.float16, 1, 8, [SKINNY]),
        (np.float16, 1, 16384, [SKINNY]),
        (BFLOAT16, 1, 16392, [NORM, SKINNY]),
        pytest.param(np.float16, 3, 8, [NORM, SKINNY], marks=pytest.mark.sanitize),
        pytest.param(BFLOAT16, 16, 16392, [NORM, SKINNY], marks=pytest.mark.sanitize),
    ],
)
def test_a_norm_before(layers, rng, norm, dtype, rows, k, kernels):
    def formula(g, x, w, affine):
        return {"y": g.matmul(NORMS[norm](g, x, affine[0], affine[1]), w.T)}

    inputs = operands(rng, rows, dtype=dtype, k=k)
    inputs["x"] = (inputs["x"] * 3 + 2).astype(dtype)
    layers.check_fusion(formula, kernels, **inputs, affine=normal(rng, dtype, 2, k))


@pytest.mark.parametrize("w_type", [E4M3, INT4, E2M1])
def test_a_norm_before_a_reshape_and_quantized_weights(layers, rng, w_type):
    def formula(g, x, w, scale):
        return {"y": g.matmul(g.rms_norm(x[..., 8:]).reshape(1, 2176), w.T, b_scale=scale)}

    x, w = (
        normal(rng, BFLOAT16, 1, 1, 2184),
        saturate(3 * rng.standard_normal((COLUMNS, 2176)), w_type),
    )
    layers.check_fusion(formula, [SKINNY], x=x, w=w, scale=normal(rng, BFLOAT16, 17, COLUMNS))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_bias_an_activation_and_a_residual(layers, rng, dtype, activation):
    def formula(g, x, w, bias, residual):
        return {"y": residual + ACTIVATIONS[activation](g, g.matmul(x, w.T) + bias)}

    others = {"bias": normal(rng, dtype, COLUMNS), "residual": normal(rng, dtype, 10, COLUMNS)}
    layers.check_fusion(formula, [SKINNY], **operands(rng, 10, dtype=dtype), **others)


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize("residual_type", [BFLOAT16, np.float32])
def test_a_residual_that_the_graph_computes(layers, rng, rows, residual_type):
    def formula(g, x, w):
        first = g.matmul(x, w.T, dtype=residual_type)
        return {"first": first, "y": g.matmul(x, w[1:].T) + first[:, :-1]}

    layers.check_fusion(formula, [SKINNY, SKINNY], **operands(rng, rows))


@pytest.mark.parametrize("activation", [None, "sigmoid_spelled_out", *ACTIVATIONS])
@pytest.mark.parametrize(("rows", "gate_first"), [(1, True), (13, False)])
def test_a_gate_on_the_halves_of_one_product(layers, rng, activation, rows, gate_first):
    activate = {
        **ACTIVATIONS,
        None: lambda g, x: x,
        "sigmoid_spelled_out": lambda g, x: x * g.sigmoid(x),
    }[activation]

    def formula(g, x, w, bias):
        h = g.matmul(x, w.T) + bias
        left, right = h[:, :COLUMNS], h[:, COLUMNS:]
        return {"y": activate(g, left) * right if gate_first else left * activate(g, right)}

    bias = normal(rng, BFLOAT16, 2 * COLUMNS)
    layers.check_fusion(formula, [SKINNY], **operands(rng, rows, 2 * COLUMNS), bias=bias)


@pytest.mark.sanitize
@pytest.mark.parametrize("columns", [32, 2113])
def test_a_gate_of_two_matmuls_takes_their_norm_and_a_residual(layers, rng, columns):
    def formula(g, x, w, up, residual):
        h = g.rms_norm(x)
        return {"y": g.matmul(h, up.T) * g.swish(g.matmul(h, w.T)) + residual}

    others = {
        "up": weights(rng, BFLOAT16, columns, K),
        "residual": normal(rng, BFLOAT16, 1, columns),
    }
    layers.check_fusion(formula, [SKINNY], **operands(rng, 1, columns), **others)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("scale_shape", [(1,), (92,), (8, 92)], ids=str)
def test_a_gate_on_quantized_weights(layers, rng, order, scale_shape):
    def formula(g, x, w, scale, zero):
        h = g.matmul(x, w.T, b_scale=scale, b_zero_point=zero)
        return {"y": g.gelu_tanh(h[:, :46]) * h[:, 46:]}

    layers.check_fusion(
        formula,
        [SKINNY],
        x=normal(rng, np.float16, 1, 1024),
        w=random_codes(rng, (92, 1024), INT4),
        scale=rng.uniform(0.002, 0.01, scale_shape).astype(np.float16, order=order),
        zero=np.asarray(random_codes(rng, scale_shape, INT4), order=order),
    )


def normed_is_an_output(g, x, w):
    h = g.rms_norm(x)
    return {"h": h, "y": g.matmul(h, w.T)}


def normed_is_the_residual(g, x, w):
    h = g.layer_norm(x)
    return {"y": g.matmul(h, w.T) + h}


def normed_is_the_weights_too(g, x, w):
    h = g.rms_norm(x)
    return {"y": g.matmul(h, g.broadcast(h, (40, K)).T)}


@pytest.mark.parametrize(
    "formula", [normed_is_an_output, normed_is_the_residual, normed_is_the_weights_too]
)
def test_a_norm_that_others_need_stays_apart(layers, rng, formula):
    layers.check_fusion(formula, [NORM, SKINNY], **operands(rng, 1, K))


def product_is_an_output(g, x, w):
    h = g.matmul(x, w.T)
    return {"h": h, "y": h + x}


def product_is_its_own_residual(g, x, w):
    h = g.matmul(x, w.T)
    return {"y": g.swish(h) + h}


def gate_has_another_reader(g, x, w):
    h = g.matmul(x, w.T)
    return {"y": g.swish(h[:, :64]) * h[:, 64:128], "z": g.relu(h[:, 128:])}


def gate_is_interleaved(g, x, w):
    h = g.matmul(x, w.T)
    return {"y": g.swish(h[:, ::2]) * h[:, 1::2]}


def gate_is_across_rows(g, x, w):
    h = g.matmul(x, w.T)
    return {"y": g.swish(h[:2]) * h[2:]}


def gate_has_no_epilogue(g, x, w):
    h = g.matmul(x, w.T)
    return {"y": g.sigmoid(h[:, :64]) * h[:, 64:128]}


def factors_have_different_rows(g, x, w):
    return {"y": g.swish(g.matmul(x[:2], w.T)) * g.matmul(x[2:], w.T)}


@pytest.mark.parametrize(
    ("formula", "kernels"),
    [
        (product_is_an_output, [SKINNY, "pointwise"]),
        (product_is_its_own_residual, [SKINNY, "pointwise"]),
        (gate_has_another_reader, [SKINNY, "pointwise", "pointwise"]),
        (gate_is_interleaved, [SKINNY, "pointwise"]),
        (gate_is_across_rows, [SKINNY, "pointwise"]),
        (gate_has_no_epilogue, [SKINNY, "pointwise"]),
        (factors_have_different_rows, [SKINNY, SKINNY, "pointwise"]),
    ],
)
def test_what_only_looks_like_a_prologue_or_epilogue_stays_apart(layers, rng, formula, kernels):
    layers.check_fusion(formula, kernels, **operands(rng, 4, K))


def test_a_cast_before_a_residual_still_rounds(layers):
    def formula(g, x, w, residual):
        return {"y": g.matmul(x, w.T).astype(BFLOAT16) + residual}

    # The sum is 257, which is 256 in bfloat16.
    x = np.zeros((2, 8), np.float16)
    x[:, :2] = 256, 1
    inputs = {
        "x": x,
        "w": np.ones((32, 8), np.float16),
        "residual": np.full((2, 32), -256, BFLOAT16),
    }
    y = compile_formula(layers.client, formula, inputs)(inputs)["y"]
    np.testing.assert_array_equal(y.astype(np.float32), 0)
