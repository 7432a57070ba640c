"""NumPy's scalars and arrays mean what Python's numbers and lists do."""

import numpy as np
import pytest

import kernelwire as kw

pytestmark = pytest.mark.cpu

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def as_python(value):
    return value


def as_scalars(value):
    return [as_scalars(each) for each in value] if isinstance(value, list) else np.array(value)[()]


def as_narrow(value):
    array = np.array(value)
    if array.dtype.kind == "i":
        array = array.astype(np.int16 if (array < 0).any() else np.uint16)
    if array.dtype.kind == "f":
        array = array.astype(np.float32 if array.ndim else np.float16)
    return array[()]


@pytest.fixture(params=[as_scalars, as_narrow, np.array])
def n(request):
    """Spells a number or a list NumPy's way."""
    return request.param


def every_argument(n):
    g = kw.Graph("float16", allow_tf32=n(True))
    rows = g.dim("rows", n(300))
    x = g.input("x", n([2, 4, 2, 8]), strides=n([64, 16, 8, 1]), alignment=n(32))
    ids = g.input("ids", [n(300) * rows - n(1), rows * n(4) // n(2), n(1) + rows], "int32")
    results = [g.reduce("sum", x, n(axes), keep_dims=n(True)) for axes in (0, 1, [0], [0, -1])]
    results += [x * n(0.5), n(2) - x, x / n(3), x > n(1), ids * n(0.5), g.select(n(True), x, n(0))]
    results += [x[n(1)], x[n(-1), n(1) : n(4) : n(2)], x.reshape(n([-1, 8])), x.reshape(n(128))]
    results += [x.transpose(n([3, 2, 1, 0])), g.transpose(x, n([0, 1, -1, 2])), g.iota(n(3))]
    results += [g.broadcast(x, n([3, 2, 4, 2, 8])), g.concatenate([x, x], n(-1))]
    results += [g.gather(x, ids, n(1), wrap_negative=n(True)), g.softmax(x, n(0))]
    results += [g.argmax(x, n(0)), g.cumsum(x, n(0), reverse=n(True)), g.swish(x, n(2.0))]
    results += [*g.layer_norm_with_stats(x, epsilon=n(0.25), axis=n(2)), g.relu(x, upper=n(6))]
    results += [g.sample(x, temperature=n(0.5), top_k=n(3), top_p=n(0.5), seed=n(1), offset=n(2))]
    results += [g.quantize(x, n(0.5), axis=n(1), block_size=n(0)), g.cache_append(x, x, n(0))]
    options = {"causal": True, "window": [2, 0], "scale": 0.5, "kv_lens": 3, "return_lse": True}
    results += g.attention(x, x, x, **{name: n(value) for name, value in options.items()})
    g.output("y", -x, strides=n([64, 16, 8, 1]), alignment=n(32))
    return g.proto, [(tensor.shape, tensor.dtype) for tensor in results]


def test_the_builder_makes_the_same_graph(n):
    assert every_argument(n) == every_argument(as_python)


def test_axis_zero_is_an_axis(client, n):
    g = kw.Graph()
    g.output("y", g.reduce("sum", g.input_like("x", X), n(0)))
    assert client.compile(g)(x=X)["y"].tolist() == [3, 5, 7]


def test_calls_take_them(server, n):
    client = server.connect(timeout=n(60.0), lease_ttl=n(100), upload_connections=n(2))
    g = kw.Graph()
    count, table = g.dim("count", 9), g.input_like("table", X)
    g.output("y", table[g.input("ids", [2], "int32")] * g.scalar("gain") + g.input("shift", [1]))
    g.output("z", g.iota(count))
    plan = client.compile(g)
    values = {"table": X, "ids": n([1, 0]), "gain": n(2.0), "shift": n(0.5)}
    options = {"dim_sizes": {"count": n(2)}, "return_timings": n(True)}
    with client.stream() as stream:
        streamed = stream.submit(plan, values, depends_on_previous=n(False), **options)
    for outputs in (plan.run(values, timeout=n(60.0), **options), streamed.result()):
        assert outputs["y"].tolist() == (X[::-1] * 2 + 0.5).tolist()
        assert outputs["z"].tolist() == [0, 1]
    assert plan.explain(count=n(2)).kernels


def test_single_operations_take_them(client, n):
    q = np.ones((1, 2, 1, 4), np.float32)
    options = {"kv_lens": [1], "alibi_slopes": [0.5], "sinks": [1], "q_offset": 0, "scale": 2}
    spelled = {name: n(value) for name, value in options.items()}
    assert (client.attention(q, q, q, **spelled) == client.attention(q, q, q, **options)).all()
    assert client.matmul(np.int8([[3]]), np.int8([[5]]), a_scale=n([2.0]), b_scale=n(2)) == 60
    assert client.matmul(X[:1, 1:2], X[:1, 2:], bias=n(0.5)) == 2.5


def test_views_take_them(client, n):
    array = np.arange(300 * 300, dtype=np.int32).reshape(300, 300)
    tensor = client.allocate(n([300, 300]), "int32")
    tensor.write(array)
    tensor[n(299), n(299) :].write(n(-1))
    array[299, 299] = -1
    assert (tensor[n(299), n(1) :: n(2)].numpy() == array[299, 1::2]).all()
    assert (tensor.reshape(n([300, 3, 100])).numpy() == array.reshape(300, 3, 100)).all()
    assert (tensor.transpose(n([1, 0])).numpy() == array.T).all()
    assert tensor[299].view(n([2]), n([3]), n(4)).numpy().tolist() == [89_704, 89_707]


def test_what_would_change_its_meaning_is_refused(client):
    tensor = client.allocate([2], "int32")
    for values in (np.array([1, 2**31]), np.uint64([1, 2**64 - 1]), [2**64 - 1, 2**64 - 1]):
        with pytest.raises(kw.Error, match="int32 cannot hold"):
            tensor.write(values)
    for index in (True, np.True_, np.array([1])):
        for indexed in (tensor, kw.Graph().input("x", [2])):
            with pytest.raises(kw.Error, match="cannot index"):
                indexed[index]
