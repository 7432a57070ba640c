"""Work in the background, on a thread or on an event loop."""

from __future__ import annotations

import threading
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Generic, Protocol, TypeAlias, TypeVar

import grpc

from kernelwire._error import Error

_T = TypeVar("_T")

# Set when the caller no longer waits for some work, which should then come to an orderly end.
Abandoned: TypeAlias = threading.Event


class Event(Protocol):
    def set(self) -> None: ...
    def is_set(self) -> bool: ...

    async def wait(self, timeout: float | None = None) -> bool:
        """Whether it was set in time."""


class Semaphore(Protocol):
    """Wakes one waiter for each post."""

    def post(self) -> None:
        """Safe to call from a finalizer."""

    async def wait(self, timeout: float | None = None) -> None: ...


class Task(Generic[_T]):
    """Goes on when whoever waits for it is interrupted, cancelled or out of time."""

    def __init__(self, ended: Event) -> None:
        self.ended = ended
        self._outcome: list[Callable[[], _T]] = []

    def wrap(self, work: Awaitable[_T]) -> Coroutine[Any, Any, None]:
        """What to run, before setting `ended`."""
        return _keep_outcome(work, self._outcome)

    async def result(self, timeout: float | None = None) -> _T:
        """For one caller. A result that comes after the caller has left is garbage at once."""
        try:
            await wait_or_raise(self.ended, timeout, run_began=True)
            if not self._outcome:
                raise Error(grpc.StatusCode.CANCELLED, "the call was cancelled", run_began=True)
            return self._outcome.pop()()
        finally:
            self._outcome = []


async def _keep_outcome(work: Awaitable[_T], outcome: list[Callable[[], _T]]) -> None:
    try:
        result = await work
    except Exception as failure:  # noqa: BLE001 - Task.result raises it.
        outcome.append(_raising(failure))
    else:
        outcome.append(lambda: result)


def _raising(failure: Exception) -> Callable[[], Any]:
    failures = [failure]

    def raise_it() -> None:
        raise failures.pop()  # A name for it would tie its traceback into a cycle.

    return raise_it


async def wait_or_raise(event: Event, timeout: float | None, *, run_began: bool) -> None:
    if not await event.wait(timeout):
        raise Error(grpc.StatusCode.DEADLINE_EXCEEDED, "Deadline Exceeded", run_began=run_began)
