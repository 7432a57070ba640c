"""Runs any number of sequences through a graph, in as many calls as that takes."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence

import numpy as np

from kernelwire._concurrency.task import Task
from kernelwire._execution.runner import Runner
from kernelwire._tensors.dtypes import Array
from kernelwire.models.encoders.layouts import Layout, Limits, Tokens

# The device runs one call while the next is packed and sent.
_CALLS_IN_FLIGHT = 3


class BatchRunner:
    """For a graph with one output. Its coroutines serve both clients."""

    def __init__(self, runner: Runner, layout: type[Layout], limits: Limits) -> None:
        self._runner, self._layout, self._limits = runner, layout, limits
        [self._output] = runner.outputs

    async def by_sequence(self, sequences: Sequence[Tokens]) -> Array:
        """Of an output that has a row for each sequence."""
        rows = np.empty((len(sequences), self._output.descriptor.dims[-1]), self._output.dtype)
        for indices, output in await self._run(sequences):
            rows[indices] = output
        return rows

    async def by_token(self, sequences: Sequence[Tokens]) -> list[Array]:
        """Of a ragged output."""
        parts: dict[int, Array] = {}
        for indices, output in await self._run(sequences):
            ends = np.cumsum([len(sequences[index].ids) for index in indices])
            parts.update(zip(indices, np.split(output, ends[:-1]), strict=True))
        return [parts[index] for index in range(len(parts))]

    async def _run(self, sequences: Sequence[Tokens]) -> list[tuple[list[int], Array]]:
        """For each call, the indices of its sequences and its output."""
        batches = list(self._batches(sequences))
        if len(batches) == 1:
            return [await self._call(sequences, batches[0])]
        transport = self._runner.session.transport
        in_flight: collections.deque[Task[tuple[list[int], Array]]] = collections.deque()
        results = []
        for indices in batches:
            if len(in_flight) == _CALLS_IN_FLIGHT:
                results.append(await in_flight.popleft().result())
            in_flight.append(transport.spawn("kernelwire-batch", self._call(sequences, indices)))
        return results + [await task.result() for task in in_flight]

    async def _call(
        self, sequences: Sequence[Tokens], indices: list[int]
    ) -> tuple[list[int], Array]:
        inputs = self._layout.pack([sequences[index] for index in indices])
        wanted = {name: array for name, array in inputs.items() if name in self._runner.io_tensors}
        return indices, (await self._runner.run(wanted))[self._output.key]

    def _batches(self, sequences: Sequence[Tokens]) -> Iterator[list[int]]:
        """Groups sequences of similar length."""
        lengths = np.array([len(each.ids) for each in sequences], np.int64)
        left = np.argsort(-lengths, kind="stable")
        while len(left):
            candidates = lengths[left[: self._limits.max_batch]]
            count = max(1, np.count_nonzero(self._layout.fit(candidates, self._limits.max_tokens)))
            yield left[:count].tolist()
            left = left[count:]
