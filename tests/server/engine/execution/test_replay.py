"""Calls that repeat. A GPU replays them as CUDA graphs, and the CPU must give the same results."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kernelwire as kw
from reference.attention import attention

MIB = 1 << 20
# Enough to see a call, capture it, and replay it.
ROUNDS = 3


@pytest.fixture
def replays(request, device):
    """Whether this session's servers replay at all."""
    flags = request.config.getoption("server_flags")
    return device == "cuda" and "--exact_allocations" not in flags and "replay" not in flags


def counters(client):
    return client.server_info().replay


def scaled(size):
    """y = x * scale, for up to `size` floats."""
    graph = kw.Graph(np.float32)
    x = graph.input("x", [graph.dim("n", size)])
    graph.output("y", x * graph.scalar("scale", 1.0))
    return graph


def linear(size):
    graph = kw.Graph(np.float32)
    graph.output("y", graph.matmul(graph.input("x", [1, size]), graph.input("w", [size, size])))
    return graph


def small_integers(rng, *shape):
    """Their products and sums are exact."""
    return rng.integers(-8, 8, shape).astype(np.float32)


# On both sides of the sizes at which a kernel, a copy engine and a worker thread take over.
@pytest.mark.parametrize("size", [1, 5, 2049, 16_000, 17_000, MIB // 4])
def test_a_replay_takes_new_inputs_and_scalars(client, rng, replays, size):
    plan = client.compile(scaled(size))
    before = counters(client)
    for scale in range(1, 7):
        x = small_integers(rng, size)
        assert_array_equal(plan(x=x, scale=scale)["y"], x * scale)
    after = counters(client)
    assert (after.captures - before.captures, after.hits - before.hits) == (
        (1, 4) if replays else (0, 0)
    )


@pytest.mark.parametrize("bound", [False, True])
def test_calls_that_rotate_over_weights_replay_each_with_its_own(client, rng, replays, bound):
    plan = client.compile(linear(64))
    weights = [small_integers(rng, 64, 64) for _ in range(5)]
    residents = [client.upload(w) for w in weights]
    calls = [plan.bind(w=w) if bound else lambda x, w=w: plan(x=x, w=w) for w in residents]
    before = counters(client).hits
    for _ in range(ROUNDS):
        for w, call in zip(weights, calls, strict=True):
            x = small_integers(rng, 1, 64)
            assert_array_equal(call(x=x)["y"], x @ w)
    assert counters(client).hits - before >= (len(weights) if replays else 0)


def test_a_long_plan_replays_in_order(client, rng, replays):
    layers, size = 100, 64
    graph = kw.Graph(np.float16)
    y, w = graph.input("x", [1, size]), graph.input("w", [size, size]).transpose(1, 0)
    for _ in range(layers):
        y = graph.matmul(y, w)
    graph.output("y", y)
    shift = np.roll(np.eye(size, dtype=np.float16), 1, axis=0)
    plan = client.compile(graph).bind(w=shift)

    before = counters(client).hits
    for _ in range(5):
        x = small_integers(rng, 1, size).astype(np.float16)
        assert_array_equal(plan(x=x)["y"], np.roll(x, layers))
    assert counters(client).hits - before == (3 if replays else 0)


def test_views_of_one_tensor_do_not_share_a_replay(client, rng):
    plan = client.compile(scaled(64))
    x = small_integers(rng, 128)
    resident = client.upload(x)
    for _ in range(ROUNDS):
        for part in (np.s_[:64], np.s_[64:], np.s_[:60], np.s_[4:64]):
            assert_array_equal(plan(x=resident[part])["y"], x[part])


@pytest.mark.parametrize("bound", [False, True])
def test_a_replay_leaves_released_and_reallocated_memory_alone(start_server, rng, bound):
    client = start_server().connect()
    plan = client.compile(scaled(1000))

    def fill(target):
        call = plan.bind(y=target) if bound else lambda x: plan(x=x, y=target)
        for _ in range(ROUNDS):
            x = small_integers(rng, 1000)
            call(x=x)
            assert_array_equal(target.numpy(), x)

    for _ in range(3):
        released = client.allocate([1000], np.float32)
        fill(released)
        released.release()
        heir = client.allocate([1000], np.float32)  # The pool gives it the same address.
        fill(client.allocate([1000], np.float32))
        assert not heir.numpy().any()
        fill(heir)


def test_a_replay_leaves_memory_alone_that_its_stream_gave_up(start_server, rng):
    client = start_server("--streams=1", f"--max_memory_bytes={128 * MIB}").connect()
    plan = client.compile(scaled(5 * MIB))
    heirs = []

    def replay_small():
        heirs.append(client.allocate([64], np.float32))
        for _ in range(ROUNDS):
            x = small_integers(rng, 8)
            assert_array_equal(plan(x=x)["y"], x)

    replay_small()
    # The stream's buffers grow, and then are too large to keep.
    for size in (10_000, 5 * MIB):
        for scale in range(ROUNDS):
            assert (plan(x=np.ones(size, np.float32), scale=scale)["y"] == scale).all()
        replay_small()
    # The pool gives memory back to the device to make room for these.
    for size in (60 * MIB, 70 * MIB):
        client.allocate([size], np.uint8).release()
        replay_small()
    assert not any(heir.numpy().any() for heir in heirs)


def test_a_growing_sequence_neither_recompiles_nor_recaptures(client, rng, replays):
    steps, shape = 12, (1, 1, 2, 64)
    graph = kw.Graph(np.float16)
    new, length = graph.input("new", shape), graph.input("length", [1], np.int32)
    cache = graph.cache_append(graph.input("cache", (1, 256, 2, 64)), new, length)
    graph.output("o", graph.attention(new, cache, cache, kv_lens=length + 1))
    step = client.compile(graph).bind(cache=client.allocate((1, 256, 2, 64), np.float16))

    rows = rng.standard_normal((1, steps, 2, 64)).astype(np.float16)
    before = client.server_info()
    for i in range(steps):
        o = step(new=rows[:, i : i + 1], length=np.int32([i]))["o"]
        seen = rows[:, : i + 1]
        assert_allclose(o, attention(rows[:, i : i + 1], seen, seen).o, atol=4e-3)
    after = client.server_info()
    assert after.plan_cache.misses == before.plan_cache.misses
    assert after.replay.captures - before.replay.captures == (1 if replays else 0)
    assert after.replay.hits - before.replay.hits == (steps - 2 if replays else 0)


def test_a_bad_index_fails_one_replay_and_not_the_next(client):
    graph = kw.Graph(np.float32)
    graph.output("y", graph.gather(graph.input("x", [4]), graph.input("i", [1], np.int32)))
    plan = client.compile(graph)
    x = np.float32([5, 6, 7, 8])
    for i in range(4):
        assert plan(x=x, i=np.int32([i]))["y"] == x[i]
        with pytest.raises(kw.Error, match=str(40 + i)):
            plan(x=x, i=np.int32([40 + i]))


def test_one_plan_replayed_from_many_threads_gives_each_call_its_own_result(start_server, rng):
    client = start_server("--rpc_threads=4").connect()
    w = small_integers(rng, 64, 64)
    plan = client.compile(linear(64)).bind(w=w)

    def work(xs):
        with client.stream() as stream:
            futures = [stream.submit(plan, {"x": x}) for x in xs]
            assert_array_equal([future.result()["y"] for future in futures], xs @ w)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, small_integers(rng, 8, 100, 1, 64)))


@pytest.mark.gpu
@pytest.mark.parametrize(("flag", "kept"), [("--replay=false", 0), ("--replay_cache_entries=2", 2)])
def test_flags_bound_the_graphs_that_are_kept(start_server, replays, flag, kept):
    client = start_server("--streams=1", flag).connect()
    plan = client.compile(scaled(8))
    for size in np.repeat([8, 7, 6, 5], ROUNDS):
        assert_array_equal(plan(x=np.ones(size, np.float32))["y"], np.ones(size))
    assert counters(client).graphs == (kept if replays else 0)


def test_timings_come_on_request(client):
    request = kw.proto.ExecuteRequest(graph=scaled(MIB // 8).proto)
    request.bindings.add(name="x", data={"dims": [MIB // 8], "raw": bytes(MIB // 2)})
    assert not client.rpc.Execute(request).HasField("timings")
    request.return_timings = True
    for _ in range(ROUNDS):
        timings = client.rpc.Execute(request).timings
        assert min(timings.queue_ns, timings.copy_ns, timings.device_ns) > 0
        assert timings.batched_calls == 1
