"""Caches, pools and limits, and many callers at once."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kernelwire as kw
from kernelwire import proto
from kernelwire._error import from_stream_error
from support.wire import execute, floats, inline, pointwise, refused, subtract, wait_until

MIB = 1 << 20


def negate(size):
    return pointwise("NEG", [{"name": "x", "dims": [size]}, {"name": "y"}])


def test_the_plan_cache_counts_and_evicts_the_least_recently_used(start_server):
    client = start_server("--plan_cache_entries=2", "--max_graphs=3").connect()

    def compile_size(size):
        return client.rpc.Compile(proto.CompileRequest(graph=negate(size)))

    compiled = [compile_size(size) for size in (1, 2, 1, 3, 1)]
    assert [each.cache_hit for each in compiled] == [False, False, True, False, True]
    cache = client.server_info().plan_cache
    assert (cache.plans, cache.hits, cache.misses, cache.evictions) == (2, 2, 3, 1)

    replanned = execute(client, inline("x", [1, 2]), graph_id=compiled[1].graph_id)
    assert not replanned.cache_hit
    assert_array_equal(floats(replanned), [-1, -2])
    compile_size(4)
    with refused("NOT_FOUND", "GRAPH_NOT_FOUND", "graph_id"):
        execute(client, inline("x", [1, 2, 3]), graph_id=compiled[3].graph_id)


@pytest.mark.parametrize("size", [4, 5 * MIB])
def test_warm_calls_allocate_nothing(request, client, size):
    if "--exact_allocations" in request.config.getoption("server_flags"):
        pytest.skip("the server pools nothing")
    x = inline("x", np.ones(size))
    execute(client, x, graph=negate(size))
    before = client.server_info().memory.system_allocations
    for _ in range(3):
        assert (floats(execute(client, x, graph=negate(size))) == -1).all()
    assert client.server_info().memory.system_allocations == before


def test_exact_allocations_pool_nothing_and_change_no_result(start_server):
    client = start_server("--exact_allocations", "--fusion=false").connect()
    w = np.arange(3, dtype=np.float32)
    before = client.server_info().memory.reserved_bytes
    resident = client.upload(w)
    assert client.server_info().memory.reserved_bytes == before + w.nbytes

    g = kw.Graph(np.float32)
    x = g.input("x", [g.dim("n", 8), 3])
    g.output("y", (x + g.input("w", [3])) * g.scalar("s"))
    g.output("z", -x)
    plan = client.compile(g)
    for rows in (5, 0):
        x = np.arange(3 * rows, dtype=np.float32).reshape(rows, 3)
        outputs = plan(x=x, w=resident, s=2.0)
        assert_array_equal(outputs["y"], (x + w) * 2)
        assert_array_equal(outputs["z"], -x)
    memory = client.server_info().memory
    assert memory.reserved_bytes == memory.used_bytes


def test_each_limit_is_shown_and_named_by_its_refusal(start_server):
    limits = {"max_message_bytes": MIB, "max_memory_bytes": 4 * MIB, "max_nodes": 1}
    limits |= {"max_leases": 1, "max_resident_tensors": 1, "max_tensors": 2}
    client = start_server(*(f"--{flag}={value}" for flag, value in limits.items())).connect()
    assert limits.items() <= dict(client.server_info().limits).items()

    kept = client.upload(np.arange(4))
    with refused("RESOURCE_EXHAUSTED", "OUT_OF_MEMORY", match="--max_resident_bytes"):
        client.allocate([4 * MIB], np.uint8)
    with refused("RESOURCE_EXHAUSTED", "LIMIT_EXCEEDED", match="--max_resident_tensors"):
        client.allocate([1], np.uint8)
    with refused("RESOURCE_EXHAUSTED", "LIMIT_EXCEEDED", match="--max_leases"):
        client.rpc.OpenLease(proto.OpenLeaseRequest())
    two_nodes = negate(1)
    two_nodes.nodes.add()
    with refused("RESOURCE_EXHAUSTED", "LIMIT_EXCEEDED", "nodes", match="is 1, .* --max_nodes"):
        execute(client, graph=two_nodes)
    with refused("RESOURCE_EXHAUSTED", "LIMIT_EXCEEDED", "tensors", match="is 2, .* --max_tensors"):
        execute(client, graph=subtract())
    for wide in (0, 1):
        tensors = [{"name": "x", "dims": [2]}, {"dims": [2]}]
        tensors[wide]["strides"] = [2**40]
        with refused("RESOURCE_EXHAUSTED", "LIMIT_EXCEEDED", match="--max_message_bytes"):
            execute(
                client, {"uid": 0, "data": {"numbers": [1, 2]}}, graph=pointwise("NEG", tensors)
            )
    with pytest.raises(kw.Error) as caught:
        execute(client, inline("x", np.ones(MIB)), graph=negate(MIB))
    assert caught.value.code == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert_array_equal(kept.numpy(), np.arange(4))


@pytest.mark.parametrize("rpc_threads", [1, 3])
def test_64_clients_with_different_graphs_each_get_their_own_answer(start_server, rpc_threads):
    """Each even client shares a plan with the next, whose graph has the names swapped."""
    server = start_server(f"--rpc_threads={rpc_threads}", "--plan_cache_entries=8")
    clients = [server.connect() for _ in range(64)]
    barrier = threading.Barrier(len(clients))

    def run(index):
        width, swapped = index // 2 + 1, index % 2
        names = [{"name": name, "dims": [width]} for name in ("ba" if swapped else "ab")]
        graph = pointwise("SUB", [*names, {"name": "y"}])
        barrier.wait()
        plan = {"graph": graph}
        for turn in range(5):
            a, b = np.arange(width) + 100 * index, np.full(width, turn)
            response = execute(clients[index], inline("a", a), inline("b", b), **plan)
            assert_array_equal(floats(response), b - a if swapped else a - b)
            plan = {"graph_id": response.graph_id or plan["graph_id"]}

    with ThreadPoolExecutor(len(clients)) as pool:
        list(pool.map(run, range(len(clients))))


def test_graphs_with_swapped_names_share_a_plan_but_not_an_id(client):
    first = client.rpc.Compile(proto.CompileRequest(graph=subtract("p", "q")))
    second = client.rpc.Compile(proto.CompileRequest(graph=subtract("q", "p")))
    assert second.cache_hit
    assert first.graph_id != second.graph_id


def test_one_plan_runs_from_many_threads(client):
    g = kw.Graph(np.float32)
    x = g.input("x", [g.dim("n", 64), 64])
    g.output("y", (x @ g.input("w", [64, 64]) + x) @ g.input("v", [64, 64]))
    eye = np.eye(64, dtype=np.float32)
    w, v = client.upload(2 * eye), client.upload(eye[::-1])
    plan = client.compile(g).bind(w=w, v=v)

    def run(index):
        x = np.arange(64 * (index % 64 + 1), dtype=np.float32).reshape(-1, 64) + index
        assert_array_equal(plan(x=x)["y"], 3 * x[:, ::-1])

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(run, range(256)))


# How a call is turned away that has queued until its deadline is near.
TOO_LATE = "would miss its deadline"


def test_short_deadlines_and_cancels_leave_the_server_sound(start_server):
    client = start_server("--streams=2").connect()
    size = MIB // 8
    call = proto.ExecuteRequest(graph=negate(size), bindings=[inline("x", np.ones(size))])
    tensor = client.allocate([8 * MIB], np.uint8)
    create = {"lease_id": client.lease_id, "data_type": proto.DATA_TYPE_UINT8, "dims": [2**25]}

    def execute_once(timeout):
        assert (floats(client.rpc.Execute(call, timeout=timeout)) == -1).all()

    def stream(timeout):
        calls = itertools.repeat(proto.ExecuteStreamRequest(call=call), 20)
        replies = client.rpc.ExecuteStream(calls, timeout=10 * timeout)
        reply = next(iter(replies))
        replies.cancel()
        if reply.HasField("error"):  # The server may see the deadline pass before gRPC does.
            raise from_stream_error(reply.error)
        assert (floats(reply.result) == -1).all()

    def download(timeout):
        replies = client.rpc.Download(proto.DownloadRequest(tensor_id=tensor.id), 10 * timeout)
        assert next(iter(replies)).chunk == bytes(MIB)
        replies.cancel()

    def upload_for_ever(timeout):
        chunks = itertools.repeat(proto.UploadRequest(chunk=bytes(64)))
        client.rpc.Upload(itertools.chain([proto.UploadRequest(create=create)], chunks), timeout)

    def run(index):
        try:
            (execute_once, stream, download, upload_for_ever)[index % 4]((index // 4 % 4 + 1) / 1e3)
        except kw.Error as error:
            gave_up = error.code in (grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.CANCELLED)
            if not (gave_up or TOO_LATE in str(error)):
                raise

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run, range(160)))

    def has_settled():
        info = client.server_info()
        calls = info.stream_pool.busy_slots + info.stream_pool.queued_calls
        return calls == 0 and info.memory.used_bytes < 2**25 and info.memory.resident_tensors == 1

    wait_until(has_settled)
    execute_once(None)
