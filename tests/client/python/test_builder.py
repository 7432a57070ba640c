"""kw.Graph: the shapes and types that it tracks, and graph files."""

import codecs

import ml_dtypes
import numpy as np
import pytest

import kernelwire as kw


def test_dimensions_do_algebra():
    batch, seq = kw.Dim("batch", 4), kw.Dim("seq", 10)
    assert str((batch + 1) * seq - 2) == "batch*seq+seq-2"
    assert ((batch + 1) * seq * 6) // (2 * batch + 2) == 3 * seq
    assert (seq + 3) - seq == 3
    assert (batch * seq + 1).maximum == 41
    with pytest.raises(kw.Error, match="seq is not always a multiple of 2"):
        seq // 2


def test_strings_name_declared_dimensions():
    g = kw.Graph()
    batch, n = g.dim("batch", 4), g.dim("in", 10)
    assert g.input("x", ["batch + 1", "2*(in-1)", 3]).shape == (batch + 1, 2 * n - 2, 3)
    for text, complaint in [("seq", "'seq' is unknown"), ("batch/2", "is not made of")]:
        with pytest.raises(kw.Error, match=complaint):
            g.input("y", [text])
    with pytest.raises(kw.Error, match="maxima 4 and 5"):
        g.dim("batch", 5)


def every_op(g):
    """Yields results that between them use each op of the wire format."""
    batch, seq = g.dim("batch", 3), g.dim("seq", 8)
    x, w = g.input("x", [batch, seq, 4, 16]), g.input("w", [16, 6])
    table, ids = g.input("table", [8, 8], "float32"), g.input("ids", [batch, seq], "int32")
    yield from (x @ w, x.T, x.reshape(-1, 64), x[1:, None, -1, ::3], x[:, : seq - 1], w[ids])
    yield from (x > 0, ids + 1, ids * 0.5, g.select(x > 0, x, 0), x.astype("fp8_e4m3"), g.exp(ids))
    yield from g.layer_norm_with_stats(x, axis=2)
    yield from (g.rms_norm(x), g.softmax(x, 1), g.argmax(x, 2), g.sample(x, temperature=0.5))
    yield from (g.reduce("sum", ids, 0), g.reduce("mean", x), g.reduce("max", x, 3, keep_dims=True))
    yield from (g.broadcast(w, [batch, 16, 6]), g.iota("seq+1"), g.concatenate([x, x], 1))
    yield from (g.rope(x, table, table, ids), g.cumsum(ids), g.cumsum(x > 0))
    yield g.dequantize(g.quantize(x, 0.5), 0.5)
    yield from (*g.top_k(x, 3, 2), *g.top_k(ids, 1, index_dtype="int32"))
    yield g.grouped_matmul(x[:, :, 0], g.input("experts", [5, 16, 6]), ids)
    cache = g.cache_append(g.input("cache", [batch, 32, 4, 16]), x, 0)
    o, lse, probabilities = g.attention(x, cache, cache, return_lse=True, return_softmax=True)
    ragged = x.reshape(-1, 4, 16).ragged(g.input("offsets", [batch + 1], "int32"))
    yield from g.attention(ragged, ragged, ragged, return_lse=True, return_softmax=True)
    yield from (probabilities, *g.merge_attention([o, o], [lse, lse]))


def test_tracked_shapes_and_types_are_the_servers(client):
    g = kw.Graph("float16")
    outputs = {f"y{i}": g.output(f"y{i}", tensor) for i, tensor in enumerate(list(every_op(g)))}
    ops = {field.name for field in kw.proto.Node.DESCRIPTOR.oneofs_by_name["op"].fields}
    assert {node.WhichOneof("op") for node in g.proto.nodes} == ops

    resolved = client.compile(g).outputs
    for name, tensor in outputs.items():
        dims, names = resolved[name].dims, resolved[name].dim_names
        shape = [text or size for size, text in zip(dims, names or [""] * len(dims), strict=True)]
        assert g.input(f"like_{name}", shape).shape == tensor.shape, name
        assert resolved[name].data_type == tensor.descriptor.data_type, name


