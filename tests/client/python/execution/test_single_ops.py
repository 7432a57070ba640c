"""Client.matmul and Client.attention. tests/kernels/ covers the numbers of every variant."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import kernelwire as kw


def test_matmul_takes_arrays_and_resident_views(client, rng):
    x, w, bias = (rng.integers(-4, 5, shape).astype(np.float16) for shape in [(3, 8), (8, 5), 5])
    expected = np.maximum(x @ w + bias, 0)
    for weights in (w, np.asfortranarray(w), client.upload(w), client.upload(w.T).T):
        np.testing.assert_array_equal(
            client.matmul(x, weights, bias, "relu"), expected, strict=True
        )


def test_numbers_and_lists_take_the_type_that_their_place_needs(client):
    one = np.ones((1, 1))
    assert client.matmul(one, [[0.1]], bias=[0.2]).item() == 0.1 + 0.2
    assert client.matmul([[3]], one.astype(np.float16)).dtype == np.float16
    assert client.matmul(np.int8([[3]]), np.int8([[5]]), a_scale=2).item() == 30
    q = np.zeros((1, 1, 1, 1), np.float32)
    assert client.attention(q, q, q + 8, sinks=[0]).item() == 4


def test_an_integer_product_turns_float_when_its_epilogue_does(client):
    x, w = np.int8([[1]]), np.int8([[-1, 3]])
    assert client.matmul(x, w, bias=[0.5, 0.25]).tolist() == [[-0.5, 3.25]]
    swish = w / (1 + np.exp(-w.astype(np.float64)))
    np.testing.assert_allclose(client.matmul(x, w, activation="swish"), swish, rtol=1e-6)
    exact = client.matmul(x, w, bias=[0, 2**24], activation="relu")
    np.testing.assert_array_equal(exact, np.int32([[0, 2**24 + 3]]), strict=True)


@pytest.mark.parametrize(("value", "longest"), [(np.uint8(255), 33_025), (np.int8(-128), 131_071)])
def test_a_product_of_bytes_is_int64_where_int32_could_overflow(client, value, longest):
    for k, dtype in [(longest, np.int32), (longest + 1, np.int64)]:
        x = np.full((1, k), value)
        expected = np.array([[k * int(value) ** 2 + 1]], dtype)
        np.testing.assert_array_equal(client.matmul(x, x.T, bias=[1]), expected, strict=True)


def test_options_may_be_numpy_values_and_keep_every_digit(client):
    q, k = np.ones((1, 1, 1, 1)), np.float64([0, 1]).reshape(1, 2, 1, 1)
    for scale in (0.5, 0.5 + 1e-10):
        options = {"scale": np.array(scale), "window": np.array([1, 1]), "training": np.False_}
        probability = client.attention(q, k, k, **options).item()
        assert probability == pytest.approx(1 / (1 + np.exp(-scale)), abs=1e-14)


def test_dropout_without_a_seed_drops_anew_in_every_call(client, rng, monkeypatch):
    q = rng.standard_normal((1, 16, 2, 8), np.float32)

    def attend(**options):
        return client.attention(q, q, q, dropout=0.5, training=True, **options).tobytes()

    first, seeded = attend(), attend(seed=1)
    monkeypatch.setattr(client, "_compile", lambda _: pytest.fail("it compiled again"))
    assert len({first, attend(), attend()}) == 3
    assert attend(seed=1) == seeded


def test_a_repeated_call_is_one_rpc(client, monkeypatch):
    x = np.ones((2, 2), np.float32)
    client.matmul(x, x)
    monkeypatch.setattr(client, "_compile", lambda _: pytest.fail("it compiled again"))
    assert client.matmul(3 * x, x).tolist() == [[6, 6], [6, 6]]


@pytest.mark.parametrize(
    ("options", "visible"),
    [
        ({}, ["1111", "1111"]),
        ({"causal": True}, ["1110", "1111"]),
        ({"causal": "top_left"}, ["1000", "1100"]),
        ({"causal": True, "q_offset": 1}, ["1100", "1110"]),
        ({"window": (1, 0)}, ["0110", "0011"]),
        ({"window": (None, 1), "alignment": "top_left"}, ["1100", "1110"]),
        ({"kv_lens": [3], "q_lens": [1]}, ["1110", "0000"]),
        ({"mask": [True, False, False, True]}, ["1001", "1001"]),
    ],
    ids=str,
)
def test_attention_options_reach_the_server(client, options, visible):
    q, k = np.zeros((1, 2, 1, 4), np.float32), np.eye(4, dtype=np.float32).reshape(1, 4, 1, 4)
    o, lse, probabilities = client.attention(
        q, k, k, return_lse=True, return_softmax=True, **options
    )
    assert ["".join(str(int(p > 0)) for p in row) for row in o[0, :, 0]] == visible
    np.testing.assert_allclose(np.exp(lse[0, 0]), [row.count("1") for row in visible], rtol=1e-6)
    np.testing.assert_allclose(probabilities[0, 0], o[0, :, 0], rtol=1e-6)


def test_ragged_resident_views_keep_their_rows(client, rng):
    qkv = rng.standard_normal((5, 3, 2, 8), np.float32)
    g = kw.Graph()
    offsets = g.input("offsets", [3], "int32")
    q, k, v = (g.input(name, [5, 2, 8]).ragged(offsets) for name in "qkv")
    g.output("o", g.attention(q, k, v))
    plan, resident = client.compile(g), client.upload(qkv)
    contiguous = plan(q=qkv[:, 0], k=qkv[:, 1], v=qkv[:, 2], offsets=[0, 2, 5])["o"]
    strided = plan(q=resident[:, 0], k=resident[:, 1], v=resident[:, 2], offsets=[0, 2, 5])["o"]
    np.testing.assert_allclose(strided, contiguous, atol=1e-6)


def test_unknown_options_are_refused(client):
    x = np.ones((1, 1, 1, 1), np.float32)
    with pytest.raises(kw.Error, match="unknown activation 'tanh'"):
        client.matmul(x, x, activation="tanh")
    with pytest.raises(kw.Error, match="expected one of flash_attn, mem_efficient, math"):
        client.attention(x, x, x, backend="cudnn")
    with pytest.raises(kw.Error, match=r"expected \(left, right\)"):
        client.attention(x, x, x, window=4)
    with pytest.raises(kw.Error, match="k is None; expected an array"):
        client.attention(x, None, x)
    with pytest.raises(kw.Error, match=r"expected an array of numbers, not 'w\.npy'"):
        client.matmul(x, "w.npy")
    with pytest.raises(TypeError, match="is_causal"):
        client.attention(x, x, x, is_causal=True)


def test_calls_carry_the_metadata_and_the_route_of_the_lease():
    seen = {}

    class Replica(grpc.GenericRpcHandler):
        def service(self, details):
            method = details.method.rpartition("/")[2]
            seen[method] = dict(details.invocation_metadata)
            lease = kw.proto.OpenLeaseResponse(lease_id="lease", ttl_ms=60_000, route="replica-7")
            reply = lease.SerializeToString() if method == "OpenLease" else b""
            return grpc.unary_unary_rpc_method_handler(lambda *_: reply)

    server = grpc.server(ThreadPoolExecutor(1), [Replica()])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    with kw.Client(f"127.0.0.1:{port}", metadata=[("team", "search")]) as client:
        assert client.lease_id == "lease"
        client.server_info()
    server.stop(None)
    assert "kernelwire-route" not in seen["OpenLease"]
    for method in ("GetServerInfo", "CloseLease"):
        assert (seen[method]["kernelwire-route"], seen[method]["team"]) == ("replica-7", "search")
