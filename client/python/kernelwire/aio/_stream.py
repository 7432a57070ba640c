"""Pipelined calls."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping

from kernelwire._execution.call import Outputs, Values
from kernelwire._execution.pipeline import PipelineOwner
from kernelwire._execution.runner import Runner
from kernelwire.aio._plan import Runnable


class Stream(PipelineOwner):
    """Like `kernelwire.Stream`."""

    async def submit(
        self,
        plan: Runnable[Runner],
        values: Values | None = None,
        *,
        dim_sizes: Mapping[str, int] | None = None,
        depends_on_previous: bool = False,
        return_timings: bool = False,
    ) -> asyncio.Future[Outputs]:
        """Returns once the call has its place. Cancelling the future does not stop the call."""
        call = await plan._runner.prepare(values or {}, dim_sizes, return_timings)
        future: asyncio.Future[Outputs] = asyncio.get_running_loop().create_future()
        await self._pipeline.submit(call, depends_on_previous, future)
        return future

    async def close(self) -> None:
        await self._pipeline.close()

    async def cancel(self) -> None:
        await self._pipeline.cancel()

    async def __aenter__(self) -> Stream:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        await (self.close() if kind is None else self.cancel())
