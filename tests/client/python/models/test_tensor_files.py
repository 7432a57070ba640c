"""Reading a checkpoint's safetensors files."""

import os

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import kernelwire as kw
from kernelwire.models.tensor_files import TensorFiles


def test_a_file_that_is_cut_short_during_a_load_is_an_error(tmp_path):
    path, weight = tmp_path / "model.safetensors", np.ones(1 << 16, ml_dtypes.bfloat16)
    safetensors.numpy.save_file({"w": weight}, path)
    files = TensorFiles("model", [path])
    np.testing.assert_array_equal(files.read("w"), weight, strict=True)
    os.truncate(path, 100)
    with pytest.raises(kw.Error, match="has changed"):
        files.read("w")
