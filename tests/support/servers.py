"""Starts and stops the servers that tests run against."""

import contextlib
import ctypes
import functools
import json
import os
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import grpc
import pytest

import kernelwire as kw

# Generous, because a sanitizer slows both down a great deal.
START_SECONDS = 120
STOP_SECONDS = 120
LOG_TAIL_CHARACTERS = 8000


@functools.cache
def has_gpu():
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    count = ctypes.c_int()
    started = driver.cuInit(0) == 0 and driver.cuDeviceGetCount(ctypes.byref(count)) == 0
    return started and count.value > 0


class Server:
    """A kernelwire-server from PATH on a free port. Its output, and its wrapper's, go to a file."""

    STDIN = subprocess.DEVNULL

    def __init__(self, device, flags, wrapper, log_path, name="kernelwire-server"):
        program = shutil.which(name)
        if program is None:
            pytest.fail(f"{name} is not on PATH; use ./dev test", pytrace=False)
        self.device = device
        self._log_path = Path(log_path)
        self._clients = []
        self.stopped = False
        command = [*wrapper, program, "--listen=127.0.0.1:0", f"--device={device}"]
        command += ["--lease_grace_seconds=0", *flags]  # Many tests leave a lease open.
        with self._log_path.open("wb") as log:
            self.process = subprocess.Popen(
                command, stdin=self.STDIN, stdout=log, stderr=subprocess.STDOUT
            )
        self._is_wrapped = bool(wrapper)
        self.address = self._await_address()

    def _await_address(self):
        deadline = time.monotonic() + START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            if ready := re.search(r"^listening on (\S+)\n", self.log(), re.MULTILINE):
                return ready[1]
            time.sleep(0.01)
        pytest.fail(f"the server did not start (exit {self.stop()}):\n{self.log()}", pytrace=False)

    def log(self):
        return self._log_path.read_text(errors="replace")

    def log_entries(self):
        return [json.loads(line) for line in re.findall(r"^(\{.*)\n", self.log(), re.MULTILINE)]

    def metrics_address(self):
        """Of a server that was given --metrics_listen."""
        return re.search(r"^metrics on (\S+)$", self.log(), re.MULTILINE)[1]

    def log_tail(self):
        return self.log()[-LOG_TAIL_CHARACTERS:]

    def connect(self, **options):
        """A new client, which is closed before the server stops.

        It retries only if asked to, so that a test sees what the server answered.
        """
        self._clients.append(kw.Client(self.address, **{"retry_timeout": 0, **options}))
        return self._clients[-1]

    def is_serving(self):
        """Asks the health service, because a server may take a while to exit after a fault."""
        if self.process.poll() is not None:
            return False
        with grpc.insecure_channel(self.address) as channel:
            try:
                reply = channel.unary_unary("/grpc.health.v1.Health/Check")(b"", STOP_SECONDS)
            except grpc.RpcError:
                return False
        return reply == b"\x08\x01"  # status: SERVING

    def stop(self):
        """Sends SIGTERM, and returns the exit status."""
        self.stopped = True
        for client in self._clients:
            client.close()
        if self.process.poll() is None:
            self._signal(signal.SIGTERM)
            try:
                self.process.wait(STOP_SECONDS)
            except subprocess.TimeoutExpired:
                self._signal(signal.SIGKILL)
                self.process.kill()
        return self.process.wait()

    def _signal(self, number):
        """Signals the server itself, so that a wrapper lives to print its summary."""
        pid = self.process.pid
        while self._is_wrapped and (children := _children(pid)):
            pid = children[0]
        os.kill(pid, number)


def freeze(process):
    """Returns once all its threads stand still. They may run on after the signal is sent."""
    process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)


def _children(pid):
    children = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            if int(stat.read_text().rpartition(")")[2].split()[1]) == pid:
                children.append(int(stat.parent.name))
    return children
