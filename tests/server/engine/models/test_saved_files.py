"""The further files of a saved model, and weights that are loaded only while they are written."""

import hashlib
import json
import weakref

import numpy as np
import pytest
import safetensors.numpy

import kernelwire as kw
from kernelwire._execution.graph_io import IoTensor
from kernelwire._rpc.blocking import block
from kernelwire._saving import saved_model
from server.engine.models.saver import files_of, save_number
from support.checkpoints import refused


def save(folder, loaders, files=None):
    g = kw.Graph()
    weights = {}
    for name, load in loaders.items():
        tensor = g.input(name, [2], "float32")
        g.output(f"{name}.out", -tensor)
        weights[IoTensor(tensor.descriptor)] = saved_model.LazyWeight((2,), tensor.dtype, load)
    block(saved_model.save(folder, g.proto, weights, {}, files))


def test_one_lazy_weight_is_in_memory_at_a_time(tmp_path):
    loaded = []

    def load():
        assert all(each() is None for each in loaded)
        array = np.full(2, len(loaded), np.float32)
        loaded.append(weakref.ref(array))
        return array

    save(tmp_path, dict.fromkeys("abc", load))
    weights = safetensors.numpy.load_file(tmp_path / "weights.safetensors")
    assert {name: w[0] for name, w in weights.items()} == {"a": 0, "b": 1, "c": 2}


def test_a_lazy_weight_that_loads_as_another_is_refused(tmp_path):
    with refused("INVALID_ARGUMENT", r"'a' loads as float64 \[2\]; expected float32"):
        save(tmp_path / "model", {"a": lambda: np.zeros(2)})
    assert not any(tmp_path.iterdir())


def test_files_have_checksums_and_are_replaced_with_their_model(tmp_path):
    for number in (1, 2):
        save_number(tmp_path, number, with_files=True)
        listed = json.loads((tmp_path / "model.json").read_text())["file_sha256"]
        assert listed == {n: hashlib.sha256(c).hexdigest() for n, c in files_of(number).items()}
        stored = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
        del stored["model.json"], stored["weights.safetensors"]
        assert stored == files_of(number)


@pytest.mark.parametrize(
    "name", ["../x", "a/b", "", ".hidden", "model.json", "weights.safetensors"]
)
def test_a_file_needs_a_plain_name_of_its_own(tmp_path, name):
    with refused("INVALID_ARGUMENT", f"name.* {name!r}"):
        save(tmp_path / "model", {}, {name: b""})
    assert not any(tmp_path.iterdir())
