"""Saved models on a server, through kernelwire's own service."""

import contextlib
import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest
from numpy.testing import assert_array_equal

import kernelwire as kw
from kernelwire import proto
from kernelwire._tensors import dtypes
from server.engine.models.small_models import (
    TABLE,
    embedded,
    float_outputs,
    model_call,
    save_embedder,
)
from support.wire import refused

# Written by the first release. It must load for ever, so never regenerate it.
VERSION_1 = Path(__file__).with_name("version_1")
INPUTS = {"tokens": np.int32([[1, 7, 0], [4, 4, 2]]), "lengths": np.int32([3, 1])}


def signed(model):
    """The bytes of a model.json with these fields and the right checksum."""
    covered = "".join(json.dumps({**model, "sha256": ""}).split())
    return json.dumps({**model, "sha256": hashlib.sha256(covered.encode()).hexdigest()}).encode()


@contextlib.contextmanager
def loading(model_dir):
    """A server whose fake device holds the first chunk of the first weight, and its orders."""
    command = ["fake-device-server", "--listen=127.0.0.1:0", f"--model_dir={model_dir}"]
    reader, writer = os.pipe()
    pipes = {"stdin": reader, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with os.fdopen(reader, "rb"), os.fdopen(writer, "wb", buffering=0) as orders:
        orders.write(b"hold\nstarted 0\n")  # Before the server starts, or they could come too late.
        with subprocess.Popen(command, bufsize=0, **pipes) as server:
            try:
                assert server.stdout.readline() == b"device: hold\n"
                assert server.stdout.readline() == b"device: started 0\n"
                yield server, orders
            finally:
                server.kill()


def assert_embeds(client, model):
    outputs = float_outputs(client.rpc.Execute(model_call(model, INPUTS)))
    np.testing.assert_equal(outputs, embedded(**INPUTS))


def test_a_model_is_listed_described_and_run_without_a_lease(client, serve, tmp_path):
    save_embedder(client, tmp_path / "embedder")
    served = serve().connect()
    assert served.server_info().models == ["embedder"]
    described = served.rpc.Compile(proto.CompileRequest(model="embedder", dim_sizes={"batch": 2}))
    assert [each.name for each in described.inputs] == ["tokens", "lengths", "scale"]
    assert sorted(each.name for each in described.outputs) == ["sums", "vectors"]
    assert described.explanation.steps
    assert_embeds(served, "embedder")
    assert served.server_info().memory.leases == 0

    assert not served.rpc.Execute(model_call("embedder", INPUTS)).HasField("timings")
    timed = served.rpc.Execute(model_call("embedder", INPUTS, return_timings=True))
    assert timed.timings.batched_calls == 1
    with refused("NOT_FOUND", "MODEL_NOT_FOUND", "model", match='"nobody"'):
        served.rpc.Execute(model_call("nobody", INPUTS))
    with refused("NOT_FOUND", "MODEL_NOT_FOUND", "model"):
        served.rpc.Compile(proto.CompileRequest(model="nobody"))
    with refused("INVALID_ARGUMENT", "INVALID_VALUE", "model"):
        served.rpc.Compile(proto.CompileRequest(model="embedder", graph={}))
    with refused("INVALID_ARGUMENT", "INVALID_BINDING", "bindings[2]", match="already fixed"):
        served.rpc.Execute(model_call("embedder", {**INPUTS, "table": -TABLE}))


def test_a_folder_of_version_1_loads_also_as_the_model_dir_itself(start_server):
    assert_embeds(start_server(f"--model_dir={VERSION_1}/").connect(), "version_1")


def test_weights_of_every_type_and_layout_survive(client, serve, tmp_path, rng):
    g, weights, expected = kw.Graph(), {}, {}
    for dtype in dtypes.TO_WIRE:
        array = np.abs(rng.normal(0, 3, (7, 9)).round()).astype(np.float32).astype(dtype)
        resident = client.upload(array)
        layouts = {
            "contiguous": (array[:3, :5], array[:3, :5], None),
            "declared": (array[:3, :5], array[:3, :5], [2, 7]),
            "transposed": (resident.T, array.T, None),
            "tied": (resident, array, None),
            "window": (resident[4:, ::2], array[4:, ::2], None),
            "repeated": (resident.view([2, 9], [0, 1]), array[[0, 0]], None),
        }
        for layout, (weight, values, strides) in layouts.items():
            name = f"{dtype} {layout}"
            weights[name], expected[f"{name} out"] = weight, values.astype(np.float32)
            declared = g.input(name, values.shape, dtype, strides=strides)
            g.output(f"{name} out", g.identity(declared, dtype="float32"), "float32")
    client.compile(g).bind(weights).save(tmp_path / "types")

    saved = json.loads((tmp_path / "types" / "model.json").read_text())["weights"]
    assert len({weight["entry"] for weight in saved}) == len(saved) - 16  # The tied ones.
    outputs = float_outputs(serve().connect().rpc.Execute(model_call("types", {})))
    assert outputs.keys() == expected.keys()
    for name, values in expected.items():
        assert_array_equal(outputs[name], values, err_msg=name)


def test_a_large_weight_with_a_named_dimension_arrives_whole(client, serve, tmp_path):
    g = kw.Graph()
    g.output("y", g.gather(g.input("w", [g.dim("n", 1 << 24)]), g.input("i", [3], "int32")))
    w, i = np.arange(3_000_001, dtype=np.float32), np.int32([0, 1_500_000, 3_000_000])
    client.compile(g).save(tmp_path / "large", {"w": w})
    reply = serve().connect().rpc.Execute(model_call("large", {"i": i}))
    assert_array_equal(float_outputs(reply)["y"], w[i])


def test_broken_folders_are_named_and_the_others_serve(client, serve, tmp_path):
    good = tmp_path / "good"
    save_embedder(client, good)
    text = (good / "model.json").read_text()
    model = json.loads(text)
    weights, weight = (good / "weights.safetensors").read_bytes(), model["weights"][0]

    def changed(**fields):
        return "model.json", signed({**model, **fields})

    cases = {
        "newer": (
            changed(format_version=3, graph="a new idea"),
            "is 3, and this server reads 1 to 2",
        ),
        "unversioned": (changed(format_version=0), "format_version is 0"),
        "typo": (changed(weihgts=[]), "weihgts"),
        "not_json": (("model.json", b'{"format_version": 1, "gra'), "model.json"),
        "key_twice": (
            ("model.json", b'{"padding": {}, ' + changed()[1][1:]),
            "repeated map key: 'padding'",
        ),
        "no_model": (("model.json", None), "No such file"),
        "no_weights": (("weights.safetensors", None), "No such file"),
        "cut_short": (("weights.safetensors", weights[:-1]), "the file ends"),
        "zeroed_tail": (("weights.safetensors", weights[:-4] + bytes(4)), "match its checksum"),
        "no_checksum": (changed(entry_sha256={}), "entry_sha256 lacks"),
        "other_op": (("model.json", text.replace("MODE_LT", "MODE_LE").encode()), "its checksum"),
        "unsigned": (("model.json", text.replace(model["sha256"], "").encode()), "its checksum"),
        "downgraded": (("model.json", text.replace('n": 2', 'n": 1').encode()), "its checksum"),
        "utf_16": (("model.json", text.encode("utf-16")), "UTF-16"),
        "other_type": (("weights.safetensors", weights.replace(b"F32", b"I32")), "int32"),
        "other_dims": (("weights.safetensors", weights.replace(b"[8,3]", b"[3,8]")), "[3, 8]"),
        "no_entry": (changed(weights=[{**weight, "entry": "absent"}]), "absent"),
        "no_tensor": (changed(weights=[{**weight, "uid": 999}]), "999"),
        "twice": (changed(weights=[weight, weight]), "twice"),
        "bad_graph": (changed(graph={**model["graph"], "tensors": []}), "uid"),
        "bad_padding": (changed(padding={"dim_names": ["width"]}), "width"),
        "bad_fill": (changed(padding={"values": {"tokens": 0.5}}), "cannot hold 0.5"),
    }
    for name, ((file, data), _) in cases.items():
        path = shutil.copytree(good, tmp_path / name) / file
        path.unlink() if data is None else path.write_bytes(data)
    shutil.copytree(good, tmp_path / os.fsdecode(b"latin-1 \xe9"))
    (tmp_path / ".unfinished.partial").mkdir()
    (tmp_path / "README").write_text("Neither is a model.")

    server = serve()
    assert server.connect().server_info().models == ["good"]
    assert_embeds(server.connect(), "good")
    complaints = [line for line in server.log().splitlines() if "is not served" in line]
    assert len(complaints) == len(cases) + 1
    assert "its name is not UTF-8" in server.log()
    for name, (_, cause) in cases.items():
        (line,) = [each for each in complaints if f"model {name} " in each]
        assert cause in line


def test_a_description_may_be_saved_as_editors_save_it(client, serve, tmp_path):
    forms = {"bom": "\ufeff{", "crlf": "\r\n", "cr": "\r", "tabs": "\n\t"}
    for name, form in forms.items():
        save_embedder(client, tmp_path / name)
        text = (file := tmp_path / name / "model.json").read_text()
        file.write_bytes((form + text[1:] if name == "bom" else text.replace("\n", form)).encode())
    served = serve().connect()
    for name in forms:
        assert_embeds(served, name)


@pytest.mark.cpu
@pytest.mark.parametrize("change", ["truncated", "overwritten", "saved over"])
def test_weights_that_change_during_a_load_are_refused_or_loaded_whole(client, tmp_path, change):
    g, w = kw.Graph(), np.zeros(3 << 20, np.float32)  # Several chunks.
    g.output("y", g.input_like("w", w)[:1] + 1)
    plan, file = client.compile(g), tmp_path / "a" / "weights.safetensors"
    plan.save(tmp_path / "a", {"w": w})
    (tmp_path / "b").symlink_to(VERSION_1)
    os.utime(file, (0, 0))

    with loading(tmp_path) as (server, orders):
        if change == "truncated":
            os.truncate(file, 1000)
        elif change == "overwritten":
            with file.open("r+b") as opened:
                opened.seek(-1, os.SEEK_END)
                opened.write(b"x")
        else:
            plan.save(tmp_path / "a", {"w": w + 1})
        orders.write(b"flow\n")
        assert any(line.startswith(b"listening on") for line in server.stdout)
        server.terminate()
        log = server.communicate()[1]
    assert server.returncode == 0
    assert (b"model a is served" if change == "saved over" else b"changed while") in log


def test_a_model_too_large_for_the_device_leaves_room_for_the_next(client, serve, tmp_path):
    g, weight = kw.Graph(), np.zeros(3 << 20, np.float32)
    g.output("y", g.input_like("a", weight)[:1] + g.input_like("b", weight)[:1])
    client.compile(g).save(tmp_path / "a_large", {"a": weight, "b": weight + 1})
    save_embedder(client, tmp_path / "b_small")
    server = serve(f"--max_memory_bytes={20 << 20}")
    assert "model a_large is not served" in server.log()
    assert_embeds(server.connect(), "b_small")
    assert server.connect().server_info().memory.used_bytes < weight.nbytes


@pytest.mark.cpu
@pytest.mark.parametrize("name", ["absent", "empty", "broken"])
def test_a_model_dir_in_which_nothing_loads_stops_the_server(tmp_path, device, name):
    (tmp_path / "empty").mkdir()
    shutil.copytree(VERSION_1, tmp_path / "broken/model")
    (tmp_path / "broken/model/weights.safetensors").unlink()
    command = ["kernelwire-server", "--listen=127.0.0.1:0", f"--model_dir={tmp_path / name}"]
    result = subprocess.run(
        [*command, f"--device={device}"], capture_output=True, text=True, check=False
    )
    assert (result.returncode, result.stdout) == (1, "")
    assert str(tmp_path / name) in result.stderr


def test_sigterm_does_not_wait_for_the_remaining_models(tmp_path):
    (tmp_path / "first").symlink_to(VERSION_1)
    (tmp_path / "second").mkdir()  # It is broken, so the log would name it.
    with loading(tmp_path) as (server, orders):
        server.send_signal(signal.SIGTERM)
        orders.write(b"flow\n")
        out, log = server.communicate()
    assert (server.returncode, out) == (0, b"device: flow\n")
    assert b"model second" not in log


def test_state_is_never_shared_but_each_call_may_bring_its_own(client, serve, tmp_path):
    g = kw.Graph(batch_dim="batch")
    batch = g.dim("batch", 4)
    cache, row = g.input("cache", [batch, 2, 1, 4]), g.input("row", [batch, 1, 1, 4])
    updated = g.cache_append(cache, row * g.input("w", [4]), g.input("at", [batch], "int32"))
    g.output("total", g.reduce("sum", updated, 1))
    plan, w = client.compile(g), np.float32([1, 2, 3, 4])
    zeros = np.zeros((1, 2, 1, 4), np.float32)
    with pytest.raises(kw.Error, match="the graph updates 'cache'"):
        plan.save(tmp_path / "shared", {"w": w, "cache": zeros})
    plan.save(tmp_path / "own", {"w": w})
    plan.save(tmp_path / "shared", {"w": w, "row": zeros[:, :1]})
    file = tmp_path / "shared" / "model.json"
    model = json.loads(file.read_text())
    model["weights"][1]["uid"] = cache.uid
    file.write_bytes(signed(model))

    server = serve()
    assert "a saved model's weights are shared" in server.log()
    assert "model own is served without batching: it updates" in server.log()
    served = server.connect()
    assert served.server_info().models == ["own"]
    own = served.upload(zeros)
    for position in range(2):
        call = model_call("own", {"row": zeros[:, :1] + 1, "at": np.int32([position])})
        call.bindings.add(name="cache", resident={"tensor_id": own.id})
        assert_array_equal(
            float_outputs(served.rpc.Execute(call))["total"][0, 0], w * (position + 1)
        )


ONNX_MODEL = """
<ir_version: 9, opset_import: ["" : 18]>
small (float[rows, n] x) => (float[rows, n] y, float count, float[2] constant)
<float[4] bias = {10, 20, 30, 40}, int64[1] zero = {0}, int64[1] one = {1}>
{
    n = Shape <start = 1> (x)
    used = Slice (bias, zero, n)
    y = Add (x, used)
    size = Size (x)
    count = Cast <to = 1> (size)
    constant = Constant <value = float[2] {5, 6}> ()
}
"""


def save_onnx(*arguments):
    command = [sys.executable, "-m", "kernelwire.onnx_backend", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_an_onnx_file_keeps_its_sizes_constants_and_conditions(serve, tmp_path):
    onnx.save(onnx.parser.parse_model(ONNX_MODEL), tmp_path / "small.onnx")
    result = save_onnx(tmp_path / "small.onnx", tmp_path / "small", "--max_dim=rows=3")
    assert result.returncode == 0, result.stderr

    served = serve().connect()
    for shape in [(1, 1), (3, 2), (2, 4)]:
        x = np.ones(shape, np.float32)
        outputs = float_outputs(served.rpc.Execute(model_call("small", {"x": x})))
        y = x + [10, 20, 30, 40][: shape[1]]
        np.testing.assert_equal(outputs, {"y": y, "count": [x.size], "constant": [5, 6]})
    for shape in [(4, 1), (1, 5)]:
        with pytest.raises(kw.Error, match=r"at most 3|n = 5"):
            served.rpc.Execute(model_call("small", {"x": np.ones(shape, np.float32)}))


def test_the_onnx_command_explains_a_failure(tmp_path):
    result = save_onnx(tmp_path / "absent.onnx", tmp_path / "model")
    assert result.returncode == 1
    assert "cannot read the ONNX model" in result.stderr
    assert "Traceback" not in result.stderr
    assert list(tmp_path.iterdir()) == []
