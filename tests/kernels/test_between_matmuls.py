"""The fusions that need no matmul: RoPE with cache appends, and residuals with norms."""

import dataclasses

import numpy as np
import pytest

import kernelwire as kw
from reference import quantization
from reference.accuracy import assert_accurate
from reference.layers import ArrayOps, widen
from support.linear_layers import NORM, compile_formula, kernels_of, normal
from support.one_call import BFLOAT16, E4M3, E5M2, assert_same_bits

ROPE_APPEND, RESIDUAL_NORM = "rope_append", "residual_norm"
PAGE_SIZE, PAGES_EACH = 4, 3
CAPACITY = PAGE_SIZE * PAGES_EACH


@dataclasses.dataclass(frozen=True)
class Heads:
    """From the heads of Q, K and V side by side to attention's operands."""

    batch: int = 3
    tokens: int = 1
    heads: int = 4
    kv_heads: int = 2
    head_dim: int = 64
    pairs: int = 32  # 0 leaves RoPE out.
    norm: tuple[int, ...] | None = None  # The shape of its scale, before head_dim.
    interleaved: bool = False
    paged: bool = True
    dtype: type = BFLOAT16
    table_type: type = np.float32

    def inputs(self, rng):
        pages = self.batch * PAGES_EACH
        slots = (pages, PAGE_SIZE) if self.paged else (self.batch, CAPACITY)
        heads = self.heads + 2 * self.kv_heads
        starts = rng.integers(0, CAPACITY - self.tokens + 1, self.batch, np.int32)
        inputs = {
            "x": normal(rng, self.dtype, self.batch, self.tokens, heads, self.head_dim),
            "k_cache": normal(rng, self.dtype, *slots, self.kv_heads, self.head_dim),
            "v_cache": normal(rng, self.dtype, *slots, self.kv_heads, self.head_dim),
            "starts": starts,
        }
        if self.pairs:
            angles = rng.uniform(0, 2 * np.pi, (CAPACITY, self.pairs))
            inputs["cos"] = np.cos(angles).astype(self.table_type)
            inputs["sin"] = np.sin(angles).astype(self.table_type)
            inputs["positions"] = starts[:, None] + np.arange(self.tokens, dtype=np.int32)
        if self.paged:
            inputs["page_table"] = rng.permutation(pages).astype(np.int32).reshape(self.batch, -1)
        if self.norm is not None:
            inputs["weight"] = normal(rng, self.dtype, *self.norm, self.head_dim)
        return inputs

    def __call__(self, g, x, k_cache, v_cache, starts, weight=None, **others):
        options = {name: others.pop(name) for name in ("page_table", "scale") if name in others}
        qk, v = x[:, :, : -self.kv_heads], x[:, :, -self.kv_heads :]
        results = {}
        if weight is not None:
            qk = g.rms_norm(qk, weight, epsilon=0.1)
        if others:
            qk = results["qk"] = g.rope(qk, **others, interleaved=self.interleaved, name="rope")
        return results | {
            "k_cache": g.cache_append(k_cache, qk[:, :, self.heads :], starts, **options, name="k"),
            "v_cache": g.cache_append(v_cache, v, starts, **options, name="v"),
        }


@pytest.mark.parametrize(
    "changes",
    [
        pytest.param({}, marks=pytest.mark.sanitize),
        {"batch": 1, "heads": 32, "kv_heads": 8, "head_dim": 128, "pairs": 64, "norm": (40,)},
        {"batch": 130, "tokens": 9, "heads": 29, "head_dim": 128, "pairs": 64, "norm": ()},
        {"head_dim": 256, "pairs": 128, "norm": (6,), "dtype": np.float16},
        {"head_dim": 512, "pairs": 8, "norm": ()},
        {"head_dim": 16, "pairs": 8, "norm": (3, 1, 1)},
        pytest.param({"head_dim": 96, "pairs": 24, "norm": ()}, marks=pytest.mark.sanitize),
        {"head_dim": 80, "pairs": 16, "interleaved": True, "tokens": 5},
        {"paged": False, "tokens": 12, "dtype": np.float16, "table_type": np.float16},
        {"interleaved": True, "table_type": BFLOAT16},
        pytest.param({"pairs": 0, "tokens": 2}, marks=pytest.mark.sanitize),
    ],
    ids=str,
)
def test_a_norm_a_rope_and_two_appends_are_one_launch(layers, rng, changes):
    heads = Heads(**changes)
    layers.check_fusion(heads, [ROPE_APPEND], **heads.inputs(rng))


