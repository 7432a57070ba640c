"""Matmul of wide floats: sizes, strides, batches and epilogues."""

import itertools

import numpy as np
import pytest

import kernelwire as kw
from reference import matmul as reference
from reference.accuracy import assert_accurate
from support.one_call import BFLOAT16, INT4, WIDE_FLOATS, assert_same_bits, call

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def normal(rng, shape, dtype, deviation=1.0):
    return (rng.standard_normal(shape) * deviation).astype(dtype)


def operands(rng, a_shape, b_shape, dtype):
    """Inputs whose products are about 1."""
    return normal(rng, a_shape, dtype), normal(rng, b_shape, dtype, max(a_shape[-1], 1) ** -0.5)


def transposed(array):
    """The same matrices, stored column by column."""
    return np.ascontiguousarray(array.swapaxes(-1, -2)).swapaxes(-1, -2)


def check(client, a, b, bias=None, activation=None, *, dtype=None, strides=None):
    __tracebackhide__ = True

    def formula(g, a, b, bias):
        types = {"dtype": g.dtype, "compute": np.float64 if b.dtype == np.float64 else None}
        y = g.matmul(a, b, **types)
        y = y if bias is None else g.pointwise("add", y, bias, **types)
        if activation == "clamp":
            return g.relu(y, lower=-0.5, upper=1.5)
        return y if activation is None else g.pointwise(activation, y)

    result = call(client, formula, a, b, bias, dtype=dtype or a.dtype, strides=strides)
    label = f"{[(x.dtype, x.shape, x.strides) for x in (a, b)]}, {activation}, {strides}, {result}"
    assert len(result.kernels) == 1, label
    arrays = [x.numpy() if isinstance(x, kw.ResidentTensor) else x for x in (a, b, bias)]
    # One rounding stays within the unit in the last place that needs no baseline. Only cuBLASLt's
    # GELU is less exact than that.
    baseline = None
    if activation == "gelu_tanh":
        baseline = reference.matmul(*arrays, activation, rounding=result.y.dtype)
    expected = reference.matmul(*arrays, activation)
    assert_accurate(result.y, expected, baseline, sum_length=a.shape[-1] + 2, label=label)


@pytest.mark.parametrize("dtype", WIDE_FLOATS)
@pytest.mark.parametrize(
    ("m", "k", "n"),
    [(1, 1, 1), (1, 2100, 70), (7, 1, 9), (5, 131, 1), (16, 64, 400), (259, 521, 263)],
)
def test_sizes_with_either_input_transposed(client, rng, dtype, m, k, n):
    a, b = operands(rng, (m, k), (k, n), dtype)
    for a_stored, b_stored in itertools.product([a, transposed(a)], [b, transposed(b)]):
        check(client, a_stored, b_stored)


@pytest.mark.parametrize("dtype", WIDE_FLOATS)
def test_inputs_with_gaps_overlaps_and_odd_offsets(client, rng, dtype):
    pool = client.upload(normal(rng, (80, 80), dtype, 0.4))
    views = [
        pool[:24, :24],
        pool[1:25, 3:27].T,
        pool[:48:2, 1:73:3],
        pool.view((24, 24), (0, 1), 0),
        pool.view((24, 24), (1, 0), 5),
        pool.view((24, 24), (1, 1), 8),
    ]
    for view in views:
        check(client, view, views[0])
        check(client, views[1], view)


@pytest.mark.parametrize(
    "strides", [(400, 24, 1), (400, 1, 13), (800, 40, 2), (16, 48, 1), (1, 48, 3)]
)
@pytest.mark.parametrize("activation", [None, "relu"])
def test_outputs_with_strides(client, rng, strides, activation):
    a, b = operands(rng, (3, 12, 40), (3, 40, 16), np.float16)
    check(client, a, b, None, activation, strides=strides)
    check(client, a, b[0], None, activation, strides=strides)


@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16])
@pytest.mark.parametrize(
    ("a_batch", "b_batch"),
    [
        ((3,), (3,)),
        ((2, 3), ()),
        ((), (2, 3)),
        ((2, 1), (1, 3)),
        ((2, 3), (3,)),
        ((2, 8), (2, 2)),
        ((2, 2), (2, 6)),
        ((4, 3, 2), (2, 6, 1)),
    ],
)
def test_batches_broadcast(client, rng, dtype, a_batch, b_batch):
    for m in (1, 5):
        a, b = operands(rng, (*a_batch, m, 24), (*b_batch, 24, 16), dtype)
        check(client, a, b)
        check(client, transposed(a), transposed(b), normal(rng, 16, dtype), "relu")


def test_heads_that_lie_between_the_rows(client, rng):
    q, k = operands(rng, (2, 9, 4, 16), (2, 11, 2, 16), np.float16)
    check(client, q.transpose(0, 2, 1, 3), k.transpose(0, 2, 3, 1))
    check(client, q[:1].transpose(0, 2, 1, 3), k[:1].transpose(0, 2, 3, 1))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("b_batch", [(65_536,), ()])
