"""Lengths, offsets and pages: bad ones, empty ones, and the ways to write them."""

import grpc
import numpy as np
import pytest

import kernelwire as kw
from reference import attention as reference
from reference.accuracy import assert_accurate
from support.attention_inputs import normal, offsets_of, paged, qkv, ragged


def assert_refused(call, *words):
    with pytest.raises(kw.Error) as caught:
        call()
    assert caught.value.code == grpc.StatusCode.INVALID_ARGUMENT
    assert caught.value.reason == "INDEX_OUT_OF_RANGE"
    for word in words:
        assert str(word) in str(caught.value)


def assert_is_attention(o, q, k, v, **options):
    baseline = reference.attention(q, k, v, round_to=q.dtype, **options)
    assert_accurate(o, reference.attention(q, k, v, **options).o, baseline.o)


@pytest.mark.parametrize("name", ["q_lens", "kv_lens"])
def test_a_bad_length_fails_only_its_call(kernel, rng, name):
    operands = qkv(rng, 32, 32)
    for bad in (-1, 33, 2**31, 2**32 + 5, -(2**63)):
        lengths = {name: np.array([7, bad])}
        assert_refused(lambda lengths=lengths: kernel.run(*operands, **lengths), "length", bad)
    kernel.check(*operands, **{name: np.array([7, 32])})


def test_a_query_offset_out_of_all_range_is_refused(kernel, rng):
    operands = qkv(rng, 4, 4)
    assert_refused(lambda: kernel.run(*operands, q_offset=np.array([2**40])), "position")


@pytest.mark.parametrize("name", ["q_ragged_offsets", "kv_ragged_offsets"])
def test_bad_offsets_fail_only_their_call(kernel, rng, name):
    operands = [ragged(x, [10, 20, 10]) for x in qkv(rng, 20, 20, batch=3)]
    good = dict.fromkeys(["q_ragged_offsets", "kv_ragged_offsets"], np.array([0, 10, 30, 40]))
    for bad in (
        [1, 10, 30, 40],
        [0, 30, 10, 40],
        [0, -5, 30, 40],
        [0, 10, 30, 41],
        [0, 2**62, 5, 9],
    ):
        offsets = good | {name: np.array(bad)}
        assert_refused(lambda offsets=offsets: kernel.run(*operands, **offsets), "offset")
    kernel.check(*operands, **good)


def test_a_bad_page_fails_only_its_call(kernel, rng):
    q, k, v = qkv(rng, 2, 800)
    lengths = np.array([100, 800])
    k, v, table = paged(rng, k, v, lengths, 8)
    for entry, bad in ((0, -1), (99, len(k)), (41, 2**31 - 1)):
        wrong = table.copy()
        wrong[1, entry] = bad
        assert_refused(
            lambda wrong=wrong: kernel.run(q, k, v, kv_lens=lengths, page_table=wrong), "page", bad
        )
    assert_refused(lambda: kernel.run(q, k, v, kv_lens=lengths + 1, page_table=table), "length")
    kernel.check(q, k, v, kv_lens=lengths, page_table=table)


def test_a_ragged_sequence_may_not_outgrow_its_room_or_its_mask(kernel, rng):
    operands = [ragged(x, [10, 20]) for x in qkv(rng, 20, 20)]
    offsets = dict.fromkeys(["q_ragged_offsets", "kv_ragged_offsets"], offsets_of([10, 20]))
    for more in (
        {"q_lens": np.array([11, 20])},
        {"kv_lens": np.array([11, 20])},
        {"mask": np.ones((19, 20), bool)},
        {"mask": np.ones((20, 19), bool)},
    ):
        assert_refused(lambda more=more: kernel.run(*operands, **offsets, **more), "length")


