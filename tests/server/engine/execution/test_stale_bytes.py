"""No reply or resident tensor depends on what earlier calls left in the server's memory."""

import contextlib

import ml_dtypes
import numpy as np
import pytest

import kernelwire as kw
from kernelwire import proto
from support.wire import execute, pointwise

LITTER_BYTES = 1 << 20
X = np.linspace(-1, 1, 2 * 4 * 2 * 64, dtype=np.float16).reshape(2, 4, 2, 64)
RAGGED = X.reshape(8, 2, 64)
TABLE = np.ones((4, 32), np.float32)


@pytest.fixture(scope="module", params=["--fusion=true", "--fusion=false"])
def client(request, launcher):
    """With one stream, each call gets the buffers of the one before."""
    server = launcher.start("--streams=1", request.param)
    yield server.connect()
    launcher.finish(server)


def litter(client, byte):
    """Fills the stream's buffers, and the pool's free memory, with `byte`."""
    junk = np.full(LITTER_BYTES, byte, np.uint8)
    copy = pointwise(
        "IDENTITY",
        [{"name": "x", "dims": [junk.size // 4]}, {"name": "y"}],
        proto.DATA_TYPE_FLOAT32,
    )
    execute(client, {"name": "x", "data": {"raw": junk.tobytes()}}, graph=copy)
    for tensor in [client.upload(junk[:size]) for size in (LITTER_BYTES, 4096, 4096, 256, 256)]:
        tensor.release()


def assert_blind_to_litter(client, run):
    results = []
    for byte in (0x11, 0x22, 0x33, 0x44):  # The later runs are replays.
        litter(client, byte)
        results.append(run())
    assert len(set(results)) == 1


def ragged(graph, x, offsets):
    return graph.attention(x, x, x, q_ragged_offsets=offsets, kv_ragged_offsets=offsets)


def paged(graph, x, table):
    return graph.attention(x, x, x, page_table=table, kv_lens=graph.iota(2) + 3)


# A formula, its inputs, and whether one of them is a bad index.
CASES = {
    "gather": (lambda g, x, i: g.gather(x, i), [X, np.int32([0, 9, 1])], True),
    "rope": (kw.Graph.rope, [X, TABLE, TABLE, np.int32([[0, 1, 99, 3]] * 2)], True),
    "sample": (
        lambda g, x, t: g.sample(x, temperature=t, seed=0).astype(np.float16),
        [TABLE, np.float32([1, -1, 0, 1])],
        True,
    ),
    "short queries": (lambda g, x, n: g.attention(x, x, x, q_lens=n), [X, np.int32([1, 0])], False),
    "no keys": (lambda g, x, n: g.attention(x, x, x, kv_lens=n), [X, np.int32([0, 2])], False),
    "bad length": (lambda g, x, n: g.attention(x, x, x, kv_lens=n), [X, np.int32([2, 9])], True),
    "bad page": (paged, [X, np.int32([[0], [7]])], True),
    "rows after the last sequence": (ragged, [RAGGED, np.int32([0, 2, 5])], False),
    "bad offsets": (ragged, [RAGGED, np.int32([0, 6, 5])], True),
}


@pytest.mark.parametrize("case", CASES)
def test_an_intermediate_result_is_written_in_full(client, case):
    formula, inputs, faults = CASES[case]
    values = {f"x{i}": x for i, x in enumerate(inputs)}
    graph = kw.Graph(np.float16)
    result = formula(graph, *(graph.input_like(name, x) for name, x in values.items()))
    y = graph.output("y", -result)
    plan = client.compile(graph)

    def run():
        with client.allocate(y.shape, np.float16) as resident:
            with pytest.raises(kw.Error) if faults else contextlib.nullcontext():
                plan(values, y=resident)
            return resident.numpy().tobytes()

    assert_blind_to_litter(client, run)


def test_a_product_over_nothing_is_written(client):
    graph = kw.Graph(np.float16)
    k = graph.dim("k", 64)
    graph.output("y", graph.matmul(graph.input("a", [4, k]), graph.input("b", [k, 64])))
    litter(client, 0x11)
    empty = {"a": np.ones((4, 0), np.float16), "b": np.ones((0, 64), np.float16)}
    assert not client.compile(graph)(empty)["y"].any()


@pytest.mark.parametrize(
    ("dtype", "strides"),
    [(np.float32, [7, 2]), (ml_dtypes.int4, None), (ml_dtypes.float6_e2m3fn, None)],
)
def test_a_reply_has_nothing_in_its_gaps_and_after_its_last_element(client, dtype, strides):
    graph = kw.Graph(np.float32)
    graph.output("y", graph.input("x", [3, 3]).astype(dtype), dtype, strides=strides)
    x = {"name": "x", "data": {"numbers": [1] * 9}}
    assert_blind_to_litter(
        client, lambda: execute(client, x, graph=graph.proto).outputs[0].data.raw
    )


@pytest.mark.parametrize("dtype", [proto.DATA_TYPE_UINT8, proto.DATA_TYPE_INT4])
def test_a_partly_uploaded_tensor_is_zero_elsewhere(client, dtype):
    litter(client, 0xFF)
    request = proto.AllocateRequest(lease_id=client.lease_id, data_type=dtype, dims=[101])
    tensor = client.rpc.Allocate(request).tensor
    region = {"tensor_id": tensor.tensor_id, "offset_bytes": 3}
    client.rpc.Upload(iter([proto.UploadRequest(region=region, chunk=b"abc")]))
    (reply,) = client.rpc.Download(proto.DownloadRequest(tensor_id=tensor.tensor_id))
    assert reply.chunk == b"\0\0\0abc".ljust(tensor.size_bytes, b"\0")
