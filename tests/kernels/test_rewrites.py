"""What a graph spells out in small ops runs as our op for it, and gives the same result."""

import math

import ml_dtypes
import numpy as np
import pytest

import kernelwire as kw
from reference import pointwise, rowwise
from reference.accuracy import assert_accurate
from support.one_call import BFLOAT16

B, H, Q, K, D = 2, 4, 19, 70, 16
TYPES = [np.float32, np.float16, BFLOAT16]


class Exact:
    """The builder's ops on float64 arrays, so that one formula is a graph and its reference."""

    select = staticmethod(np.where)
    broadcast = staticmethod(np.broadcast_to)
    concatenate = staticmethod(np.concatenate)

    def pointwise(self, mode, *inputs):
        return np.power(*inputs) if mode == "pow" else pointwise.UNARY[mode](*inputs)

    def cast(self, x, dtype):
        return x if dtype == np.float32 else x.astype(dtype).astype(np.float64)

    def reduce(self, mode, x, axes, keep_dims=False):
        return getattr(np, mode)(x, axes, keepdims=keep_dims)

    def softmax(self, x):
        with np.errstate(invalid="ignore"):
            return np.where(np.isneginf(x).all(-1, keepdims=True), 0, rowwise.softmax(x))


@pytest.fixture
def check(client, unfused, rng):
    """Holds a formula to the accuracy rule, and returns what was recognized in it.

    An input is an array, or the shape of a random one. `reference` stands in for the formula.
    """

    def run(formula, dtype, *inputs, reference=None):
        arrays = [
            rng.standard_normal(x).astype(dtype) if isinstance(x, tuple) else x for x in inputs
        ]
        values = {f"x{i}": x for i, x in enumerate(arrays)}
        g = kw.Graph(dtype)
        g.output("y", formula(g, *map(g.input_like, values, arrays)), dtype)
        plan, plain_plan = client.compile(g), unfused.compile(g)
        assert recognized(plain_plan) == []
        wide = [x if x.dtype == bool else x.astype(np.float64) for x in arrays]
        expected, plain = (reference or formula)(Exact(), *wide), plain_plan(values)["y"]
        # The result without fusion is the baseline, so it is held to the formula by itself.
        rounding = 32 * float(ml_dtypes.finfo(dtype).eps) * np.abs(expected).max()
        np.testing.assert_allclose(plain.astype(np.float64), expected, rtol=0, atol=rounding)
        assert_accurate(plan(values)["y"], expected, plain, sum_length=K, label=plan.explain())
        return recognized(plan)

    return run


def recognized(plan):
    notes = (note for step in plan.explain().steps for note in step.notes)
    return [note.split(": ")[1] for note in notes if note.startswith("recognized: ")]


def swap(x):
    return x.transpose(*range(x.ndim - 2), x.ndim - 1, x.ndim - 2)


def heads(x):
    """[batch, tokens, heads * D] as [batch, heads, tokens, D]."""
    return x.reshape(*x.shape[:2], -1, D).transpose(0, 2, 1, 3)


def joined(o):
    return o.transpose(0, 2, 1, 3).reshape(B, Q, -1)


def repeated(g, x, axis):
    """Two heads as four: 0, 0, 1, 1 for axis 2, and 0, 1, 0, 1 for axis 1."""
    shape = [B, 2, K, D]
    shape.insert(axis, 1)
    return g.broadcast(heads(x).reshape(*shape), (B, 2, 2, K, D)).reshape(B, H, K, D)


def attend(g, q, k, v, modify=lambda scores: scores):
    return joined(g.softmax(modify(heads(q) @ swap(heads(k)) / 4)) @ heads(v))


def with_flat_heads(g, q, k, v, bias):
    q, k, v = (heads(x).reshape(B * H, -1, D) for x in (q * 0.25, k, v))
    scores = ((q @ swap(k)).reshape(B, H, Q, K) + bias).reshape(B * H, Q, K)
    return joined((g.softmax(scores) @ v).reshape(B, H, Q, D))


def with_repeats(k_axis, v_axis):
    def formula(g, q, k, v):
        scores = heads(q) @ swap(repeated(g, k, k_axis)) * 0.25
        return joined(g.softmax(scores) @ repeated(g, v, v_axis))

    return formula


