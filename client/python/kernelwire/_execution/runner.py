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
from kernelwire._execution.call import Call, Outputs, Variant
from kernelwire._execution.explanation import Explanation
from kernelwire._execution.graph_io import Port, Relayout, lower_maxima
from kernelwire._rpc.retry import Idempotence
from kernelwire._rpc.session import Handle, Session
from kernelwire._saving import saved_model
from kernelwire._saving.saved_model import BatchOptions, Folder
from kernelwire._tensors import dim, dtypes
from kernelwire._tensors.dtypes import Array
from kernelwire._tensors.resident import Resident

# By tensor name or uid: arrays, resident tensors, and numbers for run-time scalars.
Values: TypeAlias = Mapping[Any, Any]
_Tied: TypeAlias = Mapping[Port, Array | Resident]
_Relayouts: TypeAlias = frozenset[Relayout]

_MAX_LAYOUTS = 32


def merged(values: Values | None, named: Values) -> Values:
    if values is None:
        return named
    if not isinstance(values, Mapping):
        raise TypeError("a plan takes its tensors by name: plan(x=x), or plan({'x': x})")
    return {**values, **named}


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
        inputs = list(map(Port, compiled.inputs))
        self._seeds = [port for port in inputs if seeds.is_seed_scalar(port.descriptor)]
        self.inputs = [p for p in inputs if not seeds.is_seed_scalar(p.descriptor)]
        self.outputs = list(map(Port, compiled.outputs))
        self._output_uids = {port.uid for port in self.outputs}
        self.ports = {key: p for p in self.inputs + self.outputs for key in (p.key, p.uid)}
        self.fixed: dict[Port, Resident] = {}
        # Those whose tensors a call may write. Without the graph, that could be any.
        self.written_uids = {port.uid for port in self.ports.values()}
        self._max_output_bytes = sum(port.max_bytes for port in self.outputs)

    async def run(
        self,
        values: Values,
        dim_sizes: Mapping[str, int] | None = None,
        timeout: float | None = None,
        return_timings: bool = False,
    ) -> Outputs:
        transport, lease = self.session.transport, self.session.lease
        timeout = transport.timeout if timeout is None else float(timeout)
        await lease.collect_garbage(timeout)  # The call may need its room.
        call = await self.prepare(values, dim_sizes, return_timings)
        idempotence = Idempotence.NONE if call.handles else Idempotence.STATELESS
        send = functools.partial(transport.call, "Execute", call.request, idempotence, timeout)
        try:
            await order.wait(call.accesses, timeout)
            reply = await (call.variant.send(call.request, send) if call.variant else send())
            return await call.finish(reply)
        except Error as error:
            await lease.raise_if_lost(error, call.lease_ids)
            raise
        finally:
            call.end()

    async def prepare(
        self, values: Values, dim_sizes: Mapping[str, int] | None, return_timings: bool
    ) -> Call:
        tied = self._tie(values)
        accesses = self.accesses_of(tied)
        sizes = dtypes.to_python(dim_sizes) if dim_sizes else {}
        large_outputs: dict[Port, Resident] = {}
        temporaries: dict[Port, Resident] = {}
        if not self._surely_fits_inline(tied):
            large_outputs = await self._allocate_large_outputs(tied, sizes)
            temporaries = {**await self._upload_large_inputs(tied), **large_outputs}
            tied.update(temporaries)
        request = proto.ExecuteRequest(dim_sizes=sizes, return_timings=bool(return_timings))
        relayouts = _add_bindings(request.bindings, tied)
        for port in self._seeds:
            request.bindings.add(uid=port.uid).scalar.int64 = seeds.fresh_seed()
        handles = [value._handle for value in tied.values() if isinstance(value, Resident)]
        call = Call(
            request, self.ports, self, handles, accesses, list(temporaries.values()), large_outputs
        )
        await self._choose_plan(call, relayouts)
        return call

    def accesses_of(self, tied: _Tied) -> list[Access]:
        reads: list[str] = []
        writes: list[str] = []
        for port, value in tied.items():
            if isinstance(value, Resident):
                (writes if port.uid in self.written_uids else reads).append(value.id)
        return [Access(frozenset(reads), frozenset(writes))] if reads or writes else []

    @abc.abstractmethod
    async def _choose_plan(self, call: Call, relayouts: _Relayouts) -> None: ...

    def _tie(self, values: Values) -> dict[Port, Array | Resident]:
        tied: dict[Port, Array | Resident] = {}
        for key, value in values.items():
            port = self.ports.get(key)
            if port is None:
                known = [each.key for each in self.inputs + self.outputs]
                message = f"the graph has no input or output {key!r}; it has {known}"
                raise invalid(message, "TENSOR_NOT_FOUND")
            if port in tied:
                raise invalid(f"{port.key!r} is given twice, by name and by uid")
            if not isinstance(value, Resident):
                if port.uid in self._output_uids:
                    raise invalid(f"output {key!r} can only be written to a resident tensor")
                value = dtypes.as_array(value, port.dtype)  # noqa: PLW2901
            tied[port] = value
        return tied

    def _surely_fits_inline(self, tied: _Tied) -> bool:
        input_bytes = sum(
            p.size_bytes(a.shape) for p, a in tied.items() if not isinstance(a, Resident)
        )
        return max(input_bytes, self._max_output_bytes) <= self.session.known_inline_bytes

    async def _upload_large_inputs(self, tied: _Tied) -> dict[Port, Resident]:
        arrays = {port: a for port, a in tied.items() if not isinstance(a, Resident)}
        large = await self._overflow({p: p.size_bytes(a.shape) for p, a in arrays.items()})
        return {port: await port.upload(self.session, arrays[port]) for port in large}

    async def _allocate_large_outputs(
        self, tied: _Tied, dim_sizes: Mapping[str, int]
    ) -> dict[Port, Resident]:
        inline = [port for port in self.outputs if port not in tied and port not in self.fixed]
        if not await self._overflow({port: port.max_bytes for port in inline}):
            return {}
        equations = [
            equation
            for port, value in {**self.fixed, **tied}.items()
            for equation in zip(port.shape, value.shape, strict=False)
        ]
        sizes = dim.solve(equations, dim_sizes)
        shapes = {port: shape for port in inline if (shape := port.shape_at(sizes))}
        large = await self._overflow({p: p.size_bytes(shape) for p, shape in shapes.items()})
        return {port: await port.allocate(self.session, shapes[port]) for port in large}

    async def _overflow(self, sizes_bytes: Mapping[Port, int]) -> list[Port]:
        """The largest tensors, which must leave a message for the rest to fit."""
        total_bytes = sum(sizes_bytes.values())
        room_bytes = await self.session.inline_bytes(total_bytes)
        large = []
        for port in sorted(sizes_bytes, key=sizes_bytes.__getitem__, reverse=True):
            if total_bytes <= room_bytes:
                break
            large.append(port)
            total_bytes -= sizes_bytes[port]
        return large


