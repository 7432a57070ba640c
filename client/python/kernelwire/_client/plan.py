"""Compiled graphs and saved models, and calls on them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from kernelwire import proto
from kernelwire._execution.call import Outputs, Values, merged
from kernelwire._execution.explanation import Explanation
from kernelwire._execution.runner import BoundRunner, GraphRunner, ModelRunner, Runner
from kernelwire._rpc.blocking import block, block_to_free
from kernelwire._saving.saved_model import BatchOptions, Folder

if TYPE_CHECKING:
    from typing_extensions import Unpack

RunnerT_co = TypeVar("RunnerT_co", bound=Runner, covariant=True)


class Compiled(Generic[RunnerT_co]):
    """What the plans and models of both clients have in common."""

    def __init__(self, runner: RunnerT_co) -> None:
        self._runner = runner
        # The descriptors, with types and dims resolved.
        self.inputs: dict[Any, proto.Tensor] = {io.key: io.descriptor for io in runner.inputs}
        self.outputs: dict[Any, proto.Tensor] = {io.key: io.descriptor for io in runner.outputs}


class Runnable(Compiled[RunnerT_co]):
    """Thread-safe."""

    def __call__(self, values: Values | None = None, /, **named: Any) -> Outputs:
        """Runs once. An output that is given a resident tensor is written to it."""
        return block(self._runner.run(merged(values, named)))

    def run(
        self,
        values: Values,
        *,
        dim_sizes: Mapping[str, int] | None = None,
        timeout: float | None = None,
        return_timings: bool = False,
    ) -> Outputs:
        """Like a call, with the sizes that no tensor settles and a deadline in seconds."""
        return block(self._runner.run(values, dim_sizes, timeout, return_timings))


class Plan(Runnable[GraphRunner]):
    """A compiled graph. It stays usable when the server evicts it or restarts."""

    def __init__(self, runner: GraphRunner) -> None:
        super().__init__(runner)
        self.id: str = runner.compiled.graph_id
        self.cache_hit: bool = runner.compiled.cache_hit  # Whether the server had it already.

    def explain(self, **dim_sizes: int) -> Explanation:
        """What runs at these sizes of named dimensions. The others are at their maxima."""
        return block(self._runner.explain(dim_sizes))

    def bind(self, values: Values | None = None, /, **named: Any) -> BoundPlan:
        """Fixes tensors, so that calls send only the others. Arrays are uploaded."""
        return BoundPlan(self, block(self._runner.bind(merged(values, named))))

    def save(
        self, folder: Folder, weights: Values | None = None, **batching: Unpack[BatchOptions]
    ) -> None:
        """Writes the graph and its weights as a folder for `kernelwire-server --model_dir`.

        The folder appears only when it is complete. It replaces a saved model, and nothing else.
        """
        block(self._runner.save(folder, weights or {}, batching))


class BoundPlan(Runnable[BoundRunner]):
    """A plan with resident tensors fixed to it. Releasing one of them invalidates it."""

    def __init__(self, plan: Plan, runner: BoundRunner) -> None:
        super().__init__(runner)
        self.plan = plan
        self.id = runner.id

    def save(self, folder: Folder, **batching: Unpack[BatchOptions]) -> None:
        """Like `Plan.save`, with the bound tensors as the weights."""
        self.plan.save(folder, {p.uid: t for p, t in self._runner.fixed.items()}, **batching)

    def release(self) -> None:
        """Frees the bound plan, and the arrays that `bind` uploaded."""
        block_to_free(self._runner.release())

    def __enter__(self) -> BoundPlan:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()


class Model(Runnable[ModelRunner]):
    """A saved model that the server has loaded. Its weights are bound already."""

    def __init__(self, runner: ModelRunner) -> None:
        super().__init__(runner)
        self.name = runner.name

    def explain(self, **dim_sizes: int) -> Explanation:
        """What runs at these sizes of named dimensions. The others are at their maxima."""
        return block(self._runner.explain(dim_sizes))