def test_types_follow_the_graph_unless_an_operand_has_its_own():
    g = kw.Graph("bfloat16", intermediate="float32")
    x, count = g.input("x", [4]), g.input("count", [4], "int64")
    assert (x * 2).dtype == np.float32
    assert g.output("y", (x * 2).reshape(2, 2)).dtype == ml_dtypes.bfloat16
    assert (x.astype("float64") + x).dtype == np.float64
    assert (count + 1).dtype == np.int64
    assert (count < x).dtype == np.bool_
    assert kw.Graph("float64").proto.compute_data_type == kw.proto.DATA_TYPE_FLOAT64


def test_operators_compute_what_numpys_do(client, rng):
    formulas = [
        lambda a, b: (1 - a) * b / 4 + np.float32(2) * -a,
        lambda a, b: abs(a) ** 2 - 8 / (abs(b) + 1),
        lambda a, b: ((a < b) | (a == 2)) & ~(b >= 3) ^ (a != b),
        lambda a, b: a.T @ b,
        lambda a, b: a[1:-1, ::2].T[None, ..., -1],
        lambda a, b: a[-9:9].reshape(2, -1, 3).transpose(2, 0, 1),
    ]
    a, b = rng.choice(np.float32([-3, -1, 0, 1, 3, 7]), (2, 4, 6))
    g = kw.Graph()
    inputs = g.input_like("a", a), g.input_like("b", b)
    for index, formula in enumerate(formulas):
        g.output(f"y{index}", formula(*inputs))
    outputs = client.compile(g)(a=a, b=b)
    for index, formula in enumerate(formulas):
        np.testing.assert_allclose(outputs[f"y{index}"], formula(a, b), rtol=1e-6)


def test_integers_stay_exact(client):
    g = kw.Graph("float16")
    g.output("y", g.input("x", [1], "int64") * 3 + 1)
    assert client.compile(g)(x=[2**60 + 1])["y"].tolist() == [3 * 2**60 + 4]


def test_integers_divide_and_take_roots_as_in_numpy(client):
    g = kw.Graph("float16")
    x = g.input("x", [2], "int32")
    results = [x / 2, 18 / x, x / x[:1], g.pointwise("div", x, 2), g.sqrt(abs(x))]
    for index, result in enumerate(results):
        g.output(f"y{index}", result)
    outputs = client.compile(g)(x=[4, -9])
    expected = [[2, -4.5], [4.5, -2], [1, -2.25], [2, -4], [2, 3]]
    assert [outputs[f"y{index}"].tolist() for index in range(5)] == expected


def results_of(client, g, results, **inputs):
    for index, result in enumerate(results):
        g.output(f"y{index}", result)
    outputs = client.compile(g)(inputs)
    return [outputs[f"y{index}"].tolist() for index in range(len(results))]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_counts_and_sums_of_integers_are_exact_in_any_graph(client, dtype):
    g = kw.Graph(dtype)
    flags, ids = g.input("flags", [1, 70_001], "bool"), g.input("ids", [2], "int32")
    results = [g.reduce("sum", flags), g.cumsum(flags)[0, -1], (flags @ flags.T)[0]]
    results += [g.reduce("sum", ids), g.reduce("prod", ids)]
    found = results_of(client, g, results, flags=np.ones((1, 70_001), bool), ids=[2**31 - 1, 3])
    assert found == [[70_001]] * 3 + [[2**31 + 2], [3 * (2**31 - 1)]]


def test_integers_are_not_squeezed_into_the_graphs_16_bits(client):
    g = kw.Graph("float16")
    x, half = g.input("x", [2], "int32"), g.input("half", [1])
    results = [g.reduce("mean", x), x * 0.5, abs(x) ** 1, g.relu(x), g.relu(x, upper=0.5)]
    results += [g.floor(x), g.concatenate([half, g.input("wide", [1], "float32")])]
    results += [g.concatenate([x, g.input("long", [1], "int64")])]
    found = results_of(client, g, results, x=[200_003, -1], half=[1], wide=[70_001], long=[2**40])
    assert found == [
        [100_001],
        [100_001.5, -0.5],
        [200_003, 1],
        [200_003, 0],
        [0.5, 0],
        [200_003, -1],
        [1, 70_001],
        [200_003, -1, 2**40],
    ]


def test_arithmetic_on_scalars_alone_is_wide_and_decides_no_type(client):
    g = kw.Graph("float16")
    a, x = g.scalar("a", 512.0), g.input("x", [1])
    y = x * (a * a)
    assert y.dtype == np.float16
    assert results_of(client, g, [y, a / 4], x=[2**-10]) == [[256], [128]]


