"""What only Hopper's prefill kernel does: tilings, masks by TMA, split-KV, caches, spare blocks."""

import numpy as np
import pytest

import kernelwire as kw
from reference import attention as reference
from reference.accuracy import assert_accurate
from support.attention_inputs import FP8S, HALVES, normal, offsets_of, paged, qkv, ragged
from support.attention_kernels import DECODE, HOPPER, check_fp8, only_on
from support.one_call import BFLOAT16, E4M3, E5M2

pytestmark = pytest.mark.gpu
on_prefill = only_on(HOPPER)


def as_mask(rng, keeps, dtype):
    if dtype is bool:
        return keeps
    return np.where(keeps, normal(rng, keeps.shape, np.float32), -np.inf).astype(dtype)


@on_prefill
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("head_dims", [(64, 64), (128, 128), (192, 128), (256, 256)])
@pytest.mark.parametrize("length", [33, 197, 380])
@pytest.mark.parametrize("masked", [False, True])
def test_every_tiling(kernel, rng, dtype, head_dims, length, masked):
    operands = qkv(rng, length, length, heads=(2, 2), head_dims=head_dims, dtype=dtype)
    kernel.check(*operands, mask=normal(rng, (length, length), dtype) if masked else None)


@on_prefill
@pytest.mark.parametrize(
    ("queries", "heads"), [(3, (14, 2)), (40, (5, 1)), (150, (6, 2)), (70, (8, 1))]
)
@pytest.mark.parametrize("mask_per_head", [False, True])
def test_the_query_heads_of_a_kv_head_share_tiles(kernel, rng, queries, heads, mask_per_head):
    kernel.check(
        *qkv(rng, queries, 300, heads=heads),
        causal=True,
        mask=rng.random((heads[0] if mask_per_head else 1, queries, 300)) < 0.8,
        alibi_slopes=rng.random(heads[0], np.float32) / 8,
        sinks=normal(rng, heads[0], np.float32),
    )


@on_prefill
@pytest.mark.parametrize("head_dim", [64, 128])
def test_many_short_ragged_sequences(kernel, rng, head_dim):
    lengths = rng.integers(0, 40, 300)
    lengths[[7, 200]] = 100
    lengths[64:140] = 0
    operands = qkv(rng, 100, 100, batch=300, heads=(4, 4), head_dims=(head_dim,) * 2)
    offsets = offsets_of(lengths)
    kernel.check(
        *(ragged(x, lengths, spare_rows=3) for x in operands),
        q_ragged_offsets=offsets,
        kv_ragged_offsets=offsets,
    )


