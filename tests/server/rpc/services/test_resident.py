"""Allocate, Upload, Download, Release and leases."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from kernelwire import proto
from support.wire import refused, wait_until

MIB = 1 << 20


def bytes_request(lease_id, size):
    return proto.AllocateRequest(lease_id=lease_id, data_type=proto.DATA_TYPE_UINT8, dims=[size])


def upload(client, chunks, **target):
    requests = [proto.UploadRequest(**target)] + [proto.UploadRequest(chunk=c) for c in chunks]
    return client.rpc.Upload(iter(requests)).tensor


def download(client, tensor_id, **fields):
    replies = list(client.rpc.Download(proto.DownloadRequest(tensor_id=tensor_id, **fields)))
    assert [reply.HasField("tensor") for reply in replies] == [True] + [False] * (len(replies) - 1)
    return b"".join(reply.chunk for reply in replies)


def release(client, *tensor_ids):
    client.rpc.Release(proto.ReleaseRequest(tensor_ids=tensor_ids))


def test_uneven_chunks_come_back_whole_or_in_part(client, rng):
    data = rng.bytes(3 * MIB + 5)
    chunks = [data[:1], b"", data[1:2000], data[2000 : 2 * MIB], data[2 * MIB :]]
    tensor = upload(client, chunks, create=bytes_request(client.lease_id, len(data)))
    assert tensor.size_bytes == len(data)
    assert download(client, tensor.tensor_id) == data
    assert download(client, tensor.tensor_id, offset_bytes=7, size_bytes=MIB) == data[7 : MIB + 7]
    assert download(client, tensor.tensor_id, offset_bytes=len(data)) == b""
    release(client, tensor.tensor_id)


def test_parallel_uploads_fill_one_tensor(client, rng):
    parts = [rng.bytes(MIB // 2) for _ in range(4)]
    tensor = client.allocate([2 * MIB], np.uint8)

    def fill(i):
        upload(client, [parts[i]], region={"tensor_id": tensor.id, "offset_bytes": i * MIB // 2})

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(fill, range(4)))
    assert download(client, tensor.id) == b"".join(parts)


def test_a_new_tensor_never_shows_a_released_ones_bytes(client):
    client.upload(np.full(MIB, 255, np.uint8)).release()
    assert not client.allocate([MIB], np.uint8).numpy().any()


@pytest.mark.parametrize("chunks", [[], [b"abc"], [b"abc", b"de"]])
def test_an_upload_of_the_wrong_size_leaves_nothing_behind(client, chunks):
    before = client.server_info().memory.resident_tensors
    with refused("INVALID_ARGUMENT", "SHAPE_MISMATCH", "chunk"):
        upload(client, chunks, create=bytes_request(client.lease_id, 4))
    assert client.server_info().memory.resident_tensors <= before


def test_an_upload_has_one_target_in_its_first_message(client):
    create = proto.UploadRequest(create=bytes_request(client.lease_id, 4))
    for requests in ([], [proto.UploadRequest(chunk=b"abcd")]):
        with refused("INVALID_ARGUMENT", "ATTRIBUTE_NOT_SET", "target"):
            client.rpc.Upload(iter(requests))
    with refused("INVALID_ARGUMENT", "INVALID_VALUE", "target"):
        client.rpc.Upload(iter([create, create]))


def test_transfers_stay_within_their_tensor(client):
    tensor = client.upload(np.frombuffer(b"abcd", np.uint8))
    for offset in (-1, 5, 2**63 - 1):
        with refused("INVALID_ARGUMENT", "INVALID_VALUE", "region.offset_bytes"):
            upload(client, [b"x"], region={"tensor_id": tensor.id, "offset_bytes": offset})
        with refused("INVALID_ARGUMENT", "INVALID_VALUE", "offset_bytes"):
            download(client, tensor.id, offset_bytes=offset)
        with refused("INVALID_ARGUMENT", "INVALID_VALUE", "size_bytes"):
            download(client, tensor.id, offset_bytes=1, size_bytes=offset)
    with refused("INVALID_ARGUMENT", "SHAPE_MISMATCH", "chunk") as caught:
        upload(client, [b"xyz"], region={"tensor_id": tensor.id, "offset_bytes": 2})
    assert not caught.value.run_began
    assert download(client, tensor.id) == b"abcd"

    with refused("INVALID_ARGUMENT", "SHAPE_MISMATCH", "chunk") as caught:
        upload(client, [b"x", b"yz"], region={"tensor_id": tensor.id, "offset_bytes": 2})
    assert caught.value.run_began


@pytest.mark.parametrize(
    ("fields", "code", "reason", "field"),
    [
        ({"data_type": 0}, "INVALID_ARGUMENT", "ATTRIBUTE_NOT_SET", "data_type"),
        ({"data_type": 99}, "INVALID_ARGUMENT", "INVALID_VALUE", "data_type"),
        ({"dims": [-1]}, "INVALID_ARGUMENT", "INVALID_VALUE", "dims"),
        ({"dims": [1] * 10}, "INVALID_ARGUMENT", "INVALID_VALUE", "dims"),
        ({"dims": [2**32, 2**32]}, "INVALID_ARGUMENT", "INVALID_VALUE", "dims"),
        ({"dims": [2**50]}, "RESOURCE_EXHAUSTED", "OUT_OF_MEMORY", ""),
        ({"lease_id": ""}, "INVALID_ARGUMENT", "ATTRIBUTE_NOT_SET", "lease_id"),
        ({"lease_id": "lease-0"}, "NOT_FOUND", "LEASE_NOT_FOUND", "lease_id"),
    ],
)
def test_a_bad_allocation_is_refused(client, fields, code, reason, field):
    good = {"lease_id": client.lease_id, "data_type": proto.DATA_TYPE_FLOAT32, "dims": [1]}
    with refused(code, reason, field):
        client.rpc.Allocate(proto.AllocateRequest(**good | fields))


def test_a_release_is_all_or_nothing(client):
    tensor_id = client.rpc.Allocate(bytes_request(client.lease_id, 2)).tensor.tensor_id
    with refused("NOT_FOUND", "RESIDENT_TENSOR_NOT_FOUND", "tensor_ids[1]"):
        release(client, tensor_id, "tensor-0")
    assert download(client, tensor_id) == bytes(2)
    release(client, tensor_id, tensor_id)
    with refused("NOT_FOUND", "RESIDENT_TENSOR_NOT_FOUND", "tensor_id"):
        download(client, tensor_id)


def test_closing_a_lease_frees_its_tensors(client):
    lease = client.rpc.OpenLease(proto.OpenLeaseRequest(ttl_ms=2**62))
    assert lease.ttl_ms == client.server_info().limits["max_lease_ttl_ms"]
    assert lease.route
    renew = proto.RenewLeaseRequest(lease_id=lease.lease_id)
    assert client.rpc.RenewLease(renew).ttl_ms == lease.ttl_ms
    tensor_id = client.rpc.Allocate(bytes_request(lease.lease_id, 2)).tensor.tensor_id

    client.rpc.CloseLease(proto.CloseLeaseRequest(lease_id=lease.lease_id))
    with refused("NOT_FOUND", "RESIDENT_TENSOR_NOT_FOUND", "tensor_id"):
        download(client, tensor_id)
    with refused("NOT_FOUND", "LEASE_NOT_FOUND", "lease_id"):
        client.rpc.RenewLease(renew)
    with refused("INVALID_ARGUMENT", "INVALID_VALUE", "ttl_ms"):
        client.rpc.OpenLease(proto.OpenLeaseRequest(ttl_ms=-1))


def test_a_lease_that_nobody_renews_expires_by_itself(client):
    before = client.server_info().memory.leases
    client.rpc.OpenLease(proto.OpenLeaseRequest(ttl_ms=1))
    wait_until(lambda: client.server_info().memory.leases <= before)
