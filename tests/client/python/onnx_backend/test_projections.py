"""Linear layers that read one input become one matmul, and give what they gave apart."""

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx.reference import ReferenceEvaluator

import kernelwire as kw
from kernelwire import onnx_backend

K = 24
WEIGHTS = {"a": (K, 16), "b": (K, 8), "t": (16, K), "odd": (K, 5), "square": (K, K)}
BIASES = {"c": (16,), "d": (8,), "rows": (3, 8)}


def branch(bias):
    nodes = f"e = Constant<value_floats = {[float(bias)] * 8}>() n = MatMul(x, b) s = Add(n, e)"
    graph = f"g () => (float[3, ?] r, float[3, ?] s) {{ r = MatMul(x, a) {nodes} }}"
    return f"If(yes) <then_branch = {graph}, else_branch = {graph}>"


# The nodes that give p and q, and how many matmuls they take.
CASES = {
    "plain": ("p = MatMul(x, a) q = MatMul(x, b)", 1),
    "biases": ("m = MatMul(x, a) p = Add(c, m) n = MatMul(x, b) q = Add(n, d)", 1),
    "one bias": ("w = Transpose(t) m = MatMul(x, w) p = Add(m, c) q = MatMul(x, b)", 1),
    "Gemm": ("p = Gemm<transB = 1>(x, t, c) q = Gemm(x, b, d)", 1),
    "a bias for each row": ("p = MatMul(x, a) n = MatMul(x, b) q = Add(n, rows)", 1),
    "a product that two nodes read": (
        "m = MatMul(x, a) s = Add(m, c) p = Mul(m, s) q = MatMul(x, b)",
        1,
    ),
    "a scaled Gemm": ("p = Gemm<alpha = 2.0>(x, a) q = Gemm(x, b)", 2),
    "a weight that two nodes read": ("p = MatMul(x, a) n = MatMul(x, b) q = Gemm(x, b, n)", 3),
    "columns that would misalign a view": ("p = MatMul(x, odd) q = MatMul(x, b)", 2),
    "another input": ("y = Neg(x) p = MatMul(x, a) q = MatMul(y, b)", 2),
    "a layer in between": (
        "p = MatMul(x, a) n = MatMul(p, t) m = MatMul(x, square) q = Add(m, n)",
        3,
    ),
    "subgraphs that use the same names": (
        (
            f"yes = Constant<value = bool {{1}}>() u, v = {branch(1)} w, z = {branch(2)} "
            "p = Add(u, w) q = Add(v, z)"
        ),
        2,
    ),
}


def model_of(nodes, rng):
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 18]> '
        f"g (float[3, {K}] x) => (float[3, ?] p, float[3, ?] q) {{ {nodes} }}"
    )
    for name, shape in (WEIGHTS | BIASES).items():
        weight = rng.integers(-8, 8, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    return model


@pytest.mark.parametrize(("nodes", "matmuls"), CASES.values(), ids=CASES)
def test_only_layers_that_gain_are_joined(client, rng, nodes, matmuls):
    model, x = model_of(nodes, rng), rng.integers(-8, 8, (3, K)).astype(np.float32)
    with onnx_backend.prepare(model, client=client) as prepared:
        kernels = prepared.explain().kernels
        assert sum("matmul" in kernel or "blas" in kernel for kernel in kernels) == matmuls
        expected = ReferenceEvaluator(model).run(None, {"x": x})
        for actual, wanted in zip(prepared.run(x), expected, strict=True):
            np.testing.assert_array_equal(actual, wanted)


def test_a_joined_weight_is_stored_once_and_released(start_server, rng):
    with start_server().connect() as client:
        with onnx_backend.prepare(model_of(CASES["plain"][0], rng), client=client):
            assert client.server_info().memory.resident_tensors == 1
        assert client.server_info().memory.resident_tensors == 0


def test_a_joined_weight_is_saved(start_server, rng, tmp_path):
    model, x = model_of(CASES["biases"][0], rng), rng.integers(-8, 8, (3, K)).astype(np.float32)
    onnx_backend.save(model, tmp_path / "m")
    with start_server(f"--model_dir={tmp_path}").connect() as client:
        served = client.model("m")(x=x)
    for name, wanted in zip("pq", ReferenceEvaluator(model).run(None, {"x": x}), strict=True):
        np.testing.assert_array_equal(served[name], wanted)


def test_a_malformed_layer_is_refused_like_any_node(client, rng):
    model = model_of(CASES["Gemm"][0], rng)
    model.graph.node[0].attribute[0].ref_attr_name = "unbound"
    with pytest.raises(kw.Error, match=r"\(Gemm\): an attribute has no value"):
        onnx_backend.prepare(model, client=client)
