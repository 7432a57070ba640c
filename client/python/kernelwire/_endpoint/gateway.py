"""The gateway smg as a child process."""

from __future__ import annotations

import contextlib
import ipaddress
import logging
import os
import re
import socket
import ssl
import sys
import time
import urllib.request
from collections.abc import Sequence

import grpc

from kernelwire._error import invalid, refusal
from kernelwire._local.process import Process

KEY_VARIABLE = "KERNELWIRE_API_KEY"

# smg takes its key only as an argument, and every user can read a process's command line.
_LAUNCHER = f"""
import os, sys, smg.cli
key = os.environ["{KEY_VARIABLE}"]
smg.cli.main(["launch", *sys.argv[1:], *(["--api-key=" + key] if key else [])])
"""
_START_SECONDS = 120
_log = logging.getLogger("kernelwire.gateway")


class Port:
    """A port that is kept for a gateway, which can bind it as well since nothing listens on it."""

    def __init__(self, host: str, number: int) -> None:
        try:
            family, kind, _, _, address = socket.getaddrinfo(host, number, type=socket.SOCK_STREAM)[
                0
            ]
            self._socket = socket.socket(family, kind)
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self._socket.bind(address)
        except OSError as error:
            raise invalid(f"cannot listen on port {number} of {host}: {error.strerror}") from None
        self.ip = ipaddress.ip_address(self._socket.getsockname()[0])
        self.number: int = self._socket.getsockname()[1]

    @property
    def host(self) -> str:
        """As in a URL."""
        return f"[{self.ip}]" if self.ip.version == 6 else str(self.ip)

    def close(self) -> None:
        self._socket.close()


class Gateway(Process):
    """Its metrics stay on loopback. Its log goes to the logger "kernelwire.gateway"."""

    def __init__(
        self, port: Port, servers: Sequence[str], flags: Sequence[str] = (), key: str = ""
    ) -> None:
        """Returns once it takes requests, or raises `Error` with its own message."""
        has_tls = any(flag.startswith("--tls-cert-path") for flag in flags)
        self.url = f"{'https' if has_tls else 'http'}://{port.host}:{port.number}"
        with contextlib.closing(Port("127.0.0.1", 0)) as metrics:
            command = [sys.executable, "-c", _LAUNCHER]
            command += [f"--host={port.host}", f"--port={port.number}", "--log-level=warn"]
            command += [f"--prometheus-host={metrics.host}", f"--prometheus-port={metrics.number}"]
            command += ["--worker-urls", *(f"grpc://{address}" for address in servers), *flags]
            environment = os.environ | {KEY_VARIABLE: key}
            super().__init__("the gateway", command, env=environment, on_line=_relay)
            try:
                self._wait_until_ready()
            except BaseException:
                self.stop(grace_seconds=0)
                raise

    def _wait_until_ready(self) -> None:
        """A gateway that cannot use its servers or their tokenizer stays up, and is never ready."""
        deadline = time.monotonic() + _START_SECONDS
        unverified = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        unverified.check_hostname, unverified.verify_mode = False, ssl.CERT_NONE
        opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=unverified)
        )
        while self.wait(0.05) is None:
            with contextlib.suppress(OSError), opener.open(f"{self.url}/readiness", timeout=5):
                return
            if time.monotonic() > deadline:
                message = "\n".join(["the gateway did not get ready", *self.output()[-20:]])
                raise refusal(grpc.StatusCode.UNAVAILABLE, "PROCESS_ENDED", message)
        raise self.failure()


def _relay(line: str) -> str:
    text = re.sub(r"\x1b\[[0-9;]*m", "", line)
    # smg logs a caller's mistake as an error too, and without the reason that the caller gets.
    is_error = " ERROR " in text and not re.search(r"\bstatus[ =]4\d\d\b", text)
    _log.log(logging.ERROR if is_error else logging.INFO, text)
    return text
