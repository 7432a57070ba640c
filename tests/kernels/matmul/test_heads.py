"""RoPE and cache appends on the heads of a matmul of few rows, with fusion and without."""

import dataclasses

import numpy as np
import pytest

import kernelwire as kw
from support.linear_layers import NORM, SKINNY, SWAP_AB, TILED, compile_formula, normal, weights
from support.one_call import BFLOAT16, INT4, assert_same_bits, random_codes

K, PAGE_SIZE, PAGES_EACH = 160, 4, 3
CAPACITY = PAGE_SIZE * PAGES_EACH


@dataclasses.dataclass(frozen=True)
class Qkv:
    """The start of a decoder's layer: a norm, one matmul, RoPE on q and k, and two appends."""

    batch: int = 3
    tokens: int = 1
    heads: int = 4
    kv_heads: int = 2
    head_dim: int = 32
    pairs: int = 16  # 0 leaves RoPE out.
    interleaved: bool = False
    paged: bool = True
    quantized: bool = False
    dtype: type = BFLOAT16
    table_type: type = np.float32
    cache_type: type | None = None

    def kernels(self, *after):
        """Only one row is normalized in the matmul's launch. The copy of q stands for attention."""
        many_rows = [NORM, SWAP_AB if self.quantized else SKINNY]
        return [*(many_rows if self.batch * self.tokens > 1 else [SKINNY]), *(after or ["copy"])]

    def inputs(self, rng):
        columns = (self.heads + 2 * self.kv_heads) * self.head_dim
        pages = self.batch * PAGES_EACH
        slots = (pages, PAGE_SIZE) if self.paged else (self.batch, CAPACITY)
        cache = (self.cache_type or self.dtype, *slots, self.kv_heads, self.head_dim)
        starts = rng.integers(0, CAPACITY - self.tokens + 1, self.batch, np.int32)
        inputs = {
            "x": normal(rng, self.dtype, self.batch, self.tokens, K),
            "w": weights(rng, self.dtype, columns, K),
            "bias": normal(rng, self.dtype, columns),
            "k_cache": normal(rng, *cache),
            "v_cache": normal(rng, *cache),
            "starts": starts,
        }
        if self.pairs:
            angles = rng.uniform(0, 2 * np.pi, (CAPACITY, self.pairs))
            inputs["cos"] = np.cos(angles).astype(self.table_type)
            inputs["sin"] = np.sin(angles).astype(self.table_type)
            inputs["positions"] = starts[:, None] + np.arange(self.tokens, dtype=np.int32)
        if self.paged:
            inputs["page_table"] = rng.permutation(pages).astype(np.int32).reshape(self.batch, -1)
        if self.quantized:
            inputs["w"] = random_codes(rng, (columns, K), INT4)
            inputs["scale"] = rng.uniform(0.01, 0.03, (K // 32, columns)).astype(self.dtype)
        return inputs

    def __call__(
        self,
        g,
        x,
        w,
        bias,
        k_cache,
        v_cache,
        starts,
        scale=None,
        page_table=None,
        v_starts=None,
        **rope,
    ):
        qkv = g.matmul(g.rms_norm(x), w.T, b_scale=scale) + bias
        qkv = qkv.reshape(self.batch, self.tokens, -1, self.head_dim)
        qk, v = qkv[:, :, : -self.kv_heads], qkv[:, :, -self.kv_heads :]
        if rope:
            qk = g.rope(qk, **rope, interleaved=self.interleaved, name="rope")
        q, k = qk[:, :, : self.heads], qk[:, :, self.heads :]
        v_starts = starts if v_starts is None else v_starts
        return {
            "q": q,
            "k_cache": g.cache_append(k_cache, k, starts, page_table=page_table, name="k"),
            "v_cache": g.cache_append(v_cache, v, v_starts, page_table=page_table, name="v"),
        }


@pytest.mark.parametrize(
    "changes",
    [
        pytest.param({}, marks=pytest.mark.sanitize),
        {"batch": 1, "heads": 32, "kv_heads": 8, "head_dim": 128, "pairs": 64},
        {"batch": 16, "heads": 7, "kv_heads": 1, "head_dim": 64, "pairs": 32},
        {"paged": False, "dtype": np.float16, "table_type": np.float16},
        {"pairs": 0},
        {"pairs": 0, "paged": False, "head_dim": 6, "tokens": 2},
        {"head_dim": 96},
        {"pairs": 12},
        {"batch": 1, "pairs": 5, "head_dim": 22},
        pytest.param({"batch": 1, "head_dim": 64, "quantized": True}, marks=pytest.mark.sanitize),
        {"batch": 1, "interleaved": True, "paged": False, "dtype": np.float16},
        {"pairs": 1, "head_dim": 2, "heads": 13, "interleaved": True},
        {"interleaved": True, "table_type": BFLOAT16},
        {"pairs": 10, "head_dim": 80, "interleaved": True},
        pytest.param(
            {"tokens": 5, "pairs": 5, "head_dim": 22, "interleaved": True},
            marks=pytest.mark.sanitize,
        ),
        {"tokens": 5, "pairs": 32, "head_dim": 96},
        {"batch": 1, "tokens": 12, "paged": False},
        {"cache_type": np.float32},
        {"quantized": True, "tokens": 3},
    ],
    ids=str,
)
def test_one_launch_takes_it_all(layers, rng, changes):
    qkv = Qkv(**changes)
    layers.check_fusion(qkv, qkv.kernels(), **qkv.inputs(rng))


def test_more_rows_leave_the_matmul_by_itself(layers, rng):
    qkv = Qkv(batch=17)
    kernels = ["rms_norm", TILED, "rope_append", "copy"]
    layers.check_fusion(qkv, kernels, **qkv.inputs(rng))


def test_an_odd_head_dim_stays_apart(layers, rng):
    qkv = Qkv(head_dim=5, pairs=2)
    kernels = qkv.kernels("rope", "copy", "cache_append", "cache_append")
    layers.check_fusion(qkv, kernels, **qkv.inputs(rng))


@pytest.mark.parametrize("shape", [(1, 1), (3, 1), (1, 2)], ids=str)
def test_positions_that_broadcast(layers, rng, shape):
    qkv = Qkv(tokens=2)
    inputs = qkv.inputs(rng)
    inputs["positions"] = rng.integers(0, CAPACITY, shape, np.int32)
    inputs["starts"] = inputs["starts"][:1]
    layers.check_fusion(qkv, qkv.kernels(), **inputs)


def test_positions_that_are_computed_after_the_matmul(layers, rng):
    def formula(g, x, w, cos, sin, positions):
        return {"y": g.rope(g.matmul(x, w.T).reshape(3, 8, 32), cos, sin, positions + positions)}

    inputs = Qkv().inputs(rng)
    tables = {name: inputs[name] for name in ("w", "cos", "sin")}
    positions = np.int32([5, 0, 2])
    layers.check_fusion(
        formula, ["pointwise", SKINNY], x=inputs["x"][:, 0], **tables, positions=positions
    )


def test_of_two_ropes_the_one_for_keys_is_fused(layers, rng):
    def formula(g, x, w, k_cache, starts, cos, sin, positions):
        heads = g.matmul(x, w.T).reshape(3, 1, 8, 32)
        q, k = (g.rope(part, cos, sin, positions) for part in (heads[:, :, :4], heads[:, :, 4:6]))
        return {"q": q, "k_cache": g.cache_append(k_cache, k, starts)}

    inputs = Qkv(paged=False).inputs(rng)
    del inputs["bias"], inputs["v_cache"]
    layers.check_fusion(formula, [SKINNY, "rope"], **inputs)


def test_a_matmul_that_reads_a_cache_does_not_append_to_it(layers, rng):
    def formula(g, x, cache, starts):
        rows = g.matmul(x, cache.reshape(32, 32).T)
        return {"cache": g.cache_append(cache, rows.reshape(1, 4, 2, 16), starts)}

    inputs = {"x": normal(rng, BFLOAT16, 4, 32), "cache": normal(rng, BFLOAT16, 1, 32, 2, 16)}
    layers.check_fusion(formula, [SKINNY, "cache_append"], **inputs, starts=np.int32([3]))


def test_two_appends_to_one_cache_keep_their_order(layers, rng):
    def formula(g, x, w, cache, starts):
        heads = g.matmul(x, w.T).reshape(1, 4, 2, 16)
        once = g.cache_append(cache, heads[:, :, :1], starts[:1])
        return {"cache": g.cache_append(once, heads[:, :, 1:], starts[1:])}

    inputs = {"x": normal(rng, BFLOAT16, 4, 32), "w": weights(rng, BFLOAT16, 32, 32)}
    inputs |= {"cache": normal(rng, BFLOAT16, 1, 8, 1, 16), "starts": np.int32([1, 3])}
    layers.check_fusion(formula, [SKINNY, "cache_append"], **inputs)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("name", "value", "nodes", "complaint"),
    [
        ("positions", -1, ["rope"], "position -1 is out of range: expected 0 to 11"),
        ("positions", CAPACITY, ["rope"], "position 12 is out of range: expected 0 to 11"),
        ("starts", -1, ["k"], "position -1 is out of range: expected 0 to 10"),
        ("starts", 2**31 - 1, ["k"], "position 2147483647 is out of range"),
        ("v_starts", CAPACITY - 1, ["v"], "position 11 is out of range: expected 0 to 10"),
        # In one launch, either may be the first to meet it.
        ("page_table", -1, ["k", "v"], "page number -1 is out of range: expected 0 to 8"),
        ("page_table", 9, ["k", "v"], "page number 9 is out of range: expected 0 to 8"),
    ],
)
def test_a_bad_index_names_its_own_node(layers, rng, name, value, nodes, complaint):
    qkv = Qkv(tokens=2)
    inputs = qkv.inputs(rng)
    inputs["v_starts"] = inputs["starts"].copy()
    own_pages = inputs["page_table"][1].copy()
    inputs[name][1] = value
    for client in (layers.client, layers.unfused):
        caches = {cache: client.upload(inputs[cache]) for cache in ("k_cache", "v_cache")}
        with pytest.raises(kw.Error, match=f'"({"|".join(nodes)})": {complaint}'):
            compile_formula(client, qkv, inputs)(inputs | caches)
        for cache in caches.keys() & {f"{node}_cache" for node in nodes}:
            assert_same_bits(caches[cache].numpy()[own_pages], inputs[cache][own_pages], cache)
