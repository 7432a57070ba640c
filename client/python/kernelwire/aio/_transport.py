"""The transport that suspends its caller, on tasks and grpc.aio."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from typing import Any, TypeVar

import grpc.aio

from kernelwire._concurrency import fork
from kernelwire._concurrency.task import Event
from kernelwire._error import Error, from_rpc_error
from kernelwire._rpc.blocking import BlockingTransport
from kernelwire._rpc.endpoint import Endpoint, Metadata
from kernelwire._rpc.transport import Transport

_T = TypeVar("_T")


class _Event(asyncio.Event):
    async def wait(self, timeout: float | None = None) -> bool:  # type: ignore[override]
        fork.refuse_if_forked()
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(super().wait(), timeout)
        return self.is_set()


class _Semaphore:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._posts: asyncio.Queue[None] = asyncio.Queue()

    def post(self) -> None:
        with contextlib.suppress(RuntimeError):  # The loop is closed, so nobody waits.
            self._loop.call_soon_threadsafe(self._posts.put_nowait, None)

    async def wait(self, timeout: float | None = None) -> None:
        """Before Python 3.12, `asyncio.wait_for` loses a cancellation that meets a post."""
        if timeout is None:
            await self._posts.get()
            return
        timer = self._loop.call_later(timeout, self._posts.put_nowait, None)
        try:
            await self._posts.get()
        finally:
            timer.cancel()


class AsyncioTransport(Transport):
    """Belongs to the event loop that first uses it."""

    _api = grpc.aio
    new_lock, new_event, new_semaphore = asyncio.Lock, _Event, _Semaphore

    def __init__(self, endpoint: Endpoint, timeout: float | None, retry_timeout: float) -> None:
        super().__init__(endpoint, timeout, retry_timeout)
        self._tasks: set[asyncio.Task[None]] = set()  # A loop holds its tasks only weakly.

    async def invoke(
        self, method: Any, request: Any, timeout: float | None, metadata: Metadata
    ) -> Any:
        with self._own_errors():
            return await method(request, timeout=timeout, metadata=metadata)

    def open_stream(self, name: str, next_request: Callable[[], Coroutine[Any, Any, Any]]) -> Any:
        async def requests() -> AsyncIterator[Any]:
            while (request := await next_request()) is not None:
                yield request

        return self.method(name)(requests(), metadata=self.metadata)

    async def read_all(self, rpc: Any, take: Callable[[Any], Awaitable[None]]) -> None:
        with self._own_errors():
            async for reply in rpc:
                await take(reply)

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    def as_blocking(self) -> Transport:
        return BlockingTransport(self._endpoint, self.timeout, self.retry_timeout)

    def _start(self, name: str, work: Coroutine[Any, Any, None], ended: Event) -> None:
        task = asyncio.create_task(work, name=name)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: ended.set())

    async def _offload(self, function: Callable[[], _T]) -> _T:
        return await asyncio.to_thread(function)

    async def _close_channel(self, channel: Any) -> None:
        await channel.close()

    @contextlib.contextmanager
    def _own_errors(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            raise from_rpc_error(error) from None
        except asyncio.CancelledError:
            # grpc.aio raises it when the channel closes too, in a task that nobody has cancelled.
            cancel_requests = getattr(asyncio.current_task(), "cancelling", int)  # Since 3.11.
            if not self.closed or cancel_requests() > 0:
                raise
            raise Error(grpc.StatusCode.CANCELLED, "the client is closed", run_began=True) from None