def _add_bindings(bindings: Any, tied: _Tied) -> _Relayouts:
    """Fills a request's repeated field, and says which descriptors have to change."""
    relayouts = []
    for port, value in tied.items():
        binding = bindings.add(uid=port.uid)
        if isinstance(value, Resident):
            view, relayout = port.view(value)
            binding.resident.CopyFrom(view)
            if relayout is not None:
                relayouts.append(relayout)
        elif port.is_scalar:
            binding.scalar.CopyFrom(dtypes.to_scalar(value, port.dtype))
        else:
            port.encode(value, binding.data)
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
        tied = self._tie(values)
        fixed = {
            port: value if isinstance(value, Resident) else await port.upload(self.session, value)
            for port, value in tied.items()
        }
        uploads = [tensor._handle for port, tensor in fixed.items() if tensor is not tied[port]]
        return BoundRunner(self, fixed, uploads, await self.fix(fixed, frozenset()))

    async def save(self, folder: Folder, weights: Values, options: BatchOptions) -> None:
        tied = self._tie(weights)
        if outputs := [port.key for port in self.outputs if port in tied]:
            raise invalid(f"{outputs[0]!r} is an output, so it cannot be a weight")
        views = [port.view(value) for port, value in tied.items() if isinstance(value, Resident)]
        graph = self._variant(frozenset(relayout for _, relayout in views if relayout)).graph
        await saved_model.save(folder, graph, tied, dtypes.to_python(options))

    async def fix(self, fixed: Mapping[Port, Resident], others: _Relayouts) -> tuple[str, Handle]:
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
        return self._siblings.get(relayouts, lambda: Variant(self._redeclared(relayouts)))

    def _redeclared(self, relayouts: _Relayouts) -> proto.Graph:
        graph = copy.deepcopy(self.graph)
        tensors = {tensor.uid: tensor for tensor in graph.tensors}
        limits: list[tuple[dim.Size, int]] = []
        for relayout in relayouts:
            port = self.ports[relayout.uid]
            port.redeclare(tensors[relayout.uid], relayout)
            limits += zip(port.shape, relayout.shape, strict=False)
        if limits:
            lower_maxima(graph, dim.solve(limits, {}))
        return graph


class BoundRunner(Runner):
    def __init__(
        self,
        unbound: GraphRunner,
        fixed: dict[Port, Resident],
        uploads: list[Handle],
        bound: tuple[str, Handle],
    ) -> None:
        super().__init__(unbound.session, unbound.compiled)
        self.fixed = {self.ports[port.uid]: tensor for port, tensor in fixed.items()}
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
