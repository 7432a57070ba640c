"""Each limit is shown, refuses with its flag's name, and harms nothing else."""

import queue
import re
import subprocess

import numpy as np
import pytest

import kernelwire as kw
from kernelwire import proto
from support.fake_server import (
    NEGATE,
    chain,
    failure,
    large_reply,
    product,
    pushback_ms,
    small,
)
from support.wire import floats, inline, pointwise, refused, wait_until

KIB = 1 << 10


def large_request(floats):
    graph = pointwise("NEG", [{"name": "x", "dims": [floats]}, {"name": "y"}])
    return proto.ExecuteRequest(graph=graph, bindings=[inline("x", np.ones(floats))])


def one_number_between_wide_strides():
    graph = pointwise("NEG", [{"name": "x", "dims": [2], "strides": [2**40]}, {"name": "y"}])
    return proto.ExecuteRequest(graph=graph, bindings=[{"uid": 0, "data": {"numbers": [1, 2]}}])


def long_output_name(size):
    """The request has it once, and the reply once more."""
    graph = pointwise("NEG", [{"name": "x", "dims": [1]}, {"name": "y" * size}])
    return proto.ExecuteRequest(graph=graph, bindings=[inline("x", [1])])


# A flag, its value, and requests just within it and beyond it.
REQUEST_LIMITS = [
    ("max_message_bytes", 64 * KIB, large_request(15 * KIB), large_request(16 * KIB)),
    ("max_message_bytes", 64 * KIB, large_reply(16 * KIB), large_reply(16 * KIB + 1)),
    ("max_message_bytes", 64 * KIB, small(), one_number_between_wide_strides()),
    ("max_message_fields", 100, chain(2), chain(20)),
    ("max_inflight_bytes", 64 * KIB, large_reply(15 * KIB), large_reply(16 * KIB)),
    ("max_inflight_bytes", 64 * KIB, long_output_name(31 * KIB), long_output_name(32 * KIB)),
    ("max_nodes", 8, chain(8), chain(9)),
    ("max_tensors", 8, chain(7), chain(8)),
    ("max_outputs", 3, chain(8, outputs=3), chain(8, outputs=4)),
    ("max_call_operations", 2 * 65**3, product(64), product(65)),
    ("max_call_bytes", 16 * 65**2, product(64), product(65)),
]


@pytest.mark.parametrize(
    ("flag", "value", "within", "beyond"), REQUEST_LIMITS, ids=[each[0] for each in REQUEST_LIMITS]
)
def test_a_request_beyond_a_limit_is_refused_for_good(
    start_server, peer, flag, value, within, beyond
):
    client = peer(start_server(f"--{flag}={value}"))
    method = within.DESCRIPTOR.name.removesuffix("Request")
    call = client.start(method, beyond)
    assert failure(call) == ("RESOURCE_EXHAUSTED", "LIMIT_EXCEEDED")
    assert f"--{flag}" in call.details()
    assert pushback_ms(call) is None
    client.start(method, within).result()
    assert client.info().limits[flag] == value


def test_every_limit_is_a_flag_that_the_server_shows(client):
    usage = subprocess.run(["kernelwire-server", "--help"], capture_output=True, check=False)
    flags = set(re.findall(r"^ +--(\w+) ", usage.stdout.decode(), re.MULTILINE))
    shown = set(client.server_info().limits)
    assert {flag for flag in flags if flag.startswith("max_")} <= shown <= flags


def test_the_defaults_admit_a_128k_prefill_of_llama_3_70b(start_server, client):
    tokens, width, hidden, heads, kv_heads = 131072, 8192, 28672, 64, 8
    g = kw.Graph("bfloat16")
    one = g.input("one", [1, 1])

    def linear(x, columns):
        return x @ g.broadcast(one, [x.shape[1], columns])

    x = g.broadcast(one, [tokens, width])
    for _ in range(80):
        normed = g.rms_norm(x)
        q, k, v = (
            linear(normed, 128 * n).reshape(1, tokens, n, 128) for n in (heads, kv_heads, kv_heads)
        )
        x = x + linear(g.attention(q, k, v, causal=True).reshape(tokens, width), width)
        normed = g.rms_norm(x)
        x = x + linear(g.swish(linear(normed, hidden)) * linear(normed, hidden), width)
    g.output("y", g.reduce("max", linear(x, 128256), [0, 1]))
    call = proto.ExecuteRequest(graph=g.proto, bindings=[{"name": "one", "data": {"numbers": [1]}}])

    def estimate(flag):
        with refused("RESOURCE_EXHAUSTED", "LIMIT_EXCEEDED", match=flag) as caught:
            start_server(f"--{flag}=1").connect().rpc.Execute(call)
        return int(re.search(r"about (\d+)", caught.value.message)[1])

    weights = 80 * width * (2 * width + 2 * 128 * kv_heads + 3 * hidden) + width * 128256
    operations = estimate("max_call_operations")
    assert operations == pytest.approx(2 * tokens * weights + 80 * 4 * tokens**2 * width, rel=0.02)
    defaults = client.server_info().limits
    assert 3 * operations < defaults["max_call_operations"]
    assert 3 * estimate("max_call_bytes") < defaults["max_call_bytes"]


