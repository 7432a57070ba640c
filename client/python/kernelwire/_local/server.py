"""kernelwire-server as a child process."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import logging
import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

import grpc

from kernelwire._error import refusal
from kernelwire._local.process import Process

Flag: TypeAlias = str | int | float | os.PathLike[str] | Sequence[str] | None

# They say who can reach a server, which for a private one is not the user's to choose.
ACCESS_FLAGS = (
    *("listen", "allow_insecure_remote", "token_file"),
    *("tls_cert", "tls_key", "tls_client_ca"),
)
_PROGRAM = "kernelwire-server"
_TENANT = "local"
_LEVELS = {"info": logging.INFO, "warning": logging.WARNING}
_log = logging.getLogger("kernelwire.server")


class Server(Process):
    """A server on a free port of loopback. Its log goes to the logger "kernelwire.server"."""

    def __init__(self, flags: Mapping[str, Flag], *, token: str | None) -> None:
        """Returns once it serves, or raises `Error` with its own message.

        Args:
            flags: By their names, without the dashes. They override what is chosen here.
            token: What callers must present. With None, every user of the machine can call it.
        """
        program = find_program()
        # Its one tenant shares it with nobody, and is done with it when it is stopped.
        chosen: dict[str, Flag] = {
            "listen": "127.0.0.1:0",
            "tenant_share_percent": 100,
            "lease_grace_seconds": 0,
        }
        descriptors = []
        with contextlib.ExitStack() as stack:
            if token is not None:
                # It has no name, so no secret is left behind however the processes end.
                file = stack.enter_context(tempfile.TemporaryFile(buffering=0))
                file.write(f"{_TENANT} {token}\n".encode())
                descriptors.append(file.fileno())
                chosen["token_file"] = f"/proc/self/fd/{file.fileno()}"
                if flags.get("model_dir"):
                    chosen["model_admins"] = _TENANT
            chosen |= {name: value for name, value in flags.items() if value is not None}
            command = [program, *(f"--{name}={_spell(value)}" for name, value in chosen.items())]
            super().__init__("the server", command, pass_fds=descriptors, on_line=_relay)
        self.token = token
        try:
            self.address = self.wait_for_line(r"^listening on (\S+)$")[1]
        except BaseException:
            self.stop(grace_seconds=0)
            raise


def find_program() -> str:
    """The server wheel's program, or else the one on PATH."""
    if (wheel := importlib.util.find_spec("kernelwire_server")) and wheel.origin:
        return str(Path(wheel.origin).parent / "bin" / _PROGRAM)
    if program := shutil.which(_PROGRAM):
        return program
    message = (
        f"{_PROGRAM} is not installed: install the kernelwire_server wheel (for x86-64 Linux), "
        "or put the program on PATH"
    )
    raise refusal(grpc.StatusCode.FAILED_PRECONDITION, "PROGRAM_NOT_FOUND", message)


def _spell(value: Flag) -> str:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Sequence) and not isinstance(value, str):
        return ",".join(value)
    return str(value)


def _relay(line: str) -> str:
    """Logs a line of the server's output, and returns it as plain text."""
    try:
        entry = json.loads(line)
        level, text = _LEVELS.get(entry["level"], logging.ERROR), str(entry["message"])
    except (ValueError, TypeError, KeyError):
        entry, level, text = {}, logging.INFO, line
    if "method" in entry:  # A failed call, which its caller hears of anyway.
        level, text = logging.INFO, f"{entry['method']}: {text}: {entry.get('error')}"
    elif text.startswith("using the CPU"):  # Nobody who has a GPU should miss this.
        level = logging.WARNING
    _log.log(level, text)
    return text
