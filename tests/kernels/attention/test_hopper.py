"""What only the Hopper kernels do: split keys, many tiles per block, and products in FP8."""

import numpy as np
import pytest

from support.attention_inputs import FP8S, HALVES, normal, offsets_of, paged, poisoned, qkv, ragged
from support.attention_kernels import DECODE, HOPPER, Kernel, check_fp8
from support.one_call import BFLOAT16, E4M3

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize("cache_type", [None, *FP8S])
@pytest.mark.parametrize(("queries", "heads"), [(1, 4), (3, 4), (7, 4), (5, 20)])
def test_every_tiling_of_decode(decode_kernel, rng, dtype, head_dim, cache_type, queries, heads):
    # One sequence is split over more blocks than are merged at once, and some are not split.
    lengths = np.array([3, 0, 2400, 1, 700], np.int32)
    head_dims = head_dim, head_dim
    q, k, v = qkv(rng, queries, 2400, batch=5, heads=(heads, 1), head_dims=head_dims, dtype=dtype)
    k, v, table = paged(rng, *(x.astype(cache_type or dtype) for x in (k, v)), lengths, 16)
    decode_kernel.check(q, k, v, kv_lens=lengths, page_table=table, causal=True)


@pytest.mark.parametrize("page_size", [1, 3, 20])
@pytest.mark.parametrize(
    ("head_dim", "cache_type", "queries"),
    [(40, None, 2), (128, None, 40), (256, None, 2), (48, E4M3, 2), (128, E4M3, 2), (256, E4M3, 2)],
)
def test_decode_gathers_pages_of_any_size(
    decode_kernel, rng, head_dim, cache_type, queries, page_size
):
    lengths = np.array([3, 0, 1500, 130], np.int32)
    q, k, v = qkv(rng, queries, 1500, batch=4, heads=(4, 2), head_dims=(head_dim,) * 2)
    k, v = (poisoned(x.astype(cache_type or x.dtype), lengths) for x in (k, v))
    k, v, table = paged(rng, k, v, lengths, page_size)
    decode_kernel.check(q, k, v, kv_lens=lengths, page_table=table, causal=True)


@pytest.mark.sanitize
@pytest.mark.parametrize("page_size", [None, 16])
@pytest.mark.parametrize("queries", [1, 3, 8])
@pytest.mark.parametrize("head_dims", [(40, 24), (72, 128), (200, 200)])
def test_decode_takes_fp8_rows_of_any_multiple_of_8(
    decode_kernel, rng, head_dims, queries, page_size
):
    options = {"kv_lens": np.int32([3, 700, 0, 130]), "causal": True}
    q, k, v = qkv(rng, queries, 700, batch=4, heads=(12, 3), head_dims=head_dims)
    k, v = (poisoned(x.astype(E4M3), options["kv_lens"]) for x in (k, v))
    if page_size:
        k, v, options["page_table"] = paged(rng, k, v, options["kv_lens"], page_size)
    decode_kernel.check(q, k, v, **options)


@pytest.mark.parametrize("change", ["softcap", "alibi_slopes", "keeps", "bias"])
@pytest.mark.parametrize("queries", [1, 16])
def test_decode_changes_scores_across_splits(decode_kernel, rng, change, queries):
    keeps = rng.random((2, 4, queries, 2000)) < 0.3
    keeps[0, 1] = False
    options = {
        "softcap": {"softcap": 2.0},
        "alibi_slopes": {"alibi_slopes": np.float32([0.5, 0.1, 0.01, 0])},
        "keeps": {"mask": keeps},
        "bias": {"mask": np.where(keeps, normal(rng, keeps.shape, np.float32), -np.inf)},
    }[change]
    decode_kernel.check(*qkv(rng, queries, 2000, batch=2, heads=(4, 1)), causal=True, **options)


@pytest.mark.parametrize(("head_dim", "cache_type"), [(64, None), (128, E4M3), (256, None)])
@pytest.mark.parametrize("queries", [1, 3, 8])
def test_decode_drops_the_keys_that_other_kernels_do(
    decode_kernel, rng, head_dim, cache_type, queries
):
    """The window starts within a group of keys that share their random draws."""
    q, k, v = qkv(rng, queries, 900, heads=(8, 2), head_dims=(head_dim,) * 2)
    k, v = (x.astype(cache_type or x.dtype) for x in (k, v))
    dropout = {"dropout": 0.25, "training": True, "seed": 5}
    decode_kernel.check(q, k, v, kv_lens=np.int32([900, 77]), window=(700, 0), **dropout)


