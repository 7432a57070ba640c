"""What calls run on: graphs, bound graphs and saved models. Plans of both clients wrap these."""

from __future__ import annotations

import abc
import copy
import functools
from collections.abc import Mapping
from typing import Any, TypeAlias

from kernelwire import proto
from kernelwire._cache import LruCache
from kernelwire._concurrency import order
from kernelwire._concurrency.order import Access
from kernelwire._error import Error, invalid
from kernelwire._execution import seeds
from kernelwire._execution.call import Call, Outputs, Values, Variant
from kernelwire._execution.explanation import Explanation
from kernelwire._execution.graph_io import IoTensor, Relayout, lower_maxima
from kernelwire._rpc.retry import Idempotence
from kernelwire._rpc.session import Handle, Session
from kernelwire._saving import saved_model
from kernelwire._saving.saved_model import BatchOptions, Folder
from kernelwire._tensors import dim, dtypes
from kernelwire._tensors.dtypes import Array
from kernelwire._tensors.resident import Resident

_Arguments: TypeAlias = Mapping[IoTensor, Array | Resident]
_Relayouts: TypeAlias = frozenset[Relayout]

_MAX_LAYOUTS = 32


async def compile_graph(session: Session, graph: proto.Graph) -> GraphRunner:
    graph = seeds.with_seed_scalars(graph)
    return GraphRunner(session, await _compile(session, graph=graph), graph)


async def find_model(session: Session, name: str) -> ModelRunner:
    return ModelRunner(session, await _compile(session, model=name), name)


async def _compile(session: Session, **fields: Any) -> proto.CompileResponse:
    request = proto.CompileRequest(**dtypes.to_python(fields))
    return await session.transport.call("Compile", request, Idempotence.STATELESS)


