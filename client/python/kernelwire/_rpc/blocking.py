"""The transport that waits in place, on threads and gRPC's synchronous API.

Ctrl-C may strike the main thread anywhere. So that thread only makes unary RPCs and waits in ways
that leave nothing held, and all else runs on other threads or with signals held back.
"""

from __future__ import annotations

import contextlib
import math
import queue
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from typing import Any, TypeVar

import grpc

from kernelwire import proto
from kernelwire._concurrency import fork
from kernelwire._concurrency.signals import GuardedLocks, HeldSignals
from kernelwire._concurrency.task import Event
from kernelwire._error import from_rpc_error
from kernelwire._rpc.endpoint import Metadata
from kernelwire._rpc.transport import Transport

_T = TypeVar("_T")

# A signal that reaches another thread does not wake the main one, which has to look for it.
_SIGNAL_POLL_SECONDS = 0.2


def block(coroutine: Coroutine[Any, Any, _T]) -> _T:
    """Runs a coroutine that awaits only a BlockingTransport, and so is never suspended."""
    try:
        fork.refuse_if_forked()
        coroutine.send(None)
    except StopIteration as end:
        result: _T = end.value
        return result
    finally:
        coroutine.close()
    raise TypeError("an object of kernelwire.aio was given to the blocking client")


def block_to_free(coroutine: Coroutine[Any, Any, object]) -> None:
    """Like `block`, for closing and releasing, which a forked child leaves to its parent."""
    if fork.has_inherited_grpc:
        coroutine.close()
    else:
        block(coroutine)


class Replies:
    """The replies of a streaming call."""

    def __init__(self, rpc: Any) -> None:
        self._rpc = rpc

    def __iter__(self) -> Iterator[Any]:
        try:
            yield from self._rpc
        except grpc.RpcError as error:
            raise from_rpc_error(error) from None

    def cancel(self) -> None:
        self._rpc.cancel()


class Stub:
    """Has each RPC as a method that tries once: `stub.Compile(request, timeout=None)`."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    def __getattr__(self, name: str) -> Callable[..., Any]:
        descriptor = proto.KernelService.methods_by_name.get(name)
        if descriptor is None:
            raise AttributeError(f"KernelService has no method {name}")
        transport = self._transport

        def call(request: Any, timeout: float | None = transport.timeout) -> Any:
            method = transport.method(name)
            reply = block(transport.invoke(method, request, timeout, transport.metadata))
            return Replies(reply) if descriptor.server_streaming else reply

        return call


class _Lock:
    def __init__(self) -> None:
        self._lock = threading.Lock()

    async def __aenter__(self) -> None:
        self._lock.acquire()

    async def __aexit__(self, *exception: object) -> None:
        self._lock.release()


class BlockingEvent:
    """Unlike `threading.Event`, it is left intact by a wait that is interrupted at any point."""

    def __init__(self) -> None:
        self._is_set = False
        self._waiters: set[queue.SimpleQueue[None]] = set()

    def set(self) -> None:
        self._is_set = True
        for waiter in self._waiters.copy():
            waiter.put(None)

    def is_set(self) -> bool:
        return self._is_set

    async def wait(self, timeout: float | None = None) -> bool:
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        waiter: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._waiters.add(waiter)
        try:
            while not self._is_set and (left := deadline - time.monotonic()) > 0:
                with contextlib.suppress(queue.Empty):
                    waiter.get(timeout=min(left, _SIGNAL_POLL_SECONDS))
        finally:
            self._waiters.discard(waiter)
        return self._is_set


class _Semaphore:
    def __init__(self) -> None:
        self._posts: queue.SimpleQueue[None] = queue.SimpleQueue()

    def post(self) -> None:
        self._posts.put(None)

    async def wait(self, timeout: float | None = None) -> None:
        with contextlib.suppress(queue.Empty):
            self._posts.get(timeout=timeout)


class BlockingTransport(Transport):
    """Thread-safe."""

    _api = grpc
    new_lock, new_event, new_semaphore = _Lock, BlockingEvent, _Semaphore

    async def invoke(
        self, method: Any, request: Any, timeout: float | None, metadata: Metadata
    ) -> Any:
        try:
            with GuardedLocks():
                return method(request, timeout=timeout, metadata=metadata)
        except grpc.RpcError as error:
            raise from_rpc_error(error) from None

    def open_stream(self, name: str, next_request: Callable[[], Coroutine[Any, Any, Any]]) -> Any:
        requests = iter(lambda: block(next_request()), None)
        return self.method(name)(requests, metadata=self.metadata)

    async def read_all(self, rpc: Any, take: Callable[[Any], Awaitable[None]]) -> None:
        for reply in Replies(rpc):
            await take(reply)

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def as_blocking(self) -> Transport:
        return self

    def _start(self, name: str, work: Coroutine[Any, Any, None], ended: Event) -> None:
        def run() -> None:
            try:
                block(work)
            finally:
                ended.set()

        with HeldSignals():
            threading.Thread(target=run, name=name, daemon=True).start()

    async def _offload(self, function: Callable[[], _T]) -> _T:
        return function()

    async def _close_channel(self, channel: Any) -> None:
        with HeldSignals():
            channel.close()