@pytest.mark.parametrize("cache_type", [None, E4M3])
@pytest.mark.parametrize(("queries", "heads"), [(1, (71, 1)), (7, (20, 2)), (8, (64, 1))])
def test_decode_takes_several_tiles_of_rows(decode_kernel, rng, queries, heads, cache_type):
    lengths = np.array([70, 1900, 0], np.int32)
    q, k, v = qkv(rng, queries, 1900, batch=3, heads=heads, head_dims=(64, 64))
    k, v = (poisoned(x.astype(cache_type or x.dtype), lengths) for x in (k, v))
    decode_kernel.check(q, k, v, kv_lens=lengths, causal=True)


@pytest.mark.parametrize("keys", ["padded", "ragged", "paged", "gathered"])
@pytest.mark.parametrize(
    "q_lens", [[1, 1, 1, 1, 1], [1, 0, 64, 3, 0], [1, 200, 64, 65, 2], [0, 0, 66, 0, 0]], ids=str
)
@pytest.mark.parametrize(
    ("cache_type", "heads"), [(None, (6, 2)), (None, (40, 2)), (E4M3, (40, 5))]
)
def test_decode_takes_ragged_queries_of_any_lengths(
    decode_kernel, rng, keys, q_lens, cache_type, heads
):
    """It leaves the long sequences to prefill, unless they are too few to repay a launch."""
    kv_lens = np.array([3000, 700, 1500, 65, 0], np.int32)
    q, k, v = qkv(rng, 200, 3000, batch=5, heads=heads)
    k, v = (poisoned(x.astype(cache_type or x.dtype), kv_lens) for x in (k, v))
    options = {"kv_lens": kv_lens, "q_ragged_offsets": offsets_of(q_lens), "causal": True}
    if keys == "ragged":
        k, v = ragged(k, kv_lens, 10), ragged(v, kv_lens, 10)
        options["kv_ragged_offsets"] = offsets_of(kv_lens)
    elif keys != "padded":
        k, v, options["page_table"] = paged(rng, k, v, kv_lens, 32 if keys == "paged" else 5)
    decode_kernel.check(ragged(q, q_lens, spare_rows=sum(q_lens) % 2), k, v, **options)


@pytest.mark.parametrize("layout", ["padded", "paged", "ragged queries"])
@pytest.mark.parametrize(
    ("head_dim", "cache_type", "heads", "queries"),
    [
        pytest.param(128, None, (32, 8), 1, marks=pytest.mark.sanitize),
        (128, E4M3, (8, 8), 3),
        (64, None, (24, 8), 5),
        (64, E4M3, (16, 8), 2),
        (80, None, (128, 8), 1),
        (256, None, (16, 8), 1),
        (256, E4M3, (8, 8), 1),
    ],
)
def test_decode_takes_a_large_batch(
    decode_kernel, rng, layout, head_dim, cache_type, heads, queries
):
    batch, keys = 50, 300
    lengths = np.int32([0, 1, keys, *rng.integers(0, keys, batch - 3)])
    q, k, v = qkv(rng, queries, keys, batch=batch, heads=heads, head_dims=(head_dim,) * 2)
    k, v = (poisoned(x.astype(cache_type or x.dtype), lengths) for x in (k, v))
    scales = {
        name: rng.uniform(0.5, 1.5, heads[1]).astype(np.float32) for name in ("k_scale", "v_scale")
    }
    options = {
        "kv_lens": lengths,
        "causal": True,
        "sinks": normal(rng, heads[0], np.float32),
        **scales,
    }
    if layout == "padded":
        options["mask"] = rng.random((batch, heads[0], queries, keys)) < 0.9
    elif layout == "paged":
        k, v, options["page_table"] = paged(rng, k, v, lengths, 64)
        options["window"] = 200, 0
    else:
        q_lens = [1] * (batch - 2) + [0, queries]
        q, options["q_ragged_offsets"] = ragged(q, q_lens), offsets_of(q_lens)
    decode_kernel.check(q, k, v, **options)


