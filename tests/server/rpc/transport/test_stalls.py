"""Clients that stop sending or reading."""

import queue

import grpc
import numpy as np
import pytest

import kernelwire as kw
from kernelwire import proto
from support.wire import wait_until

MIB = 1 << 20
TENSOR_BYTES = 16 * MIB


@pytest.fixture
def server(start_server):
    return start_server()


@pytest.fixture
def client(server):
    return server.connect()


@pytest.fixture
def start(server):
    """Starts a streaming RPC on a connection that takes in little that is not read."""
    options = [("grpc.http2.bdp_probe", 0), ("grpc.max_receive_message_length", -1)]
    with grpc.insecure_channel(server.address, options) as channel:

        def start(method, requests):
            path = f"/kernelwire.v1.KernelService/{method}"
            return channel.stream_stream(path, lambda m: m.SerializeToString())(requests)

        yield start


@pytest.mark.parametrize("transfer", ["create", "region", "download"])
def test_a_stalled_transfer_does_not_hold_its_tensor_past_the_lease(client, start, transfer):
    def holds_tensor():
        return client.server_info().memory.used_bytes >= TENSOR_BYTES

    lease_id = client.rpc.OpenLease(proto.OpenLeaseRequest()).lease_id
    create = proto.AllocateRequest(
        lease_id=lease_id, data_type=proto.DATA_TYPE_UINT8, dims=[TENSOR_BYTES]
    )
    chunks = queue.SimpleQueue()
    if transfer == "create":
        chunks.put(proto.UploadRequest(create=create, chunk=b"x"))
        call = start("Upload", iter(chunks.get, None))
        wait_until(lambda: client.server_info().memory.resident_tensors == 1)
    else:
        tensor_id = client.rpc.Allocate(create).tensor.tensor_id
        first_byte = proto.DownloadRequest(tensor_id=tensor_id, size_bytes=1)
    if transfer == "region":
        chunks.put(proto.UploadRequest(region={"tensor_id": tensor_id}, chunk=b"x"))
        call = start("Upload", iter(chunks.get, None))
        wait_until(lambda: [reply.chunk for reply in client.rpc.Download(first_byte)] == [b"x"])
    if transfer == "download":
        call = start("Download", iter([proto.DownloadRequest(tensor_id=tensor_id)]))
        next(call)
    assert holds_tensor()

    client.rpc.CloseLease(proto.CloseLeaseRequest(lease_id=lease_id))
    wait_until(lambda: not holds_tensor())
    chunks.put(proto.UploadRequest(chunk=b"y"))
    chunks.put(None)
    with pytest.raises(grpc.RpcError) as caught:
        list(call)
    assert caught.value.code() == grpc.StatusCode.NOT_FOUND


def test_a_stream_that_is_not_read_stops_running_calls(client, start):
    calls, reply_bytes = 12, 16 * MIB
    graph = kw.Graph(np.float32)
    graph.output("y", graph.iota(reply_bytes // 4), np.int32)
    request = proto.ExecuteStreamRequest(call={"graph": graph.proto})
    replies = start("ExecuteStream", iter([request] * calls))

    def is_stuck():
        info = client.server_info()
        is_idle = info.stream_pool.busy_slots + info.stream_pool.queued_calls == 0
        return is_idle and info.memory.inflight_bytes >= 64 * MIB

    wait_until(is_stuck)
    assert client.server_info().memory.inflight_bytes < 64 * MIB + 2 * reply_bytes
    assert [len(reply) > reply_bytes for reply in replies] == [True] * calls
