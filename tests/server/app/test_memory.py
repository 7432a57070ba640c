"""The server stays within its limit on memory, refuses nothing that fits, and leaks nothing."""

import queue

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kernelwire as kw
from kernelwire import proto
from server.engine.admission.test_overload import host_bytes
from support.fake_server import NEGATE, large_reply
from support.wire import floats, refused, wait_until

KIB, MIB = 1 << 10, 1 << 20


def negation(most):
    g = kw.Graph("float32")
    g.output("y", -g.input("x", [g.dim("n", most)]))
    return g


def fill(client, size_bytes):
    """Allocates tensors of this size until the server refuses one."""
    tensors = []
    with refused("RESOURCE_EXHAUSTED", "OUT_OF_MEMORY"):
        while True:
            tensors.append(client.allocate([size_bytes], np.uint8))
    return tensors


def thin_out(tensors, step):
    """Releases all but every `step`th, which it returns."""
    for index, tensor in enumerate(tensors):
        if index % step:
            tensor.release()
    return tensors[::step]


@pytest.mark.cpu
def test_inline_calls_that_keep_growing_take_the_memory_of_a_few(start_server):
    server = start_server(f"--max_memory_bytes={10**9}")
    plan = server.connect().compile(negation(16 * MIB))
    before = host_bytes(server)
    for size in range(2 * MIB, 3 * MIB, 16 * KIB):  # 64 calls of 8 to 12 MiB each way.
        assert (plan(x=np.ones(size, np.float32))["y"] == -1).all()
    assert host_bytes(server) - before < 200 * MIB


@pytest.mark.cpu
def test_released_memory_goes_back_to_the_host(start_server):
    server = start_server(f"--max_memory_bytes={256 * MIB}")
    client = server.connect()
    before, kept = host_bytes(server), []
    for size_bytes in (MIB, 3 * MIB, 9 * MIB, 27 * MIB):
        kept += thin_out(fill(client, size_bytes), 8)
    assert host_bytes(server) - before < 280 * MIB


@pytest.mark.parametrize("size_bytes", [MIB, 3 * MIB, 7 * MIB])
def test_a_large_tensor_fits_beside_scattered_small_ones(start_server, size_bytes):
    client = start_server(f"--max_memory_bytes={256 * MIB}").connect()
    kept = thin_out(fill(client, size_bytes), 32 * MIB // size_bytes)
    assert client.server_info().memory.resident_tensors == len(kept)
    client.allocate([100 * MIB], np.uint8)


@pytest.mark.parametrize("size_bytes", [7 * MIB, 6 * MIB + MIB // 2, 700 * KIB])
def test_calls_find_scratch_when_tensors_have_taken_all_they_can(start_server, size_bytes):
    client = start_server(f"--max_memory_bytes={256 * MIB}").connect()
    tensors = fill(client, size_bytes)
    assert len(tensors) * size_bytes > 0.9 * 256 * MIB
    x = np.arange(MIB // 2, dtype=np.float32)
    assert_array_equal(client.compile(negation(x.size))(x=x)["y"], -x)


def test_saved_weights_leave_the_room_for_scratch_alone(client, start_server, tmp_path):
    g, weight = kw.Graph(), np.zeros(8 * MIB, np.float32)
    g.output("y", g.input_like("w", weight)[:1] + g.input("x", [1], np.float32))
    client.compile(g).save(tmp_path / "model", {"w": weight})
    pooled = "--exact_allocations=false"  # Or the call would hold its tensors twice.
    served = start_server(
        f"--max_memory_bytes={128 * MIB}", f"--model_dir={tmp_path}/model", pooled
    )
    other = served.connect()
    tensors = fill(other, 2 * MIB)
    assert len(tensors) == (0.95 * 128 - 32) // 2
    x = np.arange(MIB // 2, dtype=np.float32)
    assert_array_equal(other.compile(negation(x.size))(x=x)["y"], -x)


def test_calls_that_fit_only_one_at_a_time_all_run(fake_server, peer):
    server = fake_server(f"--max_memory_bytes={16 * MIB}", "--copy_threads=1")
    client = peer(server)
    server.order("hold")
    calls = [client.submit(large_reply(3 * MIB)) for _ in range(3)]
    server.order("flow")
    for call in calls:
        assert_array_equal(floats(call.result()), np.ones(3 * MIB))


def test_a_cancelled_upload_leaves_nothing_although_all_its_chunks_came(start_server, peer):
    client = peer(start_server())
    lease = client.call("OpenLease").lease_id
    create = {"lease_id": lease, "data_type": proto.DATA_TYPE_UINT8, "dims": [4]}
    for _ in range(40):
        chunks = queue.SimpleQueue()
        chunks.put(proto.UploadRequest(create=create, chunk=b"full"))
        upload = client.start("Upload", iter(chunks.get, None))
        wait_until(lambda: client.info().memory.resident_tensors == 1)
        upload.cancel()
        chunks.put(None)
        wait_until(lambda: client.info().memory.resident_bytes == 0)


def test_an_allocation_waits_for_a_released_tensor_that_a_call_still_reads(fake_server, peer):
    server = fake_server("--max_resident_bytes=4")
    client = peer(server)
    lease = client.call("OpenLease").lease_id
    tensor = client.allocate(lease)
    server.order("hold")
    read = [{"name": "x", "resident": {"tensor_id": tensor}}]
    reader = client.submit(proto.ExecuteRequest(graph=NEGATE, bindings=read))
    client.call("Release", tensor_ids=[tensor])
    again = proto.AllocateRequest(lease_id=lease, data_type=proto.DATA_TYPE_FLOAT32, dims=[1])
    allocation = client.start("Allocate", again)
    assert client.info().memory.resident_bytes == 4
    server.order("flow")
    assert floats(reader.result()) == 0
    assert allocation.result().tensor.size_bytes == 4
