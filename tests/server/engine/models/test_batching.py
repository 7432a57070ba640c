"""Batching on the real server. engine_test decides who waits for whom."""

import numpy as np
import pytest

import kernelwire as kw
from kernelwire import proto
from server.engine.models.small_models import embedded, float_outputs, model_call, save_embedder

CALLS = 60


def pipelined(client, calls):
    requests = [proto.ExecuteStreamRequest(call=call) for call in calls]
    return list(client.rpc.ExecuteStream(iter(requests)))


def until_batched(run_round):
    """Whether calls wait depends on timing. Only pytest's own timeout ends the attempts."""
    while max(reply.result.timings.batched_calls for reply in run_round()) < 3:
        pass


def test_each_call_gets_its_own_rows_or_its_own_error(client, serve, tmp_path, rng):
    save_embedder(client, tmp_path / "embedder")
    served = serve("--max_batch_launches=1").connect()

    def make_case(index):
        rows, seq = rng.integers(1, 4), rng.integers(1, 41)
        inputs = {
            "tokens": rng.integers(0, 8, (rows, seq), np.int32),
            "lengths": rng.integers(0, seq + 1, rows, np.int32),
            "scale": np.float32([rng.choice([1, 1, 1, 2])]),
        }
        expected = embedded(**inputs)
        if index % 20 == 7:
            inputs["tokens"][-1, -1], expected = 1000 + index, f"index {1000 + index} is out of"
        if index % 20 == 15:
            inputs["lengths"], expected = np.int32([1] * 5), "bindings[1]"
        return model_call("embedder", inputs, return_timings=True), expected

    def run_round():
        calls, expectations = zip(*map(make_case, range(CALLS)), strict=True)
        replies = pipelined(served, calls)
        for reply, expected in zip(replies, expectations, strict=True):
            if isinstance(expected, str):
                assert expected in reply.error.message
            else:
                np.testing.assert_equal(float_outputs(reply.result), expected, reply.error.message)
        return replies

    until_batched(run_round)


def test_the_batch_may_be_any_axis_beside_several_padded_ones(client, serve, tmp_path, rng):
    g = kw.Graph()
    shape = [g.dim("height", 20), g.dim("batch", 7), 2, g.dim("width", 20)]
    x = g.input("x", shape)
    g.output("peak", g.reduce("max", g.reduce("max", x, 3), 0))
    g.output("turned", g.transpose(x, [3, 2, 0, 1]))
    padding = {"padded_dims": ["height", "width"], "pad_values": {"x": -np.inf}}
    client.compile(g).save(tmp_path / "images", batch_dim="batch", **padding)
    served = serve("--max_batch_launches=1").connect()

    def run_round():
        sizes = rng.integers(1, [21, 3, 21], (CALLS, 3))
        images = [-1 - rng.random((h, b, 2, w), np.float32) for h, b, w in sizes]
        calls = [model_call("images", {"x": x}, return_timings=True) for x in images]
        replies = pipelined(served, calls)
        for reply, x in zip(replies, images, strict=True):
            expected = {"peak": x.max((0, 3)), "turned": x.transpose(3, 2, 0, 1)}
            np.testing.assert_equal(float_outputs(reply.result), expected, reply.error.message)
        return replies

    until_batched(run_round)


@pytest.mark.cpu
def test_rounding_does_not_take_a_batch_past_64_mib(client, serve, tmp_path):
    g, width = kw.Graph(batch_dim="batch"), 2 << 20
    x = g.input("x", [g.dim("batch", 3), g.dim("seq", 16), width], "uint8")
    g.output("y", g.reduce("max", x, [1, 2]), "uint8")
    client.compile(g).save(tmp_path / "wide", padded_dims=["seq"])
    served = serve("--max_batch_launches=1").connect()
    call = model_call("wide", {"x": np.ones((1, 1, width), np.uint8)}, return_timings=True)
    until_batched(lambda: pipelined(served, [call] * 12))
    assert served.server_info().memory.reserved_bytes < 3 * 16 * width


def test_batched_calls_draw_afresh_unless_they_bind_the_seed(client, serve, tmp_path):
    g = kw.Graph(batch_dim="batch")
    g.output("tokens", g.sample(g.input("x", [g.dim("batch", 8), 8, 1000]), temperature=1.0))
    client.compile(g).save(tmp_path / "sampler")
    served = serve("--max_batch_launches=1").connect()
    call = model_call("sampler", {"x": np.zeros((1, 8, 1000), np.float32)}, return_timings=True)

    def distinct_draws(replies):
        return len({reply.result.outputs[0].data.raw for reply in replies})

    def run_round():
        replies = pipelined(served, [call] * CALLS)
        assert distinct_draws(replies) == CALLS
        return replies

    until_batched(run_round)
    call.bindings.add(name="kernelwire.fresh_seed.0", scalar={"int64": 7})
    assert distinct_draws(pipelined(served, [call] * CALLS)) == 1


def test_a_flag_turns_batching_off(client, serve, tmp_path):
    save_embedder(client, tmp_path / "embedder")
    served = serve("--batching=false", "--streams=1").connect()
    inputs = {"tokens": np.int32([[1, 2]]), "lengths": np.int32([2])}
    replies = pipelined(served, [model_call("embedder", inputs, return_timings=True)] * CALLS)
    assert {reply.result.timings.batched_calls for reply in replies} == {1}


@pytest.mark.cpu
def test_the_log_says_why_a_model_is_not_batched(client, serve, tmp_path):
    def drop_out(g, x, seed=None):
        q = x.reshape(-1, 1, 1, 2)
        return g.attention(q, q, q, dropout=0.5, training=True, seed=seed)

    def add_one_draw(g, x):
        return x + g.sample(g.input("logits", [1, 9]), temperature=1.0).astype("float32")

    cases = {
        "total": (lambda g, x: g.reduce("sum", x, 0), "has no batch dimension"),
        "flat": (lambda g, x: x.reshape(-1), "has a size derived from the batch"),
        "square": (lambda g, x: g.matmul(x, x.T), "has the batch dimension twice"),
        "nibbles": (lambda g, x: x.astype("int4"), "smaller than a byte"),
        "sampler": (lambda g, x: g.sample(x, temperature=1.0, seed=1), "draws random numbers"),
        "dropper": (lambda g, x: drop_out(g, x, seed=1), "draws random numbers"),
        "shared": (add_one_draw, "draws random numbers"),
        "unseeded": (drop_out, "with batching"),
        "greedy": (lambda g, x: g.sample(x), "with batching"),
    }
    for name, (compute, _) in cases.items():
        g = kw.Graph(batch_dim="batch")
        g.output("y", compute(g, g.input("x", [g.dim("batch", 4), 2])))
        client.compile(g).save(tmp_path / name)
    server = serve()
    assert server.connect().server_info().models == sorted(cases)
    for name, (_, reason) in cases.items():
        assert any(
            f"model {name} " in line and reason in line for line in server.log().splitlines()
        )
