"""What `kernelwire run` refuses before it sends anything."""

import io
import json
import socket
import struct
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save as save_safetensors

X = np.arange(6, dtype=np.float32).reshape(2, 3)
ENTRY = {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, 24]}


@pytest.fixture
def refusal(kernelwire):
    """Runs with a port that is ours and closed, so that input which passes gets no further."""
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        server = f"--server=127.0.0.1:{port.getsockname()[1]}"
        yield lambda *arguments: kernelwire.fails("run", server, *arguments)


def saved(array, save=np.save):
    buffer = io.BytesIO()
    save(buffer, array)
    return buffer.getvalue()


def npy(header):
    return b"\x93NUMPY\1\0" + struct.pack("<H", len(header)) + header.encode() + X.tobytes()


def npy_of_shape(shape):
    return npy(f"{{'descr': '<f4', 'fortran_order': True, 'shape': {shape}}}")


def safetensors(header):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + X.tobytes()


BROKEN_NPY = {
    "the file is empty": b"",
    "byte 0: a .npy file begins with": b"1,2,3\n4,5,6\n",
    "byte 40: the file ends inside its header": saved(X)[:40],
    "byte 6: .npy version 4": saved(X).replace(b"NUMPY\1", b"NUMPY\4"),
    "takes 24 bytes, but the file has 23": saved(X)[:-1],
    "takes 24 bytes, but the file has 176": saved(X) * 2,
    "byte 19: the header should have a type": npy("{'descr':4}"),
    "should have all of 'descr'": npy("{'descr': '<f4'}"),
    "should have a quoted key": npy("{'descr"),
    "should have a size below 2^63": npy_of_shape("(-2, -3)"),
    "no tensor can have the shape": npy_of_shape((2**62, 4, 0)),
    "has 10 dimensions": npy_of_shape((1,) * 9 + (6,)),
    'type "|O"': saved(np.array([None])),
    'type "<c8"': saved(X.astype(np.complex64)),
    "structured array": saved(np.zeros(2, "f4,f4")),
    "which narrow type": saved(X.astype(ml_dtypes.float8_e4m3fn)),
    "zip archive": saved(X, np.savez),
}

BROKEN_SAFETENSORS = {
    "byte 8: a .safetensors file has a JSON header": b"short",
    "Git LFS pointer": b"version https://git-lfs.example/spec/v1\n",
    "too long for this file": struct.pack("<Q", 2**64 - 1) + b"{}",
    "line 1, column 6": safetensors(b'{"x":,}'),
    "the header is not JSON": safetensors(b'{"x":' + b"[" * 100_000),
    "dtype should be a string": safetensors({"x": 3}),
    'no type "C64"': safetensors({"x": ENTRY | {"dtype": "C64"}}),
    "shape should be a list": safetensors({"x": ENTRY | {"shape": [-2, -3]}}),
    "no tensor can have the shape": safetensors({"x": ENTRY | {"shape": [2**62, 4]}}),
    "data_offsets should be a list": safetensors({"x": ENTRY | {"data_offsets": [0, 2**63]}}),
    "two numbers 24 apart": safetensors({"x": ENTRY | {"data_offsets": [24, 0]}}),
    "the file ends after 23": safetensors({"x": ENTRY})[:-1],
    "none of its 1 tensors is named x": safetensors({"z": ENTRY}),
}


@pytest.mark.parametrize(
    ("name", "cause"),
    [("x.npy", cause) for cause in BROKEN_NPY]
    + [("x.safetensors", cause) for cause in BROKEN_SAFETENSORS],
)
def test_a_broken_file_gets_its_name_and_the_cause(refusal, copy_graph, name, cause):
    Path(name).write_bytes((BROKEN_NPY if name == "x.npy" else BROKEN_SAFETENSORS)[cause])
    error = refusal(copy_graph("float32", [2, 3]), f"--input={name}")
    assert error.startswith(f"kernelwire: {name}: ")
    assert cause in error


