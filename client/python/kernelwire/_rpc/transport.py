"""Makes RPCs, with a client's credentials, route, deadlines and retries.

All logic that waits is written once, as coroutines that await nothing but a Transport. The one in
`aio` suspends them. The one in `blocking` waits in place, so they run without an event loop.
"""

from __future__ import annotations

import abc
import math
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AbstractAsyncContextManager
from typing import Any, ClassVar, TypeVar

import grpc

from kernelwire import proto
from kernelwire._concurrency import fork
from kernelwire._concurrency.signals import HeldSignals
from kernelwire._concurrency.task import Abandoned, Event, Semaphore, Task
from kernelwire._error import Error, client_closed, is_failure_to_connect, refusal
from kernelwire._rpc import tls
from kernelwire._rpc.endpoint import Endpoint, Metadata
from kernelwire._rpc.retry import Idempotence, Retry

_T = TypeVar("_T")

# Until a server has answered, a failure most likely means a wrong address or certificate.
_FIRST_CONTACT_PATIENCE_SECONDS = 0.25
# Longer is as good as for ever, and gRPC would take a much later deadline to have passed.
_MAX_TIMEOUT_SECONDS = 1e9


class Transport(abc.ABC):
    """Its calls raise `Error`. Connection 0 is the client's; the others carry large uploads."""

    _api: ClassVar[Any]  # The module grpc or grpc.aio.
    # Each transport has its own of these, which wait as it does.
    new_lock: ClassVar[type[AbstractAsyncContextManager[Any]]]
    new_event: ClassVar[type[Event]]
    new_semaphore: ClassVar[type[Semaphore]]

    def __init__(self, endpoint: Endpoint, timeout: float | None, retry_timeout: float) -> None:
        self.timeout = timeout
        self.retry_timeout = retry_timeout
        self.closed = False
        self.metadata = endpoint.metadata  # With the route, while there is one.
        # They end with the transport. grpc.aio would let them outlive their channel.
        self.open_rpcs: set[Any] = set()
        self._endpoint = endpoint
        self._channels: dict[int, Any] = {}
        self._methods: dict[tuple[str, int], Any] = {}
        self._has_been_answered = False

    def set_route(self, route: str) -> None:
        """Names the replica that holds the lease, for proxies. Empty while there is none."""
        self.metadata = self._endpoint.metadata + ((("kernelwire-route", route),) if route else ())

    def method(self, name: str, connection: int = 0) -> Any:
        """gRPC's callable for an RPC. A request may be a message or its bytes."""
        if self.closed:
            raise client_closed()
        fork.refuse_if_forked()
        if (name, connection) not in self._methods:
            if connection not in self._channels:
                self._channels.setdefault(connection, self._endpoint.open_channel(self._api))
            method = proto.KernelService.methods_by_name[name]
            arity = {False: "unary", True: "stream"}
            kind = f"{arity[method.client_streaming]}_{arity[method.server_streaming]}"
            self._methods[name, connection] = getattr(self._channels[connection], kind)(
                f"/{proto.KernelService.full_name}/{name}",
                _serialize,
                getattr(proto, method.output_type.name).FromString,
            )
        return self._methods[name, connection]

    async def call(
        self, name: str, request: Any, idempotence: Idempotence, timeout: float | None = None
    ) -> Any:
        """Makes a unary RPC."""
        return await self.run(
            lambda left, metadata: self.invoke(self.method(name), request, left, metadata),
            idempotence,
            timeout,
        )

    async def call_to_the_end(
        self, name: str, make_request: Callable[[], Any], abandoned: Abandoned, connection: int = 0
    ) -> Any:
        """Makes an RPC that is not cut short, for work in the background.

        Only the server's reply says what an RPC has made, and that it will write nothing more. So
        this one has no deadline, which is for whoever waits for the work to keep.
        """

        async def attempt(_: float | None, metadata: Metadata) -> Any:
            raise_if_set(abandoned)
            return await self.invoke(self.method(name, connection), make_request(), None, metadata)

        return await self.run(attempt, Idempotence.NONE)

    async def run(
        self,
        attempt: Callable[[float | None, Metadata], Awaitable[_T]],
        idempotence: Idempotence,
        timeout: float | None = None,
    ) -> _T:
        """Awaits attempt(seconds left, metadata), and again for as long as Retry says."""
        left = self.timeout if timeout is None else timeout
        if left is not None and left > _MAX_TIMEOUT_SECONDS:
            left = None
        deadline = math.inf if left is None else time.monotonic() + left
        metadata, retry = self.metadata, None
        while True:
            try:
                result = await attempt(left, metadata)
            except Error as error:
                if mistake := await self._tls_mistake(error):
                    raise mistake from None
                retry = retry or Retry(idempotence, self._patience(), deadline)
                if (pause := retry.pause_after(error)) is None:
                    raise
            else:
                self._has_been_answered = True
                return result
            await self.sleep(pause)
            left = None if left is None else deadline - time.monotonic()
            if idempotence is Idempotence.STATELESS:
                metadata = self._endpoint.metadata  # The lease's replica may be the failing one.

    def spawn(self, name: str, work: Coroutine[Any, Any, _T]) -> Task[_T]:
        """Runs it in the background."""
        task: Task[_T] = Task(self.new_event())
        self._start(name, task.wrap(work), task.ended)
        return task

    async def close(self) -> None:
        self.closed = True
        with HeldSignals():
            for rpc in self.open_rpcs.copy():
                rpc.cancel()
        for channel in list(self._channels.values()):
            await self._close_channel(channel)

    async def _tls_mistake(self, error: Error) -> Error | None:
        if not is_failure_to_connect(error.code, error.message):
            return None
        if (mistake := tls.named_mistake(error)) or self._has_been_answered:
            return mistake
        return await self._offload(lambda: tls.probe_for_mistake(error, self._endpoint.uses_tls))

    def _patience(self) -> float:
        limit = math.inf if self._has_been_answered else _FIRST_CONTACT_PATIENCE_SECONDS
        return min(self.retry_timeout, limit)

    @abc.abstractmethod
    async def invoke(
        self, method: Any, request: Any, timeout: float | None, metadata: Metadata
    ) -> Any:
        """Makes one attempt at an RPC that has a single reply."""

    @abc.abstractmethod
    def open_stream(self, name: str, next_request: Callable[[], Coroutine[Any, Any, Any]]) -> Any:
        """Starts an RPC that streams both ways, whose requests end at the first None."""

    @abc.abstractmethod
    async def read_all(self, rpc: Any, take: Callable[[Any], Awaitable[None]]) -> None:
        """Hands over each reply of an RPC that streams them."""

    @abc.abstractmethod
    async def sleep(self, seconds: float) -> None: ...

    @abc.abstractmethod
    def as_blocking(self) -> Transport:
        """A transport to the same server that needs no event loop."""

    @abc.abstractmethod
    def _start(self, name: str, work: Coroutine[Any, Any, None], ended: Event) -> None: ...

    @abc.abstractmethod
    async def _offload(self, function: Callable[[], _T]) -> _T:
        """Calls a function that blocks."""

    @abc.abstractmethod
    async def _close_channel(self, channel: Any) -> None: ...


def raise_if_set(abandoned: Abandoned) -> None:
    if abandoned.is_set():
        raise refusal(grpc.StatusCode.CANCELLED, "ABANDONED", "the caller has left")


def _serialize(request: Any) -> Any:
    return request if isinstance(request, bytes) else request.SerializeToString()
