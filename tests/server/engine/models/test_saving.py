"""What `save` writes, and what it leaves alone."""

import hashlib
import json
import stat
from pathlib import Path

import grpc
import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_array_equal

import kernelwire as kw
from server.engine.models.small_models import TABLE, embedder, save_embedder

pytestmark = pytest.mark.cpu


def contents(folder):
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


def test_the_weights_are_plain_safetensors_however_they_were_given(client, tmp_path):
    plan = client.compile(embedder())
    plan.save(tmp_path / "passed", {"table": TABLE})
    plan.save(tmp_path / "resident", {"table": client.upload(TABLE)})
    plan.bind(table=TABLE).save(tmp_path / "bound")

    weights = safetensors.numpy.load_file(tmp_path / "passed" / "weights.safetensors")
    assert list(weights) == ["table"]
    assert_array_equal(weights["table"], TABLE, strict=True)
    assert json.loads((tmp_path / "passed" / "model.json").read_text())["format_version"] == 2
    assert contents(tmp_path / "passed") == contents(tmp_path / "resident")
    assert contents(tmp_path / "passed") == contents(tmp_path / "bound")


def test_the_checksums_are_those_that_the_format_defines(client, tmp_path):
    save_embedder(client, tmp_path)
    text = (tmp_path / "model.json").read_text()
    model = json.loads(text)
    assert model["entry_sha256"] == {"table": hashlib.sha256(TABLE.tobytes()).hexdigest()}
    covered = "".join(text.replace(model["sha256"], "").split())
    assert model["sha256"] == hashlib.sha256(covered.encode()).hexdigest()


def test_saving_over_a_model_keeps_its_modes_and_the_link_to_it(client, tmp_path):
    folder, link = tmp_path / "private", tmp_path / "link"
    link.symlink_to(folder)
    save_embedder(client, link)
    modes = {folder: 0o2700, folder / "model.json": 0o440, folder / "weights.safetensors": 0o600}
    for path, mode in modes.items():
        path.chmod(mode)
    client.compile(embedder()).save(link, {"table": -TABLE})
    assert {path: stat.S_IMODE(path.stat().st_mode) for path in modes} == modes
    assert link.is_symlink()
    assert_array_equal(safetensors.numpy.load_file(link / "weights.safetensors")["table"], -TABLE)


def test_saving_over_links_to_a_model_leaves_that_model_alone(client, tmp_path):
    save_embedder(client, tmp_path / "original")
    before = contents(tmp_path / "original")
    (tmp_path / "copy").mkdir()
    (tmp_path / "copy/model.json").hardlink_to(tmp_path / "original/model.json")
    (tmp_path / "copy/weights.safetensors").symlink_to(tmp_path / "original/weights.safetensors")
    client.compile(embedder()).save(tmp_path / "copy", {"table": -TABLE})
    assert contents(tmp_path / "original") == before != contents(tmp_path / "copy")


def test_a_folder_that_only_looks_like_a_killed_save_is_kept(client, tmp_path):
    notes = tmp_path / ".model.0123abcd.partial" / "notes.txt"
    notes.parent.mkdir()
    notes.write_text("mine")
    save_embedder(client, tmp_path / "model")
    assert list(notes.parent.iterdir()) == [notes]


