"""Pipelined calls."""

from __future__ import annotations

import queue
import threading
import weakref
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future

import grpc

from kernelwire import proto
from kernelwire._error import Error, from_stream_error
from kernelwire._plan import Call, Outputs, Runnable, Values, Variant
from kernelwire._rpc import Stub


class Stream:
    """Runs calls in the order of their submission, without a round trip between them.

    A failed call fails its own future, and the stream goes on. Thread-safe.
    """

    def __init__(self, rpc: Stub) -> None:
        self._lock = threading.Lock()
        self._requests: queue.SimpleQueue[proto.ExecuteStreamRequest | None] = queue.SimpleQueue()
        self._pending: deque[tuple[Call, Future[Outputs]]] = deque()
        self._ended: Error | None = None
        # A call cannot be repeated in its place. So graphs go inline until one call on them has
        # succeeded, after which the server keeps them for as long as the stream lasts.
        self._pinned: weakref.WeakSet[Variant] = weakref.WeakSet()
        self._replies = rpc.ExecuteStream(iter(self._requests.get, None), timeout=None)
        self._reader = threading.Thread(target=self._read, name="kw-stream", daemon=True)
        self._reader.start()

    def submit(
        self,
        plan: Runnable,
        values: Values | None = None,
        *,
        dim_sizes: Mapping[str, int] | None = None,
        depends_on_previous: bool = False,
    ) -> Future[Outputs]:
        """Queues a call. With `depends_on_previous` it fails, unrun, if the one before failed."""
        call = plan._prepare(values or {}, dim_sizes or {})
        future: Future[Outputs] = Future()
        future.set_running_or_notify_cancel()
        with self._lock:
            if self._ended is not None:
                raise Error(self._ended.code, self._ended.message, self._ended.faults)
            if (variant := call.variant) is not None:
                call.aimed(variant.id, None if variant in self._pinned else variant.graph)
            self._pending.append((call, future))
            self._requests.put(
                proto.ExecuteStreamRequest(
                    call=call.request, depends_on_previous=depends_on_previous
                )
            )
        return future

    def close(self) -> None:
        """Waits for the calls that were submitted."""
        self._end(Error(grpc.StatusCode.FAILED_PRECONDITION, "the stream is closed"))
        self._reader.join()

    def cancel(self) -> None:
        """Fails the calls that have no answer yet. They may or may not run."""
        self._replies.cancel()
        self.close()

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        if kind is None:
            self.close()
        else:
            self.cancel()

    def _end(self, error: Error) -> None:
        with self._lock:
            self._ended = self._ended or error
            self._requests.put(None)

    def _read(self) -> None:
        ending = Error(grpc.StatusCode.UNAVAILABLE, "the server ended the stream", run_began=True)
        try:
            for reply in self._replies:
                self._answer(reply, *self._pending.popleft())
        except Error as error:
            ending = error
        finally:
            self._end(ending)
            while self._pending:
                self._pending.popleft()[1].set_exception(ending)

    def _answer(
        self, reply: proto.ExecuteStreamResponse, call: Call, future: Future[Outputs]
    ) -> None:
        if reply.HasField("error"):
            future.set_exception(from_stream_error(reply.error))
            return
        try:
            outputs = call.finish(reply.result)
        except Exception as error:  # noqa: BLE001 - it belongs to whoever waits for the future.
            future.set_exception(error)
            return
        if call.variant is not None:
            with self._lock:
                self._pinned.add(call.variant)
        future.set_result(outputs)
