"""More work than the server can take, and callers that give up, stall or vanish."""

import itertools
import json
import queue
import re
import signal
import subprocess
import sys
from pathlib import Path

import grpc
import numpy as np
import pytest

from kernelwire import proto
from support.fake_server import SERVING, chain, failure, large_reply, pushback_ms, small
from support.wire import floats, inline, pointwise, wait_until

MIB = 1 << 20
OVERLOADED = ("RESOURCE_EXHAUSTED", "OVERLOADED")
# Keeps gRPC from taking in replies that its program has not asked for.
SMALL_WINDOW = [("grpc.http2.bdp_probe", 0)]


def host_bytes(server):
    """The most that the process has had in memory. A sanitizer keeps what is freed."""
    if "__asan_init" in Path(f"/proc/{server.process.pid}/exe").read_text("latin-1"):
        pytest.skip("the server's memory is a sanitizer's")
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s+(\d+) kB", status)[1]) << 10


def read(client, tensor):
    (reply,) = client.start("Download", proto.DownloadRequest(tensor_id=tensor))
    return np.frombuffer(reply.chunk, np.float32)


def test_a_full_server_says_when_to_retry_and_still_answers_the_rest(fake_server, peer):
    server = fake_server("--max_inflight_calls=1")
    client = peer(server)
    lease = client.call("OpenLease").lease_id
    server.order("hold")
    admitted = client.submit(small())

    call = client.start("Execute", small())
    assert failure(call) == OVERLOADED
    assert "--max_inflight_calls is 1" in call.details()
    assert 0 < pushback_ms(call) <= 1500
    (reply,) = client.start("ExecuteStream", iter([proto.ExecuteStreamRequest(call=small())]))
    assert reply.error.faults[0].reason == "OVERLOADED"
    assert 0 < reply.error.retry_after_ms <= 1500
    assert not reply.error.run_began

    assert client.health() == SERVING
    client.call("RenewLease", lease_id=lease)
    server.order("flow")
    assert floats(admitted.result()) == -1


def test_a_stock_client_spends_its_retries_at_the_servers_pace(fake_server, peer):
    server = fake_server("--max_inflight_calls=1")
    # Without the server's pushback, it would wait for an hour.
    policy = {"maxAttempts": 5, "initialBackoff": "3600s", "maxBackoff": "3600s"}
    policy |= {"backoffMultiplier": 1, "retryableStatusCodes": ["RESOURCE_EXHAUSTED"]}
    config = json.dumps({"methodConfig": [{"name": [{}], "retryPolicy": policy}]})
    client = peer(server, options=[("grpc.service_config", config)])
    server.order("hold")
    client.submit(small())
    assert failure(client.start("Execute", small())) == OVERLOADED


@pytest.mark.parametrize("how", ["cancel", "deadline"])
def test_a_call_that_was_given_up_leaves_the_queue_and_never_runs(fake_server, peer, how):
    server = fake_server("--streams=1")
    client = peer(server)
    tensor = client.allocate(client.call("OpenLease").lease_id)
    server.order("hold")
    running = client.submit(small())
    queued = client.submit(small(5, into=tensor), timeout=0.3 if how == "deadline" else None)
    if how == "cancel":
        queued.cancel()
    assert queued.code().name == {"cancel": "CANCELLED", "deadline": "DEADLINE_EXCEEDED"}[how]
    client.await_pool(busy=1, queued=0)
    server.order("flow")
    running.result()
    assert read(client, tensor) == 0


def test_a_call_that_would_end_after_its_deadline_is_not_started(fake_server, peer):
    server = fake_server("--streams=1")
    client = peer(server)
    tensor = client.allocate(client.call("OpenLease").lease_id)

    def get_a_turn_near_the_deadline(timeout):
        server.order("hold")
        running = client.submit(small())
        late = client.submit(small(5, into=tensor), timeout)
        wait_until(lambda: late.time_remaining() < timeout / 10)
        server.order("flow")
        running.result()
        ending = failure(late)
        client.await_pool(busy=0)
        return ending

    # On a slow host the call may expire before its turn, which shows nothing.
    endings = map(get_a_turn_near_the_deadline, (1.5, 6, 24))
    assert next(each for each in endings if each[0] != "DEADLINE_EXCEEDED") == OVERLOADED
    assert read(client, tensor) == 0


