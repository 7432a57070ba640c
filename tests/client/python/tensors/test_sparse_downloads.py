"""A view with gaps costs its elements to download, and not all that lies between them."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kernelwire as kw
from kernelwire._tensors import dtypes

MIB = 1 << 20


def test_a_column_costs_no_more_than_a_few_columns(client):
    matrix = client.allocate([1000, 16_000], np.float32)
    matrix[7].write(np.arange(16_000, dtype=np.float32))
    tracemalloc.start()
    column = matrix[:, 5].numpy()
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert_array_equal(column, 5 * (np.arange(1000) == 7))
    assert peak_bytes < MIB


@pytest.mark.parametrize("dtype", dtypes.TO_WIRE, ids=str)
def test_a_sparse_view_keeps_every_bit(client, rng, dtype):
    most = 2 if dtype == np.bool_ else 2 ** min(dtypes.bits(dtype), 8)
    codes = rng.integers(most, size=(6, 600, 1001 * dtype.itemsize), dtype=np.uint8)
    values = codes.view(dtype)
    tensor = client.upload(values)
    for index in (np.s_[:, :, 3], np.s_[1:, 1::7, 5:8], np.s_[::5, None, 0, :]):
        expected = values[index].transpose(*reversed(range(values[index].ndim)))
        actual = tensor[index].transpose(*reversed(range(expected.ndim))).numpy()
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        assert actual.tobytes() == expected.tobytes()


def test_a_sparse_view_may_be_larger_than_a_message(start_server, rng):
    client = start_server(f"--max_message_bytes={2**17}").connect()
    values = rng.standard_normal((3, 1001, 300), np.float32)
    assert_array_equal(client.upload(values)[:, :, 1::4].numpy(), values[:, :, 1::4])


def test_a_sparse_view_may_have_more_axes_than_a_graph(client):
    values = np.arange(4**10, dtype=np.int32)
    index = (slice(None, None, 3),) * 10
    view = client.upload(values).reshape([4] * 10)[index]
    assert_array_equal(view.numpy(), values.reshape([4] * 10)[index])


def test_a_sparse_view_past_the_end_is_refused(client):
    with pytest.raises(kw.Error, match="the resident tensor has 8"):
        client.allocate([8], np.float32).view([2], [MIB]).numpy()
