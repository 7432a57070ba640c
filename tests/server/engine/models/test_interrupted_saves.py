"""Saves that are killed, or that meet another save or a server that is starting."""

import itertools
import os
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from kernelwire import proto
from server.engine.models.saver import files_of, save_number

pytestmark = pytest.mark.cpu

FILES = ["model.json", "weights.safetensors"]


def start_saver(*arguments):
    command = [sys.executable, Path(__file__).with_name("saver.py"), *map(str, arguments)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def served_numbers(server):
    """Each model's number, once its description and its weights are seen to be of one save."""
    client, numbers = server.connect(), {}
    for name in client.server_info().models:
        outputs = client.model(name)()
        np.testing.assert_array_equal(outputs["weight"], outputs["constant"])
        numbers[name] = int(outputs["weight"][0])
        files = client.rpc.GetModel(proto.GetModelRequest(model=name, return_files=True)).files
        assert dict(files) in ({}, files_of(numbers[name]))
    return numbers


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("before", ["nothing", "format 1", "format 2", "a killed save", "files"])
def test_a_kill_at_any_step_leaves_a_whole_model_and_the_next_save_tidies(serve, tmp_path, before):
    with start_saver("kill at every step", tmp_path, before) as saver:
        steps = int(saver.stdout.read())
    numbers = served_numbers(serve())
    in_order = [numbers.get(str(step)) for step in range(steps)]
    old = None if before == "nothing" else 1
    assert [number for number, _ in itertools.groupby(in_order)] == [old, 2]

    for step in range(steps):
        save_number(tmp_path / str(step), 3)
        assert names_in(tmp_path / str(step)) == FILES
    assert names_in(tmp_path) == sorted(map(str, range(steps)))
    assert set(served_numbers(serve()).values()) == {3}


@pytest.mark.parametrize("exists", [False, True])
def test_a_save_in_progress_is_left_alone_and_the_last_to_finish_wins(serve, tmp_path, exists):
    if exists:
        save_number(tmp_path / "model", 0)
    with start_saver("pause", tmp_path / "model") as saver:
        assert saver.stdout.readline() == "paused\n"
        save_number(tmp_path / "model", 1)
        assert served_numbers(serve()) == {"model": 1}
    assert saver.returncode == 0
    assert served_numbers(serve()) == {"model": 2}
    assert (names_in(tmp_path), names_in(tmp_path / "model")) == (["model"], FILES)


def test_servers_that_start_amid_rival_saves_get_whole_models(serve, tmp_path):
    save_number(tmp_path / "model", 0)
    for link in range(50):
        (tmp_path / f"link {link}").symlink_to("model")
    with start_saver("repeat", tmp_path / "model", 1) as one:
        with start_saver("repeat", tmp_path / "model", 2) as other:
            assert one.stdout.readline() == other.stdout.readline() == "saving\n"
            assert len(served_numbers(serve())) == 51
        assert other.returncode == 0
    assert one.returncode == 0
    assert names_in(tmp_path / "model") == FILES


def test_every_file_and_name_is_synced_before_it_counts(tmp_path, monkeypatch):
    events, fsync, replace = [], os.fsync, os.replace
    save_number(tmp_path, 1)

    def record_fsync(descriptor):
        events.append("folder" if stat.S_ISDIR(os.fstat(descriptor).st_mode) else "file")
        fsync(descriptor)

    def record_replace(source, target):
        events.append("rename")
        replace(source, target)

    monkeypatch.setattr(os, "fsync", record_fsync)
    monkeypatch.setattr(Path, "replace", record_replace)
    save_number(tmp_path, 2)
    assert events == ["file", "file", *["rename", "folder"] * 3]
