"""Pipelined calls."""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Callable, Coroutine, Mapping
from concurrent.futures import Future
from typing import Any, TypeAlias

from kernelwire._client.plan import Runnable
from kernelwire._concurrency.signals import HeldSignals
from kernelwire._execution.call import Outputs, Values
from kernelwire._execution.pipeline import PipelineOwner
from kernelwire._execution.runner import Runner
from kernelwire._rpc.blocking import BlockingEvent, block, block_to_free
from kernelwire._rpc.session import Session

_CALLBACK_THREAD = "kw-callbacks"

_Callback: TypeAlias = Callable[[Future[Outputs]], object]
_Callbacks: TypeAlias = queue.SimpleQueue[tuple[Future[Outputs], _Callback] | None]


async def _run_callbacks(callbacks: _Callbacks) -> None:
    for future, callback in iter(callbacks.get, None):
        future.add_done_callback(callback)  # It is done, so this calls it and logs what it raises.
        del future, callback  # They may hold resident tensors, or the stream.


class _Future(Future[Outputs]):
    """Ctrl-C in a wait for it cannot leave its lock held, which would hang the stream's reader."""

    def __init__(self, callbacks: _Callbacks) -> None:
        super().__init__()
        self._callbacks = callbacks
        settled = self._settled = BlockingEvent()
        super().add_done_callback(lambda _: settled.set())
        self.set_running_or_notify_cancel()

    def add_done_callback(self, fn: _Callback) -> None:
        """Keeps `fn` off the stream's reader, since it may wait for a reply."""
        caller, defer = threading.current_thread(), self._callbacks.put
        super().add_done_callback(
            lambda done: fn(done) if threading.current_thread() is caller else defer((done, fn))
        )

    def done(self) -> bool:
        with self._guard(0):
            return super().done()

    def result(self, timeout: float | None = None) -> Outputs:
        with self._guard(timeout):
            return super().result(0)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        with self._guard(timeout):
            return super().exception(0)

    def _guard(self, timeout: float | None) -> contextlib.AbstractContextManager[None]:
        """Waits without the lock, which the reader no longer needs once the future is settled."""
        is_settled = self._settled.is_set() or block(self._settled.wait(timeout))
        return contextlib.nullcontext() if is_settled else HeldSignals()


class Stream(PipelineOwner):
    """Runs calls in the order of their submission, without a round trip between them.

    A failed call fails its own future, and the stream goes on. Thread-safe.
    """

    def __init__(self, session: Session) -> None:
        callbacks: _Callbacks = queue.SimpleQueue()
        super().__init__(session, on_end=lambda: callbacks.put(None))
        self._callbacks = callbacks
        self._callback_task = session.transport.spawn(_CALLBACK_THREAD, _run_callbacks(callbacks))

    def submit(
        self,
        plan: Runnable[Runner],
        values: Values | None = None,
        *,
        dim_sizes: Mapping[str, int] | None = None,
        depends_on_previous: bool = False,
        return_timings: bool = False,
    ) -> Future[Outputs]:
        """Queues a call. With `depends_on_previous` it fails, unrun, if the one before failed."""
        call = block(plan._runner.prepare(values or {}, dim_sizes, return_timings))
        future = _Future(self._callbacks)
        block(self._pipeline.submit(call, depends_on_previous, future))
        return future

    def close(self) -> None:
        """Waits for the calls that were submitted, and for their callbacks."""
        self._end(self._pipeline.close())

    def cancel(self) -> None:
        """Fails the calls that have no answer yet. They may or may not run."""
        self._end(self._pipeline.cancel())

    def _end(self, ending: Coroutine[Any, Any, None]) -> None:
        block_to_free(ending)
        if threading.current_thread().name != _CALLBACK_THREAD:
            block_to_free(self._callback_task.ended.wait())

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        if kind is None:
            self.close()
        else:
            self.cancel()