def test_a_running_call_keeps_its_memory_after_its_caller_and_its_lease_are_gone(fake_server, peer):
    server = fake_server()
    client = peer(server)
    lease = client.call("OpenLease").lease_id
    tensor = client.allocate(lease)
    server.order("hold")
    call = client.submit(small(into=tensor))
    server.order("started 0")
    call.cancel()
    client.call("CloseLease", lease_id=lease)
    memory = client.info().memory
    assert (memory.resident_tensors, memory.resident_bytes) == (0, 4)
    client.await_pool(busy=1)
    server.order("flow")
    wait_until(lambda: client.info().memory.resident_bytes == 0)


def test_calls_with_deadlines_of_milliseconds_and_cut_streams_all_end(start_server, peer):
    client = peer(start_server("--streams=2"))
    streamed = proto.ExecuteStreamRequest(call=large_reply(1 << 12))
    streams = [client.start("ExecuteStream", iter([streamed] * 40)) for _ in range(8)]
    calls = [client.start("Execute", small(n), (n % 4 + 1) / 1e3) for n in range(400)]
    for index, stream in enumerate(streams):
        assert len(list(itertools.islice(stream, index))) == index
        stream.cancel()
    for n, call in enumerate(calls):
        if call.code() == grpc.StatusCode.OK:
            assert floats(call.result()) == -n
        else:
            assert call.code().name in ("DEADLINE_EXCEEDED", "CANCELLED", "RESOURCE_EXHAUSTED")
    client.await_pool(busy=0)
    wait_until(lambda: client.info().memory.inflight_bytes == 0)
    assert floats(client.start("Execute", small(2)).result()) == -2


