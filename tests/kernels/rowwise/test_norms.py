"""LayerNorm, RMSNorm and softmax."""

import math

import numpy as np
import pytest

import kernelwire as kw
from reference import rowwise as reference
from reference.accuracy import assert_accurate
from support.one_call import BFLOAT16, E2M1, WIDE_FLOATS, assert_same_bits, call

# From part of a warp to more than a block, with rows that are aligned and rows that are not.
SHAPES = [(3, 1), (5, 7), (2, 3, 256), (3, 769), (2, 4096), (2, 9001), (1100, 264), (66_000, 2)]
# On a GPU: rows of heads that give a thread several vectors, and a row too long for registers.
SHAPES += [(260, 32, 128), (2, 16_392)]
# Rows that are vectors between ragged ends, and rows too long for a whole cluster's registers.
SHAPES += [(5400, 197), (3, 50_257), (1, 140_000)]
# Many rows that fill each thread's 24 elements, or leave some of its 32 empty.
SHAPES += [(2800, 384), (160, 6664)]
# Short rows with and without vectors of float32, and many rows that each take a cluster.
SHAPES += [(300, 12), (90, 77), (130, 16_392)]
# Rows that pass through shared memory: many short ones without vectors, and many long ones.
SHAPES += [(13_701, 77), (50_001, 21), (129, 36_001)]
OTHER_AXES = [((70, 3, 9), 0), ((2, 300, 5), 1), ((600, 40), 0), ((3, 5, 136), 1), ((9000, 8), 0)]


def normal(rng, shape, dtype):
    return (rng.standard_normal(shape) * 2 + 0.5).astype(dtype)


def check_norms(client, x, scale, bias, *, strides=None, **attributes):
    __tracebackhide__ = True
    arrays = [v.numpy() if isinstance(v, kw.ResidentTensor) else v for v in (x, scale, bias)]
    length = math.prod(x.shape[attributes.get("axis", -1) :])
    for op, count in (("layer_norm", 3), ("rms_norm", 2)):
        result = call(
            client,
            lambda g, *tensors, op=op: getattr(g, op)(*tensors, **attributes),
            *(x, scale, bias)[:count],
            dtype=x.dtype,
            strides=strides,
        )
        expected, _, _ = reference.layer_norm(*arrays[:count], centered=count == 3, **attributes)
        label = f"{op}, {x.strides}, {attributes}, {result}"
        assert_accurate(result.y, expected, sum_length=length + 8, label=label)


@pytest.mark.parametrize("dtype", WIDE_FLOATS)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_norms(client, rng, dtype, shape):
    scale, bias = normal(rng, (2, shape[-1]), dtype)
    # Two nearly equal numbers have a variance that no rounding of their mean gets right.
    check_norms(
        client, normal(rng, shape, dtype), scale, bias, epsilon=1.0 if shape[-1] == 2 else 1e-5
    )


@pytest.mark.parametrize("axis", [0, 1, -2, -1])
def test_norms_over_any_axes_with_any_strides(client, rng, axis):
    x = normal(rng, (3, 4, 6, 16), np.float32)
    gaps = client.upload(normal(rng, (3, 4, 7, 35), np.float32))[:, :, 1:, 1:33:2]
    full, last, rows = (normal(rng, s, np.float16) for s in [x.shape[axis:], 16, (3, 1, 6, 1)])
    check_norms(client, x, None, None, axis=axis, epsilon=0.25)
    check_norms(client, x, last, rows, axis=axis)
    check_norms(client, np.asfortranarray(x), full, last, axis=axis)
    check_norms(client, gaps, rows, None, axis=axis, strides=(1, 3, 12 * 16, 12))


@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16, np.float64])
def test_layer_norm_gives_its_statistics(client, rng, dtype):
    x = normal(rng, (5, 3, 40), dtype)
    g = kw.Graph(dtype)
    names = ("y", "mean", "inv_std")
    results = g.layer_norm_with_stats(g.input_like("x", x), axis=1)
    for name, tensor in zip(names, results, strict=True):
        g.output(name, tensor)
    outputs = client.compile(g)(x=x)
    for name, expected in zip(names, reference.layer_norm(x, axis=1), strict=True):
        assert_accurate(outputs[name], expected, sum_length=120, label=name)


@pytest.mark.sanitize
def test_rows_in_shared_memory_need_no_aligned_ends(client, rng):
    for rows, length in [(13_702, 77), (128, 36_001)]:
        x = normal(rng, (rows, length), BFLOAT16)
        y = call(client, lambda g, x: g.reduce("max", x[1:], 1), x).y
        np.testing.assert_array_equal(y, x[1:].max(1))
        y = call(client, lambda g, x: g.softmax(x), x).y
        assert_accurate(y, reference.softmax(x, -1), sum_length=length + 8)


def test_many_short_rows_take_weights_that_broadcast(client, rng):
    x = normal(rng, (13_701, 77), BFLOAT16)
    check_norms(client, x, normal(rng, (1,), BFLOAT16), normal(rng, (len(x), 1), BFLOAT16))


def test_a_large_mean_does_not_swamp_the_variance(client):
    x = np.tile(np.float32([10_001, 9_999]), (2, 256))
    result = call(client, lambda g, x: g.layer_norm(x), x)
    assert_accurate(result.y, reference.layer_norm(x)[0], sum_length=512)