WEAK_FLOATS = {
    "mask": lambda g, m: (1 - m) * -1e4,
    "select": lambda g, m: g.select(m > 0, 0.0, -1e4),
    "select by a float": lambda g, m: g.select(m.astype("float16"), 0.0, -1e4),
    "quotient": lambda g, m: m / 2,
    "waves": lambda g, m: g.broadcast(g.sin(g.iota(8) * 0.1), [8, 8]),
    "views": lambda g, m: g.concatenate([(m * 0.5)[:4], m[4:]]).T,
    "sums": lambda g, m: g.cumsum(m * 0.5) @ (m / 2) - g.reduce("mean", m),
}


@pytest.mark.parametrize("make", WEAK_FLOATS.values(), ids=WEAK_FLOATS)
def test_a_float_made_of_integers_takes_the_type_that_it_meets(client, make):
    g = kw.Graph("float16")
    x, weak = g.input("x", [8, 8]), make(g, g.input("m", [8, 8], "int32"))
    assert weak.dtype == (weak.astype("float32") + x).dtype == np.float32
    assert (weak + x.astype("bfloat16")).dtype == ml_dtypes.bfloat16
    q, k = weak.reshape(1, 8, 1, 8), x.reshape(1, 8, 1, 8)
    results = [x + weak, weak @ x, g.concatenate([weak, x]), g.rms_norm(weak, x[0])]
    results += [g.attention(q, k, k, mask=weak), g.attention(k, q, q)]
    for index, result in enumerate(results):
        g.output(f"y{index}", result)
    outputs = client.compile(g)(x=np.ones((8, 8), np.float16), m=np.eye(8, dtype=np.int32))
    assert {y.dtype.name for y in outputs.values()} == {"float16"}


@pytest.mark.parametrize("dtype", ["bool", "int32"])
def test_floats_made_of_a_mask_do_not_overflow_a_float16_graph(client, dtype):
    g = kw.Graph("float16")
    m, x = g.input("m", [1, 70_001], dtype), g.input("x", [1])
    total = g.reduce("sum", m * 1.0)
    results = [total, g.cumsum(m * 1.0)[0, -1], ((m * 1.0) @ (m.T * 1.0))[0]]
    results += [g.select(m, 70_001.0, 0.0)[0, 0], x * (total - 1)]
    found = results_of(client, g, results, m=np.ones((1, 70_001), dtype), x=[2**-4])
    assert found == [[70_001]] * 4 + [[float(np.float16(70_000 / 16))]]


def test_operators_refuse_what_they_would_not_compute_as_python_does(client):
    g = kw.Graph()
    n, flag = g.input("n", [2], "int32"), g.input("flag", [2], "bool")
    for bitwise in (lambda: n & n, lambda: 1 | flag, lambda: flag ^ n, lambda: ~n):
        with pytest.raises(kw.Error, match="no bitwise ops; write `x != 0`"):
            bitwise()
    for difference in (lambda: -flag, lambda: flag - flag, lambda: True - flag):
        with pytest.raises(kw.Error, match="does not take bools"):
            difference()
    results = [(n != 0) & flag, g.pointwise("and", n, 1), 1 - flag, flag ^ True]
    found = results_of(client, g, results, n=[6, 0], flag=[True, True])
    assert found == [[True, False], [True, False], [0, 0], [False, False]]


def test_sampling_without_a_seed_draws_anew_in_every_call(client, start_server, tmp_path):
    g = kw.Graph()
    logits = g.input("logits", [16, 1000])
    for name, seed in [("first", None), ("second", None), ("seeded", 7)]:
        g.output(name, g.sample(logits, temperature=1, seed=seed))
    g.save(tmp_path / "graph.json")
    plan, values = client.compile(tmp_path / "graph.json"), {"logits": np.zeros((16, 1000), "f4")}
    assert [key for key in plan.inputs if isinstance(key, str)] == ["logits"]
    with client.stream() as stream:
        calls = [plan(values), plan.bind(values)(), stream.submit(plan, values).result()]
    assert all(call.cache_hit for call in calls)
    plan.save(tmp_path / "models" / "sampler")
    model = start_server(f"--model_dir={tmp_path / 'models'}").connect().model("sampler")
    calls += [model(values), model(values)]
    assert len({call[name].tobytes() for call in calls for name in ("first", "second")}) == 10
    assert len({call["seeded"].tobytes() for call in calls}) == 1


