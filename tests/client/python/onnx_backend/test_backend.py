"""The backend's interface, its named dimensions and its refusals."""

import gc

import grpc
import numpy as np
import onnx
import onnx.parser
import pytest

import kernelwire as kw
from kernelwire import onnx_backend
from kernelwire.onnx_backend._table import CONVERTERS

FIRST, LAST = -(2**63), 2**63 - 1
SCALE = "(float[n, 2] x) => (float[n, 2] y) <float[2] w = {2, 3}> { y = Mul(x, w) }"


def parse(text, opset=18):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "other": 1]>'
    return onnx.parser.parse_model(f"{header} g {text}")


def floats(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


@pytest.fixture
def prepare(client):
    return lambda text, opset=18, **options: onnx_backend.prepare(
        parse(text, opset), client=client, **options
    )


def test_inputs_and_outputs_go_by_name_or_in_order(prepare, client):
    model, x = prepare(SCALE), floats(3, 2)
    for inputs in (x, [x], {"x": x}, [client.upload(x)]):
        outputs = model.run(inputs)
        np.testing.assert_array_equal(outputs["y"], x * [2, 3])
        assert outputs[0] is outputs.y


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([], "got 0 inputs"),
        ({"z": floats(1, 2)}, r"got inputs \['z'\]; the model has \['x'\]"),
        ([floats(3, 2).astype("f8")], "is float64; expected float32"),
        ([floats(3, 3)], r"is \[3, 3\]; expected \[n, 2\]"),
        ([floats(6)], r"is \[6\]; expected \[n, 2\]"),
        ([floats(5, 2)], "n is 5, above its max_dims of 4"),
    ],
)
def test_bad_inputs_are_named(prepare, inputs, message):
    with pytest.raises(kw.Error, match=message):
        prepare(SCALE, max_dims={"n": 4}).run(inputs)


def test_max_dims_must_name_a_dimension(prepare):
    with pytest.raises(kw.Error, match=r"max_dims has \['m'\]; the model has \['n'\]"):
        prepare(SCALE, max_dims={"m": 4})


def test_reads_bytes_and_paths_with_external_data(client, tmp_path):
    model, path = parse(SCALE), tmp_path / "model.onnx"
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(np.float32([2, 3]), "w"))
    serialized = model.SerializeToString()
    onnx.save(model, path, save_as_external_data=True, size_threshold=0)
    for source in (serialized, path, str(path)):
        (y,) = onnx_backend.run_model(source, [floats(1, 2)], client=client)
        np.testing.assert_array_equal(y, [[0, 3]])
    with pytest.raises(kw.Error, match="external data is not loaded"):
        onnx_backend.prepare(path.read_bytes(), client=client)
    for source in (b"not a model", tmp_path / "missing.onnx"):
        with pytest.raises(kw.Error, match="cannot read the ONNX model"):
            onnx_backend.prepare(source, client=client)


def test_run_node_connects_by_itself(server, monkeypatch):
    monkeypatch.setenv("KERNELWIRE_SERVER", server.address)
    node = onnx.helper.make_node("Reshape", ["x", "shape"], ["y"])
    (y,) = onnx_backend.run_node(node, [floats(6), np.array([3, -1])])
    np.testing.assert_array_equal(y, floats(3, 2))
    assert onnx_backend.supports_device("CUDA:1")
    assert not onnx_backend.supports_device("TPU")


def test_weights_stay_on_the_server_until_the_model_goes(start_server):
    with start_server().connect() as client:
        model = onnx_backend.prepare(parse(SCALE), client=client)
        assert client.server_info().memory.resident_bytes > 0
        del model
        gc.collect()
        assert client.server_info().memory.resident_bytes == 0


def test_one_error_lists_every_unsupported_node(prepare):
    text = """(float[4] x, int64[2] shape) => (float[4] a, float[4] b, float[4] c, float[4] d) {
        unused = Det(x)
        t = Tan(x)
        u = Relu(t)
        a = Softmax<temperature = 2.0>(u)
        b = other.Gelu(x)
        c = Reshape(x, shape)
        d = Cast<to = 5>(x)
    }"""
    with pytest.raises(kw.Error) as refusal:
        prepare(text)
    assert refusal.value.code == grpc.StatusCode.UNIMPLEMENTED
    assert refusal.value.message.splitlines()[1:] == [
        '  graph.node[1] "t" (Tan): this op is not supported',
        '  graph.node[3] "a" (Softmax): attribute temperature is not supported in opset 18',
        "  graph.node[4] \"b\" (Gelu): ops of domain 'other' are not supported",
        (
            '  graph.node[5] "c" (Reshape): the shape must follow from constants and shapes, '
            "not from input data"
        ),
        '  graph.node[6] "d" (Cast): kernelwire has no data type int16',
    ]
    assert len(refusal.value.faults) == 5
    assert not onnx_backend.is_compatible(parse(text))
    assert onnx_backend.is_compatible(parse(SCALE))


