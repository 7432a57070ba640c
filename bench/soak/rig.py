"""A server on loopback and its `kernelwire load` clients, none of which outlives this process."""

import contextlib
import ctypes
import http.client
import json
import re
import secrets
import signal
import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import language_model

PR_SET_PDEATHSIG = 1
_MODEL = "language-model"


@dataclass(frozen=True)
class Process:
    popen: subprocess.Popen[bytes]
    log_path: Path

    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def is_running(self) -> bool:
        return self.popen.poll() is None

    def kill(self) -> None:
        self.popen.kill()
        self.popen.wait()

    def report(self) -> dict[str, Any]:
        """Waits for a client to end, and returns what it measured."""
        status = self.popen.wait()
        path = self.log_path.with_suffix(".json")
        if not path.exists():
            raise RuntimeError(f"{path.stem} exited with {status}:\n{self.log()[-2000:]}")
        report: dict[str, Any] = json.loads(path.read_text())
        return report


class Rig(contextlib.ExitStack):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder
        self.clients: list[Process] = []

    def start_server(self, tenants: Sequence[str], flags: Sequence[str]) -> None:
        tokens = {tenant: secrets.token_hex(16) for tenant in tenants}
        for tenant, token in tokens.items():
            (self._folder / f"{tenant}.token").write_text(token)
        token_file = self._folder / "tokens"
        token_file.write_text("".join(f"{name} {token}\n" for name, token in tokens.items()))
        own = ["--listen=127.0.0.1:0", "--metrics_listen=127.0.0.1:0", f"--token_file={token_file}"]
        language_model.save(self._folder / _MODEL)
        own.append(f"--model_dir={self._folder / _MODEL}")
        self.server = self._start("server", ["kernelwire-server", *flags, *own])
        while not re.search(r"^listening on .*\n", self.server.log(), re.MULTILINE):
            self.check_server()
            time.sleep(0.02)
        self._addresses = dict(re.findall(r"^(\w+) on (\S+)$", self.server.log(), re.MULTILINE))

    def check_server(self) -> None:
        if not self.server.is_running():
            status = self.server.popen.returncode
            raise RuntimeError(f"the server exited with {status}:\n{self.server.log()[-2000:]}")

    def start_client(self, tenant: str, scenario: str, **options: object) -> Process:
        """It has inputs of its own, and holds every answer to the last bit."""
        path = Path(__file__).with_name(scenario)
        return self._load(tenant, [], scenario=path, check_percent=100, tolerance=0, **options)

    def start_generating(self, tenant: str, **options: object) -> Process:
        return self._load(tenant, ["--generate"], model=_MODEL, **language_model.REQUEST, **options)

    def _load(self, tenant: str, words: list[str], **options: object) -> Process:
        name = f"{tenant}-{len(self.clients)}"
        options |= {
            "server": self._addresses["listening"],
            "token_file": self._folder / f"{tenant}.token",
            "seed": len(self.clients),
            "report": self._folder / f"{name}.json",
        }
        words = [*words, *(f"--{option}={value}" for option, value in options.items())]
        self.clients.append(self._start(name, ["kernelwire", "load", *words]))
        return self.clients[-1]

    def gauges(self) -> dict[str, float]:
        """The server's metrics that have no labels, and its `rss_bytes`."""
        self.check_server()
        with contextlib.closing(http.client.HTTPConnection(self._addresses["metrics"])) as page:
            page.request("GET", "/metrics")
            text = page.getresponse().read().decode()
        pairs = re.findall(r"^kernelwire_(\w+) (\S+)$", text, re.MULTILINE)
        status = Path(f"/proc/{self.server.popen.pid}/status").read_text()
        (rss_kib,) = re.findall(r"VmRSS:\s*(\d+)", status)
        return {name: float(value) for name, value in pairs} | {"rss_bytes": int(rss_kib) * 1024}

    def _start(self, name: str, command: Sequence[str]) -> Process:
        log_path = self._folder / f"{name}.log"
        with log_path.open("wb") as log:
            popen = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                preexec_fn=_die_with_parent,  # noqa: PLW1509 (this process has one thread)
            )
        process = Process(popen, log_path)
        self.callback(process.kill)
        return process


def _die_with_parent() -> None:
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
