"""One execution, from its values to its outputs."""

from __future__ import annotations

import dataclasses
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeAlias

from kernelwire import proto
from kernelwire._concurrency.order import Access
from kernelwire._concurrency.task import Abandoned
from kernelwire._error import Error
from kernelwire._execution.graph_io import IoTensor
from kernelwire._rpc.session import Handle, Session
from kernelwire._tensors import resident
from kernelwire._tensors.dtypes import Array
from kernelwire._tensors.resident import Resident

# By tensor name or uid: arrays, resident tensors, and numbers for run-time scalars.
Values: TypeAlias = Mapping[Any, Any]


def merged(values: Values | None, named: Values) -> Values:
    if values is None:
        return named
    if not isinstance(values, Mapping):
        raise TypeError("a plan takes its tensors by name: plan(x=x), or plan({'x': x})")
    return {**values, **named}


class Outputs(dict[Any, Array]):
    """The outputs that did not go to resident tensors, by name, or by uid if they have none."""

    cache_hit = False  # Whether the call found its plan compiled.
    timings: proto.Timings | None = None  # Where the server spent the time, if the call asked.


@dataclasses.dataclass(eq=False)
class Variant:
    """A graph, with the layouts that some call's resident tensors have."""

    graph: proto.Graph
    id: str = ""  # Empty until the server has told it.
    # For streams, a bound plan that fixes no tensor: unlike the id, the server never forgets it.
    pinned: tuple[str, Handle] | None = None

    async def send(self, request: Any, call: Callable[[], Awaitable[Any]]) -> Any:
        """Makes a call with the graph's id, or with the graph if the server does not know that."""
        if self.id:
            request.graph_id = self.id
            try:
                return await call()
            except Error as error:
                if error.reason != "GRAPH_NOT_FOUND":
                    raise
        request.graph.CopyFrom(self.graph)
        return await call()

    async def bind(self, session: Session, request: proto.BindRequest) -> tuple[str, Handle]:
        """Makes a bound plan with the request's bindings, and gives its id and its owner."""

        async def make(lease_id: str, abandoned: Abandoned) -> tuple[str, Handle]:
            request.lease_id = lease_id
            call = session.transport.call_to_the_end
            reply = await self.send(request, lambda: call("Bind", lambda: request, abandoned))
            release = proto.ReleaseRequest(bound_plan_ids=[reply.bound_plan_id])
            return reply.bound_plan_id, Handle(session, lease_id, release)

        return await session.lease.create(make)


@dataclasses.dataclass
class Call:
    request: proto.ExecuteRequest
    io_tensors: Mapping[Any, IoTensor]
    # These must outlive the call: what it runs on, and all on the server that the request names.
    runner: object
    handles: list[Handle]
    accesses: list[Access]  # To what is not temporary.
    # What was made for this call alone.
    temporaries: list[Resident]
    large_outputs: dict[IoTensor, Resident]
    variant: Variant | None = None  # None if the request names a bound plan or a model.

    @property
    def lease_ids(self) -> list[str]:
        return [handle.lease_id for handle in self.handles]

    async def finish(self, reply: proto.ExecuteResponse) -> Outputs:
        if self.variant is not None and reply.graph_id:
            self.variant.id = reply.graph_id
        outputs = Outputs()
        outputs.cache_hit = reply.cache_hit
        if reply.HasField("timings"):
            outputs.timings = reply.timings
        for output in reply.outputs:
            io = self.io_tensors[output.uid]
            outputs[io.key] = io.decode(output.data)
        for io, tensor in self.large_outputs.items():
            outputs[io.key] = await resident.download(tensor)
        for tensor in self.temporaries:
            await tensor._handle.release()
        return outputs

    def end(self) -> None:
        """Lets go of all that is on the server, which a traceback would otherwise keep there."""
        for tensor in self.temporaries:
            tensor._handle.release_later()
        self.runner, self.handles = None, []
