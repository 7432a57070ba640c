"""A damaged model gets a `kw.Error` that says so."""

import numpy as np
import onnx
import onnx.parser
import pytest

import kernelwire as kw
from kernelwire import onnx_backend

TEXT = """<ir_version: 10, opset_import: ["": 18]>
g (float[n, 2, 3] x) => (float[] y) <int64[2] shape = {-1, 3}, int64[1] one = {1}> {
    p = Softmax<axis = 1>(x)
    r = Reshape(p, shape)
    m = Gemm<alpha = 0.5, transB = 1>(r, w)
    s = Slice(m, one, one, one)
    c = Concat<axis = 1>(m, s)
    t = Transpose<perm = [1, 0]>(c)
    h = Cast<to = 10>(t)
    y = ReduceL2(h, one)
}"""


@pytest.fixture
def model():
    model = onnx.parser.parse_model(TEXT)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((2, 3), "f"), "w"))
    assert onnx_backend.is_compatible(model)
    return model


def test_a_file_cut_anywhere_is_refused(model):
    data = model.SerializeToString()
    assert [size for size in range(len(data)) if onnx_backend.is_compatible(data[:size])] == []


def test_a_file_cut_before_its_opsets_is_not_read_as_opset_1(model, tmp_path):
    model.ClearField("opset_import")
    with pytest.raises(kw.Error, match="may be truncated"):
        onnx_backend.save(model, tmp_path / "saved")


def test_a_changed_byte_raises_no_other_exception(model, rng):
    verdicts = set()
    for _ in range(1000):
        data = bytearray(model.SerializeToString())
        data[rng.integers(len(data))] ^= 1 << rng.integers(8)
        verdicts.add(onnx_backend.is_compatible(bytes(data)))
    assert verdicts == {False, True}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"raw_data": b"1234"}, r"its data is not float32 \[2, 3\]"),
        ({"data_type": 99}, "data type 99 is unknown"),
        ({"dims": [-1]}, r"its shape is \[2, 3, -1\]"),
    ],
)
def test_a_damaged_weight_is_named(model, tmp_path, fields, message):
    model.graph.initializer[-1].MergeFrom(onnx.TensorProto(**fields))
    with pytest.raises(kw.Error, match=f'initializer "w": {message}'):
        onnx_backend.save(model, tmp_path / "saved")


@pytest.mark.parametrize("size", [None, 0, 20])
def test_missing_or_short_external_data_is_refused(model, tmp_path, size):
    path, data = tmp_path / "model.onnx", tmp_path / "data"
    onnx.save(model, path, save_as_external_data=True, location=data.name, size_threshold=0)
    if size is None:
        data.unlink()
    else:
        data.write_bytes(data.read_bytes()[:size])
    with pytest.raises(kw.Error, match="cannot read the ONNX model"):
        onnx_backend.save(path, tmp_path / "saved")


@pytest.mark.filterwarnings("ignore:The onnxtxt format is experimental")
@pytest.mark.parametrize("extension", ["onnx", "json", "txtpb", "onnxtxt"])
@pytest.mark.parametrize("content", [b"version https://git-lfs.github.com/spec/v1\n", b"\xff\xfe"])
def test_another_kind_of_file_is_refused(tmp_path, extension, content):
    path = tmp_path / f"model.{extension}"
    path.write_bytes(content)
    with pytest.raises(kw.Error, match="cannot read the ONNX model"):
        onnx_backend.save(path, tmp_path / "saved")


def test_a_function_that_calls_itself_is_refused():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 18, "other": 1]>
        g (float[1] x) => (float[] y) { y = other.Again(x) }
        <domain: "other", opset_import: ["other": 1]> Again (a) => (b) { b = other.Again(a) }""")
    assert not onnx_backend.is_compatible(model)
