"""Results that other attention kernels have got wrong, and a case for every tiling."""

import concurrent.futures
import itertools

import numpy as np
import pytest

from support.attention_inputs import (
    BFLOAT16,
    FP8S,
    HALVES,
    normal,
    offsets_of,
    paged,
    poisoned,
    qkv,
    ragged,
)
from support.attention_kernels import (
    DECODE,
    GENERAL_KERNELS,
    HOPPER,
    MATH,
    MEM_EFFICIENT,
    PORTABLE,
    case_on,
    only_on,
)

FLASH_HEAD_DIMS = [(64, 64), (128, 128), (256, 256)]
ALL_HEAD_DIMS = [*FLASH_HEAD_DIMS, (576, 512), (1024, 1024)]


def int32(*numbers):
    return np.array(numbers, np.int32)


@pytest.mark.parametrize(
    ("kernel", "dtype", "head_dims"),
    [
        case_on(*case)
        for choices in (
            ([HOPPER, PORTABLE], HALVES, FLASH_HEAD_DIMS),
            ([MEM_EFFICIENT], [*HALVES, np.float32], ALL_HEAD_DIMS),
            ([MATH], [*HALVES, np.float32, np.float64], ALL_HEAD_DIMS),
        )
        for case in itertools.product(*choices)
    ],
    indirect=["kernel"],
)
def test_every_tiling(kernel, rng, dtype, head_dims):
    q, k, v = qkv(rng, 150, 400, batch=1, heads=(2, 1), head_dims=head_dims, dtype=dtype)
    kernel.check(q, k, v, causal=True)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize("variants", ["positions", "scores"])
@only_on(*GENERAL_KERNELS)
def test_every_tiling_of_a_call_that_fills_the_gpu(kernel, rng, dtype, head_dim, variants):
    q, k, v = qkv(rng, 140, 200, heads=(36, 2), head_dims=(head_dim, head_dim - 8), dtype=dtype)
    lengths = int32(200, 150)
    if variants == "positions":
        k, v, table = paged(rng, k, v, lengths, 128)
        q = ragged(q, [140, 100], spare_rows=20)
        options = {"q_ragged_offsets": offsets_of([140, 100]), "page_table": table}
        options |= {"causal": True, "window": (130, 0), "sinks": normal(rng, 36, np.float32)}
    else:
        options = {"mask": rng.random((140, 200)) < 0.8, "softcap": 5.0, "q_lens": int32(140, 90)}
        options |= {"dropout": 0.25, "training": True, "seed": 0}
        if "hopper" not in kernel.name:
            k, v = k.astype(FP8S[0]), v.astype(FP8S[1])
    kernel.check(q, k, v, kv_lens=lengths, **options)


@pytest.mark.parametrize("junk", [np.nan, np.inf, -np.inf])
def test_nan_or_infinity_past_the_length_has_no_effect(kernel, rng, junk):
    q, k, v = qkv(rng, 1, 128)
    lengths = int32(32, 33)
    clean = kernel.check(q, k, v, kv_lens=lengths)
    dirty = kernel.run(q, poisoned(k, lengths, junk), poisoned(v, lengths, junk), kv_lens=lengths)
    np.testing.assert_array_equal(dirty.o, clean.o)


@pytest.mark.parametrize("page_size", [16, 64, 256])
def test_nan_in_the_tail_of_the_last_page_has_no_effect(kernel, rng, page_size):
    q, k, v = qkv(rng, 1, 300)
    lengths = int32(33, 290)
    k, v, table = paged(rng, k, v, lengths, page_size)
    assert np.isfinite(kernel.check(q, k, v, kv_lens=lengths, page_table=table).o).all()


@only_on(*GENERAL_KERNELS)
def test_nan_in_one_ragged_sequence_stays_there(kernel, rng):
    lengths = [5, 70, 9]
    q, k, v = (ragged(x, lengths) for x in qkv(rng, 70, 70, batch=3))
    offsets = {"q_ragged_offsets": offsets_of(lengths), "kv_ragged_offsets": offsets_of(lengths)}
    clean = kernel.check(q, k, v, **offsets)
    q[5:75] = k[5:75] = v[5:75] = np.nan
    dirty = kernel.run(q, k, v, **offsets)
    assert np.isnan(dirty.o[5:75]).all()
    np.testing.assert_array_equal(dirty.o[np.r_[:5, 75:84]], clean.o[np.r_[:5, 75:84]])