@pytest.mark.parametrize("dtype", FP8S)
@pytest.mark.parametrize(("queries", "name"), [(2, DECODE), (150, HOPPER)])
def test_fp8_queries_are_widened_for_what_the_fp8_kernel_lacks(
    hopper_client, rng, dtype, queries, name
):
    q, k, v = qkv(rng, queries, 300, dtype=dtype)
    Kernel(name, hopper_client).check(q, k, v, softcap=3.0, dtype=BFLOAT16)


@pytest.mark.parametrize("size", [2.0**-100, 1, 2.0**100])
def test_bfloat16_queries_keep_their_range_on_an_fp8_cache(decode_kernel, rng, size):
    q, k, v = qkv(rng, 2, 300, dtype=np.float32)
    q[0, 0, 0] = 0
    decode_kernel.check(
        (q * size).astype(BFLOAT16), k.astype(E4M3), v.astype(E4M3), scale=0.125 / size
    )


@pytest.mark.parametrize("page_size", [1, 16, 64])
def test_decode_starts_its_blocks_at_the_window(decode_kernel, rng, page_size):
    lengths = np.array([100, 129, 1000, 777], np.int32)
    q, k, v = qkv(rng, 2, 1000, batch=4, heads=(8, 1))
    k, v, table = paged(rng, k, v, lengths, page_size)
    sinks = normal(rng, 8, np.float32)
    decode_kernel.check(q, k, v, kv_lens=lengths, page_table=table, window=(127, 0), sinks=sinks)


def test_decode_balances_many_sequences(decode_kernel, rng):
    lengths = rng.integers(0, 400, 150).astype(np.int32)
    q, k, v = qkv(rng, 1, 400, batch=150, heads=(6, 3), head_dims=(32, 32))
    decode_kernel.check(q, poisoned(k, lengths), poisoned(v, lengths), kv_lens=lengths)


def test_decode_gives_the_same_bits_whichever_split_finishes_last(decode_kernel, rng):
    operands = qkv(rng, 1, 9000, batch=1, heads=(8, 2), head_dims=(128, 128))
    first = decode_kernel.check(*operands)
    for _ in range(10):
        np.testing.assert_array_equal(decode_kernel.run(*operands).o, first.o)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("head_dims", [(40, 64), (128, 128), (192, 128), (256, 256)])
@pytest.mark.parametrize("causal", [False, True])
def test_every_tiling_in_fp8(prefill_client, rng, dtype, head_dims, causal):
    q, k, v = qkv(rng, 200, 1300, heads=(2, 1), head_dims=head_dims, dtype=E4M3)
    check_fp8(prefill_client, q, k, v, dtype, causal=causal)


@pytest.mark.parametrize("k_scale", [0.5, 0.0, -1.0])
def test_fp8_takes_lengths_windows_scales_and_sinks(prefill_client, rng, k_scale):
    q_lens, kv_lens = [150, 0, 300], np.array([500, 9, 101], np.int32)
    q, k, v = qkv(rng, 300, 500, batch=3, dtype=E4M3)
    check_fp8(
        prefill_client,
        ragged(q, q_lens, spare_rows=7),
        poisoned(k, kv_lens),
        poisoned(v, kv_lens),
        q_ragged_offsets=offsets_of(q_lens),
        kv_lens=kv_lens,
        window=(130, 0),
        sinks=normal(rng, 4, np.float32),
        k_scale=np.float32([k_scale]),
        v_scale=np.float32([2, 0.25]),
    )


@pytest.mark.parametrize("head_dim", [128, 256])
@pytest.mark.parametrize("growth", [0, 12])
def test_long_fp8_rows_keep_adding_up(prefill_client, rng, head_dim, growth):
    q, k, v = qkv(
        rng, 70, 30000, batch=1, heads=(1, 1), head_dims=(head_dim,) * 2, dtype=np.float32
    )
    # Values of one sign grow the accumulators, and growing scores rescale them.
    q[..., 0], k[..., 0] = 8, np.linspace(0, growth, 30000)[:, None]
    check_fp8(prefill_client, *(x.astype(E4M3) for x in (q, k, v + 2)))