@on_prefill
@pytest.mark.parametrize("mask_type", [bool, np.float16, BFLOAT16, np.float32])
@pytest.mark.parametrize("keys", [704, 701])
@pytest.mark.parametrize("rows", [1, 300])
def test_skips_only_what_a_mask_hides(kernel, rng, mask_type, keys, rows):
    # A band for each sequence and head, of which some are empty, and lone keys far outside it.
    begin = rng.integers(0, keys, (2, 4, 1, 1)) + np.arange(rows)[:, None] // 2
    width = rng.choice([0, 1, 150], (2, 4, 1, 1))
    keeps = (np.arange(keys) >= begin) & (np.arange(keys) < begin + width)
    keeps[0, 0, -1, -1] = keeps[1, 3, rows // 2, 0] = keeps[1, 0, 0, 128] = True
    # Only a call with enough work is searched.
    mask = as_mask(rng, keeps.repeat(8, axis=1), mask_type)
    kernel.check(*qkv(rng, 300, keys, heads=(32, 32), head_dims=(16, 16)), mask=mask)


@on_prefill
@pytest.mark.parametrize("mask_type", [bool, np.float16, BFLOAT16, np.float32])
@pytest.mark.parametrize(("head_dim", "cache_type"), [(64, None), (128, None), (256, E4M3)])
def test_one_key_of_a_padding_mask_may_differ(kernel, rng, mask_type, head_dim, cache_type):
    q, k, v = qkv(rng, 100, 400, batch=8, heads=(1, 1), head_dims=(head_dim,) * 2)
    if cache_type is not None:
        k, v = k.astype(cache_type), v.astype(cache_type)
    keeps = np.arange(400) != np.reshape([0, 31, 63, 100, 127, 130, 255, 399], (8, 1, 1, 1))
    mask = keeps if mask_type is bool else np.where(keeps, -0.0, 3).astype(mask_type)
    kernel.check(q, k, v, mask=mask)


@on_prefill
@pytest.mark.parametrize("mask_type", [bool, np.float16, np.float32])
@pytest.mark.parametrize("window", [(70, 0), (33, 50)])
def test_copies_what_a_window_shows_of_an_unaligned_mask(kernel, rng, mask_type, window):
    mask = as_mask(rng, rng.random((4, 150, 301)) < 0.8, mask_type)
    kernel.check(*qkv(rng, 150, 301), mask=mask, window=window)


@on_prefill
@pytest.mark.parametrize("scale", [0.0, -0.2, 1e-30, 1e-3])
def test_modifiers_take_any_scale(kernel, rng, scale):
    options = {"mask": rng.random((70, 200)) < 0.8, "alibi_slopes": rng.random(4, np.float32) / 8}
    kernel.check(*qkv(rng, 70, 200), scale=scale, **options)


@on_prefill
@pytest.mark.parametrize("mask_type", [bool, np.float16, np.float32])
def test_a_mask_may_broadcast_along_the_keys(kernel, rng, mask_type):
    keeps = rng.random((2, 1, 130, 1)) < 0.7
    kernel.check(*qkv(rng, 130, 500), mask=as_mask(rng, keeps, mask_type))


@on_prefill
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("cache_type", FP8S)
@pytest.mark.parametrize(
    ("head_dim", "softcap"), [(48, None), (128, None), (256, None), (96, 3.0), (192, 3.0)]
)
def test_chunks_from_a_paged_fp8_cache(kernel, rng, dtype, cache_type, head_dim, softcap):
    q_lens, kv_lens = [150, 0, 1, 70], np.int32([700, 9, 300, 70])
    q, k, v = qkv(rng, 150, 700, batch=4, head_dims=(head_dim,) * 2, dtype=dtype)
    k, v, table = paged(rng, k.astype(cache_type), v.astype(cache_type), kv_lens, 16)
    kernel.check(
        ragged(q, q_lens),
        k,
        v,
        q_ragged_offsets=offsets_of(q_lens),
        kv_lens=kv_lens,
        page_table=table,
        causal=True,
        softcap=softcap,
        k_scale=np.float32([0.5, 1.5]),
        v_scale=np.float32([2]),
    )


@on_prefill
@pytest.mark.parametrize(
    ("cache_type", "dtype", "page_size", "head_dims", "options"),
    [
        (E4M3, BFLOAT16, 16, (128, 128), {}),
        (E5M2, np.float16, 16, (72, 40), {"window": (90, 0)}),
        (E4M3, np.float16, 64, (256, 256), {"softcap": 3.0}),
        (BFLOAT16, BFLOAT16, 1, (64, 64), {"window": (200, 0)}),
        (np.float16, np.float16, 100, (192, 128), {}),
    ],
)
def test_gathers_a_cache(kernel, rng, cache_type, dtype, page_size, head_dims, options):
    q_lens, kv_lens = [200, 0, 1, 130], np.int32([700, 9, 0, 130])
    q, k, v = qkv(rng, 200, 700, batch=4, heads=(24, 2), head_dims=head_dims, dtype=dtype)
    k, v, table = paged(rng, k.astype(cache_type), v.astype(cache_type), kv_lens, page_size)
    options = options | {"q_ragged_offsets": offsets_of(q_lens), "page_table": table}
    options |= {"kv_lens": kv_lens, "causal": True, "k_scale": np.float32([0.5, 1.5])}
    (step,) = kernel.client.explain_attention(ragged(q, q_lens), k, v, **options).steps
    assert any("gathers" in note for note in step.notes), step
    kernel.check(ragged(q, q_lens), k, v, **options)


@on_prefill
@pytest.mark.parametrize("page_size", [4, 16])
def test_a_bad_page_fails_a_prompt(kernel, rng, page_size):
    kv_lens = np.int32([100, 300])
    q, k, v = qkv(rng, 100, 300)
    k, v, table = paged(rng, k, v, kv_lens, page_size)
    for bad in (-1, len(k), 2**31 - 1):
        wrong = table.copy()
        wrong[1, 7] = bad
        with pytest.raises(kw.Error, match="page"):
            kernel.run(q, k, v, kv_lens=kv_lens, page_table=wrong)
    kernel.check(q, k, v, kv_lens=kv_lens, page_table=table)


@on_prefill
def test_reads_in_place_what_it_has_no_room_to_gather(kernel, rng):
    q_lens, kv_lens = [100, 1, 90], np.int32([1500, 2000, 2000])
    q, k, v = qkv(rng, 100, 2000, batch=3, heads=(16, 1))
    k, v, table = paged(rng, k.astype(E4M3), v.astype(E4M3), kv_lens, 16)
    options = {"q_ragged_offsets": offsets_of(q_lens), "kv_lens": kv_lens, "page_table": table}
    kernel.check(ragged(q, q_lens), k, v, causal=True, **options)


@on_prefill
def test_gathers_an_fp8_cache_of_many_sequences(kernel, rng):
    q, k, v = qkv(rng, 40, 40, batch=70, heads=(4, 1))
    kernel.check(q, k.astype(E4M3), v.astype(E4M3), softcap=3.0)


@on_prefill
@pytest.mark.parametrize(("head_dim", "dtype"), [(64, BFLOAT16), (96, np.float16), (256, BFLOAT16)])
@pytest.mark.parametrize("form", ["padded", "ragged", "masked"])
def test_splits_the_keys_of_few_tiles(kernel, rng, head_dim, dtype, form):
    q_lens, kv_lens = [70, 0, 3], np.int32([2500, 300, 2])
    q, k, v = qkv(rng, 70, 2500, batch=3, head_dims=(head_dim,) * 2, dtype=dtype)
    options = {"causal": True, "sinks": normal(rng, 4, np.float32), "v_scale": np.float32([2, 3])}
    if form == "ragged":
        q = ragged(q, q_lens, spare_rows=2)
        options |= {"q_ragged_offsets": offsets_of(q_lens), "kv_lens": kv_lens}
    if form == "masked":
        options |= {"mask": np.arange(2500) < kv_lens.reshape(3, 1, 1, 1)}
        options |= {"dropout": 0.25, "training": True, "seed": 3}
    kernel.check(q, k, v, **options)


@on_prefill
def test_a_bad_first_offset_fails_a_call_whose_keys_are_split(kernel, rng):
    q, k, v = (x[0] for x in qkv(rng, 100, 2048, batch=1))
    options = {"kv_ragged_offsets": np.int32([0, 2048])}
    with pytest.raises(kw.Error, match="offset"):
        kernel.run(q, k, v, q_ragged_offsets=np.int32([5, 100]), **options)
    kernel.check(q, k, v, q_ragged_offsets=np.int32([0, 100]), **options)


@on_prefill
def test_a_lone_query_may_leave_no_room_to_gather(kernel, rng):
    q, k, v = qkv(rng, 1, 40, batch=1, heads=(1, 1), head_dims=(32, 32))
    kernel.check(q[0], k.astype(E4M3), v.astype(E4M3), q_ragged_offsets=np.int32([0, 1]))


@on_prefill
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("softcap", [0.5, 50.0, 1e6])
def test_softcap_is_accurate_without_a_log_sum_exp(kernel, rng, dtype, softcap):
    operands = qkv(rng, 200, 300, dtype=dtype)
    options = {"softcap": softcap, "scale": 1.0}
    assert_accurate(
        kernel.client.attention(*operands, **options),
        reference.attention(*operands, **options).o,
        reference.attention(*operands, round_to=dtype, **options).o,
    )


def test_fp8_queries_take_ragged_keys(prefill_client, rng):
    lengths = [300, 101]
    operands = (ragged(x, lengths, spare_rows=9) for x in qkv(rng, 300, 300, dtype=E4M3))
    offsets = offsets_of(lengths)
    check_fp8(prefill_client, *operands, q_ragged_offsets=offsets, kv_ragged_offsets=offsets)


@pytest.mark.parametrize("head_dim", [128, 256])
@pytest.mark.parametrize("name", [DECODE, f"{HOPPER}/fp8"])
def test_fp8_attention_over_many_values_near_one_is_not_biased(
    hopper_client, prefill_client, rng, head_dim, name
):
    client, queries = (hopper_client, 8) if name == DECODE else (prefill_client, 70)
    q, k, v = qkv(
        rng, queries, 131_072, batch=1, heads=(1, 1), head_dims=(head_dim,) * 2, dtype=np.float32
    )
    q, k, v = (x.astype(E4M3) for x in (q, k, 1 + v / 8))
    explanation = client.explain_attention(q, k, v, dtype=np.float16)
    assert explanation.kernels == [name], explanation
    o = client.attention(q, k, v, dtype=np.float16)
    # The values are independent of the scores, so the outputs scatter around their mean.
    assert o.mean(dtype=np.float64) == pytest.approx(v.astype(np.float64).mean(), rel=1e-3)


@on_prefill
def test_a_long_launch_whose_blocks_retire_computes_every_tile(kernel, rng):
    # With keys of 0, a causal row is the mean of the values so far.
    tokens, heads = 32_768, 8
    v = normal(rng, (1, tokens, 1, 128), np.float16)
    result = kernel.run(
        np.ones((1, tokens, heads, 128), np.float16), np.zeros_like(v), v, causal=True
    )
    means = v.cumsum(1, np.float64) / np.arange(1, tokens + 1)[:, None, None]
    assert (np.abs(result.o - means.astype(np.float32)) <= 1e-3 * np.abs(means) + 1e-5).all()
