"""What a client shares with its plans and tensors."""

from __future__ import annotations

import weakref
from collections.abc import Awaitable, Callable
from typing import TypeVar

from kernelwire import proto
from kernelwire._concurrency import fork, order
from kernelwire._concurrency.task import Event, wait_or_raise
from kernelwire._error import Error
from kernelwire._rpc.lease import Lease
from kernelwire._rpc.retry import Idempotence
from kernelwire._rpc.transport import Transport

_T = TypeVar("_T")

# A payload this small is sent without first asking for the server's limit.
_SMALL_BYTES = 16 << 10


class Session:
    def __init__(
        self, transport: Transport, lease_ttl_seconds: float | None, upload_connections: int
    ) -> None:
        self.transport = transport
        self.lease = Lease(transport, lease_ttl_seconds)
        self.upload_connections = upload_connections
        self.known_inline_bytes = _SMALL_BYTES
        self.stream_ends: dict[object, Event] = {}  # The end of each open stream's last call.
        self._knows_limit = False
        weakref.finalize(self, self.lease.close_later).atexit = False  # type: ignore[misc]

    async def close(self) -> None:
        if not fork.has_inherited_grpc:
            await self.lease.close()
            await self.transport.close()

    async def with_room(self, attempt: Callable[[], Awaitable[_T]], timeout: float | None) -> _T:
        """Repeats an attempt that lacked memory, once the streamed calls before it have ended.

        They hold their tensors, even deleted ones. The attempt must release the garbage first.
        """
        ends = [ended for ended in self.stream_ends.copy().values() if not ended.is_set()]
        try:
            return await attempt()
        except Error as error:
            lacks_room = error.reason in ("OUT_OF_MEMORY", "LIMIT_EXCEEDED")
            if not (ends and lacks_room) or error.run_began:
                raise
        for ended in ends:
            await wait_or_raise(ended, timeout, run_began=False)
        return await attempt()

    async def server_info(self) -> proto.GetServerInfoResponse:
        await self.lease.collect_garbage()
        request = proto.GetServerInfoRequest()
        return await self.transport.call("GetServerInfo", request, Idempotence.STATELESS)

    async def inline_bytes(self, wanted_bytes: int) -> int:
        """How much of a payload one message can hold."""
        if wanted_bytes > self.known_inline_bytes and not self._knows_limit:
            limit_bytes = (await self.server_info()).limits["max_message_bytes"]
            # The other half is for the rest of the message, which may hold a graph.
            self.known_inline_bytes = max(limit_bytes // 2, _SMALL_BYTES)
            self._knows_limit = True
        return min(wanted_bytes, self.known_inline_bytes)


class Handle:
    """Owns something on the server, until `release` or garbage collection."""

    def __init__(self, session: Session, lease_id: str, request: proto.ReleaseRequest) -> None:
        self.lease_id = lease_id
        self._session = session
        self._request = request
        self._finalizer = weakref.finalize(self, session.lease.release_later, request)
        # At exit, closing the lease frees it.
        self._finalizer.atexit = False  # type: ignore[misc]

    async def release(self) -> None:
        transport = self._session.transport
        if self._finalizer.alive and not transport.closed and not fork.has_inherited_grpc:
            ids = (*self._request.tensor_ids, *self._request.bound_plan_ids)
            await order.wait([order.writing(*ids)], transport.timeout)
            await self._session.lease.release(self._request)
            self._finalizer.detach()

    def release_later(self) -> None:
        self._finalizer()
