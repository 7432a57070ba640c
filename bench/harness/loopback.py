"""Starts a server on loopback, and times the clients against it from processes of their own."""

import contextlib
import json
import re
import subprocess
import sys
import tempfile
import urllib.request
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

import kernelwire as kw

# From the command line of run.py, for every server and for every run of the C++ client.
SERVER_FLAGS: list[str] = []
CLIENT_FLAGS: list[str] = []


@dataclass(frozen=True)
class Server:
    address: str
    metrics: str  # Their address.
    pid: int
    client: kw.Client

    def metric(self, name: str) -> float:
        with urllib.request.urlopen(f"http://{self.metrics}/metrics") as page:
            text = page.read().decode()
        return float(re.findall(rf"^kernelwire_{name} (.+)$", text, re.MULTILINE)[0])


@dataclass(frozen=True)
class Timed:
    median_us: float
    p99_us: float
    calls_per_second: float
    changed_replies: int  # Those that differ from the previous reply to the same request.
    outputs: list[bytes]  # Of each request's last reply, joined in the order of their names.


@contextlib.contextmanager
def serve(*flags: str) -> Iterator[Server]:
    ports = ["--listen=127.0.0.1:0", "--metrics_listen=127.0.0.1:0"]
    command = ["kernelwire-server", *ports, "--device=cuda", *flags, *SERVER_FLAGS]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout is not None
            metrics = process.stdout.readline().removeprefix("metrics on ").strip()
            address = process.stdout.readline().removeprefix("listening on ").strip()
            if not address:
                raise RuntimeError("the server did not start")
            with kw.Client(address) as client:
                yield Server(address, metrics, process.pid, client)
        finally:
            process.terminate()


def request_for(plan: kw.BoundPlan, **inputs: NDArray[Any]) -> kw.proto.ExecuteRequest:
    """A call with row-major inline inputs."""
    request = kw.proto.ExecuteRequest(bound_plan_id=plan.id)
    for name, array in inputs.items():
        data_type = plan.inputs[name].data_type
        data = kw.proto.TensorData(data_type=data_type, dims=array.shape, raw=array.tobytes())
        request.bindings.add(name=name, data=data)
    return request


def time_calls(server: Server, requests: Sequence[kw.proto.ExecuteRequest], **flags: int) -> Timed:
    """Streams the requests in rotation from C++. client/main.cc has the flags."""
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, str(index)) for index in range(len(requests))]
        for path, request in zip(paths, requests, strict=True):
            path.write_bytes(request.SerializeToString())
        figures = cpp_client(server, *paths, **flags)
        return Timed(**figures, outputs=[path.with_suffix(".out").read_bytes() for path in paths])


def cpp_client(server: Server, *paths: Path, **flags: int) -> dict[str, Any]:
    return _figures(["kernelwire-bench-client", *_words(server, flags), *CLIENT_FLAGS, *paths])


def python_client(server: Server, **flags: int | Path) -> dict[str, Any]:
    script = Path(__file__).with_name("python_client.py")
    return _figures([sys.executable, script, *_words(server, flags)])


def _words(server: Server, flags: dict[str, Any]) -> list[str]:
    words = [f"--{name}" if value is True else f"--{name}={value}" for name, value in flags.items()]
    return [f"--server={server.address}", *(word for word in words if not word.endswith("=False"))]


def _figures(command: Sequence[str | Path]) -> dict[str, Any]:
    figures: dict[str, Any] = json.loads(subprocess.check_output(command))
    return figures