@pytest.mark.parametrize(
    "node",
    [
        "Add(x)",
        'Add(x, "")',
        "Concat(x, x)",
        "Softmax<axis = 1.5>(x)",
        "Softmax<axis = 3>(x)",
        "Relu(z)",
        "MatMul(x, x)",
        "Gelu(x)",
    ],
)
def test_a_malformed_node_is_refused(prepare, node):
    with pytest.raises(kw.Error, match=r'graph.node\[0\] "y"'):
        prepare(f"(float[2, 3] x) => (float[] y) {{ y = {node} }}")


@pytest.mark.parametrize(
    ("node", "reason"),
    [
        ("ConstantOfShape(c)", "a negative size"),
        ("Expand(x, c)", "a negative size"),
        ("Tile(x, c)", "a negative size"),
        ("Gather(x, c)", "index -3 is outside a dimension of 1"),
    ],
)
def test_a_constant_out_of_range_is_refused(prepare, node, reason):
    with pytest.raises(kw.Error, match=rf'graph.node\[0\] "y".*{reason}'):
        prepare(f"(float[1] x) => (float[] y) <int64[1] c = {{-3}}> {{ y = {node} }}")


def test_an_opset_from_the_future_is_refused(prepare):
    with pytest.raises(kw.Error, match="not in 99"):
        prepare(SCALE, opset=99)


@pytest.mark.parametrize(("opset", "axes"), [(11, (1, 2)), (13, 1)])
def test_softmax_follows_its_opset(prepare, opset, axes):
    x = floats(2, 3, 4) / 8
    (y,) = prepare("(float[n, 3, 4] x) => (float[] y) { y = Softmax<axis = 1>(x) }", opset).run(x)
    np.testing.assert_allclose(y, np.exp(x) / np.exp(x).sum(axes, keepdims=True), rtol=1e-5)


def test_old_opsets_give_operands_as_attributes(prepare):
    text = """(float[n, 6] x) => (float[] y, float[] b) {
        s = Slice<starts = [1], ends = [100], axes = [1]>(x)
        a, b = Split<axis = 1, split = [3, 2]>(s)
        c = Clip<min = 2.0, max = 8.0>(a)
        u = Unsqueeze<axes = [0, 2]>(c)
        r = ReduceSum<axes = [3], keepdims = 0>(u)
        y = Squeeze<axes = [0]>(r)
    }"""
    x = floats(2, 6)
    y, b = prepare(text, opset=9).run(x)
    np.testing.assert_array_equal(y, x[:, 1:4].clip(2, 8).sum(1, keepdims=True), strict=True)
    np.testing.assert_array_equal(b, x[:, 4:])