class Runner(abc.ABC):
    """Thread-safe."""

    def __init__(self, session: Session, compiled: proto.CompileResponse) -> None:
        self.session = session
        self.compiled = compiled
        self.inputs = list(map(IoTensor, compiled.inputs))
        self.outputs = list(map(IoTensor, compiled.outputs))
        self._output_uids = {io.uid for io in self.outputs}
        self.io_tensors = {key: io for io in self.inputs + self.outputs for key in (io.key, io.uid)}
        self.fixed: dict[IoTensor, Resident] = {}
        # Those whose tensors a call may write. Without the graph, that could be any.
        self.written_uids = {io.uid for io in self.io_tensors.values()}
        self._max_output_bytes = sum(io.max_bytes for io in self.outputs)

    async def run(
        self,
        values: Values,
        dim_sizes: Mapping[str, int] | None = None,
        timeout: float | None = None,
        return_timings: bool = False,
    ) -> Outputs:
        transport, lease = self.session.transport, self.session.lease
        timeout = transport.timeout if timeout is None else float(timeout)
        call = await self.prepare(values, dim_sizes, return_timings)
        idempotence = Idempotence.NONE if call.handles else Idempotence.STATELESS
        send = functools.partial(transport.call, "Execute", call.request, idempotence, timeout)

        async def attempt() -> proto.ExecuteResponse:
            await lease.collect_garbage(timeout)  # The call may need its room.
            return await (call.variant.send(call.request, send) if call.variant else send())

        try:
            await order.wait(call.accesses, timeout)
            return await call.finish(await self.session.with_room(attempt, timeout))
        except Error as error:
            await lease.raise_if_lost(error, call.lease_ids)
            raise
        finally:
            call.end()

    async def prepare(
        self, values: Values, dim_sizes: Mapping[str, int] | None, return_timings: bool
    ) -> Call:
        arguments = self._match_arguments(values)
        accesses = self.accesses_of(arguments)
        sizes = dtypes.to_python(dim_sizes) if dim_sizes else {}
        large_outputs: dict[IoTensor, Resident] = {}
        temporaries: dict[IoTensor, Resident] = {}
        if not self._surely_fits_inline(arguments):
            large_outputs = await self._allocate_large_outputs(arguments, sizes)
            temporaries = {**await self._upload_large_inputs(arguments), **large_outputs}
            arguments.update(temporaries)
        request = proto.ExecuteRequest(dim_sizes=sizes, return_timings=bool(return_timings))
        relayouts = _add_bindings(request.bindings, arguments)
        handles = [value._handle for value in arguments.values() if isinstance(value, Resident)]
        made = list(temporaries.values())
        call = Call(request, self.io_tensors, self, handles, accesses, made, large_outputs)
        await self._choose_plan(call, relayouts)
        return call

    def accesses_of(self, arguments: _Arguments) -> list[Access]:
        reads: list[str] = []
        writes: list[str] = []
        for io, value in arguments.items():
            if isinstance(value, Resident):
                (writes if io.uid in self.written_uids else reads).append(value.id)
        return [Access(frozenset(reads), frozenset(writes))] if reads or writes else []

    @abc.abstractmethod
    async def _choose_plan(self, call: Call, relayouts: _Relayouts) -> None: ...

    def _match_arguments(self, values: Values) -> dict[IoTensor, Array | Resident]:
        arguments: dict[IoTensor, Array | Resident] = {}
        for key, value in values.items():
            io = self.io_tensors.get(key)
            if io is None:
                known = [each.key for each in self.inputs + self.outputs]
                message = f"the graph has no input or output {key!r}; it has {known}"
                raise invalid(message, "TENSOR_NOT_FOUND")
            if io in arguments:
                raise invalid(f"{io.key!r} is given twice, by name and by uid")
            if not isinstance(value, Resident):
                if io.uid in self._output_uids:
                    raise invalid(f"output {key!r} can only be written to a resident tensor")
                value = dtypes.as_array(value, io.dtype)  # noqa: PLW2901
            arguments[io] = value
        return arguments

    def _surely_fits_inline(self, arguments: _Arguments) -> bool:
        input_bytes = sum(
            io.size_bytes(a.shape) for io, a in arguments.items() if not isinstance(a, Resident)
        )
        return max(input_bytes, self._max_output_bytes) <= self.session.known_inline_bytes

    async def _upload_large_inputs(self, arguments: _Arguments) -> dict[IoTensor, Resident]:
        arrays = {io: a for io, a in arguments.items() if not isinstance(a, Resident)}
        large = await self._overflow({io: io.size_bytes(a.shape) for io, a in arrays.items()})
        return {io: await io.upload(self.session, arrays[io]) for io in large}

    async def _allocate_large_outputs(
        self, arguments: _Arguments, dim_sizes: Mapping[str, int]
    ) -> dict[IoTensor, Resident]:
        inline = [io for io in self.outputs if io not in arguments and io not in self.fixed]
        if not await self._overflow({io: io.max_bytes for io in inline}):
            return {}
        equations = [
            equation
            for io, value in {**self.fixed, **arguments}.items()
            for equation in zip(io.shape, value.shape, strict=False)
        ]
        sizes = dim.solve(equations, dim_sizes)
        shapes = {io: shape for io in inline if (shape := io.shape_at(sizes))}
        large = await self._overflow({io: io.size_bytes(shape) for io, shape in shapes.items()})
        return {io: await io.allocate(self.session, shapes[io]) for io in large}

    async def _overflow(self, sizes_bytes: Mapping[IoTensor, int]) -> list[IoTensor]:
        """The largest tensors, which must leave a message for the rest to fit."""
        total_bytes = sum(sizes_bytes.values())
        room_bytes = await self.session.inline_bytes(total_bytes)
        large = []
        for io in sorted(sizes_bytes, key=sizes_bytes.__getitem__, reverse=True):
            if total_bytes <= room_bytes:
                break
            large.append(io)
            total_bytes -= sizes_bytes[io]
        return large


def _add_bindings(bindings: Any, arguments: _Arguments) -> _Relayouts:
    """Fills a request's repeated field, and says which descriptors have to change."""
    relayouts = []
    for io, value in arguments.items():
        binding = bindings.add(uid=io.uid)
        if isinstance(value, Resident):
            view, relayout = io.view(value)
            binding.resident.CopyFrom(view)
            if relayout is not None:
                relayouts.append(relayout)
        elif io.is_scalar:
            binding.scalar.CopyFrom(dtypes.to_scalar(value, io.dtype))
        else:
            io.encode(value, binding.data)
    return frozenset(relayouts)