@pytest.mark.sanitize
@pytest.mark.parametrize("scale", [None, [0.5], [0.01, 3]], ids=str)
@pytest.mark.parametrize("cache_type", [E4M3, E5M2])
def test_an_fp8_cache_gets_the_rounded_heads_and_saturates(layers, rng, cache_type, scale):
    heads = Heads(tokens=CAPACITY, paged=False, norm=())
    inputs = heads.inputs(rng)
    inputs["x"][0, 0, -1, :3] = np.inf, -1e9, np.nan
    if scale:
        inputs["scale"] = np.float32(scale)
    caches = {
        name: layers.client.upload(inputs[name].astype(cache_type))
        for name in ("k_cache", "v_cache")
    }
    plan = compile_formula(layers.client, heads, inputs | caches)
    qk = plan(inputs | caches)["qk"]
    assert not layers.on_hopper or kernels_of(plan.explain()) == [ROPE_APPEND]
    for cache, rows in zip(caches.values(), (qk, inputs["x"]), strict=True):
        scaled = rows[:, :, -2:].astype(np.float32) / np.float32(scale or [1])[:, None]
        assert_same_bits(cache.numpy(), quantization.saturate(scaled, cache_type), any_nan=True)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("name", "value", "nodes", "complaint"),
    [
        ("positions", CAPACITY, "rope", "position 12 is out of range: expected 0 to 11"),
        ("starts", -1, "k|v", "position -1 is out of range: expected 0 to 10"),
        ("starts", 2**31 - 1, "k|v", "position 2147483647 is out of range"),
        ("page_table", 9, "k|v", "page number 9 is out of range: expected 0 to 8"),
    ],
)
def test_a_bad_index_fails_the_call_and_names_its_node(client, rng, name, value, nodes, complaint):
    heads = Heads(tokens=2)
    inputs = heads.inputs(rng)
    inputs[name][1] = value
    caches = {cache: client.upload(inputs[cache]) for cache in ("k_cache", "v_cache")}
    with pytest.raises(kw.Error, match=f'"({nodes})": {complaint}'):
        compile_formula(client, heads, inputs)(inputs | caches)


def test_positions_that_the_graph_computes(layers, rng):
    heads = Heads()

    def formula(g, positions, **others):
        return heads(g, positions=positions + positions, **others)

    inputs = heads.inputs(rng)
    inputs["positions"] //= 2
    layers.check_fusion(formula, ["pointwise", ROPE_APPEND], **inputs)


def pre_norm(g, x, h, scales):
    total = x + h
    return {"total": total, "y": g.rms_norm(total, scales[0], epsilon=0.1)}


def post_norm(g, x, h, scales):
    return {"total": x + g.rms_norm(h, scales[1], epsilon=0.5)}


def both_norms(g, x, h, scales):
    total = g.rms_norm(h, scales[1], epsilon=0.5) + x
    return {"total": total, "y": g.rms_norm(total)}


def encoder_norm(g, x, h, scales):
    return {"y": g.layer_norm(x + h, scales[0], scales[1])}


def sum_and_layer_norm(g, x, h, scales):
    total = x + h
    return {"total": total, "y": g.layer_norm(total)}


def residual_inputs(rng, shape, dtype):
    x, h = normal(rng, dtype, 2, *shape)
    return {"x": x, "h": h, "scales": normal(rng, dtype, 2, shape[-1])}


@pytest.mark.parametrize(
    "formula", [pre_norm, post_norm, both_norms, encoder_norm, sum_and_layer_norm]
)
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        pytest.param((1, 3840), BFLOAT16, marks=pytest.mark.sanitize),
        pytest.param((2, 70, 264), np.float16, marks=pytest.mark.sanitize),
        pytest.param((133, 72), BFLOAT16, marks=pytest.mark.sanitize),
        ((3, 8), np.float16),
        ((2, 18944), BFLOAT16),
    ],
    ids=str,
)
def test_a_residual_and_its_norms_are_one_launch(layers, rng, formula, shape, dtype):
    layers.check_fusion(formula, [RESIDUAL_NORM], **residual_inputs(rng, shape, dtype))


def test_a_norm_that_has_another_reader_keeps_its_launch(layers, rng):
    def formula(g, x, h, scales):
        normed = g.rms_norm(h, scales[0])
        return {"normed": normed, "y": g.rms_norm(x + normed)}

    layers.check_fusion(formula, [NORM, RESIDUAL_NORM], **residual_inputs(rng, (3, 256), BFLOAT16))


def test_an_addend_that_broadcasts_stays_apart(layers, rng):
    def formula(g, x, h, scales):
        return {"y": g.rms_norm(x + h[:, :1], scales[0])}

    layers.check_fusion(formula, ["pointwise", NORM], **residual_inputs(rng, (3, 256), BFLOAT16))


@pytest.mark.parametrize("block_size", [0, 128])
@pytest.mark.parametrize("formula", [pre_norm, both_norms])
def test_a_dynamic_quantize_takes_them_in(layers, rng, formula, block_size):
    def quantized(g, **inputs):
        results = formula(g, **inputs)
        values, factors = g.quantize_dynamic(results.pop("y"), block_size=block_size)
        return {**results, "values": values, "factors": factors}

    inputs = residual_inputs(rng, (5, 1152), BFLOAT16)
    plan = compile_formula(layers.client, quantized, inputs)
    assert not layers.on_hopper or kernels_of(plan.explain()) == ["dynamic_quantize"]
    results = plan(inputs)
    baseline = formula(ArrayOps(), **inputs)
    exact = formula(ArrayOps(), **{name: widen(x) for name, x in inputs.items()})
    assert_accurate(results["total"], exact["total"], baseline["total"])
    factors = np.repeat(results["factors"], block_size or 1152, -1)
    assert_accurate(results["values"], exact["y"] / factors)
    largest = np.abs(results["values"].astype(np.float32)).reshape(*results["factors"].shape, -1)
    assert (largest.max(-1) == 448).all()
