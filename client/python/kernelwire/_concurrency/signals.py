"""Keeps Ctrl-C, and other signal handlers that raise, out of code that cannot survive them.

Python runs a handler in the main thread, between any two instructions. If it raises inside
`threading.Condition`, on which gRPC's channels and Python's futures and threads are built, a lock
stays held, and every other thread that needs it hangs.
"""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

# The signals whose handlers commonly raise. Windows has no SIGALRM.
_SIGNALS = [s for s in signal.Signals if s.name in ("SIGINT", "SIGTERM", "SIGALRM")]


class HeldSignals:
    """A context in which handlers do not run. They run when it is left."""

    def __init__(self) -> None:
        self._handlers: dict[int, Callable[[int, FrameType | None], Any]] = {}
        self._held: list[tuple[int, FrameType | None]] = []
        self._is_entered = False

    def __enter__(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                if callable(handler := signal.getsignal(number)):
                    self._handlers[number] = handler
                    signal.signal(number, self._handle)
        self._is_entered = True

    def __exit__(self, *exception: object) -> None:
        self._is_entered = False
        self._restore()
        while self._held:
            self._handle(*self._held.pop(0))

    def _must_hold(self, frame: FrameType | None) -> bool:  # noqa: ARG002
        return True

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self._is_entered and self._must_hold(frame):
            self._held.append((number, frame))
            return
        try:
            self._handlers[number](number, frame)
        except BaseException:
            self._restore()  # It may have interrupted __enter__ or __exit__.
            raise

    def _restore(self) -> None:
        for number, handler in self._handlers.items():
            if signal.getsignal(number) == self._handle:  # A handler may have replaced itself.
                signal.signal(number, handler)


class GuardedLocks(HeldSignals):
    """For a wait that must stay interruptible: holds only what arrives inside `threading`."""

    def _must_hold(self, frame: FrameType | None) -> bool:
        return frame is not None and frame.f_globals is vars(threading)