class GraphRunner(Runner):
    def __init__(self, session: Session, compiled: proto.CompileResponse, graph: proto.Graph):
        super().__init__(session, compiled)
        self.graph = graph
        self._declared = Variant(self.graph, compiled.graph_id)
        self._siblings: LruCache[Variant] = LruCache(_MAX_LAYOUTS)
        caches = {node.cache_append.cache for node in graph.nodes if node.HasField("cache_append")}
        if caches <= self.written_uids:  # Otherwise one is a view, which could be of any input.
            self.written_uids = caches | self._output_uids

    async def explain(self, dim_sizes: Mapping[str, int]) -> Explanation:
        compiled = await _compile(self.session, graph=self.graph, dim_sizes=dim_sizes)
        return Explanation.from_proto(compiled.explanation)

    async def bind(self, values: Values) -> BoundRunner:
        arguments = self._match_arguments(values)
        fixed = {
            io: value if isinstance(value, Resident) else await io.upload(self.session, value)
            for io, value in arguments.items()
        }
        uploads = [tensor._handle for io, tensor in fixed.items() if tensor is not arguments[io]]
        return BoundRunner(self, fixed, uploads, await self.fix(fixed, frozenset()))

    async def save(self, folder: Folder, weights: Values, options: BatchOptions) -> None:
        arguments = self._match_arguments(weights)
        if outputs := [io.key for io in self.outputs if io in arguments]:
            raise invalid(f"{outputs[0]!r} is an output, so it cannot be a weight")
        views = [io.view(value) for io, value in arguments.items() if isinstance(value, Resident)]
        graph = self._variant(frozenset(relayout for _, relayout in views if relayout)).graph
        await saved_model.save(folder, graph, arguments, dtypes.to_python(options))

    async def fix(
        self, fixed: Mapping[IoTensor, Resident], others: _Relayouts
    ) -> tuple[str, Handle]:
        """Makes a bound plan on the server, for calls whose own tensors need `others`."""
        request = proto.BindRequest()
        variant = self._variant(_add_bindings(request.bindings, fixed) | others)
        try:
            return await variant.bind(self.session, request)
        except Error as error:
            lease_ids = [tensor._handle.lease_id for tensor in fixed.values()]
            await self.session.lease.raise_if_lost(error, lease_ids)
            raise

    async def _choose_plan(self, call: Call, relayouts: _Relayouts) -> None:
        call.variant = self._variant(relayouts)

    def _variant(self, relayouts: _Relayouts) -> Variant:
        if not relayouts:
            return self._declared
        found = self._siblings.find(relayouts)
        return found or self._siblings.add(relayouts, Variant(self._redeclared(relayouts)))

    def _redeclared(self, relayouts: _Relayouts) -> proto.Graph:
        graph = copy.deepcopy(self.graph)
        tensors = {tensor.uid: tensor for tensor in graph.tensors}
        limits: list[tuple[dim.Size, int]] = []
        for relayout in relayouts:
            io = self.io_tensors[relayout.uid]
            io.redeclare(tensors[relayout.uid], relayout)
            limits += zip(io.shape, relayout.shape, strict=False)
        if limits:
            lower_maxima(graph, dim.solve(limits, {}))
        return graph


class BoundRunner(Runner):
    def __init__(
        self,
        unbound: GraphRunner,
        fixed: dict[IoTensor, Resident],
        uploads: list[Handle],
        bound: tuple[str, Handle],
    ) -> None:
        super().__init__(unbound.session, unbound.compiled)
        self.fixed = {self.io_tensors[io.uid]: tensor for io, tensor in fixed.items()}
        self.id, self._handle = bound
        self.written_uids = unbound.written_uids
        self._accesses = [order.reading(self.id), *self.accesses_of(self.fixed)]
        self._unbound = unbound
        self._uploads = uploads
        self._siblings: LruCache[tuple[str, Handle]] = LruCache(_MAX_LAYOUTS)
        self._released = False

    async def release(self) -> None:
        self._released = True
        siblings = [handle for _, handle in self._siblings.values()]
        for handle in (self._handle, *siblings, *self._uploads):
            await handle.release()

    async def _choose_plan(self, call: Call, relayouts: _Relayouts) -> None:
        bound_id, handle = self.id, self._handle
        if relayouts and not self._released:
            bound_id, handle = self._siblings.find(relayouts) or self._siblings.add(
                relayouts, await self._unbound.fix(self.fixed, relayouts)
            )
        call.request.bound_plan_id = bound_id
        call.handles.append(handle)
        call.accesses += self._accesses


class ModelRunner(Runner):
    def __init__(self, session: Session, compiled: proto.CompileResponse, name: str) -> None:
        super().__init__(session, compiled)
        self.name = name

    async def explain(self, dim_sizes: Mapping[str, int]) -> Explanation:
        compiled = await _compile(self.session, model=self.name, dim_sizes=dim_sizes)
        return Explanation.from_proto(compiled.explanation)

    async def _choose_plan(self, call: Call, relayouts: _Relayouts) -> None:  # noqa: ARG002
        # The graph is the server's, which refuses a tensor of another layout and says why.
        call.request.model = self.name