def test_very_low_scores_give_an_ordinary_softmax(kernel, rng):
    q, k, v = qkv(rng, 3, 200)
    q[...], k[...] = 0, 0
    q[..., :2], k[..., 0], k[..., 1] = (256, 1), -240, rng.integers(-2, 3, k.shape[:-1])
    low = kernel.run(q, k, v, scale=1.0)
    # Moving all of a row's scores by the same amount changes only its log-sum-exp.
    k[..., 0] = 0
    ordinary = kernel.check(q, k, v, scale=1.0)
    np.testing.assert_allclose(low.o, ordinary.o, atol=2e-3)
    np.testing.assert_allclose(low.lse, ordinary.lse - 256 * 240, rtol=1e-6)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("sign", [1, -1])
def test_huge_scores_pick_the_largest(kernel, rng, dtype, sign):
    # Scores of some 10^10, where one rounding of an exponent is enough to overflow its probability.
    q, k, v = qkv(rng, 3, 200, batch=1, heads=(1, 1), dtype=dtype)
    q[...], k[...] = 0, 0
    q[..., 0], k[..., 0] = sign * 30000, 128 * (50 + rng.permutation(200)[:, None])
    best = np.argmax(sign * k[0, :, 0, 0].astype(np.float64))
    o = kernel.run(q, k, v, scale=50.0).o
    np.testing.assert_array_equal(o.astype(np.float32), v[:, [best] * 3].astype(np.float32))


@pytest.mark.parametrize("bias", [-1e9, -1e30, np.finfo(np.float32).min])
@only_on(*GENERAL_KERNELS)
def test_a_huge_finite_bias_hides_no_row(kernel, rng, bias):
    q, k, v = qkv(rng, 3, 200)
    result = kernel.run(np.zeros_like(q), k, v, mask=np.full((3, 200), bias, np.float32))
    mean = v.astype(np.float64).mean(1, keepdims=True).repeat(2, 2)
    np.testing.assert_allclose(result.o, np.broadcast_to(mean, q.shape), atol=2e-4)


@only_on(*GENERAL_KERNELS)
def test_a_softcap_may_be_beyond_the_range_of_float32(kernel, rng):
    q, k, v = qkv(rng, 3, 200)
    q[:, 0] = 0
    kernel.assert_matches(kernel.run(q, k, v, softcap=1e300), q, k, v)
    kernel.assert_matches(kernel.run(q, k, v, softcap=1e-300), q, k, v, scale=0)


def test_scores_that_keep_growing_are_rescaled(kernel, rng):
    q, k, v = qkv(rng, 32, 700)
    q[..., 0], k[..., 0] = 4, np.linspace(-60, 60, 700)[:, None]
    kernel.check(q, k, v)


def test_causal_rows_without_a_key_are_zero(kernel, rng):
    result = kernel.check(*qkv(rng, 32 if kernel.name == DECODE else 300, 20), causal=True)
    assert not result.o[:, :-20].any()
    assert np.isneginf(result.lse[..., :-20]).all()
    assert np.isfinite(result.lse[..., -20:]).all()


@pytest.mark.parametrize("reach", [2**28, 2**30 - 1, 2**30, 2**63 - 1])
def test_windows_and_offsets_may_be_at_their_limits(kernel, rng, reach):
    operands = qkv(rng, 20, 150)
    kernel.check(*operands, q_offset=int32(2**28, -(2**28)), window=(reach, reach))


def test_each_call_uses_its_own_scale(kernel, rng):
    operands = qkv(rng, 20, 40)
    first = kernel.check(*operands, scale=0.05)
    kernel.check(*operands, scale=0.3)
    np.testing.assert_array_equal(kernel.run(*operands, scale=0.05).o, first.o)


@pytest.mark.parametrize(("batch", "heads"), [(65536, 1), (1, 65536)])
def test_no_grid_limit_shows_through(kernel, rng, batch, heads):
    q, k, v = qkv(rng, 1, 2, batch=batch, heads=(heads, heads), head_dims=(8, 8))
    # With one visible key, the output is that key's value.
    result = kernel.run(q, k, v, kv_lens=np.ones(batch, np.int32))
    np.testing.assert_array_equal(result.o, v[:, :1])