def with_groups(g, q, k, v, bias):
    k, v = (heads(x).reshape(B, 2, 1, K, D) for x in (k, v))
    scores = heads(q).reshape(B, 2, 2, Q, D) @ swap(k) * 0.25 + bias
    return joined((g.softmax(scores) @ v).reshape(B, H, Q, D))


def with_unit_axes(g, q, k, v):
    """As PyTorch spells einsum."""
    scores = (heads(q) @ swap(heads(k))).reshape(B, H, Q, 1, K).transpose(0, 1, 2, 4, 3)
    probabilities = g.softmax(scores.reshape(B, H, Q, K) / 4).reshape(B, H, Q, K, 1)
    return joined(probabilities.transpose(0, 1, 4, 2, 3).reshape(B, H, Q, K) @ heads(v))


def with_one_projection(g, qkv):
    return attend(g, *(qkv[:, :, i * H * D : (i + 1) * H * D] for i in range(3)))


QKV = (B, Q, H * D), (B, K, H * D), (B, K, H * D)
GROUPED_QKV = (B, Q, H * D), (B, K, 2 * D), (B, K, 2 * D)
ATTENTIONS = {
    "plain": (attend, *QKV),
    "unit axes": (with_unit_axes, *QKV),
    "one projection": (with_one_projection, (B, Q, 3 * H * D)),
    "matrices": (lambda g, q, k, v: g.softmax(q @ k * -0.25) @ v, (Q, D), (D, K), (K, 24)),
    "scaled q and k": (
        lambda g, q, k, v: joined(g.softmax(heads(q) * 0.5 @ (swap(heads(k)) / 2)) @ heads(v)),
        *QKV,
    ),
    "transposed scores": (
        lambda g, q, k, v: joined(g.softmax(swap(heads(k) @ swap(heads(q))) / 4) @ heads(v)),
        *QKV,
    ),
    "scale in a tensor": (
        lambda g, q, k, v, c: attend(g, q * c, k, v, lambda s: s / c),
        *QKV,
        (1,),
    ),
    "softcap": (
        lambda g, q, k, v: attend(g, q, k, v, lambda s: g.pointwise("tanh", s / 2) * 2),
        *QKV,
    ),
    "two biases": (
        lambda g, q, k, v, a, b: attend(g, q, k, v, lambda s: a + s - b),
        *QKV,
        (H, Q, K),
        (B, 1, 1, K),
    ),
    "flat heads": (with_flat_heads, *QKV, (B, 1, Q, K)),
    "repeated heads": (with_repeats(2, 2), *GROUPED_QKV),
    "tiled heads": (with_repeats(1, 1), *GROUPED_QKV),
    "repeated keys and tiled values": (with_repeats(2, 1), *GROUPED_QKV),
    "groups": (with_groups, *GROUPED_QKV, (2, 1, Q, K)),
}


@pytest.mark.parametrize("dtype", TYPES[:2])
@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention(check, name, dtype):
    formula, *shapes = ATTENTIONS[name]
    assert check(formula, dtype, *shapes) == ["attention"]


@pytest.mark.parametrize("dtype", TYPES[:2])
def test_a_factor_on_the_queries_joins_the_scale_of_the_attention_op(check, dtype):
    def formula(g, q, k, v):
        q, k, v = (x.reshape(B, -1, H, D) for x in (q * 0.3, k, v))
        return g.attention(q, k, v).reshape(B, Q, H * D)

    def reference(g, q, k, v):
        return attend(g, q * 0.3, k, v)

    assert check(formula, dtype, *QKV, reference=reference) == ["scaled queries"]


def test_attention_holds_at_every_size(client, rng):
    g = kw.Graph()
    batch, length = g.dim("batch", 4), g.dim("length", 100)
    x = g.input("x", (batch, length, H * D))
    q = x.reshape(batch, length, H, D).transpose(0, 2, 1, 3).reshape(batch * H, length, D)
    o = (g.softmax(q @ swap(q) / 16) @ q).reshape(batch, H, length, D)
    g.output("y", o.transpose(0, 2, 1, 3).reshape(batch, length, H * D))
    plan = client.compile(g)
    assert (recognized(plan), len(plan.explain().kernels)) == (["attention"], 1)
    assert plan({"x": np.zeros((2, 0, H * D), np.float32)})["y"].shape == (2, 0, H * D)
    for shape in [(1, 1, H * D), (3, 67, H * D)]:
        x = rng.standard_normal(shape).astype(np.float32)
        q = heads(x.astype(np.float64))
        expected = (rowwise.softmax(q @ swap(q) / 16) @ q).transpose(0, 2, 1, 3).reshape(shape)
        assert_accurate(plan({"x": x})["y"], expected, sum_length=100)