def test_offsets_may_count_elements(client, rng):
    rows = offsets_of([3, 9])
    q, k, v = (ragged(x, [3, 9]) for x in qkv(rng, 9, 9, head_dims=(32, 16)))
    graph = kw.Graph(np.float16)
    operands = {"q": q, "k": k, "v": v}
    offsets = {f"{name}_at": rows * x[0].size for name, x in operands.items()}
    tensors = {name: graph.input_like(name, x) for name, x in (operands | offsets).items()}
    for name in operands:
        tensors[name].ragged(tensors.pop(f"{name}_at"), multiplier=1)
    graph.output("o", graph.attention(**tensors))
    plan = client.compile(graph)

    o = plan(operands | offsets)["o"]
    assert_is_attention(o, q, k, v, q_ragged_offsets=rows, kv_ragged_offsets=rows)
    inside_a_row, other_rows = offsets["v_at"] + np.int32([0, 1, 0]), offsets_of([4, 8]) * v[0].size
    for bad in (inside_a_row, other_rows):
        assert_refused(lambda bad=bad: plan(operands | offsets, v_at=bad), "offset")


def test_named_sizes_may_be_anything_up_to_their_maxima(client, rng):
    graph = kw.Graph(np.float16)
    batch, rows, keys = graph.dim("batch", 4), graph.dim("rows", 300), graph.dim("keys", 300)
    q = graph.input("q", [batch, rows, 4, 20])
    k, v = (graph.input(name, [batch, keys, 2, 20]) for name in "kv")
    graph.output("o", graph.attention(q, k, v, causal=True))
    plan = client.compile(graph)
    for batch, rows, keys in (
        (4, 300, 300),
        (1, 1, 1),
        (3, 5, 200),
        (2, 7, 0),
        (0, 3, 3),
        (2, 0, 9),
    ):
        q, k, v = qkv(rng, rows, keys, batch=batch, head_dims=(20, 20))
        assert_is_attention(plan(q=q, k=k, v=v)["o"], q, k, v, causal=True)


@pytest.mark.parametrize("rows", [1, 100])
@pytest.mark.parametrize(("pages", "max_pages"), [(0, 2), (1, 0), (0, 0)])
def test_an_empty_pool_or_table_gives_zeros(client, rng, rows, pages, max_pages):
    graph = kw.Graph(np.float16)
    q, pool = (
        graph.input("q", [9, rows, 2, 64]),
        graph.input("pool", [graph.dim("pages", 4), 64, 2, 64]),
    )
    table = graph.input("table", [9, graph.dim("max_pages", 2)], dtype=np.int32)
    lengths = graph.input("lengths", [1], dtype=np.int32)
    graph.output("o", graph.attention(q, pool, pool, page_table=table, kv_lens=lengths))
    plan = client.compile(graph)
    operands = {
        "q": normal(rng, (9, rows, 2, 64), np.float16),
        "pool": np.full((pages, 64, 2, 64), np.nan, np.float16),
        "table": np.zeros((9, max_pages), np.int32),
    }
    assert not plan(operands, lengths=np.int32([0]))["o"].any()
    assert_refused(lambda: plan(operands, lengths=np.int32([1])))


@pytest.mark.parametrize("keys", ["ragged", "padded"])
def test_tokens_without_any_sequence_are_zero(client, rng, keys):
    graph = kw.Graph(np.float16)
    batch = graph.dim("batch", 4)
    offsets = graph.input("offsets", [batch + 1], dtype=np.int32)
    x = graph.input("x", [6, 2, 64])
    operands = {"x": normal(rng, (6, 2, 64), np.float16), "offsets": np.int32([0])}
    if keys == "ragged":
        cache = x.ragged(offsets)
    else:
        cache = graph.input("cache", [batch, 500, 2, 64])
        operands["cache"] = np.empty((0, 500, 2, 64), np.float16)
    graph.output("o", graph.attention(x, cache, cache, q_ragged_offsets=offsets))
    o = client.upload(np.ones((6, 2, 64), np.float16))
    client.compile(graph)(operands, o=o)
    assert not o.numpy().any()