def test_no_grid_limit_shows_through_a_batch(client, rng, dtype, b_batch):
    check(client, *operands(rng, (65_536, 2, 3), (*b_batch, 3, 2), dtype))


@pytest.mark.parametrize("dtype", WIDE_FLOATS)
@pytest.mark.parametrize("activation", reference.ACTIVATIONS)
def test_epilogues(client, rng, dtype, activation):
    for a_shape, b_shape in [((48, 64), (64, 96)), ((1, 64), (64, 96)), ((2, 5, 19), (2, 19, 13))]:
        a, b = operands(rng, a_shape, b_shape, dtype)
        check(client, a, b, None, activation)
        check(client, a, transposed(b), normal(rng, b_shape[-1], dtype), activation)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("activation", ["relu", "gelu_tanh", "swish"])
@pytest.mark.parametrize("rows", [2, 256])
def test_nan_passes_through_an_epilogue(client, rng, rows, activation, dtype):
    a, b = operands(rng, (rows, 64), (64, 96), dtype)
    a[1, 3] = np.nan
    for bias in (None, normal(rng, 96, dtype)):
        y = client.matmul(a, b, bias=bias, activation=activation)
        expected = np.broadcast_to(np.arange(rows)[:, None] == 1, y.shape)
        np.testing.assert_array_equal(np.isnan(y), expected)


def test_a_bias_of_another_type_stride_or_alignment(client, rng):
    a, b = operands(rng, (9, 32), (32, 24), np.float16)
    pool = client.upload(normal(rng, 50, np.float16))
    for bias in (normal(rng, 24, np.float32), pool[:48:2], pool[1:25]):
        check(client, a, b, bias, "relu")


@pytest.mark.parametrize(
    ("a_type", "b_type", "c_type"),
    [
        (np.float16, np.float16, np.float32),
        (BFLOAT16, BFLOAT16, np.float16),
        (np.float32, np.float32, BFLOAT16),
        (np.float16, BFLOAT16, np.float32),
        (np.float32, np.float16, np.float16),
        (np.float32, np.float64, np.float64),
        (np.float64, np.float64, np.float32),
    ],
)
def test_mixed_types_round_once(client, rng, a_type, b_type, c_type):
    a, b = operands(rng, (21, 72), (72, 40), np.float64)
    check(client, a.astype(a_type), b.astype(b_type), dtype=c_type)
    check(client, a.astype(a_type), b.astype(b_type), normal(rng, 40, c_type), dtype=c_type)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.float64])
def test_one_plan_takes_any_sizes_down_to_zero(client, rng, dtype):
    g = kw.Graph(dtype)
    batch, m, k = g.dim("batch", 4), g.dim("m", 40), g.dim("k", 40)
    y = g.input("a", [batch, m, k]) @ g.input("b", [k, 24]) + g.input("bias", [24])
    g.output("y", y)
    plan = client.compile(g)
    bias = normal(rng, 24, dtype)
    for a_shape in [
        (4, 40, 40),
        (3, 33, 35),
        (3, 1, 8),
        (1, 1, 1),
        (2, 5, 0),
        (0, 5, 8),
        (2, 0, 8),
    ]:
        a, b = operands(rng, a_shape, (a_shape[-1], 24), dtype)
        expected = a.astype(np.float64) @ b.astype(np.float64) + bias
        assert_accurate(plan(a=a, b=b, bias=bias)["y"], expected, sum_length=40, label=a_shape)


@pytest.mark.parametrize("size", [1, 256])
def test_float32_is_not_tf32(client, size):
    values = np.full((size, size), -44.54772, np.float32)
    assert_same_bits(client.matmul(np.eye(size, dtype=np.float32), values), values)


def test_tf32_when_the_graph_allows_it(client, rng):
    a, b = operands(rng, (128, 256), (256, 128), np.float32)
    # Float16 has the ten mantissa bits of TF32.
    baseline = reference.matmul(a, b, rounding=np.float16)
    assert_accurate(client.matmul(a, b, allow_tf32=True), reference.matmul(a, b), baseline)


def test_a_long_sum_is_kept_in_float32_and_repeats_exactly(client, rng):
    a, b = operands(rng, (8, 32_768), (32_768, 16), BFLOAT16)
    check(client, a, b)
    assert_same_bits(client.matmul(a, b), client.matmul(a, b))


def test_an_output_narrower_than_a_byte_is_refused(client, rng):
    with pytest.raises(kw.Error, match="write float32 and quantize"):
        client.matmul(*operands(rng, (4, 8), (8, 8), np.float32), dtype=INT4)


@pytest.mark.gpu
def test_the_plain_kernel_can_stand_in_for_cublaslt(start_server, rng):
    client = start_server("--disable_kernels=cublaslt").connect()
    for dtype in WIDE_FLOATS:
        a, b = operands(rng, (4, 7, 37), (2, 37, 21), dtype)
        check(client, a, transposed(b), normal(rng, 21, dtype), "swish")