@pytest.fixture
def visible(rng):
    """Query 3 sees no key."""
    visible = rng.random((B, 1, Q, K)) < 0.7
    visible[:, :, 3] = False
    return visible


def hiding(visible, fill):
    """The reference: a row that sees no key is 0 for -infinity, and otherwise the mean of v."""

    def hide(scores):
        sees_keys = visible.any(-1, keepdims=True)
        return np.where(visible, scores, np.where(sees_keys | np.isinf(fill), -np.inf, 0))

    return lambda g, q, k, v, *_: attend(g, q, k, v, hide)


def fill_of(name, dtype):
    return float(ml_dtypes.finfo(dtype).min) if name == "lowest" else -math.inf


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("fill", ["lowest", "infinity"])
@pytest.mark.parametrize("form", ["add", "keep", "hide", "keep and add"])
def test_a_fully_masked_row_keeps_its_value(check, visible, form, fill, dtype):
    fill = fill_of(fill, dtype)
    early = np.arange(K) < K // 2
    modify, *masks = {
        "add": (lambda g, s, m: s + m, np.where(visible, 0, fill).astype(dtype)),
        "keep": (lambda g, s, m: g.select(m, s, fill), visible),
        "hide": (lambda g, s, m: g.select(m, fill, s), ~visible),
        "keep and add": (
            lambda g, s, m, n: g.select(m, s, fill) + n,
            visible | early,
            np.where(visible | ~early, 0, fill).astype(dtype),
        ),
    }[form]

    def formula(g, q, k, v, *masks):
        return attend(g, q, k, v, lambda scores: modify(g, scores, *masks))

    assert check(formula, dtype, *QKV, *masks, reference=hiding(visible, fill)) == ["attention"]


@pytest.mark.parametrize(
    ("fill", "dtype", "acts_as", "found"),
    [
        (-1e9, np.float32, -1e9, ["attention"]),
        (-1e9, np.float16, -math.inf, ["attention"]),
        (-2, np.float32, None, []),
    ],
)
def test_other_fills(check, visible, fill, dtype, acts_as, found):
    def formula(g, q, k, v, mask):
        return attend(g, q, k, v, lambda scores: g.select(mask, scores, fill))

    reference = acts_as and hiding(visible, acts_as)
    assert check(formula, dtype, *QKV, visible, reference=reference) == found


def test_a_hidden_key_may_hold_nan(check, rng):
    k = rng.standard_normal(QKV[1]).astype(np.float32)
    k[:, -1] = np.nan

    def formula(g, q, k, v, mask):
        return attend(g, q, k, v, lambda scores: g.select(mask, scores, -math.inf))

    assert check(formula, np.float32, QKV[0], k, QKV[2], np.arange(K) < K - 1) == ["attention"]


@pytest.mark.parametrize("dtype", TYPES[1:])
def test_a_softmax_in_float32_is_attention(check, dtype):
    def formula(g, q, k, v, narrow=dtype):
        scores = g.cast(heads(q) @ swap(heads(k)) / 4, np.float32)
        return joined(g.cast(g.softmax(scores), narrow) @ heads(v))

    def reference(g, *inputs):
        return formula(g, *inputs, np.float32)

    assert check(formula, dtype, *QKV, reference=reference) == ["attention"]


def test_a_cast_to_a_narrower_type_still_rounds(check):
    def formula(g, q, k, v):
        return attend(g, q, k, v, lambda s: g.cast(g.cast(s, BFLOAT16), np.float32))

    # Their products are exact in float32, so every device rounds the same scores.
    q, k = (np.arange(math.prod(shape)).reshape(shape) % 61 / 64 for shape in QKV[:2])
    assert check(formula, np.float32, q.astype(np.float32), k.astype(np.float32), QKV[2]) == []


def test_scores_that_views_shuffle_stay(check):
    def formula(g, q, k, v):
        def shuffled(scores):
            return scores.reshape(B, H, Q, 7, 10).transpose(0, 1, 2, 4, 3).reshape(B, H, Q, K)

        return attend(g, q, k, v, shuffled)

    assert check(formula, np.float32, *QKV) == []


