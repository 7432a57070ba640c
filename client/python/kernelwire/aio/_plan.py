"""Compiled graphs and saved models, and calls on them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from kernelwire._client.plan import Compiled, RunnerT_co
from kernelwire._execution.call import Outputs, Values, merged
from kernelwire._execution.explanation import Explanation
from kernelwire._execution.runner import BoundRunner, GraphRunner, ModelRunner
from kernelwire._saving.saved_model import BatchOptions, Folder

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Runnable(Compiled[RunnerT_co]):
    async def __call__(self, values: Values | None = None, /, **named: Any) -> Outputs:
        return await self._runner.run(merged(values, named))

    async def run(
        self,
        values: Values,
        *,
        dim_sizes: Mapping[str, int] | None = None,
        timeout: float | None = None,
        return_timings: bool = False,
    ) -> Outputs:
        return await self._runner.run(values, dim_sizes, timeout, return_timings)


class Plan(Runnable[GraphRunner]):
    """Like `kernelwire.Plan`."""

    def __init__(self, runner: GraphRunner) -> None:
        super().__init__(runner)
        self.id: str = runner.compiled.graph_id
        self.cache_hit: bool = runner.compiled.cache_hit

    async def explain(self, **dim_sizes: int) -> Explanation:
        return await self._runner.explain(dim_sizes)

    async def bind(self, values: Values | None = None, /, **named: Any) -> BoundPlan:
        return BoundPlan(self, await self._runner.bind(merged(values, named)))

    async def save(
        self, folder: Folder, weights: Values | None = None, **batching: Unpack[BatchOptions]
    ) -> None:
        """Writing the files blocks the event loop."""
        await self._runner.save(folder, weights or {}, batching)


class BoundPlan(Runnable[BoundRunner]):
    """Like `kernelwire.BoundPlan`."""

    def __init__(self, plan: Plan, runner: BoundRunner) -> None:
        super().__init__(runner)
        self.plan = plan
        self.id = runner.id

    async def save(self, folder: Folder, **batching: Unpack[BatchOptions]) -> None:
        await self.plan.save(folder, {p.uid: t for p, t in self._runner.fixed.items()}, **batching)

    async def release(self) -> None:
        await self._runner.release()

    async def __aenter__(self) -> BoundPlan:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.release()


class Model(Runnable[ModelRunner]):
    """Like `kernelwire.Model`."""

    def __init__(self, runner: ModelRunner) -> None:
        super().__init__(runner)
        self.name = runner.name

    async def explain(self, **dim_sizes: int) -> Explanation:
        return await self._runner.explain(dim_sizes)
