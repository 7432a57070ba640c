"""A residual in the general kernels: cuBLASLt's beta, and the packed kernel's epilogue."""

import numpy as np
import pytest

import kernelwire as kw
from support.linear_layers import ACTIVATIONS, HALVES, normal, quantized, weights
from support.one_call import BFLOAT16

PACKED, BLAS, POINTWISE = "packed_matmul", "cublaslt", "pointwise"


def dense(rng, dtype, x_shape, columns):
    """The weights are [K, N] and not bound, which keeps them from Hopper's kernels."""
    return {
        "x": normal(rng, dtype, *x_shape),
        "w": weights(rng, dtype, columns, x_shape[-1]).T.copy(),
        "bias": normal(rng, dtype, columns),
        "residual": normal(rng, dtype, *x_shape[:-1], columns),
    }


def without_bias(g, x, w, residual):
    return {"y": residual + g.matmul(x, w)}


def linear(g, x, w, bias, residual):
    return {"y": g.matmul(x, w) + bias + residual}


@pytest.mark.parametrize("dtype", [*HALVES, np.float32])
@pytest.mark.parametrize(
    ("x_shape", "columns"), [((1, 77), 45), ((3, 50, 264), 136), ((20, 8200), 64), ((700, 64), 520)]
)
def test_cublaslt_adds_it(layers, rng, dtype, x_shape, columns):
    inputs = dense(rng, dtype, x_shape, columns)
    if columns % 8:
        del inputs["bias"]
        layers.check(without_bias, [BLAS], **inputs)
    else:
        layers.check_fusion(linear, [BLAS], **inputs)


def test_each_product_of_a_batch_has_its_own(layers, rng):
    x, w, residual = (normal(rng, BFLOAT16, 5, *shape) for shape in [(9, 40), (40, 24), (9, 24)])
    layers.check(without_bias, [BLAS], x=x, w=w, residual=residual)


def test_one_that_starts_anywhere(layers, rng):
    def formula(g, x, w, residual):
        return {"y": g.matmul(x, w) + residual[1:].reshape(40, 64)}

    x, w = normal(rng, BFLOAT16, 40, 128), normal(rng, BFLOAT16, 128, 64)
    layers.check(formula, [BLAS], x=x, w=w, residual=normal(rng, BFLOAT16, 40 * 64 + 1))


@pytest.mark.parametrize("shape", [(20, 1), (64, 20)], ids=["broadcast", "transposed"])
def test_one_that_lies_otherwise_is_added_apart(layers, rng, shape):
    def formula(g, x, w, residual):
        return {"y": g.matmul(x, w) + (residual if shape[1] == 1 else residual.T)}

    x, w = normal(rng, BFLOAT16, 20, 128), normal(rng, BFLOAT16, 128, 64)
    layers.check(formula, [BLAS, POINTWISE], x=x, w=w, residual=normal(rng, BFLOAT16, *shape))


@pytest.mark.parametrize(("rows", "kernel"), [((27,), BLAS), ((9, 3), BLAS), ((27,), PACKED)])
def test_one_whose_rows_are_split_otherwise_is_added_apart(layers, rng, rows, kernel):
    def formula(g, x, w, residual):
        return {"y": g.matmul(x, w).reshape(3, 9, 64) + residual}

    x, w = normal(rng, BFLOAT16, *rows, 128), normal(rng, BFLOAT16, 128, 64)
    w = w.astype(np.int8) if kernel == PACKED else w
    layers.check(formula, [kernel, POINTWISE], x=x, w=w, residual=normal(rng, BFLOAT16, 3, 9, 64))


def test_it_comes_after_the_activation(layers, rng):
    def formula(g, x, w, bias, residual):
        return {"y": g.relu(g.matmul(x, w) + bias) + residual}

    layers.check(formula, [BLAS, POINTWISE], **dense(rng, BFLOAT16, (20, 128), 64))


def test_an_empty_sum_leaves_it(client, rng):
    g = kw.Graph(np.float32)
    k = g.dim("k", 40)
    g.output("y", g.input("x", [3, k]) @ g.input("w", [k, 8]) + g.input("residual", [3, 8]))
    x, w, residual = (normal(rng, np.float32, *shape) for shape in [(3, 0), (0, 8), (3, 8)])
    np.testing.assert_array_equal(client.compile(g)(x=x, w=w, residual=residual)["y"], residual)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(
    ("dtype", "kind", "rows", "columns", "k"),
    [
        pytest.param(BFLOAT16, "int4_zero_points", 19, 160, 768, marks=pytest.mark.sanitize),
        (np.float16, "int8", 3, 4128, 64),
        (BFLOAT16, "e4m3", 5, 1024, 8192),
    ],
    ids=["in_a_cluster", "unsplit", "in_a_second_pass"],
)
def test_the_packed_kernel_adds_it(layers, rng, activation, dtype, kind, rows, columns, k):
    def formula(g, x, w, bias, residual, scale, zero=None):
        h = g.matmul(x, w, b_scale=scale, b_zero_point=zero) + bias
        return {"y": ACTIVATIONS[activation](g, h) + residual}

    inputs = quantized(rng, kind, normal(rng, dtype, rows, k), columns, (k // 64, columns))
    inputs["w"] = inputs["w"].T.copy()
    others = {"bias": normal(rng, dtype, columns), "residual": normal(rng, dtype, rows, columns)}
    layers.check_fusion(formula, [PACKED], **inputs, **others)