@pytest.mark.gpu
@pytest.mark.large
def test_a_pool_may_have_more_than_2_to_the_31_elements(kernel, rng):
    page_size, heads, head_dim = 64, 8, 128
    pages = 2**31 // (page_size * heads * head_dim) + 4
    q, k, v = qkv(rng, 3, 2 * page_size, batch=1, heads=(heads, heads), head_dims=(head_dim,) * 2)
    # The values are the keys' pool, two pages further on.
    pool = kernel.client.allocate((pages + 2, page_size, heads, head_dim), np.float16)
    pool[pages - 2 :].write(np.concatenate([k, v]).reshape(4, page_size, heads, head_dim))
    table = int32([pages - 2, pages - 1])
    result = kernel.run(q, pool[:pages], pool[2:], page_table=table, kv_lens=int32(100))
    pool.release()
    kernel.assert_matches(result, q, k, v, kv_lens=int32(100))


@only_on(MEM_EFFICIENT, MATH)
def test_float32_is_not_tf32(kernel):
    one, number = np.ones((1, 1, 1, 1), np.float32), np.full((1, 1, 1, 1), -44.54772, np.float32)
    result = kernel.run(one, number, number)
    assert result.o.item() == result.lse.item() == number.item()


def test_a_float32_output_is_rounded_once(client, rng):
    q, k, v = qkv(rng, 2, 1, heads=(2, 2))
    scale = np.float32([1.0001])
    o = client.attention(q, k, v, v_scale=scale, dtype=np.float32)
    np.testing.assert_allclose(o, np.broadcast_to(v.astype(np.float32) * scale, o.shape), rtol=1e-6)


@pytest.mark.parametrize("dtype", FP8S)
def test_fp8_queries_lose_nothing_more(client, rng, dtype):
    operands = qkv(rng, 20, 90, dtype=dtype)
    widened = client.attention(*(x.astype(BFLOAT16) for x in operands), backend="math")
    np.testing.assert_allclose(
        client.attention(*operands).astype(np.float32), widened.astype(np.float32), atol=2**-6
    )


def test_a_replayed_plan_reads_new_lengths_pages_and_seeds(kernel, rng):
    for lengths in ([200, 3], [0, 64], [17, 200], [65, 129]):
        q, k, v = qkv(rng, 4, 200)
        k, v, table = paged(rng, k, v, lengths, 16)
        dropout = {"dropout": 0.25, "training": True, "seed": rng.integers(2**62, size=1)}
        kernel.check(q, k, v, kv_lens=int32(*lengths), page_table=table, **dropout)


def test_a_replayed_plan_reads_other_resident_tensors(kernel, rng):
    calls = [qkv(rng, 4, 200) for _ in range(3)]
    residents = [[kernel.client.upload(x) for x in operands] for operands in calls]
    for index in (0, 0, 0, 1, 2, 1, 1, 0):
        kernel.assert_matches(kernel.run(*residents[index]), *calls[index])


def test_concurrent_calls_of_one_plan_get_their_own_bits(kernel, rng):
    calls = [(qkv(rng, 32, 600), rng.integers(1, 600, 2)) for _ in range(8)]
    alone = [kernel.check(*operands, kv_lens=lengths).o for operands, lengths in calls]
    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        together = threads.map(lambda call: kernel.run(*call[0], kv_lens=call[1]).o, calls * 4)
    np.testing.assert_array_equal(list(together), alone * 4)


def test_dropout_drops_its_share_and_only_in_training(client, rng):
    q, k, v = (np.zeros_like(x) for x in qkv(rng, 64, 256, dtype=np.float32))
    _, idle = client.attention(q, k, v, dropout=0.3, return_softmax=True)
    _, probabilities = client.attention(
        q, k, v, dropout=0.3, training=True, seed=0, return_softmax=True
    )
    np.testing.assert_allclose(idle, 1 / 256)
    np.testing.assert_allclose(probabilities[probabilities > 0], 1 / 256 / 0.7, rtol=1e-6)
    assert np.mean(probabilities == 0) == pytest.approx(0.3, abs=0.01)


@only_on(*GENERAL_KERNELS)
def test_ragged_prompts_and_decode_steps_share_a_paged_cache(kernel, rng):
    q_lens, kv_lens = [1, 200, 0, 1, 37], [500, 200, 9, 1, 300]
    q, k, v = qkv(rng, 200, 500, batch=5, head_dims=(128, 128), dtype=BFLOAT16)
    k, v, table = paged(rng, k, v, kv_lens, 64)
    kernel.check(
        ragged(q, q_lens),
        k,
        v,
        q_ragged_offsets=offsets_of(q_lens),
        kv_lens=int32(*kv_lens),
        page_table=table,
        causal=True,
        window=(255, 0),
        sinks=normal(rng, 4, np.float32),
    )