@pytest.mark.parametrize("method", ["Execute", "ExecuteStream"])
def test_a_request_that_would_swell_when_parsed_is_refused_unparsed(server, peer, method):
    """Each two bytes are an empty binding."""
    client = peer(server)
    count = client.info().limits["max_message_fields"] + 1
    request = proto.ExecuteRequest(bindings=[{}]).SerializeToString() * count
    if method == "ExecuteStream":
        length = [len(request) >> shift & 0x7F | 0x80 for shift in (0, 7, 14)] + [
            len(request) >> 21
        ]
        request = iter([bytes([0x0A, *length]) + request])
    call = client.start(method, request)
    assert failure(call) == ("RESOURCE_EXHAUSTED", "LIMIT_EXCEEDED")
    assert "--max_message_fields" in call.details()


def test_a_request_of_many_fields_counts_with_its_parsed_size(fake_server, peer):
    server = fake_server(f"--max_inflight_bytes={4096 * KIB}")
    client = peer(server)
    swelling = proto.ExecuteRequest(bindings=[{}] * 40_000)
    assert swelling.ByteSize() < 100 * KIB
    call = client.start("Execute", swelling)
    assert failure(call) == ("RESOURCE_EXHAUSTED", "LIMIT_EXCEEDED")
    assert "--max_inflight_bytes" in call.details()

    # Two such requests do not fit, although the first only waits on its stream.
    del swelling.bindings[20_000:]
    waiting = proto.ExecuteStreamRequest(call=swelling, depends_on_previous=True)
    calls = [proto.ExecuteStreamRequest(call=small()), waiting]
    server.order("hold")
    held = client.start("ExecuteStream", iter(calls))
    wait_until(lambda: client.info().memory.inflight_bytes > 2048 * KIB)
    assert failure(client.start("Execute", swelling)) == ("RESOURCE_EXHAUSTED", "OVERLOADED")
    other = client.start("ExecuteStream", iter(reversed(calls)))
    assert next(other).error.faults[0].reason == "OVERLOADED"
    server.order("flow")
    assert floats(next(other).result) == floats(next(held).result) == -1
    wait_until(lambda: client.info().memory.inflight_bytes == 0)


def test_requests_that_are_parsed_aside_keep_their_order_on_a_stream(client):
    size = 100_000
    graph = pointwise("NEG", [{"name": "x", "dims": [size], "dim_names": ["n"]}, {"name": "y"}])
    sizes = [size, 1, size - 1, 2]
    bindings = [{"name": "x", "data": {"dims": [n], "numbers": range(n)}} for n in sizes]
    calls = [proto.ExecuteStreamRequest(call={"graph": graph, "bindings": [b]}) for b in bindings]
    for n, reply in zip(sizes, client.rpc.ExecuteStream(iter(calls)), strict=True):
        assert (floats(reply.result) == -np.arange(n)).all()


def test_an_upload_counts_as_resident_from_its_start_until_it_fails(start_server, peer):
    client = peer(start_server("--max_resident_bytes=4000"))
    lease = client.call("OpenLease").lease_id
    create = {"lease_id": lease, "data_type": proto.DATA_TYPE_FLOAT32, "dims": [1000]}
    chunks = queue.SimpleQueue()
    chunks.put(proto.UploadRequest(create=create))
    upload = client.start("Upload", iter(chunks.get, None))
    wait_until(lambda: client.info().memory.resident_bytes == 4000)

    call = client.start("Allocate", proto.AllocateRequest(**create | {"dims": [1]}))
    assert failure(call) == ("RESOURCE_EXHAUSTED", "OUT_OF_MEMORY")
    assert "--max_resident_bytes is 4000" in call.details()
    chunks.put(None)
    assert failure(upload) == ("INVALID_ARGUMENT", "SHAPE_MISMATCH")
    client.allocate(lease, 1000)


def test_calls_still_run_when_resident_tensors_have_taken_all_they_can(start_server, peer):
    client = peer(start_server(f"--max_memory_bytes={1024 * KIB}"))
    lease = client.call("OpenLease").lease_id
    client.allocate(lease, client.info().limits["max_resident_bytes"] // 4)
    assert floats(client.start("Execute", small(3)).result()) == -3


def test_bound_plans_are_bounded_by_their_host_memory_too(start_server, peer):
    client = peer(start_server(f"--max_bound_plan_bytes={64 * KIB}"))
    lease = client.call("OpenLease").lease_id
    call = client.start("Bind", proto.BindRequest(lease_id=lease, graph=chain(64).graph))
    assert failure(call) == ("RESOURCE_EXHAUSTED", "LIMIT_EXCEEDED")
    assert "--max_bound_plan_bytes" in call.details()
    client.call("Bind", lease_id=lease, graph=NEGATE)


@pytest.mark.parametrize(("nodes", "reason"), [(1, None), (64, "GRAPH_NOT_FOUND")])
def test_a_stream_keeps_only_plans_that_there_is_room_for(start_server, peer, nodes, reason):
    client = peer(start_server(f"--max_bound_plan_bytes={64 * KIB}", "--max_graphs=1"))
    calls = queue.SimpleQueue()
    replies = client.start("ExecuteStream", iter(calls.get, None))

    def run(**plan):
        calls.put(proto.ExecuteStreamRequest(call={"bindings": [inline("x", [1])], **plan}))
        return next(replies)

    graph_id = run(graph=chain(nodes).graph).result.graph_id
    client.call("Compile", graph=chain(2).graph)
    faults = run(graph_id=graph_id).error.faults
    calls.put(None)
    assert (faults[0].reason if faults else None) == reason