def test_a_saved_model_or_an_empty_folder_is_replaced(client, tmp_path):
    (tmp_path / "model").mkdir()
    plan = client.compile(embedder())
    for table in (TABLE, -TABLE):
        plan.save(tmp_path / "model", {"table": table})
        weights = safetensors.numpy.load_file(tmp_path / "model" / "weights.safetensors")
        assert_array_equal(weights["table"], table)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@pytest.mark.parametrize(
    "files",
    [
        {"notes.txt": "mine"},
        {"model.json": '{"layers": 2}', "weights.safetensors": "another program's"},
        {"model.json": "[", "weights.safetensors": ""},
    ],
)
def test_a_foreign_folder_is_refused_and_kept(client, tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    before = contents(tmp_path)
    with pytest.raises(kw.Error, match="not a saved model's") as caught:
        save_embedder(client, tmp_path)
    assert caught.value.code == grpc.StatusCode.ALREADY_EXISTS
    assert contents(tmp_path) == before


def test_files_beside_a_model_and_a_file_in_its_place_are_kept(client, tmp_path):
    save_embedder(client, tmp_path / "model")
    (tmp_path / "model" / "README").write_text("mine")
    (tmp_path / "file").write_text("mine")
    before = contents(tmp_path)
    for name in ("model", "file"):
        with pytest.raises(kw.Error, match=name):
            save_embedder(client, tmp_path / name)
    assert contents(tmp_path) == before


def test_a_failed_download_keeps_the_old_model(client, tmp_path):
    save_embedder(client, tmp_path / "model")
    before = contents(tmp_path)
    with client.upload(-TABLE) as released:
        pass
    with pytest.raises(kw.Error):
        client.compile(embedder()).save(tmp_path / "model", {"table": released})
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["weights.safetensors", "model.json"])
def test_a_failed_rename_keeps_the_old_model(client, tmp_path, monkeypatch, name):
    save_embedder(client, tmp_path / "model")
    before, rename = contents(tmp_path), Path.replace

    def fail_for_the_new_one(source, target):
        if source.name == name:
            raise OSError(28, "No space left on device")
        return rename(source, target)

    monkeypatch.setattr(Path, "replace", fail_for_the_new_one)
    with pytest.raises(kw.Error, match="No space left"):
        client.compile(embedder()).save(tmp_path / "model", {"table": -TABLE})
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("weights", "options", "complaint"),
    [
        ({"tabel": TABLE}, {}, "no input or output 'tabel'"),
        ({"table": TABLE.T}, {}, r"is \[3, 8\]; expected \[8, 3\]"),
        ({"table": TABLE[0]}, {}, r"is \[3\]; expected \[8, 3\]"),
        ({"table": TABLE.astype(np.float16)}, {}, "is float16; expected float32"),
        ({}, {"batch_dim": "rows"}, r"batch_dim has \['rows'\]"),
        ({}, {"padded_dims": ["batch"]}, r"padded_dims has \['batch'\]"),
        ({}, {"padded_dims": "seq"}, "one string"),
        ({}, {"batch_dim": "", "padded_dims": ["seq"]}, "needs a batch_dim"),
        ({"table": TABLE}, {"pad_values": {"table": 1}}, r"pad_values has \['table'\]"),
        ({}, {"pad_values": {"tokens": 0.5}}, "'tokens' is int32, which cannot hold 0.5"),
        ({}, {"pad_values": {"tokens": 2**31}}, "cannot hold 2147483648"),
        ({}, {"pad_values": {"tokens": float("nan")}}, "cannot hold nan"),
        ({}, {"length_inputs": {"lengths": "seq"}}, r"length_inputs has \['seq'\]"),
    ],
)
def test_mistakes_are_named_and_nothing_is_written(client, tmp_path, weights, options, complaint):
    with pytest.raises(kw.Error, match=complaint):
        client.compile(embedder()).save(tmp_path / "model", weights, **options)
    assert contents(tmp_path) == {}


def test_a_name_that_servers_would_pass_over_is_refused(client, tmp_path):
    with pytest.raises(kw.Error, match="starts with a dot"):
        save_embedder(client, tmp_path / ".model")
    assert contents(tmp_path) == {}


def test_an_output_is_no_weight_and_needs_a_name(client, tmp_path):
    g = kw.Graph()
    y = g.output("", -g.input("x", [2]))
    plan = client.compile(g)
    with pytest.raises(kw.Error, match="needs a name"):
        plan.save(tmp_path)
    with pytest.raises(kw.Error, match="is an output"):
        plan.bind({y.uid: client.allocate([2], "float32")}).save(tmp_path)
