"""One ExecuteStream RPC. The streams of both clients wrap this."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import dataclasses
import math
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import TypeAlias

import grpc

from kernelwire import proto
from kernelwire._concurrency import order
from kernelwire._concurrency.signals import HeldSignals
from kernelwire._concurrency.task import Event
from kernelwire._error import Error, from_stream_error
from kernelwire._execution.call import Call, Outputs, Variant
from kernelwire._rpc.retry import Idempotence, Retry
from kernelwire._rpc.session import Session

# A graph this small is cheap to send with every call, and is not worth a bound plan.
_MAX_UNPINNED_GRAPH_BYTES = 512

Future: TypeAlias = concurrent.futures.Future[Outputs] | asyncio.Future[Outputs]


@dataclasses.dataclass
class _Pending:
    call: Call
    request: proto.ExecuteStreamRequest
    future: Future
    retry: Retry
    ended: Event

    def settle(self, outcome: Outputs | Exception) -> None:
        self.call.end()
        self.ended.set()
        if not self.future.done():  # Its owner may have cancelled it.
            if isinstance(outcome, Exception):
                self.future.set_exception(outcome)
            else:
                self.future.set_result(outcome)


class Pipeline:
    """Thread-safe. Nothing is awaited under its lock.

    Replies are matched to calls by position. Requests are sent from the very queue that they are
    matched against, so the two cannot get out of step, wherever a submission is interrupted.
    """

    def __init__(self, session: Session, on_end: Callable[[], None]) -> None:
        self._session = session
        self._on_end = on_end  # Called when every future is settled.
        self._key = object()  # Stands for it in `order`, which must not keep it alive.
        self._lock = threading.Lock()
        self._sender_wakeups = session.transport.new_semaphore()
        self._pending: deque[_Pending] = deque()
        self._sent_count = 0  # Of the pending calls.
        self._pause_end = 0.0  # The server has asked for no call before this.
        self._previous_failed = False
        self._offered_for_pinning: weakref.WeakSet[Variant] = weakref.WeakSet()
        self._refusal: Error | None = None  # What further calls get.
        self._ending = Error(
            grpc.StatusCode.UNAVAILABLE, "the server ended the stream", run_began=True
        )
        self._rpc = session.transport.open_stream("ExecuteStream", self._next_request)
        self._reader = session.transport.spawn("kw-stream", self._read())

    async def submit(self, call: Call, depends_on_previous: bool, future: Future) -> None:
        transport = self._session.transport
        await order.wait(call.accesses, transport.timeout, self._key)
        await self._session.lease.collect_garbage()  # The call may need its room.
        request = proto.ExecuteStreamRequest(
            call=call.request, depends_on_previous=bool(depends_on_previous)
        )
        if call.variant is not None:
            self._name_graph(call, call.variant, request.call)
        retry = Retry(Idempotence.NONE, transport.retry_timeout, math.inf)
        pending = _Pending(call, request, future, retry, transport.new_event())
        with HeldSignals(), self._lock:
            if self._refusal is not None:
                raise _for_an_unsent_call(self._refusal)
            self._sender_wakeups.post()
            self._pending.append(pending)
            order.record(self._key, call.accesses, pending.ended)
            self._session.stream_ends[self._key] = pending.ended

    def close_later(self) -> None:
        """Ends the RPC after the calls that were submitted. Safe to call from a finalizer."""
        closed = Error(grpc.StatusCode.FAILED_PRECONDITION, "the stream is closed")
        self._refusal = self._refusal or closed
        self._sender_wakeups.post()

    async def close(self) -> None:
        self.close_later()
        await self._reader.ended.wait()

    async def cancel(self) -> None:
        self._ending = Error(grpc.StatusCode.CANCELLED, "the stream was cancelled", run_began=True)
        with HeldSignals():
            self._rpc.cancel()
        await self.close()

    def _name_graph(self, call: Call, variant: Variant, request: proto.ExecuteRequest) -> None:
        """Never by its id: the server may forget that, and a repeat would break the order."""
        if (pinned := variant.pinned) and self._session.lease.is_current(pinned[1].lease_id):
            request.bound_plan_id = pinned[0]
            call.handles.append(pinned[1])
        else:
            request.graph.CopyFrom(variant.graph)

    async def _pin(self, variant: Variant) -> None:
        """Spares later calls the sending of a graph. If the server has no room, they go on so."""
        if variant not in self._offered_for_pinning:
            self._offered_for_pinning.add(variant)
            if variant.graph.ByteSize() > _MAX_UNPINNED_GRAPH_BYTES:
                with contextlib.suppress(Error):
                    variant.pinned = await variant.bind(self._session, proto.BindRequest())

    async def _next_request(self) -> proto.ExecuteStreamRequest | None:
        while True:
            await self._sender_wakeups.wait()
            if (pause := self._pause_end - time.monotonic()) > 0:
                await self._session.transport.sleep(pause)
            with self._lock:
                if self._sent_count < len(self._pending):
                    self._sent_count += 1
                    return self._pending[self._sent_count - 1].request
                # While a call is pending, it may yet have to be sent again.
                if self._refusal is not None and not self._pending:
                    return None

    async def _read(self) -> None:
        try:
            await self._session.transport.read_all(self._rpc, self._take)
        except Error as error:
            self._ending = error
        finally:
            ending = self._ending
            with self._lock:
                self._refusal = self._refusal or ending
                unanswered, self._pending = self._pending, deque()
            self._sender_wakeups.post()
            unsent = _for_an_unsent_call(ending)
            for place, pending in enumerate(unanswered):
                pending.settle(ending if place < self._sent_count else unsent)
            self._session.stream_ends.pop(self._key, None)
            self._on_end()

    async def _take(self, reply: proto.ExecuteStreamResponse) -> None:
        oldest = self._pending[0]
        error = from_stream_error(reply.error) if reply.HasField("error") else None
        if error is not None and self._send_again(oldest, error):
            return
        outcome: Outputs | Exception
        try:
            if error is not None:
                await self._session.lease.raise_if_lost(error, oldest.call.lease_ids)
            outcome = error or await oldest.call.finish(reply.result)
        except Exception as failure:  # noqa: BLE001 - it belongs to whoever waits for the future.
            outcome = failure
        if error is None and oldest.call.variant and oldest.request.call.HasField("graph"):
            await self._pin(oldest.call.variant)
        with self._lock:
            self._pending.popleft()
            self._sent_count -= 1
            self._previous_failed = error is not None
            if self._refusal is not None and not self._pending:
                self._sender_wakeups.post()
        oldest.settle(outcome)

    def _send_again(self, refused: _Pending, error: Error) -> bool:
        """Honours the server's pushback, and repeats the call unless that breaks the order."""
        if error.retry_after is None or (pause := refused.retry.pause_after(error)) is None:
            return False
        self._pause_end = time.monotonic() + pause
        with self._lock:
            is_doomed = refused.request.depends_on_previous and self._previous_failed
            if is_doomed or self._sent_count > 1:
                return False
            refused.request.depends_on_previous = False  # It would depend on its own refusal.
            self._sent_count = 0
            self._sender_wakeups.post()
        return True


class PipelineOwner:
    """What the streams of both clients have in common. A dropped one closes by itself."""

    def __init__(self, session: Session, on_end: Callable[[], None] = lambda: None) -> None:
        """The session's lease is open, and routes the stream to where later tensors will be."""
        with HeldSignals():
            self._pipeline = Pipeline(session, on_end)
            weakref.finalize(self, self._pipeline.close_later)


def _for_an_unsent_call(error: Error) -> Error:
    return Error(error.code, error.message, error.faults, retry_after=error.retry_after)
