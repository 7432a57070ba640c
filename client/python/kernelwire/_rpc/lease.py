"""The lease that a client's resident tensors and bound plans belong to."""

from __future__ import annotations

import atexit
import contextlib
import math
import multiprocessing.util
import threading
import time
import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar

import grpc

from kernelwire import proto
from kernelwire._concurrency import fork
from kernelwire._concurrency.task import Abandoned, Semaphore, Task
from kernelwire._error import Error, client_closed, refusal
from kernelwire._rpc.blocking import block
from kernelwire._rpc.retry import Idempotence, is_outage
from kernelwire._rpc.transport import Transport

_T = TypeVar("_T")

_RENEWALS_PER_TTL = 3
_RENEWALS_PER_TTL_AFTER_A_FAILURE = 10
_HOUSEKEEPING_TIMEOUT_SECONDS = 5.0
_LOST = (
    "the lease was lost, with its resident tensors and bound plans: it expired, or its server is "
    "gone; upload and bind them again"
)


class Lease:
    """Opens on first use, and again if the server has lost it.

    A keeper in the background renews it and releases its garbage. Where the keeper lives on an
    event loop, a thread stands by for the times when that loop is blocked or has ended.
    """

    def __init__(self, transport: Transport, ttl_seconds: float | None) -> None:
        self._transport = transport
        self._blocking_transport = transport.as_blocking()
        self._requested_ttl_ms = max(1, round(ttl_seconds * 1000)) if ttl_seconds else 0
        # Only work in the background takes these two, so no interruption can leave them held.
        self._opening = transport.new_lock()
        self._releasing = transport.new_lock()
        self._id_lock = threading.Lock()
        self._id = ""
        self._ttl_seconds = 0.0
        self._renewed_at = 0.0
        self._keeper: Task[None] | None = None
        # Finalizers write to the rest, which therefore take no lock that they could be holding.
        self._keeper_wakeups: Semaphore | None = None
        self._standby_wakeups = self._blocking_transport.new_semaphore()
        self._garbage: deque[proto.ReleaseRequest] = deque()
        self._is_closing = False

    async def id(self) -> str:
        return self._id or await self._transport.spawn("kw-open", self._open()).result()

    def is_current(self, lease_id: str) -> bool:
        return lease_id == self._id

    async def create(self, make: Callable[[str, Abandoned], Awaitable[_T]]) -> _T:
        """Awaits make(lease id, abandoned), whose result owns what it made on the server.

        That runs in the background. So a reply still finds its owner, and is then garbage, when the
        caller has been interrupted or cancelled or has run out of time.
        """
        abandoned = Abandoned()
        try:
            task = self._transport.spawn("kw-create", self._create(make, abandoned))
            return await task.result(self._transport.timeout)
        finally:
            abandoned.set()

    async def raise_if_lost(self, error: Error, lease_ids: Iterable[str]) -> None:
        """The server cannot tell why it does not know an id. Says so if it went with its lease."""
        if error.reason in ("RESIDENT_TENSOR_NOT_FOUND", "BOUND_PLAN_NOT_FOUND"):
            await self._renew(Idempotence.HOUSEKEEPING, _HOUSEKEEPING_TIMEOUT_SECONDS)
            if not all(map(self.is_current, lease_ids)):
                field = error.faults[0].field
                raise refusal(grpc.StatusCode.NOT_FOUND, "LEASE_NOT_FOUND", _LOST, field) from None

    async def release(self, request: proto.ReleaseRequest) -> None:
        """What the server no longer has counts as released."""
        try:
            await _housekeep(self._transport, "Release", request)
        except Error as error:
            if error.code != grpc.StatusCode.NOT_FOUND:
                raise

    def release_later(self, request: proto.ReleaseRequest) -> None:
        """Safe to call from a finalizer."""
        self._garbage.append(request)
        if self._keeper_wakeups is not None:
            self._keeper_wakeups.post()

    async def collect_garbage(self, timeout: float | None = None) -> None:
        """Returns once the garbage has made room. What the server cannot take now is left."""
        if self._garbage:
            task = self._transport.spawn("kw-release", self._release_garbage())
            await task.ended.wait(self._transport.timeout if timeout is None else timeout)

    def close_later(self) -> None:
        """Safe to call from a finalizer."""
        self._stop_keeper()
        self._standby_wakeups.post()

    async def close(self) -> None:
        self._stop_keeper()
        if self._keeper is not None:
            await self._keeper.ended.wait()
        await self._end(self._transport)  # The keeper has not, if its task was cancelled.
        self._standby_wakeups.post()

    def close_at_exit(self) -> None:
        """Counts on no other thread, and on no event loop."""
        self._is_closing = True
        if not fork.has_inherited_grpc:  # Otherwise the lease is the parent's.
            block(self._end(self._blocking_transport))

    async def _open(self) -> str:
        async with self._opening:
            if self._is_closing:
                raise client_closed()
            if lease_id := self._id:
                return lease_id
            request = proto.OpenLeaseRequest(ttl_ms=self._requested_ttl_ms)
            # A lease whose reply is lost holds nothing, and expires.
            reply = await self._transport.call("OpenLease", request, Idempotence.STATELESS)
            self._ttl_seconds, self._renewed_at = reply.ttl_ms / 1000, time.monotonic()
            if self._keeper is None:
                self._start_keeper()
            with self._id_lock:
                self._set_route(reply.route)
                self._id = reply.lease_id
            return str(reply.lease_id)

    def _start_keeper(self) -> None:
        _kept.add(self)
        if multiprocessing.parent_process() is not None:  # Such a process may skip `atexit`.
            multiprocessing.util.Finalize(None, _close_all, exitpriority=0)
        self._keeper_wakeups = self._transport.new_semaphore()
        self._keeper = self._transport.spawn("kw-lease", self._keep(self._keeper_wakeups))
        if self._blocking_transport is not self._transport:
            self._blocking_transport.spawn("kw-lease-standby", self._stand_by())

    def _stop_keeper(self) -> None:
        self._is_closing = True
        if self._keeper_wakeups is not None:
            self._keeper_wakeups.post()

    def _set_route(self, route: str) -> None:
        self._transport.set_route(route)
        self._blocking_transport.set_route(route)

    async def _create(
        self, make: Callable[[str, Abandoned], Awaitable[_T]], abandoned: Abandoned
    ) -> _T:
        await self._release_garbage()
        lease_id = await self._open()
        try:
            return await make(lease_id, abandoned)
        except Error as error:
            if error.code == grpc.StatusCode.NOT_FOUND or (is_outage(error) and error.run_began):
                # After its time to live, the lease is known to be gone without an answer.
                timeout = min(self._ttl_seconds, self._transport.timeout or math.inf)
                await self._renew(Idempotence.READ_ONLY, timeout)
            if self._id == lease_id:
                raise
        # The lease is lost, and with it all that the first attempt may have made.
        return await make(await self._open(), abandoned)

    async def _release_garbage(self) -> None:
        for _ in range(len(self._garbage)):
            if not await self._release_oldest():
                break

    async def _release_oldest(self) -> bool:
        """Whether it could. The request stays in the garbage meanwhile, for others to wait on."""
        async with self._releasing:
            try:
                if self._garbage:
                    await self.release(self._garbage[0])
                    self._garbage.popleft()
            except Error:
                return False
            return True

    async def _renew(self, idempotence: Idempotence, timeout: float) -> bool:
        """Whether it was renewed. Drops the lease if it is gone, or must have expired."""
        if not (lease_id := self._id):
            return False
        try:
            request = proto.RenewLeaseRequest(lease_id=lease_id)
            await self._transport.call("RenewLease", request, idempotence, timeout)
        except Error as error:
            has_expired = time.monotonic() > self._renewed_at + self._ttl_seconds
            if error.code == grpc.StatusCode.NOT_FOUND or has_expired:
                with self._id_lock:
                    if self._id == lease_id:
                        self._id = ""
                        self._set_route("")
            return False
        self._renewed_at = time.monotonic()
        return True

    async def _keep(self, wakeups: Semaphore) -> None:
        due = time.monotonic() + self._ttl_seconds / _RENEWALS_PER_TTL
        can_release = True
        while not self._is_closing:
            if (left := due - time.monotonic()) <= 0:
                timeout = min(self._ttl_seconds / _RENEWALS_PER_TTL, _HOUSEKEEPING_TIMEOUT_SECONDS)
                can_release = await self._renew(Idempotence.HOUSEKEEPING, timeout)
                per_ttl = _RENEWALS_PER_TTL if can_release else _RENEWALS_PER_TTL_AFTER_A_FAILURE
                due = time.monotonic() + self._ttl_seconds / per_ttl
            elif self._garbage and can_release:
                can_release = await self._release_oldest()
            else:
                await wakeups.wait(left)
        await self._end(self._transport)

    async def _stand_by(self) -> None:
        transport = self._blocking_transport
        while True:
            await self._standby_wakeups.wait(self._ttl_seconds / _RENEWALS_PER_TTL_AFTER_A_FAILURE)
            if self._is_closing:
                break
            if self._id and time.monotonic() > self._renewed_at + self._ttl_seconds / 2:
                with contextlib.suppress(Error):  # The keeper judges whether the lease is lost.
                    request = proto.RenewLeaseRequest(lease_id=self._id)
                    await _housekeep(transport, "RenewLease", request)
                    self._renewed_at = time.monotonic()
        await self._end(transport)
        await transport.close()

    async def _end(self, transport: Transport) -> None:
        if lease_id := self._id:
            request = proto.CloseLeaseRequest(lease_id=lease_id)
            with contextlib.suppress(Error):  # If this fails, the lease expires.
                await _housekeep(transport, "CloseLease", request)
            self._id = ""


async def _housekeep(transport: Transport, name: str, request: Any) -> None:
    await transport.call(name, request, Idempotence.HOUSEKEEPING, _HOUSEKEEPING_TIMEOUT_SECONDS)


_kept: weakref.WeakSet[Lease] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    for lease in list(_kept):
        lease.close_at_exit()
