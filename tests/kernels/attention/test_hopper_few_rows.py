"""Hopper's decode kernel for few query rows, in which each warp takes a range of the keys."""

import numpy as np
import pytest

import kernelwire as kw
from reference import attention as reference
from reference.accuracy import assert_accurate
from support.attention_inputs import normal, offsets_of, paged, poisoned, qkv, ragged
from support.one_call import E4M3

pytestmark = pytest.mark.gpu
SANITIZE = pytest.mark.sanitize


@pytest.mark.parametrize(
    "keys", [1, 100, pytest.param(270, marks=SANITIZE), pytest.param(2049, marks=SANITIZE), 20000]
)
@pytest.mark.parametrize(("head_dim", "heads"), [(64, (14, 2)), (128, (12, 4)), (128, (52, 4))])
def test_one_sequence_may_take_any_number_of_warps_and_splits(
    decode_kernel, rng, keys, head_dim, heads
):
    operands = qkv(rng, 1, keys, batch=1, heads=heads, head_dims=(head_dim,) * 2)
    decode_kernel.check(*operands, sinks=normal(rng, heads[0], np.float32))


@pytest.mark.parametrize("head_dim", [64, 256])
def test_splits_merge_in_groups_wherever_a_sequence_begins(decode_kernel, rng, head_dim):
    """Some values are 0, which is also what a split finds before another has sent it any."""
    q, k, v = qkv(rng, 1, 9000, batch=4, heads=(3, 1), head_dims=(head_dim,) * 2)
    q[0], v[..., ::3] = 0, 0
    for lengths in ([9000, 10, 4500, 9000], [2048, 2176, 1920, 4100], [0, 9000, 0, 0]):
        decode_kernel.check(q, k, v, kv_lens=np.int32(lengths))


@pytest.mark.parametrize(
    ("head_dims", "cache_type"), [((40, 24), None), pytest.param((96, 80), E4M3, marks=SANITIZE)]
)
@pytest.mark.parametrize("heads", [(24, 8), (28, 4)])
def test_a_warp_may_take_many_sequences(decode_kernel, rng, head_dims, cache_type, heads):
    batch, keys = 700, 70
    lengths, queries = rng.integers(0, keys, batch), rng.integers(0, 3, batch)
    queries[100:200] = 0
    q, k, v = qkv(rng, 2, keys, batch=batch, heads=heads, head_dims=head_dims)
    k, v = (poisoned(x.astype(cache_type or x.dtype), lengths) for x in (k, v))
    decode_kernel.check(q, k, v, kv_lens=lengths, q_lens=queries, causal=True)


def test_the_shortest_rows_share_multiprocessors_in_a_large_call(decode_kernel, rng):
    lengths = rng.integers(0, 2100, 8)
    q, k, v = qkv(rng, 1, 2100, batch=8, heads=(16, 8), head_dims=(32, 32))
    k, v = (poisoned(x.astype(E4M3), lengths) for x in (k, v))
    decode_kernel.check(q, k, v, kv_lens=lengths)


@SANITIZE
def test_a_sequence_may_have_more_queries_than_the_mean(decode_kernel, rng):
    q_lens, kv_lens = [0] * 30 + [1, 21, 0, 2], rng.integers(30, 900, 34)
    q, k, v = qkv(rng, 21, 900, batch=34, heads=(6, 2))
    decode_kernel.check(
        ragged(q, q_lens, spare_rows=3),
        poisoned(k, kv_lens),
        poisoned(v, kv_lens),
        q_ragged_offsets=offsets_of(q_lens),
        kv_lens=kv_lens,
        window=(500, 0),
    )


@pytest.mark.parametrize("batch", [1, pytest.param(50, marks=SANITIZE), 1100])
def test_a_bad_length_or_page_is_found_in_a_batch_of_any_size(decode_kernel, rng, batch):
    lengths = np.full(batch, 40)
    q, k, v = qkv(rng, 1, 40, batch=batch, heads=(2, 1), head_dims=(8, 8))
    k, v, table = paged(rng, k, v, lengths, 1)
    for index in {0, batch // 2, batch - 1}:
        bad_lengths, bad_table = lengths.copy(), table.copy()
        bad_lengths[index], bad_table[index, -1] = 41, len(k)
        with pytest.raises(kw.Error, match="length"):
            decode_kernel.run(q, k, v, kv_lens=bad_lengths, page_table=table)
        with pytest.raises(kw.Error, match="page"):
            decode_kernel.run(q, k, v, kv_lens=lengths, page_table=bad_table)
    decode_kernel.check(q, k, v, kv_lens=lengths, page_table=table)


def test_lengths_may_come_from_the_kernel_before(hopper_client, rng):
    operands = dict(zip("qkv", qkv(rng, 1, 3000), strict=True))
    graph = kw.Graph(np.float16)
    tensors = {name: graph.input_like(name, x) for name, x in operands.items()}
    graph.output("o", graph.attention(**tensors, kv_lens=graph.input("last", [2], "int32") + 1))
    plan = hopper_client.compile(graph)
    for lengths in (np.int32([3000, 5]), np.int32([17, 2500]), np.int32([900, 900])):
        exact, baseline = (
            reference.attention(**operands, kv_lens=lengths, round_to=dtype).o
            for dtype in (np.float64, np.float16)
        )
        assert_accurate(plan(operands, last=lengths - 1)["o"], exact, baseline)


@SANITIZE
def test_a_plan_for_mixed_batches_takes_a_lone_sequence_of_two_tiles(hopper_client, rng):
    q, k, v = qkv(rng, 128, 256, batch=1, heads=(8, 2), head_dims=(128, 128))
    graph = kw.Graph(np.float16)
    batch = graph.dim("batch", 4)
    o = graph.attention(
        graph.input_like("q", q[0]),
        *(graph.input(name, [batch, *k.shape[1:]]) for name in "kv"),
        q_ragged_offsets=graph.input("offsets", [batch + 1], "int32"),
        kv_lens=graph.input("lengths", [batch], "int32"),
    )
    graph.output("o", o)
    offsets, lengths = np.int32([0, 4]), np.int32([112])
    actual = hopper_client.compile(graph)(q=q[0], k=k, v=v, offsets=offsets, lengths=lengths)["o"]
    exact, baseline = (
        reference.attention(q[0], k, v, q_ragged_offsets=offsets, kv_lens=lengths, round_to=dtype).o
        for dtype in (np.float64, np.float16)
    )
    assert_accurate(actual, exact, baseline)


@pytest.mark.parametrize("page_size", [1, 16])
def test_a_bad_page_of_a_prompt_is_found_in_a_mixed_call(decode_kernel, rng, page_size):
    q_lens, lengths = [1, 100, 1], np.int32([320] * 3)
    q, k, v = qkv(rng, 100, 320, batch=3, heads=(4, 2))
    k, v, table = paged(rng, k, v, lengths, page_size)
    table[1, 5] = len(k)
    options = {"q_ragged_offsets": offsets_of(q_lens), "kv_lens": lengths, "page_table": table}
    with pytest.raises(kw.Error, match="page"):
        decode_kernel.run(ragged(q, q_lens), k, v, **options)
