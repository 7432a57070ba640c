"""What users stored with release 0.1.0 still opens, and gives the right values.

That release's own Python client wrote the files in release_0_1_0/. Never regenerate them.
The graph files have each of its ops. So has the saved model, except for cache_append.
"""

import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import kernelwire as kw
from compatibility.every_op import INPUTS, WEIGHTS, expected

RELEASE = Path(__file__).with_name("release_0_1_0")
GRAPH_FILES = ["every_op.json", "every_op.txtpb", "every_op.binpb"]


def assert_right(outputs):
    wanted = expected()
    assert set(outputs) == set(wanted)
    for name, values in wanted.items():
        assert outputs[name].shape == values.shape, name
        np.testing.assert_allclose(outputs[name], values, rtol=1e-5, atol=1e-5, err_msg=name)


def call(client, plan, weights):
    return plan({**INPUTS, **weights, "cache": client.upload(INPUTS["cache"])})


def run_command(server, folder, arguments, inputs):
    files = folder / "in.safetensors", folder / "out.safetensors"
    safetensors.numpy.save_file(inputs, files[0])
    command = ["kernelwire", "run", *arguments, f"--server={server.address}", "--convert"]
    subprocess.run([*command, "--input", files[0], "--output", files[1]], check=True)
    return safetensors.numpy.load_file(files[1])


@pytest.fixture
def host(start_server):
    return start_server(f"--model_dir={RELEASE}")


@pytest.mark.parametrize("name", GRAPH_FILES)
def test_a_graph_file_runs_from_python(client, name):
    plan = client.compile(kw.Graph.load(RELEASE / name))
    assert_right(call(client, plan, {**WEIGHTS, "codes": WEIGHTS["codes"].astype(ml_dtypes.int4)}))


@pytest.mark.parametrize("name", GRAPH_FILES)
def test_a_graph_file_runs_from_the_command(server, tmp_path, name):
    assert_right(run_command(server, tmp_path, [RELEASE / name], {**INPUTS, **WEIGHTS}))


def test_the_saved_model_runs_from_python(host):
    client = host.connect()
    assert_right(call(client, client.model("every_op"), {}))


def test_the_saved_model_runs_from_the_command(host, tmp_path):
    assert_right(run_command(host, tmp_path, ["--model=every_op"], INPUTS))