@pytest.mark.parametrize("shape", [(3, 1000), (40, 768), (40, 1000), (40, 384)], ids=str)
def test_a_constant_row_becomes_zeros_however_small_epsilon_is(client, shape):
    x = np.broadcast_to(np.arange(5, 5 + shape[0], dtype=np.float16)[:, None], shape).copy()
    result = call(client, lambda g, x: g.layer_norm(x, epsilon=1e-12), x, dtype=x.dtype)
    np.testing.assert_array_equal(result.y, 0, err_msg=str(result))


def test_a_norm_can_write_a_type_narrower_than_a_byte(client, rng):
    x = normal(rng, (5, 7), np.float32)
    result = call(client, lambda g, x: g.layer_norm(x, dtype=E2M1), x)
    assert_same_bits(result.y, reference.layer_norm(x)[0].astype(E2M1))


def test_one_plan_normalizes_any_sizes(client, rng):
    g = kw.Graph(np.float16)
    g.output(
        "y",
        g.softmax(
            g.rms_norm(g.input("x", [g.dim("m", 9), g.dim("n", 600)]), dtype=np.float32),
            dtype=np.float16,
        ),
    )
    plan = client.compile(g)
    for shape in [(9, 600), (5, 513), (1, 3)]:
        x = normal(rng, shape, np.float16)
        expected = reference.softmax(reference.layer_norm(x, centered=False)[0])
        assert_accurate(plan(x=x)["y"], expected, label=shape)
    assert plan(x=np.zeros((3, 0), np.float16))["y"].shape == (3, 0)


@pytest.mark.parametrize("dtype", WIDE_FLOATS)
@pytest.mark.parametrize(
    ("shape", "axis"),
    [*((s, -1) for s in SHAPES), *OTHER_AXES],
    ids=str,
)
def test_softmax(client, rng, dtype, shape, axis):
    x = normal(rng, shape, dtype)
    result = call(client, lambda g, x: g.softmax(x, axis=axis), x, dtype=dtype)
    assert_accurate(result.y, reference.softmax(x, axis), sum_length=shape[axis] + 8, label=result)


def logarithms(g, x, axis, dtype):
    """The log-softmax and the log-sum-exp, as exporters spell them."""
    for ends_in_sum in (False, True):
        wide = x if dtype == np.float32 else g.cast(x, np.float32)
        largest = g.reduce("max", wide, axis, keep_dims=True)
        shifted = wide - largest
        log_total = g.log(g.reduce("sum", g.exp(shifted), axis, keep_dims=True))
        mode, other = ("add", largest) if ends_in_sum else ("sub", shifted)
        yield g.pointwise(mode, other, log_total, dtype=dtype)


def run_logarithms(client, x, axis):
    g = kw.Graph(x.dtype)
    results = logarithms(g, g.input_like("x", x), axis, x.dtype)
    for name, tensor in zip(("log_softmax", "lse"), results, strict=True):
        g.output(name, tensor)
    plan = client.compile(g)
    assert plan.explain().kernels == ["softmax", "softmax"]
    return plan(x=x)


@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16])
@pytest.mark.parametrize(
    ("shape", "axis"), [((5, 7), 1), ((9, 1000), 1), ((2, 50_257), 1), *OTHER_AXES], ids=str
)
def test_log_softmax_and_log_sum_exp_are_one_kernel_each(client, rng, dtype, shape, axis):
    x = normal(rng, shape, dtype)
    outputs = run_logarithms(client, x, axis)
    lse = np.logaddexp.reduce(x.astype(np.float64), axis, keepdims=True)
    assert_accurate(outputs["lse"], lse, sum_length=shape[axis] + 8)
    assert_accurate(outputs["log_softmax"], x.astype(np.float64) - lse, sum_length=shape[axis] + 8)


def test_a_log_sum_exp_may_have_the_row_stride_of_x(client, rng):
    x = normal(rng, (70_001, 15), np.float32)

    def formula(g, x):
        return list(logarithms(g, x, 1, np.float32))[-1]

    lse = np.logaddexp.reduce(x.astype(np.float64), 1, keepdims=True)
    assert_accurate(call(client, formula, x, strides=[15, 1]).y, lse, sum_length=23)


def test_fused_logarithms_of_extreme_rows_are_what_their_formulas_give(client):
    inf, nan = np.inf, np.nan
    outputs = run_logarithms(client, np.float32([[-1e4, 0], [-inf, 3], [-inf, -inf], [inf, 0]]), 1)
    np.testing.assert_array_equal(outputs["lse"], [[0], [3], [nan], [nan]])
    expected = [[-1e4, 0], [-inf, 0], [nan, nan], [nan, nan]]
    np.testing.assert_array_equal(outputs["log_softmax"], expected)


@pytest.mark.parametrize("length", [600, 20_000])
def test_softmax_of_rows_that_are_mostly_masked(client, length):
    x = np.full((3, length), -np.inf, np.float32)
    expected = np.zeros_like(x)
    for row, kept in enumerate([[0, 1], [length // 2, length - 1]]):
        x[row, kept], expected[row, kept] = -1e4, 0.5
    np.testing.assert_array_equal(call(client, lambda g, x: g.softmax(x), x).y, expected)


def test_softmax_of_extreme_rows(client):
    inf, nan = np.inf, np.nan
    x = np.float32([[-60_000, -60_000, -inf], [3e38, -3e38, 0], [-inf, -inf, -inf], [nan, 0, 1]])
    expected = [[0.5, 0.5, 0], [1, 0, 0], [0, 0, 0], [nan, nan, nan]]
    np.testing.assert_array_equal(call(client, lambda g, x: g.softmax(x), x).y, expected)