@pytest.mark.parametrize("suffix", [".json", ".txtpb", ".binpb"])
def test_a_saved_graph_is_the_same_graph(client, tmp_path, suffix):
    g = kw.Graph()
    g.output("y", g.relu(g.input("x", [g.dim("n", 4)]), upper=6))
    path = tmp_path / f"graph{suffix}"
    g.save(path)
    assert kw.Graph.load(path).proto == g.proto
    assert client.compile(path).id == client.compile(g).id

    path.write_bytes(b"\xff not a graph")
    with pytest.raises(kw.Error, match="is not a graph file"):
        client.compile(path)


def test_a_graph_file_is_read_by_its_content(tmp_path):
    g = kw.Graph()
    g.output("y", -g.input("x", [4]))
    path = tmp_path / "graph.pb"
    for suffix, mark in [(".json", codecs.BOM_UTF8), (".txtpb", codecs.BOM_UTF8), (".binpb", b"")]:
        g.save(path.with_suffix(suffix))
        for name in (path, tmp_path / "graph"):
            name.write_bytes(mark + path.with_suffix(suffix).read_bytes())
            assert kw.Graph.load(name).proto == g.proto

    path.write_text("// A comment.\n{}")
    with pytest.raises(kw.Error, match="JSON has no comments"):
        kw.Graph.load(path)
    with pytest.raises(kw.Error, match=r"NOT_FOUND: .*absent\.json: No such file"):
        kw.Graph.load(tmp_path / "absent.json")


@pytest.fixture(params=[".json", ".txtpb"])
def text_file(request, tmp_path):
    """The path and the text of a file that holds a graph with a name beyond ASCII."""
    g = kw.Graph(name="größe")
    g.output("y", -g.input("x", [4]))
    path = tmp_path / f"graph{request.param}"
    g.save(path)
    comment = "# Größe\n" if request.param == ".txtpb" else ""
    return path, comment + path.read_text("utf-8").replace("\\u00f6", "ö"), g.proto


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"], ids=repr)
def test_line_ends_and_a_byte_order_mark_change_no_graph(text_file, encoding, line_end):
    path, text, expected = text_file
    path.write_bytes(text.replace("\n", line_end).encode(encoding))
    assert kw.Graph.load(path).proto == expected


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_another_encoding_is_named_as_the_cause(text_file, encoding):
    path, text, _ = text_file
    path.write_bytes(text.encode(encoding))
    with pytest.raises(kw.Error, match=r"not UTF-8.*save it as UTF-8"):
        kw.Graph.load(path)


@pytest.mark.parametrize("content", [b"", b"\n", b"# tensors {}", b"{}", b"[]", b"\xf8\x07\x01"])
def test_no_file_gives_an_empty_graph(tmp_path, content):
    (tmp_path / "graph").write_bytes(content)
    with pytest.raises(kw.Error, match="is not a graph file"):
        kw.Graph.load(tmp_path / "graph")


def test_a_refused_attribute_leaves_the_graph_as_it_was():
    g = kw.Graph()
    x = g.input("x", [4])
    before = str(g.proto)
    with pytest.raises(kw.Error, match=r"softmax cannot take .*axis=1\.5"):
        g.softmax(x, axis=1.5)
    assert str(g.proto) == before


def test_misuse_is_explained():
    g = kw.Graph()
    x = g.input("x", [4])
    with pytest.raises(kw.Error, match="no tensor of this graph"):
        x + kw.Graph().input("y", [4])
    with pytest.raises(kw.Error, match=r"Declare data with Graph\.input"):
        x + np.ones(4)
    with pytest.raises(kw.Error, match="unknown pointwise mode 'cube'; expected one of identity"):
        g.pointwise("cube", x)
    with pytest.raises(kw.Error, match="complex64 is not a kernelwire data type"):
        x.astype(np.complex64)
    with pytest.raises(TypeError, match="casual"):
        g.attention(x, x, x, casual=True)
    with pytest.raises(TypeError, match="no value until the graph runs"):
        bool(x > 0)