def test_a_header_from_another_writer_is_read(refusal, copy_graph):
    Path("x.npy").write_bytes(npy('{"shape":(2L,3L,) , "fortran_order" :False,"descr":"=f4"}'))
    assert "no kernelwire server" in refusal(copy_graph("float32", [2, 3]), "--input=x.npy")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "no --input or --scalar gives x"),
        ("--input=absent.npy", "absent.npy: No such file"),
        ("--input=.", "not a regular file"),
        ("--input=z=x.npy", '"z" is not one of x'),
        ("--input=wide.npy", "write NAME= before it"),
        ("--input=x.npy --input=1=x.npy", 'input "x" is given twice'),
        ("--input=x=wide.npy", "float32 in the graph, but float64 in the file; pass --convert"),
        ("--input=x=turned.npy", 'dimension 0 of "x" [2, 3] is 3'),
        ("--input=x.npy --scalar=s=1", "run-time values are: none"),
        ("--input=x.npy --size=n=1", '"n"'),
        ("--input=x.npy --output=y.csv", "ends in .npy or .safetensors"),
        ("--input=x.npy --output=x=y.npy", '"x" is not one of y'),
        ("--input=x.npy --output=absent/y.npy", "cannot write absent/y.npy"),
    ],
)
def test_a_bad_option_says_how_to_mend_it(refusal, copy_graph, options, message):
    np.save("x.npy", X)
    np.save("wide.npy", X.astype(np.float64))
    np.save("turned.npy", X.T)
    assert message in refusal(copy_graph("float32", [2, 3]), *options.split())


@pytest.mark.parametrize(
    ("data_type", "value"),
    [
        ("float16", 1e5),
        ("fp8_e4m3", 1e3),
        ("fp4_e2m1", 100),
        ("fp4_e2m1", np.nan),
        ("int32", 0.5),
        ("int32", 2**31),
        ("int64", 2.0**63),
        ("uint8", -1),
        ("bool", 2),
    ],
)
def test_a_conversion_never_mangles_a_number(refusal, copy_graph, data_type, value):
    np.save("x.npy", np.array([1, value]))
    error = refusal(copy_graph(data_type, [2]), "--input=x.npy", "--convert")
    assert "element 1 is" in error
    assert f"which {data_type} cannot hold" in error


@pytest.mark.parametrize("name", ["x.npy", "x.safetensors"])
@pytest.mark.parametrize(
    ("dtype", "data_type", "value"),
    [
        ("int16", "uint8", -1),
        ("uint16", "int8", 128),
        ("uint32", "int32", 2**31),
        ("uint64", "int32", 2**53 + 1),
        ("uint64", "int64", 2**63),
    ],
)
def test_the_first_integer_that_does_not_fit_is_named(
    refusal, copy_graph, name, dtype, data_type, value
):
    x = np.array([1, value, np.iinfo(dtype).max], dtype)
    Path(name).write_bytes(saved(x) if name == "x.npy" else save_safetensors({"x": x}))
    error = refusal(copy_graph(data_type, [3]), f"--input={name}")
    assert f"element 1 is {value}, which {data_type} cannot hold" in error


def test_integers_become_floats_only_on_request(refusal, copy_graph):
    np.save("x.npy", np.ones(2, np.uint16))
    error = refusal(copy_graph("float16", [2]), "--input=x.npy")
    assert "float16 in the graph, but uint16 in the file; pass --convert" in error


@pytest.mark.parametrize(
    ("data_type", "text", "message"),
    [
        ("float32", "1,5", "is not a number"),
        ("int32", "1.5", "is not a 64-bit integer"),
        ("int32", "3000000000", "int32 cannot hold"),
        ("bool", "maybe", "is not true or false"),
    ],
)
def test_a_scalar_must_suit_its_type(refusal, copy_graph, data_type, text, message):
    x = {"is_runtime_value": True, "data_type": f"DATA_TYPE_{data_type.upper()}"}
    assert message in refusal(copy_graph(data_type, [1], x=x), f"--scalar=x={text}")
