"""Saves models without a server. As a program, it does so under the ordeal that it is given."""

import itertools
import json
import os
import select
import signal
import sys
from pathlib import Path

import numpy as np

import kernelwire as kw
from kernelwire._execution.graph_io import IoTensor
from kernelwire._rpc.blocking import block
from kernelwire._saving import saved_model


def files_of(number):
    """Each save replaces one file, adds one and removes one."""
    return {"number.txt": str(number).encode(), f"only.{number}": b""}


def save_number(folder, number, *, with_files=False):
    """A model that has the number both in its graph and in its weights, and gives both."""
    g = kw.Graph()
    weight = g.input("w", [1], "float32")
    g.output("weight", g.identity(weight))
    g.output("constant", g.identity(g.constant(float(number))))
    weights = {IoTensor(weight.descriptor): np.float32([number])}
    block(saved_model.save(folder, g.proto, weights, {}, files_of(number) if with_files else None))


def is_killed_saving(folder, number, is_last_step, *, with_files=False):
    """Python announces each open, rename, removal, lock and so on before it is made."""

    def audit(event, arguments):
        if event.startswith(("open", "os.", "fcntl.")) and is_last_step(event, arguments):
            signal.raise_signal(signal.SIGKILL)

    if (child := os.fork()) == 0:
        sys.addaudithook(audit)
        save_number(folder, number, with_files=with_files)
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


def prepare(folder, before):
    if before == "a killed save":
        save_number(folder, 0)
        assert is_killed_saving(
            folder,
            1,
            lambda event, paths: event == "os.rename" and paths[1].endswith("s.safetensors"),
        )
    elif before != "nothing":
        save_number(folder, 1, with_files=before == "files")
    if before == "format 1":
        model = json.loads((folder / "model.json").read_text())
        del model["sha256"], model["entry_sha256"]
        (folder / "model.json").write_text(json.dumps({**model, "format_version": 1}))


def kill_at_every_step(root, before):
    """Each in a folder of its own, which is named after the step. Prints how many there are."""
    for step in itertools.count():
        folder, steps_left = Path(root, str(step)), iter(range(step, -1, -1))
        prepare(folder, before)
        if not is_killed_saving(
            folder, 2, lambda *_, left=steps_left: next(left) == 0, with_files=before == "files"
        ):
            break
    print(step + 1)


def pause(folder):
    """With its files written, until stdin is closed."""
    fsync = os.fsync

    def wait(descriptor):
        os.fsync = fsync
        print("paused", flush=True)
        sys.stdin.read()
        fsync(descriptor)

    os.fsync = wait
    save_number(folder, 2)


def repeat(folder, number):
    """Until stdin is closed."""
    print("saving", flush=True)
    while not select.select([sys.stdin], [], [], 0)[0]:
        save_number(folder, int(number))


if __name__ == "__main__":
    {"kill at every step": kill_at_every_step, "pause": pause, "repeat": repeat}[sys.argv[1]](
        *sys.argv[2:]
    )
