"""Several calls to Generate that run in the background, and whose replies one caller reads."""

from __future__ import annotations

import collections
import math
import threading
import time
from collections.abc import Sequence
from typing import Any

import grpc

from kernelwire import proto
from kernelwire._concurrency.signals import HeldSignals
from kernelwire._concurrency.task import Abandoned
from kernelwire._error import Error
from kernelwire._rpc.endpoint import Metadata
from kernelwire._rpc.retry import Idempotence
from kernelwire._rpc.session import Session
from kernelwire._rpc.transport import raise_if_set

# More than the default max_batch, so that the server has a request at hand whenever one ends.
_MAX_OPEN_CALLS = 640
# A signal that reaches another thread does not wake the main one, which has to look for it.
_POLL_SECONDS = 0.2


class Calls:
    """They start at the first `next`. Leaving this context cancels those that have not ended.

    The caller only waits for a queue, since gRPC's iterator over replies does not survive Ctrl-C.
    Each worker makes one call at a time. One for which the server has no room leaves its request to
    the others, so their number falls to what the server takes.
    """

    def __init__(
        self,
        session: Session,
        requests: Sequence[proto.GenerateRequest],
        lease_id: str | None,  # Of the bound plan, if the requests name one.
        timeout: float | None,
    ) -> None:
        self._session, self._transport = session, session.transport
        self._lease_id = lease_id
        self._deadline = math.inf if timeout is None else time.monotonic() + timeout
        self._waiting = collections.deque(enumerate(requests))
        self._unfinished = len(requests)
        self._open: dict[int, Any] = {}
        self._answered: set[int] = set()  # These can never be sent again.
        self._abandoned = Abandoned()
        self._arrivals: collections.deque[tuple[int, proto.GenerateResponse | Exception]]
        self._arrivals = collections.deque()
        self._wakeups = self._transport.new_semaphore()
        self._workers = self._unstarted_workers = min(len(requests), _MAX_OPEN_CALLS)
        self._lock = threading.Lock()  # Among the workers, for `_waiting` and `_workers`.

    def __enter__(self) -> Calls:
        return self

    def __exit__(self, *exception: object) -> None:
        self._abandoned.set()
        if self._unfinished:
            with HeldSignals():
                for rpc in self._open.copy().values():
                    rpc.cancel()

    async def next(self) -> tuple[int, proto.GenerateResponse] | None:
        """A request's index and its next reply, or None after the last. Any failure is raised."""
        if not self._unfinished:
            return None
        while self._unstarted_workers:
            self._unstarted_workers -= 1
            self._transport.spawn("kw-generate", self._work())
        while not self._arrivals:
            await self._wakeups.wait(_POLL_SECONDS)
        index, arrival = self._arrivals.popleft()
        if isinstance(arrival, Exception):
            if isinstance(arrival, Error) and self._lease_id is not None:
                await self._session.lease.raise_if_lost(arrival, [self._lease_id])
            try:
                raise arrival
            finally:
                del arrival  # It would tie its traceback, and so the model, into a cycle.
        self._unfinished -= bool(arrival.finish_reason)
        return index, arrival

    async def _work(self) -> None:
        while not self._abandoned.is_set() and (job := self._take_or_retire()):
            index, request = job
            try:
                await self._call(index, request)
            except Exception as failure:  # noqa: BLE001 - `next` raises it.
                is_full = isinstance(failure, Error) and failure.reason == "OVERLOADED"
                if not is_full or index in self._answered or not self._hand_back(*job):
                    self._deliver(index, failure)
                return

    def _take_or_retire(self) -> tuple[int, proto.GenerateRequest] | None:
        with self._lock:
            if self._waiting:
                return self._waiting.popleft()
            self._workers -= 1
            return None

    def _hand_back(self, index: int, request: proto.GenerateRequest) -> bool:
        """Retires a worker, and tells whether another is left to make its request."""
        with self._lock:
            self._waiting.appendleft((index, request))
            self._workers -= 1
            return self._workers > 0

    async def _call(self, index: int, request: proto.GenerateRequest) -> None:
        transport = self._transport
        has_finished = False

        async def take(reply: proto.GenerateResponse) -> None:
            nonlocal has_finished
            has_finished = bool(reply.finish_reason)
            self._answered.add(index)
            self._deliver(index, reply)

        async def attempt(seconds: float | None, metadata: Metadata) -> Error | None:
            """Raises only what may be retried: the caller cannot give tokens back."""
            raise_if_set(self._abandoned)
            rpc = transport.method("Generate")(request, timeout=seconds, metadata=metadata)
            self._open[index] = rpc
            transport.open_rpcs.add(rpc)
            try:
                raise_if_set(self._abandoned)
                await transport.read_all(rpc, take)
            except Error as error:
                if index not in self._answered:
                    raise
                return error
            finally:
                del self._open[index]
                transport.open_rpcs.discard(rpc)
                rpc.cancel()
            return None

        idempotence = Idempotence.STATELESS if self._lease_id is None else Idempotence.READ_ONLY
        error = await transport.run(attempt, idempotence, self._deadline - time.monotonic())
        if not has_finished:
            message = "the call ended before its sequence did"
            raise error or Error(grpc.StatusCode.INTERNAL, message, run_began=True)

    def _deliver(self, index: int, arrival: proto.GenerateResponse | Exception) -> None:
        self._arrivals.append((index, arrival))
        self._wakeups.post()
