"""What the command leaves behind when it is interrupted, or its server stops answering."""

import json
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

from support.servers import freeze

pytestmark = pytest.mark.cpu

TOKENS = 1 << 18


@pytest.fixture
def start_long_call(kernelwire, start_server):
    """Starts an attention that takes minutes, and returns the command and its server."""
    graph = {
        "io_data_type": "DATA_TYPE_FLOAT32",
        "compute_data_type": "DATA_TYPE_FLOAT32",
        "tensors": [
            {"uid": 1, "name": "x", "dims": [1, TOKENS, 1, 8]},
            {"uid": 2, "name": "y"},
        ],
        "nodes": [{"attention": {"q": 1, "k": 1, "v": 1, "o": 2}}],
    }
    Path("long.json").write_text(json.dumps(graph))
    np.save("x.npy", np.ones((1, TOKENS, 1, 8), np.float32))
    processes = []

    def start(command, *options):
        server = start_server()
        words = ["kernelwire", command, "long.json", f"--server={server.address}", "--input=x.npy"]
        process = subprocess.Popen([*words, *options], stderr=subprocess.PIPE, text=True)
        processes.append((process, server))
        client = server.connect()
        while (
            info := client.server_info()
        ).memory.resident_tensors < 2 or not info.plan_cache.hits:
            assert process.poll() is None, process.communicate()[1]
            time.sleep(0.01)
        return process, server

    yield start
    for process, server in processes:
        process.kill()
        process.communicate()
        server.process.kill()
        server.stop()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize(
    "words", ["run --output=y.npy", "load --resident=x --resident=y --variants=1"]
)
def test_an_interrupt_leaves_no_tensor_and_the_old_file(start_long_call, words, number):
    Path("y.npy").write_text("old")
    process, server = start_long_call(*words.split())
    process.send_signal(number)
    assert process.wait() == -number
    memory = server.connect().server_info().memory
    assert (memory.leases, memory.resident_tensors) == (0, 0)
    assert [path.read_text() for path in Path().glob("y.*")] == ["old"]


def test_a_frozen_server_ends_a_run_and_a_busy_one_does_not(start_long_call):
    patient, _ = start_long_call("run")
    process, server = start_long_call("run")
    freeze(server.process)
    assert process.wait() == 1
    assert patient.poll() in (None, 0)
