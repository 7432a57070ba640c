"""`kw.serve()`: who can call its server, when that ends, and what a failed start says."""

import functools
import gc
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest

import kernelwire as kw
from support.servers import STOP_SECONDS, has_gpu

serve = functools.partial(kw.serve, device="cpu", threads=1)

# Answers each line of its input with a product, as a notebook's kernel would.
PARENT = """
import os, signal, sys
import numpy as np
import kernelwire as kw

signal.signal(signal.SIGINT, lambda *_: None)
client = kw.serve(device="cpu", threads=1)
if os.fork() == 0:
    client.close()
    sys.exit()
os.wait()
w = client.upload(np.float32([[3], [4]]))
print(client.server.pid, flush=True)
for _ in sys.stdin:
    print(client.matmul(np.float32([[1, 2]]), w).item(), flush=True)
"""


def computes(client):
    return client.matmul(np.float32([[1, 2]]), np.float32([[3], [4]])) == 11


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def test_a_with_block_serves_and_ends_cleanly_with_tensors_resident(device):
    with kw.serve(device=device) as client:
        w = client.upload(np.float32([[3], [4]]))
        assert client.matmul(np.float32([[1, 2]]), w) == 11
    assert client.server.returncode == 0
    client.close()


def test_only_the_holder_of_the_token_can_call(monkeypatch):
    monkeypatch.setenv("KERNELWIRE_TOKEN", "the-token-of-another-server")
    with serve() as client:
        server = client.server
        assert server.address.startswith("127.0.0.1:")
        assert server.token.encode() not in Path(f"/proc/{server.pid}/cmdline").read_bytes()
        with kw.Client(server.address, token=server.token) as friend:
            assert computes(friend)
        monkeypatch.delenv("KERNELWIRE_TOKEN")
        with kw.Client(server.address) as stranger, pytest.raises(kw.Error) as caught:
            stranger.server_info()
        assert caught.value.code == grpc.StatusCode.UNAUTHENTICATED


def test_flags_reach_the_server_and_its_client_may_load_models(tmp_path):
    g = kw.Graph("float32")
    g.output("y", g.relu(g.input("x", [2])))
    folder = tmp_path / "my models"
    with serve() as client:
        client.compile(g).bind().save(folder / "first")
    with serve(model_dir=folder, fusion=False, disable_kernels=[], route=None) as client:
        client.compile(g).bind().save(folder / "second")
        client.load_model("second")
        for name in ("first", "second"):
            assert client.model(name)(x=np.float32([-1, 2]))["y"].tolist() == [0, 2]


def test_the_server_outlives_the_thread_that_started_it():
    with ThreadPoolExecutor(1) as pool:
        client = pool.submit(serve).result()
    with client:
        assert client.server.wait(0.2) is None
        assert computes(client)


def test_the_server_lives_as_long_as_anything_that_the_client_made():
    client = serve()
    server, w = client.server, client.upload(np.float32([3, 4]))
    del client
    gc.collect()
    assert server.wait(0.2) is None
    assert w.numpy().tolist() == [3, 4]
    del w
    gc.collect()
    assert server.wait(STOP_SECONDS) is not None


@pytest.mark.parametrize("ending", ["exit", "SIGKILL"])
def test_the_server_survives_a_fork_and_an_interrupt_but_not_its_parent(ending):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, "-c", PARENT], start_new_session=True, **pipes
    ) as parent:
        pid = int(parent.stdout.readline())
        os.killpg(parent.pid, signal.SIGINT)
        print(file=parent.stdin, flush=True)
        assert parent.stdout.readline() == "11.0\n"
        assert is_running(pid)
        if ending == "SIGKILL":
            parent.kill()
    assert parent.returncode == {"exit": 0, "SIGKILL": -signal.SIGKILL}[ending]
    deadline = time.monotonic() + STOP_SECONDS
    while is_running(pid):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_server_that_does_not_stop_is_killed():
    with serve() as client:
        os.kill(client.server.pid, signal.SIGSTOP)
        client.server.stop(grace_seconds=0.05)
        assert "the server ended with signal 9" in client.server.failure().message


@pytest.mark.skipif(has_gpu(), reason="needs a host without a GPU")
def test_falling_back_to_the_cpu_is_a_warning_with_the_cause(caplog):
    with kw.serve() as client:
        assert computes(client)
    [warning] = [record for record in caplog.records if record.levelname == "WARNING"]
    assert warning.getMessage().startswith("using the CPU: no GPU 0: ")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"devise": "cpu"}, "Unknown command line flag 'devise'"),
        ({"device": "cuda:999"}, "ended with status 1\nno GPU 999"),
        ({"model_dir": "/no/such/folder"}, "cannot list the models in /no/such/folder"),
        ({"listen": "127.0.0.1:0"}, "private server, and so takes no listen"),
        ({"token_file": ""}, "private server, and so takes no token_file"),
    ],
)
def test_a_failed_start_names_its_cause(flags, message):
    with pytest.raises(kw.Error, match=message):
        serve(**flags)


def test_a_bad_client_option_leaves_no_server(caplog):
    caplog.set_level("INFO", "kernelwire.server")
    with pytest.raises(TypeError, match="timeuot"):
        serve(client_options={"timeuot": 1})
    [address] = [text.split()[-1] for text in caplog.messages if text.startswith("listening on")]
    with kw.Client(address, retry_timeout=0) as client, pytest.raises(kw.Error) as caught:
        client.server_info()
    assert caught.value.code == grpc.StatusCode.UNAVAILABLE


def test_a_missing_or_damaged_program_is_a_clear_error(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setitem(sys.modules, "kernelwire_server", None)
    with pytest.raises(kw.Error, match="install the kernelwire_server wheel"):
        serve()
    (tmp_path / "kernelwire-server").touch(mode=0o755)
    with pytest.raises(kw.Error, match=r"cannot run .*/kernelwire-server: Exec format error"):
        serve()
