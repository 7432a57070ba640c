"""The grouped matmul of a mixture of experts."""

import grpc
import numpy as np
import pytest

import kernelwire as kw
from reference import matmul as reference
from reference.accuracy import assert_accurate
from reference.quantization import saturate
from support.one_call import (
    BFLOAT16,
    E2M1,
    E2M3,
    E4M3,
    E5M2,
    E8M0,
    INT4,
    INTEGERS,
    WIDE_FLOATS,
    assert_same_bits,
    both_layouts,
    call,
    random_codes,
)

HALVES = [BFLOAT16, np.float16]
# With five experts and three slots, a GPU takes short tiles for the first and tall ones for the
# second. Either way some expert fills more than one.
FEW, MANY = 19, 230


def name_of(dtype):
    return np.dtype(dtype).name


def normal(rng, shape, dtype):
    return saturate(rng.standard_normal(shape), dtype)


def weights(rng, count, k, n, dtype):
    """[count, k, n], contiguous along k."""
    make = random_codes if dtype in INTEGERS else normal
    return make(rng, (count, n, k), dtype).swapaxes(1, 2)


def routes(rng, tokens):
    """Three slots. Expert 3 is the busiest, and expert 2 gets nothing."""
    return rng.choice(np.int32([0, 1, 3, 3, 3, 4]), (tokens, 3))


def formula(g, a, b, groups, bias=None, scale=None, zero_point=None):
    return g.grouped_matmul(a, b, groups, bias, b_scale=scale, b_zero_point=zero_point)


def check(client, a, b, groups, bias=None, scale=None, zero_point=None, **options):
    __tracebackhide__ = True
    result = call(client, formula, a, b, groups, bias, scale, zero_point, dtype=a.dtype, **options)
    terms = a, reference.scaled(b, scale, zero_point), groups, bias
    assert_accurate(
        result.y,
        reference.grouped_matmul(*terms),
        reference.grouped_matmul(*terms, rounding=a.dtype),
        sum_length=a.shape[-1],
        label=result,
    )
    return result


def assert_runs_on_tensor_cores(result):
    assert result.kernels[-1].split("/")[0] == "grouped_matmul"


@pytest.mark.parametrize("dtype", HALVES, ids=name_of)
@pytest.mark.parametrize("tokens", [1, FEW, MANY])
@pytest.mark.parametrize(("rows", "k", "n"), [(1, 520, 200), (3, 8, 3)])
def test_16_bit_weights(client, rng, dtype, tokens, rows, k, n):
    a, b = normal(rng, (tokens, rows, k), dtype), weights(rng, 5, k, n, dtype)
    result = check(client, a, b, routes(rng, tokens), normal(rng, (5, n), dtype))
    assert_runs_on_tensor_cores(result)


# The weights' type, the scales' type, their block along k and n, and whether there are zero points.
FORMATS = {
    "mxfp4": (E2M1, E8M0, 32, 1, False),
    "int4": (INT4, np.float16, 96, 1, False),
    "int4 with zero points": (INT4, BFLOAT16, 32, 1, True),
    "int8 by column": (np.int8, np.float32, 864, 1, False),
    "int8 with zero points": (np.int8, np.float32, 288, 1, True),
    "fp8 in squares": (E4M3, np.float32, 96, 68, False),
    "e5m2 by expert": (E5M2, np.float32, 864, 136, False),
}


def quantized(rng, k, n, dtype, scale_type, k_block, n_block, has_zero_points):
    blocks = 5, n // n_block, k // k_block
    scale = rng.uniform(0.002, 0.05, blocks).astype(scale_type).swapaxes(1, 2)
    zero_point = random_codes(rng, scale.shape, dtype) if has_zero_points else None
    return {"b": weights(rng, 5, k, n, dtype), "scale": scale, "zero_point": zero_point}


@pytest.mark.parametrize("dtype", HALVES, ids=name_of)
@pytest.mark.parametrize("tokens", [FEW, MANY])
@pytest.mark.parametrize("form", FORMATS)
def test_quantized_weights(client, rng, dtype, tokens, form):
    a, bias = normal(rng, (tokens, 1, 864), dtype), normal(rng, (5, 136), np.float32)
    operands = quantized(rng, 864, 136, *FORMATS[form])
    result = check(client, a, groups=routes(rng, tokens), bias=bias, **operands)
    assert_runs_on_tensor_cores(result)


