"""The package's copy of the protos, and how it lays out bytes. None of this needs a server."""

import io
import itertools
import math
import shutil
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import kernelwire as kw
from kernelwire._tensors import dtypes, layout, transfers
from support.checkout import ROOT

PROTO_ROOT = ROOT / "proto"


def test_descriptor_set_matches_the_protos(tmp_path):
    if shutil.which("protoc") is None:
        pytest.skip("protoc is not on PATH")
    sources = sorted(PROTO_ROOT.glob("kernelwire/v1/*.proto"))
    subprocess.run(["protoc", "-I", PROTO_ROOT, "-o", tmp_path / "fresh", *sources], check=True)
    committed = Path(kw.__file__).with_name("proto.binpb").read_bytes()
    assert committed == (tmp_path / "fresh").read_bytes(), "regenerate it: see CONTRIBUTING.md"


def test_import_needs_no_optional_package():
    optional = {"torch", "onnx", "safetensors", "tqdm", "google.rpc"}
    block = f"import sys; sys.modules.update(dict.fromkeys({optional}))"
    subprocess.run([sys.executable, "-c", f"{block}; import kernelwire"], check=True)


@pytest.mark.parametrize(
    ("dtype", "values", "expected"),
    [
        (ml_dtypes.int4, [1, -2, 7], "e107"),
        (ml_dtypes.float4_e2m1fn, [0.5, -6], "f1"),
        # Codes 1, 2, 3, 63 and 8, lowest bit first.
        (ml_dtypes.float6_e2m3fn, [0.125, 0.25, 0.375, -7.5, 1], "8130fc08"),
        (ml_dtypes.bfloat16, [1], "803f"),
        (np.bool_, [True, False], "0100"),
    ],
)
def test_elements_pack_as_the_wire_format_says(dtype, values, expected):
    array = np.array(values).astype(dtype)
    assert dtypes.pack(array).tobytes().hex() == expected
    data = np.frombuffer(bytes.fromhex(expected), np.uint8)
    assert dtypes.unpack(data, array.dtype, len(values)).tolist() == values


def test_reshaped_strides_agree_with_numpy():
    base = np.arange(2 * 4 * 6).reshape(2, 4, 6)
    cuts = [base, base[:, ::2], base[..., :3], base[:1, 1:], base[..., ::2]]
    for cut, order in itertools.product(cuts, itertools.permutations(range(3))):
        array = cut.transpose(order)
        strides = tuple(stride // array.itemsize for stride in array.strides)
        factors = [n for n in range(1, array.size + 1) if array.size % n == 0]
        for shape in itertools.product(factors, repeat=3):
            if math.prod(shape) != array.size:
                continue
            found = layout.reshaped_strides(array.shape, strides, shape)
            expected = array.reshape(shape)
            assert (found is not None) == np.shares_memory(expected, base)
            if found is not None:
                storage = base.reshape(-1)[array.flat[0] :]
                assert np.array_equal(layout.from_storage(storage, shape, found), expected)


def test_overlapping_strides_must_suit_the_array():
    assert layout.to_storage(np.array([[1, 2], [1, 2]]), (0, 1)).tolist() == [1, 2]
    with pytest.raises(kw.Error, match="overlap"):
        layout.to_storage(np.array([[1, 2], [3, 4]]), (0, 1))


def test_an_upload_chunk_that_is_still_held_survives_the_reuse_of_its_buffer(rng):
    buffer = io.BytesIO()
    chunks = [rng.integers(0, 256, size, np.uint8) for size in (300, 300, 0, 5, 70_000, 127, 128)]
    held = [transfers._with_chunk(buffer, b"", chunk) for chunk in chunks]
    for message, chunk in zip(held, chunks, strict=True):
        assert kw.proto.UploadRequest.FromString(message).chunk == chunk.tobytes()
