"""Matmuls with few results of a long K, such as a router's."""

import numpy as np
import pytest

from support.linear_layers import HALVES, NARROW, normal, product, weights
from support.one_call import BFLOAT16


def normalized_product(g, x, scale, w, bias):
    return {"y": g.matmul(g.rms_norm(x, scale, epsilon=0.1), w.T) + bias}


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    ("rows", "columns", "k"), [(1, 8, 1024), (17, 33, 3080), (64, 128, 2048), (300, 1, 6144)]
)
def test_any_shape(layers, rng, dtype, rows, columns, k):
    x, w = normal(rng, dtype, rows, k), weights(rng, dtype, columns, k)
    layers.check(product, [NARROW], x=x, w=w)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(("rows", "columns", "k"), [(2, 40, 1032), (43, 24, 4104)])
def test_a_norm_and_a_bias(layers, rng, dtype, rows, columns, k):
    layers.check_fusion(
        normalized_product,
        [NARROW],
        x=normal(rng, dtype, rows, k) * rng.uniform(0.1, 4, (rows, 1)).astype(dtype),
        scale=normal(rng, dtype, k),
        w=weights(rng, dtype, columns, k),
        bias=normal(rng, dtype, columns),
    )


def test_results_in_float32(layers, rng):
    def logits(g, x, w):
        return {"y": g.matmul(x, w.T, dtype=np.float32)}

    x, w = normal(rng, BFLOAT16, 20, 1024), weights(rng, BFLOAT16, 32, 1024)
    layers.check(logits, [NARROW], x=x, w=w)