def test_probabilities_with_a_second_reader_stay(check):
    def formula(g, q, k, v):
        probabilities = g.softmax(q @ k / 4)
        return probabilities @ v + probabilities

    assert check(formula, np.float32, (Q, D), (D, K), (K, K)) == []


def mean(g, x, axes=-1):
    return g.reduce("mean", x, axes, keep_dims=True)


def layer_norm(g, x, scale, bias, axes=-1):
    variance = mean(g, g.pointwise("pow", x - mean(g, x, axes), 2.0), axes)
    return (x - mean(g, x, axes)) / g.pointwise("sqrt", variance + 0.01) * scale + bias


def rms_norm(g, x, scale, axes=-1):
    wide = g.cast(x, np.float32)
    return scale * (wide * g.pointwise("rsqrt", mean(g, wide * wide, axes) + 0.01))


def gelu(g, x, root=2**0.5):
    return x * 0.5 * (g.pointwise("erf", x / root) + 1)


def gelu_tanh(g, x, cubic=0.044715):
    inner = math.sqrt(2 / math.pi) * (x + cubic * g.pointwise("pow", x, 3.0))
    return 0.5 * x * (1 + g.pointwise("tanh", inner))


def gelu_factored(g, x):
    return x * (1 + g.pointwise("tanh", x * 0.7978845608 * (1 + 0.044715 * x * x))) / 2


def rotated(g, x, cos, sin):
    return x * cos + g.concatenate([-x[..., D // 2 :], x[..., : D // 2]], -1) * sin


def rope(g, x, angles):
    twice = g.concatenate([angles, angles], -1)
    return rotated(g, heads(x), g.pointwise("cos", twice), g.pointwise("sin", twice))


def rope_by_halves(g, x, cos, sin):
    x1, x2 = x[..., : D // 2], x[..., D // 2 :]
    return g.concatenate([x1 * cos - x2 * sin, x1 * sin + x2 * cos], -1)


X = (3, 5, 40)
LAYERS = {
    "LayerNorm": (["LayerNorm"], layer_norm, X, (40,), (40,)),
    "two axes": (["LayerNorm"], lambda *a: layer_norm(*a, (1, 2)), X, (40,), (5, 40)),
    "weights for each row": (["LayerNorm"], layer_norm, X, (5, 1), X),
    "a middle axis": ([], lambda *a: layer_norm(*a, 1), X, (40,), (40,)),
    "RMSNorm": (["RMSNorm"], rms_norm, X, (40,)),
    "a sum for the mean": (
        ["RMSNorm"],
        lambda g, x: x / g.pointwise("sqrt", g.reduce("sum", x * x, -1).reshape(3, 5, 1) / 40),
        X,
    ),
    "a sum": ([], lambda g, x: x / g.pointwise("sqrt", g.reduce("sum", x * x, 1)), (8, 8)),
    "a mean that lands on columns": (
        [],
        lambda g, x: x / g.pointwise("sqrt", g.reduce("mean", x * x, 1)),
        (8, 8),
    ),
    "GELU": (["GELU"], gelu, X),
    "GELU with tanh": (["GELU"], gelu_tanh, X),
    "factored GELU": (["GELU"], gelu_factored, X),
    "near GELU": ([], lambda g, x: gelu(g, x, 1.41), X),
    "near GELU with tanh": ([], lambda g, x: gelu_tanh(g, x, 0.045), X),
    "quick GELU": (["Swish"], lambda g, x: x * g.pointwise("sigmoid", 1.702 * x), X),
    "SwiGLU": (["SwiGLU"], lambda g, x, up: up * (x / (1 + g.pointwise("exp", -x))), X, X),
    "RoPE": (["RoPE"], rope, QKV[0], (B, 1, Q, D // 2)),
    "RoPE by halves": (["RoPE"], rope_by_halves, (Q, H, D), (Q, 1, D // 2), (Q, 1, D // 2)),
    "tables whose halves differ": ([], rotated, (B, H, Q, D), (Q, D), (Q, D)),
    "angles for each head": ([], rope, QKV[0], (B, H, Q, D // 2)),
}


@pytest.mark.parametrize("dtype", TYPES[:2])
@pytest.mark.parametrize("name", LAYERS)
def test_other_layers(check, name, dtype):
    found, formula, *shapes = LAYERS[name]
    assert check(formula, dtype, *shapes) == found
