"""FP8 times FP8 with scales for rows and columns, or for blocks."""

import numpy as np
import pytest

import kernelwire as kw
from reference import matmul as reference
from reference.accuracy import assert_accurate
from reference.quantization import saturate
from support.one_call import BFLOAT16, E4M3, E8M0, assert_same_bits, both_layouts

K, N = 384, 256  # Three blocks along K, which cuBLASLt pads to four.
# The last dimension of a's scales, and the shape of b's.
SCALINGS = {
    "rows and columns": (1, (1, N)),
    "rows and a tensor": (1, (1,)),
    "runs and squares": (K // 128, (K // 128, N // 128)),
    "runs and runs": (K // 128, (K // 128, N)),
    "runs and columns": (K // 128, (N,)),
    "rows and squares": (1, (K // 128, N // 128)),
}


def signs(rng, shape):
    """Their sums are exact even in the few bits that FP8 tensor cores keep."""
    return rng.integers(-1, 2, shape).astype(E4M3)


def powers_of_two(rng, shape, dtype=np.float32):
    return np.exp2(rng.integers(-2, 3, shape)).astype(dtype)


def product(a, b, a_scale=None, b_scale=None):
    return reference.matmul(reference.scaled(a, a_scale), reference.scaled(b, b_scale))


def assert_exact(actual, expected, label):
    __tracebackhide__ = True
    assert_same_bits(actual + actual.dtype.type(0), (expected + 0).astype(actual.dtype), label)


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("dtype", [BFLOAT16, np.float32])
def test_every_scale_meets_its_own_elements_at_any_number_of_rows(client, rng, scaling, dtype):
    a_blocks, b_shape = SCALINGS[scaling]
    weights = {"b": signs(rng, (N, K)).T, "b_scale": powers_of_two(rng, b_shape)}
    g = kw.Graph(dtype)
    rows = g.dim("rows", 1024)
    a, a_scale = g.input("a", [rows, K], E4M3), g.input("a_scale", [rows, a_blocks], np.float32)
    b, b_scale = (g.input_like(name, value) for name, value in weights.items())
    g.output("c", g.matmul(a, b, a_scale=a_scale, b_scale=b_scale))
    plan = client.compile(g)
    for m in (1, 3, 12, 64, 131, 511, 517, 1024):
        inputs = {"a": signs(rng, (m, K)), "a_scale": powers_of_two(rng, (m, a_blocks)), **weights}
        assert_exact(plan(inputs)["c"], product(**inputs), f"{m} rows\n{plan.explain(rows=m)}")


@pytest.mark.parametrize("scaling", ["rows and columns", "runs and squares", "runs and runs"])
@pytest.mark.parametrize("scale_type", [np.float32, BFLOAT16, E8M0])
def test_layouts_and_types_of_scales(client, rng, scaling, scale_type):
    a_blocks, b_shape = SCALINGS[scaling]
    k, blocks = (K, 1) if a_blocks == 1 else (512, 4)  # So that a table can be read in place.
    operands = (
        signs(rng, (16, k)),
        signs(rng, (k, N)),
        powers_of_two(rng, (16, blocks), scale_type),
        powers_of_two(rng, (blocks, b_shape[1]), scale_type),
    )
    for a, b, a_scale, b_scale in zip(*map(both_layouts, operands), strict=True):
        c = client.matmul(a, b, a_scale=a_scale, b_scale=b_scale, dtype=np.float16)
        assert_exact(c, product(*operands), a.strides)


@pytest.mark.parametrize(
    ("a_shape", "n", "a_scale", "b_scale"),
    [
        ((2, 5, 256), 48, (2, 5, 2), (2, 48)),  # A batch, and columns that end within a square.
        ((2, 5, 256), 144, (2, 5, 1), (2, 1)),
        ((2, 5, 256), 48, (2, 1, 2), (2, 3)),  # Scales that do not fold into rows.
        ((256, 512), 256, (2, 4), (2, 1)),  # Squares of a, and larger blocks of b.
        ((7, 256), 32, None, (2, 32)),
        ((7, 256), 32, (7, 2), None),
        ((7, 48), 16, None, (16,)),
    ],
)
def test_batches_larger_blocks_and_missing_scales(client, rng, a_shape, n, a_scale, b_scale):
    a, b = signs(rng, a_shape), signs(rng, (n, a_shape[-1])).T
    shapes = {"a_scale": a_scale, "b_scale": b_scale}
    scales = {name: powers_of_two(rng, shape) for name, shape in shapes.items() if shape}
    c = client.matmul(a, b, **scales)
    assert_exact(c, product(a, b, **scales), client.explain_matmul(a, b, **scales))


@pytest.mark.parametrize("scaling", ["rows and columns", "runs and squares"])
@pytest.mark.parametrize("activation", [None, "relu", "swish"])
@pytest.mark.parametrize("dtype", [BFLOAT16, np.float16])
def test_epilogues_keep_the_accuracy_rule(client, rng, scaling, activation, dtype):
    a_blocks, b_shape = SCALINGS[scaling]
    a, b = (saturate(rng.standard_normal((rows, K)) * 100, E4M3) for rows in (37, N))
    a_scale, b_scale = (
        rng.uniform(1e-3, 4e-3, shape).astype(np.float32) for shape in [(37, a_blocks), b_shape]
    )
    bias = rng.standard_normal(N).astype(dtype)
    c = client.matmul(a, b.T, bias, activation, a_scale=a_scale, b_scale=b_scale, dtype=dtype)
    terms = reference.scaled(a, a_scale), reference.scaled(b.T, b_scale), bias, activation
    assert_accurate(c, reference.matmul(*terms), reference.matmul(*terms, rounding=dtype))