def test_shape_arithmetic_folds_and_sizes_can_be_data(prepare):
    text = """(float[n, m] x) => (float[] y, int64[] twice, int64[] half, int64[] places)
        <int64 zero = {0}, int64 one = {1}, int64 two = {2}, int64[1] rest = {-1}> {
        shape = Shape(x)
        twice = Mul(shape, two)
        half = Div(shape, two)
        n = Gather(shape, zero)
        m = Gather(shape, one)
        end = Add(n, m)
        places = Range(n, end, one)
        flat = Reshape(x, rest)
        count = Cast<to = 1>(m)
        y = Div(flat, count)
    }"""
    model = prepare(text)
    for n, m in [(1, 1), (3, 4), (0, 5)]:
        y, twice, half, places = model.run(floats(n, m))
        np.testing.assert_array_equal(y, floats(n * m) / m)
        assert (twice.tolist(), half.tolist()) == ([2 * n, 2 * m], [n // 2, m // 2])
        np.testing.assert_array_equal(places, np.arange(n, n + m))


def slicing(start, end, step):
    return f"""(float[n] x) => (float[] y) {{
        start = Constant<value_ints = [{start}]>()
        end = Constant<value_ints = [{end}]>()
        step = Constant<value_ints = [{step}]>()
        y = Slice(x, start, end, , step)
    }}"""


@pytest.mark.parametrize(
    ("bounds", "shortest"),
    [
        ((0, LAST, 1), 0),
        ((FIRST, LAST, 1), 0),
        ((LAST, FIRST, -1), 0),
        ((-1, FIRST, -1), 0),
        ((1, LAST, 1), 1),
        ((0, -1, 1), 1),
        ((-2, LAST, 1), 2),
        ((1, -1, 1), 2),
        ((0, 3, 2), 3),
        ((-2, 0, -1), 2),
    ],
)
def test_a_slice_of_a_named_dimension_fails_where_it_would_be_clamped(prepare, bounds, shortest):
    model = prepare(slicing(*bounds))
    for n in range(shortest, 6):
        np.testing.assert_array_equal(model.run(floats(n))[0], floats(n)[slice(*bounds)])
    for n in range(shortest):
        with pytest.raises(kw.Error, match="the model needs"):
            model.run(floats(n))


def test_sizes_compare_like_numbers(prepare):
    model = prepare("""(float[n] x) => (int64[] a, int64[] b, int64[] c, bool[] d, bool[] e)
        <int64 zero = {0}, int64 three = {3}> {
        n = Size(x)
        a = Min(n, three)
        b = Max(n, zero)
        c = Min(n, zero)
        d = Equal(n, three)
        e = Greater(n, zero)
    }""")
    for n in (0, 3, 5):
        assert [each.item() for each in model.run(floats(n))] == [min(n, 3), n, 0, n == 3, n > 0]


def test_attention_returns_the_scores_that_it_normalizes(prepare, rng):
    text = """(float[b, 2, n, 4] q, float[b, 1, m, 4] k, bool[n, 4] mask, int64[b] lens)
        => (float[] masked, float[] probs) {
        y, , , masked = Attention<is_causal = 1, qk_matmul_output_mode = 2>(q, k, k, mask, , , lens)
        z, , , probs = Attention<is_causal = 1, qk_matmul_output_mode = 3>(q, k, k, mask, , , lens)
    }"""
    q, k = rng.standard_normal((2, 2, 3, 4), "f"), rng.standard_normal((2, 1, 6, 4), "f")
    mask, lens = np.tile([True, False, True, True], (3, 1)), np.array([3, 4])
    masked, weights = prepare(text, opset=24).run([q, k, mask, lens])
    causal = np.stack([np.tri(3, 6, length - 3, bool) for length in lens])[:, None]
    expected = np.where(causal & np.pad(mask, [(0, 0), (0, 2)]), q @ k.swapaxes(2, 3) / 2, -np.inf)
    np.testing.assert_allclose(masked, expected, atol=1e-5)
    np.testing.assert_allclose(
        weights, np.exp(expected) / np.exp(expected).sum(3, keepdims=True), atol=1e-5
    )


def test_local_functions_are_inlined(prepare):
    model = prepare("""(float[n] x) => (float[] y) { y = other.Twice(x) }
        <domain: "other", opset_import: ["": 18]> Twice (a) => (b) { b = Add(a, a) }""")
    np.testing.assert_array_equal(model.run(floats(3))[0], [0, 2, 4])


def test_dimensions_that_must_agree_are_tied(prepare):
    model = prepare("""(float[past] a, float[new] b, float[total] c) => (float[] y) {
        joined = Concat<axis = 0>(a, b)
        y = Add(joined, c)
    }""")
    np.testing.assert_array_equal(model.run([floats(2), floats(1), floats(3)])[0], [0, 2, 2])
    with pytest.raises(kw.Error, match=r"'c' is \[4\]; expected \[new\+past\]"):
        model.run([floats(2), floats(1), floats(4)])


def test_tying_many_dimensions_converts_each_node_a_few_times(prepare, monkeypatch):
    layers, conversions = 40, []
    convert = CONVERTERS["Add"][1]
    monkeypatch.setitem(CONVERTERS["Add"], 1, lambda *a: conversions.append(1) or convert(*a))
    inputs = ", ".join(f"float[?, ?] w{i}" for i in range(layers))
    nodes = " ".join(
        f"s{i} = Shape(w{i}) e{i} = Expand(x{i}, s{i}) x{i + 1} = Add(e{i}, w{i})"
        for i in range(layers)
    )
    model = prepare(f"(float[?, ?] x0, {inputs}) => (float[] x{layers}) {{ {nodes} }}")
    assert layers <= len(conversions) <= 2 * layers
    (y,) = model.run([floats(2, 3)] * (layers + 1))
    np.testing.assert_array_equal(y, floats(2, 3) * (layers + 1))


def test_a_branch_on_shapes_is_inlined(prepare):
    model = prepare("""(float[n, 1] x) => (float[] y, float[] x) <int64[1] one = {1}> {
        last = Shape<start = 1>(x)
        is_one = Equal(last, one)
        y = If(is_one) <
            then_branch = a () => (float[] t) { t = Squeeze(x, one) },
            else_branch = b () => (float[] e) { e = Tan(x) }
        >
    }""")
    y, x = model.run(floats(3, 1))
    np.testing.assert_array_equal(y, floats(3), strict=True)
    np.testing.assert_array_equal(x, floats(3, 1), strict=True)


def test_attention_is_one_op_at_every_length(prepare, rng):
    text = """(float[b, 4, new, 8] q, float[b, 2, new, 8] k, float[b, 2, past, 8] old)
        => (float[] y, float[] keys) {
        y, keys, values = Attention<is_causal = 1>(q, k, k, , old, old)
    }"""
    model = prepare(text, opset=23)
    assert any(
        kernel.startswith(("math", "mem_efficient"))
        for kernel in model.plan.explain(b=1, new=4, past=4).kernels
    )
    for new, past in [(5, 0), (1, 5), (3, 7)]:
        q, k, old = (
            rng.standard_normal((2, h, n, 8), "f") for h, n in [(4, new), (2, new), (2, past)]
        )
        y, keys = model.run([q, k, old])
        np.testing.assert_array_equal(keys, np.concatenate([old, k], 2))
        keys = keys.repeat(2, 1).astype("f8")
        weights = np.exp(q @ keys.swapaxes(2, 3) / 8**0.5) * np.tri(new, past + new, past)
        np.testing.assert_allclose(y, weights / weights.sum(3, keepdims=True) @ keys, atol=1e-5)


def test_an_index_out_of_range_fails_the_call(prepare):
    model = prepare(
        "(float[3, 2] x, int64[3, 1] i) => (float[] y) { y = GatherElements<axis = 1>(x, i) }"
    )
    with pytest.raises(kw.Error, match='"y"') as failure:
        model.run([floats(3, 2), np.array([[2], [0], [0]])])
    assert failure.value.code == grpc.StatusCode.INVALID_ARGUMENT


def test_numpy_scalars_and_python_numbers_stand_for_each_other(client, prepare):
    text = """(float[n] x, float k, int64 axis) => (float[] y) {
        m = Mul(x, k)
        y = CumSum(m, axis)
    }"""
    options = {"client": client, "max_dims": {"n": np.int64(4)}}
    for k, axis in [(np.float32(2), np.int64(0)), (np.array(2, "f"), np.array(0)), (2, -1)]:
        (y,) = onnx_backend.run_model(parse(text), [floats(4), k, axis], **options)
        np.testing.assert_array_equal(y, np.float32([0, 2, 6, 12]), strict=True)
    with pytest.raises(kw.Error, match=r"is 2\.5; expected an integer"):
        prepare(SCALE, max_dims={"n": 2.5})


def test_a_weight_that_nodes_share_is_uploaded_once(start_server):
    def resident_bytes(layers):
        nodes = " ".join(f"x{i + 1} = Gemm<transB = 1>(x{i}, w)" for i in range(layers))
        model = parse(f"(float[n, 64] x0) => (float[] x{layers}) {{ {nodes} }}")
        model.graph.initializer.append(onnx.numpy_helper.from_array(floats(64, 64), "w"))
        with onnx_backend.prepare(model, client=client):
            return client.server_info().memory.resident_bytes

    with start_server().connect() as client:
        assert resident_bytes(8) == resident_bytes(1) > 0


def test_a_matmuls_weight_is_stored_along_k_and_only_once(client):
    nodes = "x = Gather<axis = 1>(w, i) t = Transpose(x) y = MatMul(t, w)"
    model = parse(f"(int64[n] i) => (float[] y) {{ {nodes} }}")
    w, i = floats(8, 16), np.int64([3, 0, 15])
    model.graph.initializer.append(onnx.numpy_helper.from_array(w, "w"))
    with onnx_backend.prepare(model, client=client) as prepared:
        weights = [each for name, each in prepared.plan.inputs.items() if name != "i"]
        assert [each.strides for each in weights] == [[1, 8]]
        np.testing.assert_array_equal(prepared.run(i).y, w[:, i].T @ w)


@pytest.mark.parametrize("last", [0, 1])
def test_a_constant_mask_is_dropped_only_if_it_hides_nothing(prepare, rng, last):
    model = prepare(
        f"""(float[n, 1, 3, 3] q) => (float[] y) <bool[3] keeps = {{1, 1, {last}}}> {{
            shape = Shape(q) mask = Expand(keeps, shape) y = Attention(q, q, q, mask) }}""",
        opset=23,
    )
    q = rng.standard_normal([2, 1, 3, 3], np.float32)
    weights = np.exp(q @ q.swapaxes(2, 3) / 3**0.5) * [1, 1, last]
    np.testing.assert_allclose(
        model.run(q).y, weights / weights.sum(3, keepdims=True) @ q, atol=1e-5
    )
    (node,) = [each for each in model.plan._runner.graph.nodes if each.HasField("attention")]
    assert node.attention.HasField("mask") != last
