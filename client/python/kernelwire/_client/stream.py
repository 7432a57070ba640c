"""Pipelined calls."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from concurrent.futures import Future

from kernelwire._client.plan import Runnable
from kernelwire._concurrency.signals import HeldSignals
from kernelwire._execution.call import Outputs, Values
from kernelwire._execution.pipeline import PipelineOwner
from kernelwire._execution.runner import Runner
from kernelwire._rpc.blocking import BlockingEvent, block, block_to_free


class _Future(Future[Outputs]):
    """Ctrl-C in a wait for it cannot leave its lock held, which would hang the stream's reader."""

    def __init__(self) -> None:
        super().__init__()
        settled = self._settled = BlockingEvent()
        self.add_done_callback(lambda _: settled.set())
        self.set_running_or_notify_cancel()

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
        future = _Future()
        block(self._pipeline.submit(call, depends_on_previous, future))
        return future

    def close(self) -> None:
        """Waits for the calls that were submitted."""
        block_to_free(self._pipeline.close())

    def cancel(self) -> None:
        """Fails the calls that have no answer yet. They may or may not run."""
        block_to_free(self._pipeline.cancel())

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        if kind is None:
            self.close()
        else:
            self.cancel()