@pytest.mark.parametrize("dtype", HALVES, ids=name_of)
@pytest.mark.parametrize("b_type", [E4M3, E5M2, np.int8, E2M1, INT4], ids=name_of)
@pytest.mark.filterwarnings("ignore:invalid value encountered")
def test_every_code_stands_for_its_number(client, dtype, b_type):
    # Column j holds code j at one place, which moves along k, and zeros elsewhere.
    codes = np.arange(256, dtype=np.uint8) & (0xF if b_type in (E2M1, INT4) else 0xFF)
    b = np.zeros((1, 256, 96), np.uint8)
    b[0, np.arange(256), np.arange(256) % 95] = codes
    a, groups = np.ones((1, 1, 96), dtype), np.int32([[0]])
    y = call(client, formula, a, b.view(b_type).swapaxes(1, 2), groups, dtype=dtype).y
    np.testing.assert_array_equal(y[0, 0].astype(float), codes.view(b_type).astype(float))


@pytest.mark.parametrize("dtype", HALVES, ids=name_of)
@pytest.mark.parametrize("b_type", [E4M3, np.int8, E2M1, INT4], ids=name_of)
@pytest.mark.parametrize("tokens", [1, 96])
def test_each_weight_meets_its_own_input_and_scale(client, rng, dtype, b_type, tokens):
    # Row i of a picks weight i of each column. Some scales are too large for E2M1's shortcut.
    a, groups = np.eye(96, dtype=dtype)[-tokens:, None], np.zeros((tokens, 1), np.int32)
    b = weights(rng, 1, 96, 64, b_type)
    scale = np.exp2(rng.integers(-3, 1, (1, 3, 64)) + np.arange(64) // 16).astype(E8M0)
    scale = scale.astype(np.float32).astype(dtype) if b_type == INT4 else scale
    y = call(client, formula, a, b, groups, None, scale, dtype=dtype).y
    np.testing.assert_array_equal(y[:, 0].astype(float), reference.scaled(b, scale)[0, -tokens:])


@pytest.mark.parametrize("dtype", HALVES, ids=name_of)
@pytest.mark.parametrize("tokens", [FEW, MANY])
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("k", [64, pytest.param(1216, marks=pytest.mark.sanitize)])
def test_mxfp4_with_an_even_number_of_blocks(client, rng, dtype, tokens, order, k):
    # Where two scales lie side by side, a GPU loads them at once. A few are too large for E2M1's
    # shortcut.
    a, b = normal(rng, (tokens, 1, k), dtype), weights(rng, 5, k, 72, E2M1)
    scale = np.exp2(rng.choice([-3, -2, -1, 0, 1], (5, 72, k // 32), p=[0.249] * 4 + [0.004]))
    check(client, a, b, routes(rng, tokens), scale=scale.astype(E8M0, order=order).mT)


@pytest.mark.gpu
@pytest.mark.parametrize("b_type", [BFLOAT16, E2M1], ids=name_of)
def test_experts_of_every_height_in_more_tiles_than_run_at_once(client, rng, b_type):
    groups = rng.permutation(np.repeat(np.arange(48, dtype=np.int32), np.arange(48) * 7))
    a, b = normal(rng, (len(groups), 1, 352), BFLOAT16), weights(rng, 48, 352, 776, b_type)
    scale = rng.uniform(0.1, 1, (48, 11, 776)).astype(E8M0) if b_type == E2M1 else None
    check(client, a, b, groups[:, None], scale=scale)


@pytest.mark.parametrize("dtype", WIDE_FLOATS, ids=name_of)
def test_odd_sizes_in_any_layout(client, rng, dtype):
    a, b = normal(rng, (7, 3, 37), dtype), normal(rng, (5, 37, 19), dtype)
    groups, bias = routes(rng, 7).astype(np.int64), normal(rng, (5, 19), dtype)
    for layout in zip(*map(both_layouts, (a, b, groups, bias)), strict=True):
        check(client, *layout)
    check(client, a, b, groups, strides=[1, 7, 21])


def test_aligned_weights_with_other_operands_in_any_layout(client, rng):
    a, b = normal(rng, (7, 3, 40), BFLOAT16), weights(rng, 5, 40, 19, BFLOAT16)
    groups, bias = routes(rng, 7).astype(np.int64), normal(rng, (5, 19), BFLOAT16)
    a, groups, bias = (both_layouts(x)[1] for x in (a, groups, bias))
    assert_runs_on_tensor_cores(check(client, a, b, groups, bias, strides=[1, 7, 21]))


@pytest.mark.parametrize(
    "form", [(INT4, np.float32, 5, 1, True), (E2M3, E4M3, 35, 3, False)], ids=["int4", "fp6"]
)
def test_quantized_weights_of_odd_sizes(client, rng, form):
    a = normal(rng, (7, 3, 35), np.float32)
    check(client, a, groups=routes(rng, 7), **quantized(rng, 35, 9, *form))


@pytest.mark.parametrize("shape", [(1,), (24,), (2, 24), (5, 1, 1)], ids=str)
def test_scales_stretch_over_the_weights(client, rng, shape):
    a, b = normal(rng, (FEW, 3, 64), BFLOAT16), weights(rng, 5, 64, 24, E4M3)
    check(client, a, b, routes(rng, FEW), scale=rng.uniform(1, 9, shape).astype(np.float32))


@pytest.mark.parametrize(("tokens", "count"), [(700, 3), (5, 3), (150, 1000)])
def test_all_tokens_on_one_expert(client, rng, tokens, count):
    a, b = normal(rng, (tokens, 2, 16), BFLOAT16), weights(rng, count, 16, 8, BFLOAT16)
    check(client, a, b, np.full((tokens, 2), count - 1, np.int32))


@pytest.mark.parametrize(("tokens", "count"), [(40, 128), (600, 70), (600, 1000)])
def test_many_experts_give_the_same_bits_each_time(client, rng, tokens, count):
    a, b = normal(rng, (tokens, 1, 72), BFLOAT16), weights(rng, count, 72, 8, BFLOAT16)
    groups = rng.integers(0, count, (tokens, 8))
    first = check(client, a, b, groups).y
    assert_same_bits(call(client, formula, a, b, groups, dtype=BFLOAT16).y, first)


@pytest.mark.parametrize("dtype", [BFLOAT16, np.float32], ids=name_of)
def test_one_plan_takes_any_number_of_tokens_and_survives_bad_ids(client, rng, dtype):
    g = kw.Graph(dtype)
    tokens, b = g.dim("tokens", MANY), weights(rng, 5, 32, 16, dtype)
    inputs = g.input("a", [tokens, 1, 32]), g.input_like("b", b)
    g.output("c", g.grouped_matmul(*inputs, g.input("groups", [tokens, 3], "int64"), name="up"))
    plan = client.compile(g)
    for bad in (5, -1, 2**32):
        with pytest.raises(kw.Error, match=f'"up": index {bad} .* expected 0 to 4') as error:
            plan(a=np.ones((1, 1, 32), dtype), b=b, groups=np.int64([[0, bad, 1]]))
        assert error.value.code == grpc.StatusCode.INVALID_ARGUMENT
    for count in (0, MANY, 1, FEW):
        a, groups = normal(rng, (count, 1, 32), dtype), routes(rng, count).astype(np.int64)
        assert_accurate(
            plan(a=a, b=b, groups=groups)["c"],
            reference.grouped_matmul(a, b, groups),
            reference.grouped_matmul(a, b, groups, rounding=dtype),
            sum_length=32,
        )


def test_an_expert_layer(client, rng):
    def layer(g, x, router, up, down):
        logits, experts = g.top_k(x @ router, 2)
        hidden = g.relu(g.grouped_matmul(x[:, None], up, experts))
        return g.reduce(
            "sum", g.grouped_matmul(hidden, down, experts) * g.softmax(logits)[..., None], 1
        )

    x, router = rng.standard_normal((9, 16)), rng.standard_normal((16, 6))
    up, down = rng.standard_normal((6, 16, 24)), rng.standard_normal((6, 24, 16))
    logits = x @ router
    shares = np.exp(logits) * (logits >= np.sort(logits)[:, -2:-1])
    dense = np.einsum("te,etn->tn", shares / shares.sum(1, keepdims=True), (x @ up).clip(0) @ down)
    y = call(client, layer, x, router, up, down, dtype=np.float64).y
    assert_accurate(y, dense, sum_length=16 * 24)


@pytest.mark.gpu
def test_weights_in_l2_do_not_overtake_the_reads_of_their_stage(client, rng):
    """A few of millions of results would show it, so the server counts them."""
    tokens, count, k, n = 16384, 12, 1024, 1024
    g = kw.Graph(BFLOAT16)
    a, b = g.input("a", [tokens, 1, k]), g.input("b", [count, n, k]).T
    groups = g.input("groups", [tokens, 4], np.int32)
    c = g.grouped_matmul(a, b, groups)
    reverse = g.input("reverse", [4], np.int32)
    again = g.gather(g.grouped_matmul(a, b, g.gather(groups, reverse, 1)), reverse, 1)
    g.output("differences", g.reduce("sum", g.pointwise("ne", c, again), [0, 1, 2]))
    plan = client.compile(g).bind(
        a=rng.standard_normal((tokens, 1, k), np.float32).astype(BFLOAT16),
        b=rng.standard_normal((count, n, k), np.float32).astype(BFLOAT16),
        reverse=np.int32([3, 2, 1, 0]),
    )
    for _ in range(20):
        assert (
            plan(groups=rng.integers(count, size=(tokens, 4), dtype=np.int32))["differences"] == 0
        )
