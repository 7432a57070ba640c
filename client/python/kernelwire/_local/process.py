"""A child process that never outlives this one."""

from __future__ import annotations

import os
import re
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path

import grpc

from kernelwire._error import Error, refusal

_TETHER = Path(__file__).with_name("tether.py")
_KEPT_LINES = 200
_QUOTED_LINES = 20


class Process:
    """Starts a program, which Linux kills when this process ends in any way. Thread-safe.

    The program has a session of its own, so Ctrl-C and a notebook's interrupt do not reach it.
    Leaving a `with` block stops it.
    """

    def __init__(
        self,
        name: str,
        command: Sequence[str],
        *,
        env: Mapping[str, str] | None = None,
        pass_fds: Sequence[int] = (),
        on_line: Callable[[str], str] = str,
    ) -> None:
        """Returns once the process exists.

        Args:
            name: What errors call it: "the server".
            command: The program and its arguments.
            env: Its whole environment. None means ours.
            pass_fds: The file descriptors that it inherits.
            on_line: Gets each line of stdout and stderr, on another thread, and returns the text
                to keep for it.
        """
        self._name = name
        self._parent = os.getpid()
        self._lines: deque[str] = deque(maxlen=_KEPT_LINES)
        self._returncode: int | None = None
        self._changed = threading.Condition()
        started: Future[subprocess.Popen[str]] = Future()

        # Linux kills the child when the *thread* that started it ends, so this one stays with it.
        def accompany() -> None:
            try:
                child = subprocess.Popen(
                    [sys.executable, "-I", "-S", _TETHER, str(self._parent), *command],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    errors="replace",
                    env=env,
                    pass_fds=pass_fds,
                    start_new_session=True,
                )
            except Exception as error:  # noqa: BLE001 (The constructor raises it.)
                started.set_exception(error)
            else:
                started.set_result(child)
                self._follow(child, on_line)

        threading.Thread(target=accompany, name="kw-process", daemon=True).start()
        self._child = started.result()

    def __enter__(self) -> Process:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    @property
    def pid(self) -> int:
        return self._child.pid

    @property
    def returncode(self) -> int | None:
        """None while it runs. Minus the number of the signal, if one ended it."""
        return self._returncode

    def output(self) -> list[str]:
        """The last lines of its stdout and stderr."""
        with self._changed:
            return list(self._lines)

    def wait_for_line(self, pattern: str) -> re.Match[str]:
        """Waits until a line of the output has `pattern`. Raises `failure()` if it ends first."""
        with self._changed:
            while self._returncode is None:
                for line in self._lines:
                    if match := re.search(pattern, line):
                        return match
                self._changed.wait()
        raise self.failure()

    def wait(self, timeout: float | None = None) -> int | None:
        """Returns `returncode`, once the program has ended or `timeout` seconds have passed."""
        with self._changed:
            self._changed.wait_for(lambda: self._returncode is not None, timeout)
        return self._returncode

    def stop(self, grace_seconds: float = 10) -> None:
        """Asks the program to end, and kills it if it does not in time."""
        if os.getpid() != self._parent:
            return
        try:
            self._child.terminate()
            self.wait(grace_seconds)
        finally:
            self.kill()
        self.wait()

    def kill(self) -> None:
        """Does not wait, so a finalizer may call it. Like `stop`, it does nothing in a fork."""
        if os.getpid() == self._parent:
            self._child.kill()

    def failure(self) -> Error:
        """For a program that has ended: an error with its exit status and its last output."""
        code = self._returncode or 0
        how = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"status {code}"
        message = "\n".join([f"{self._name} ended with {how}", *self.output()[-_QUOTED_LINES:]])
        return refusal(grpc.StatusCode.UNAVAILABLE, "PROCESS_ENDED", message)

    def _follow(self, child: subprocess.Popen[str], on_line: Callable[[str], str]) -> None:
        try:
            with child:
                for line in child.stdout or ():
                    text = on_line(line.rstrip("\n"))
                    with self._changed:
                        self._lines.append(text)
                        self._changed.notify_all()
        finally:
            with self._changed:
                self._returncode = child.returncode
                self._changed.notify_all()