def test_replies_that_nobody_reads_count_against_the_bytes_in_flight(start_server, peer):
    server = start_server(f"--max_inflight_bytes={8 * MIB}")
    client, stalled = peer(server), peer(server, options=SMALL_WINDOW)
    request = large_reply(MIB // 4)
    stream = stalled.start("ExecuteStream", iter([proto.ExecuteStreamRequest(call=request)] * 60))

    def holds_replies():
        info = client.info()
        calls = info.stream_pool.busy_slots + info.stream_pool.queued_calls
        return calls == 0 and info.memory.inflight_bytes > 6 * MIB

    wait_until(holds_replies)
    call = client.start("Execute", large_reply(MIB))
    assert failure(call) == OVERLOADED
    assert "--max_inflight_bytes" in call.details()
    stream.cancel()
    wait_until(lambda: client.info().memory.inflight_bytes == 0)
    assert (floats(client.start("Execute", request).result()) == 1).all()


def flood(fake_server, peer, *flags, waves, calls_per_client):
    """Sends 2 MiB requests to a stuck server. Gives how they ended, and how many bytes it grew."""
    server = fake_server("--max_inflight_calls=4", "--streams=1", "--rpc_threads=8", *flags)
    clients = [peer(server) for _ in range(4)]
    graph = pointwise("NEG", [{"name": "x", "dims": [MIB // 2]}, {"name": "y"}])
    request = proto.ExecuteRequest(graph=graph, bindings=[inline("x", np.ones(MIB // 2))])
    request = request.SerializeToString()
    clients[0].start("Execute", request).result()
    before = host_bytes(server)

    server.order("hold")
    calls = []
    for _ in range(waves):
        calls.extend(client.start("Execute", request) for client in clients * calls_per_client)
        wait_until(lambda: sum(not call.done() for call in calls) <= 4)
    return {failure(call) for call in calls if call.done()}, host_bytes(server) - before


def test_refused_requests_leave_no_memory_behind(fake_server, peer):
    endings, grown = flood(fake_server, peer, waves=50, calls_per_client=4)  # 1600 MiB.
    assert endings == {OVERLOADED}
    assert grown < 100 * MIB


def test_a_burst_of_large_requests_takes_bounded_memory(fake_server, peer):
    limits = f"--max_inflight_bytes={16 * MIB}", f"--max_message_bytes={4 * MIB}"
    endings, grown = flood(fake_server, peer, *limits, waves=1, calls_per_client=150)  # 1200 MiB.
    # If its buffers do fill, gRPC ends streams and connections in its own words.
    assert OVERLOADED in endings
    assert endings <= {OVERLOADED, ("RESOURCE_EXHAUSTED", ""), ("UNAVAILABLE", "")}
    assert grown < 1200 * MIB / 4


@pytest.mark.cpu
def test_memory_levels_off_while_graphs_leases_and_tensors_come_and_go(start_server, peer):
    server = start_server("--plan_cache_entries=8", "--max_graphs=8")
    client = peer(server)
    sizes = itertools.count(1 << 12)

    def churn(turns):
        for size in itertools.islice(sizes, turns):
            lease = client.call("OpenLease").lease_id
            # The name makes each graph that is kept cost some 100 KiB.
            graph = pointwise("NEG", [{"name": "x" * 50_000, "dims": [size]}, {}])
            read = [{"uid": 0, "resident": {"tensor_id": client.allocate(lease, size)}}]
            bound = client.call("Bind", lease_id=lease, graph=graph, bindings=read).bound_plan_id
            assert floats(client.call("Execute", bound_plan_id=bound)).size == size
            client.call("CloseLease", lease_id=lease)
        return client.info().memory, host_bytes(server)

    (warm, warm_host), (later, later_host) = churn(30), churn(150)
    assert later.resident_bytes == later.leases == 0
    assert later.reserved_bytes == warm.reserved_bytes
    assert later_host - warm_host < 6 * MIB


def test_a_killed_clients_tensors_are_freed_when_its_lease_expires(start_server, peer):
    server = start_server()
    program = f"""
import os, numpy, kernelwire
client = kernelwire.Client("{server.address}", lease_ttl=1)
while client.server_info().memory.resident_bytes != 1000:  # A stall may outlast so short a lease.
    kept = client.upload(numpy.ones(1000, numpy.uint8))
os.kill(os.getpid(), {signal.SIGKILL})
"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, check=False)
    assert ended.returncode == -signal.SIGKILL, ended.stderr
    client = peer(server)
    wait_until(lambda: client.info().memory.leases == client.info().memory.resident_bytes == 0)


def test_small_calls_flow_during_an_upload(server, peer):
    client, other = peer(server), peer(server)
    lease = other.call("OpenLease").lease_id
    create = {"lease_id": lease, "data_type": proto.DATA_TYPE_UINT8, "dims": [16 * MIB]}
    chunks = queue.SimpleQueue()
    chunks.put(proto.UploadRequest(create=create))
    upload = other.start("Upload", iter(chunks.get, None))
    for n in range(16):
        chunks.put(proto.UploadRequest(chunk=bytes(MIB)))
        assert floats(client.start("Execute", small(n)).result()) == -n
    chunks.put(None)
    assert upload.result().tensor.size_bytes == 16 * MIB
    other.call("CloseLease", lease_id=lease)


def test_a_small_compile_does_not_wait_behind_large_ones(start_server, peer):
    server = start_server()
    client, other = peer(server), peer(server)
    call = proto.ExecuteRequest(graph=chain(9).graph, bindings=[inline("x", [2])])
    request = chain(2000).SerializeToString()
    compiles = [other.start("Compile", request) for _ in range(200)]
    compiles[0].result()
    assert floats(client.start("Execute", call).result()) == -2
    assert sum(each.cancel() for each in compiles) > 10
