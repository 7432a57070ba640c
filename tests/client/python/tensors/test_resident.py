"""Resident tensors, their views and their lease."""

import gc
import time

import grpc
import numpy as np
import pytest

import kernelwire as kw
from kernelwire._tensors import dtypes


@pytest.mark.parametrize("dtype", dtypes.TO_WIRE, ids=str)
def test_every_type_comes_back_bit_for_bit(client, rng, dtype):
    codes = 2 if dtype == np.bool_ else min(256, 2 ** dtypes.bits(dtype))
    array = rng.integers(codes, size=(5, 7 * dtype.itemsize), dtype=np.uint8).view(dtype)
    with client.upload(array) as tensor:
        assert (tensor.dtype, tensor.shape) == (dtype, (5, 7))
        assert tensor.numpy().tobytes() == array.tobytes()
        assert tensor[1:, 2::2].T.numpy().tobytes() == array[1:, 2::2].T.tobytes()
    assert not any(client.allocate([3, 3], dtype).numpy().tobytes())


def test_views_show_what_numpys_do(client):
    array = np.arange(48, dtype=np.int32).reshape(2, 4, 6)
    tensor = client.upload(array)
    for view in [
        lambda a: a[1],
        lambda a: a[..., None, -1],
        lambda a: a[:, 1:3, ::4].transpose(2, 0, 1),
        lambda a: a[:, :, :3].reshape(8, -1),
        lambda a: a[:, 2:2],
    ]:
        np.testing.assert_array_equal(view(tensor).numpy(), view(array), strict=True)
    with pytest.raises(kw.Error, match="takes a copy"):
        tensor.T.reshape(-1)


def test_arrays_of_any_strides_and_byte_order_upload(client):
    array = np.arange(24, dtype=np.float32).reshape(4, 6)
    for view in (array.T, array[::-1, ::2], np.broadcast_to(array[0], (3, 6)), array.astype(">f4")):
        np.testing.assert_array_equal(client.upload(view).numpy(), view)


def test_torch_tensors_upload(client):
    import torch

    values = torch.tensor([[0.5, -1.0, 2.0], [4.0, 0.25, -8.0]], requires_grad=True)
    for dtype in (torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2):
        downloaded = client.upload(values.to(dtype).T).numpy()
        assert f"torch.{downloaded.dtype}" == str(dtype)
        assert downloaded.astype(float).tolist() == values.T.tolist()


def test_a_resident_tensor_goes_wherever_an_array_does(client):
    source, target = client.upload([[1, 2], [3, 4]]), client.allocate([2], "int32")
    target.write(source[1])
    assert np.asarray(target).tolist() == [3, 4]
    assert client.upload(source.T).numpy().tolist() == [[1, 3], [2, 4]]


def test_a_tensor_may_be_released_after_its_client_closed(server):
    with server.connect() as client:
        tensor = client.upload([1])
    tensor.release()
    with pytest.raises(kw.Error, match="the client is closed"):
        tensor.numpy()


def test_write_changes_only_its_view(client):
    tensor = client.allocate([3, 2], "int32")
    tensor[1].write([5, 6])
    with pytest.raises(kw.Error, match="contiguous"):
        tensor[:, 0].write([1, 2, 3])
    assert tensor.numpy().tolist() == [[0, 0], [5, 6], [0, 0]]


def test_storage_is_freed_by_release_collection_and_close(start_server):
    server = start_server()
    owner, observer = server.connect(), server.connect()
    assert owner.server_info().memory.leases == 0
    released, viewed, kept = (owner.allocate([4], "int8") for _ in range(3))

    released.release()
    released.release()
    with pytest.raises(kw.Error) as failure:
        released.numpy()
    assert failure.value.code == grpc.StatusCode.NOT_FOUND

    viewed = viewed[1:]
    assert owner.server_info().memory.resident_tensors == 2
    del viewed
    gc.collect()
    assert owner.server_info().memory.resident_tensors == 1

    owner.close()
    memory = observer.server_info().memory
    assert (memory.leases, memory.resident_tensors) == (0, 0)
    with pytest.raises(kw.Error, match="the client is closed"):
        kept.numpy()


def test_the_lease_is_renewed_in_the_background(server):
    with kw.Client(server.address, lease_ttl=5) as client:  # It outlasts a stall of 3 s.
        tensor = client.upload([1, 2])
        time.sleep(6)
        assert tensor.numpy().tolist() == [1, 2]


def test_a_lost_lease_is_replaced(server):
    with kw.Client(server.address) as client:
        lost = client.lease_id
        client.rpc.CloseLease(kw.proto.CloseLeaseRequest(lease_id=lost))
        assert client.upload([1, 2]).numpy().tolist() == [1, 2]
        assert client.lease_id != lost
