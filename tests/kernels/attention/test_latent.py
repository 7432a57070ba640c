"""The Hopper kernel for latent attention: one KV head, whose values are part of its keys."""

import numpy as np
import pytest

import kernelwire as kw
from support.attention_inputs import (
    BFLOAT16,
    FP8S,
    HALVES,
    normal,
    offsets_of,
    paged,
    poisoned,
    ragged,
)
from support.attention_kernels import HOPPER, Kernel

pytestmark = pytest.mark.gpu


class Latent(Kernel):
    """Passes v as a view of k's resident storage."""

    def run(self, q, k, v, **options):
        resident = self.client.upload(k)
        strides = [stride // k.itemsize for stride in np.ascontiguousarray(k).strides]
        result = super().run(q, resident, resident.view(v.shape, strides, 0), **options)
        resident.release()
        return result

    def check(self, q, cache, v_head_dim=512, **options):
        return super().check(q, cache, cache[..., :v_head_dim], **options)


@pytest.fixture
def latent(hopper_client):
    return Latent(f"{HOPPER}/latent", hopper_client)


def operands(rng, q_len, kv_len, *, batch, heads, head_dim=576, dtype=BFLOAT16):
    q = normal(rng, (batch, q_len, heads, head_dim), dtype)
    return q, normal(rng, (batch, kv_len, 1, head_dim), dtype)


def paging(rng, cache, lengths, page_size):
    pool, _, table = paged(rng, cache, cache[..., :1], lengths, page_size)
    return pool, {"page_table": table, "kv_lens": np.int32(lengths)}


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(("heads", "page_size"), [(16, 64), (128, 16), (5, 1), (96, 100)])
def test_decode_splits_uneven_sequences(latent, rng, heads, page_size, dtype):
    q, cache = operands(rng, 1, 1500, batch=5, heads=heads, dtype=dtype)
    pool, pages = paging(rng, cache, [3, 0, 1500, 48, 530], page_size)
    latent.check(q, pool, **pages)


@pytest.mark.parametrize("heads", [16, 128])
def test_sequences_of_about_one_length_get_whole_splits(latent, rng, heads):
    lengths = np.int32([700, 690, 3, 0, *rng.integers(600, 700, 12)])
    q, cache = operands(rng, 1, 700, batch=16, heads=heads)
    latent.check(q, poisoned(cache, lengths), kv_lens=lengths)


def test_a_split_takes_many_short_sequences(latent, rng):
    lengths = rng.integers(0, 60, 600).astype(np.int32)
    q, cache = operands(rng, 1, 60, batch=600, heads=2)
    latent.check(q, poisoned(cache, lengths), kv_lens=lengths)


def test_a_split_may_hold_more_blocks_than_the_ring(latent, rng):
    q, cache = operands(rng, 4, 9000, batch=1, heads=64)
    q[..., 0], cache[..., 0] = 16, np.linspace(-300, 300, 9000)[:, None]  # Rescales as it goes.
    first = latent.check(q, cache, causal=True)
    np.testing.assert_array_equal(latent.run(q, cache, cache[..., :512], causal=True).o, first.o)


@pytest.mark.parametrize("heads", [3, 16, 128])
def test_ragged_prompts_and_decode_steps_share_a_cache(latent, rng, heads):
    q_lens = [1, 1600 // heads, 0, 2, 9]
    q, cache = operands(rng, max(q_lens), 600, batch=5, heads=heads)
    pool, pages = paging(rng, cache, [400, 600, 9, 97, 5], 64)
    q = ragged(q, q_lens, spare_rows=3)
    latent.check(q, pool, q_ragged_offsets=offsets_of(q_lens), causal=True, **pages)


def test_keys_may_be_ragged(latent, rng):
    lengths = [70, 0, 5, 130]
    q, cache = (ragged(x, lengths, 2) for x in operands(rng, 130, 130, batch=4, heads=4))
    offsets = dict.fromkeys(["q_ragged_offsets", "kv_ragged_offsets"], offsets_of(lengths))
    latent.check(q, cache, causal=True, **offsets)


@pytest.mark.parametrize("k_scale", [0.5, 0.0, -1.0])
def test_it_takes_lengths_windows_scales_and_sinks(latent, rng, k_scale):
    q, cache = operands(rng, 20, 500, batch=3, heads=8)
    q_lens, kv_lens = np.int32([20, 0, 11]), np.int32([500, 9, 101])
    latent.check(
        poisoned(q, q_lens),
        poisoned(cache, kv_lens),
        q_lens=q_lens,
        kv_lens=kv_lens,
        window=(130, 2),
        sinks=normal(rng, 8, np.float32),
        k_scale=np.float32([k_scale]),
        v_scale=np.float32([2]),
    )


@pytest.mark.parametrize("change", ["softcap", "alibi_slopes", "keeps", "bias"])
def test_it_changes_scores_across_splits(latent, rng, change):
    keeps = rng.random((2, 24, 3, 500)) < 0.3
    keeps[0, 1] = False
    options = {
        "softcap": {"softcap": 2.0, "scale": -0.04},
        "alibi_slopes": {"alibi_slopes": np.linspace(0, 0.5, 24, dtype=np.float32)},
        "keeps": {"mask": keeps, "window": (301, 0)},
        "bias": {"mask": np.where(keeps, normal(rng, keeps.shape, np.float32), -np.inf)},
    }[change]
    latent.check(*operands(rng, 3, 500, batch=2, heads=24), causal=True, **options)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(("cache_type", "head_dim"), [*((t, 576) for t in FP8S), (FP8S[0], 528)])
def test_the_cache_may_be_fp8(latent, rng, dtype, cache_type, head_dim):
    q, cache = operands(rng, 1, 4000, batch=3, heads=128, head_dim=head_dim, dtype=dtype)
    pool, pages = paging(rng, cache.astype(cache_type), [4000, 5, 3000], 16)
    latent.check(q, pool, k_scale=np.float32([0.5]), v_scale=np.float32([0.5]), **pages)


@pytest.mark.parametrize("dtype", HALVES)
def test_scores_from_an_fp8_cache_may_be_changed(latent, rng, dtype):
    q, cache = operands(rng, 2, 300, batch=2, heads=16, dtype=dtype)
    latent.check(q, cache.astype(FP8S[0]), softcap=2.0)


@pytest.mark.parametrize(("head_dim", "v_head_dim"), [(320, 256), (264, 8), (512, 488)])
def test_heads_may_be_narrower(latent, rng, head_dim, v_head_dim):
    q, cache = operands(rng, 2, 300, batch=2, heads=20, head_dim=head_dim)
    latent.check(q, cache, v_head_dim, causal=True)


def test_values_that_only_look_like_part_of_the_keys_are_read(hopper_client, rng):
    q, k = operands(rng, 2, 200, batch=2, heads=16)
    v = normal(rng, k.shape, k.dtype)
    view = hopper_client.upload(v).view((2, 200, 1, 512), (200 * 576, 576, 576, 1), 0)
    kernel, lengths = Kernel(f"{HOPPER}/latent", hopper_client), np.int32([200, 33])
    result = kernel.run(q, k, view, kv_lens=lengths)
    kernel.assert_matches(result, q, k, v[..., :512], kv_lens=lengths)


@pytest.mark.parametrize("name", ["page_table", "kv_lens", "q_ragged_offsets"])
def test_a_bad_index_fails_only_its_call(latent, rng, name):
    q, cache = operands(rng, 3, 128, batch=2, heads=16)
    pool, options = paging(rng, cache, [100, 128], 16)
    q, options["q_ragged_offsets"] = ragged(q, [3, 2]), offsets_of([3, 2])
    for bad in (-1, 2**31 - 1):
        wrong = options[name].copy()
        wrong[1] = bad
        with pytest.raises(kw.Error) as caught:
            latent.run(q, pool, pool[..., :512], **options | {name: wrong})
        assert caught.value.reason == "INDEX_OUT_OF_RANGE"
    latent.check(q, pool, **options)


def test_every_entry_of_a_long_page_table_is_checked(latent, rng):
    q, cache = operands(rng, 1, 900, batch=2, heads=1)
    pool, options = paging(rng, cache, [5, 900], 1)
    for entry in (0, 40, 100, 899):
        wrong = options["page_table"].copy()
        wrong[1, entry] = len(pool)
        with pytest.raises(kw.Error, match="page number"):
            latent.run(q, pool, pool[..., :512], **options | {"page_table": wrong})
