"""Compiled graphs, and calls on them."""

from __future__ import annotations

import abc
import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import grpc

from kernelwire import _dim, _dtypes, proto
from kernelwire._cache import LruCache
from kernelwire._dtypes import Array
from kernelwire._error import Error, invalid
from kernelwire._explanation import Explanation
from kernelwire._port import Port, Relayout, lower_maxima
from kernelwire._resident import ResidentTensor
from kernelwire._session import Handle, Session

# By tensor name or uid: arrays, resident tensors, and numbers for run-time scalars.
Values: TypeAlias = Mapping[Any, Any]
_Tied: TypeAlias = dict[Port, Array | ResidentTensor]
_Relayouts: TypeAlias = frozenset[Relayout]

_MAX_LAYOUTS = 32


class Outputs(dict[Any, Array]):
    """The outputs that did not go to resident tensors, by name, or by uid if they have none."""

    cache_hit = False  # Whether the call found its plan compiled.


@dataclasses.dataclass(eq=False)
class Variant:
    """A graph, with the layouts that some call's resident tensors have."""

    graph: proto.Graph
    id: str = ""  # Empty until the server has told it.

    def send(self, call: Callable[..., Any]) -> Any:
        """Makes a call with `graph_id=`, or with `graph=` if the server does not know the id."""
        if self.id:
            try:
                return call(graph_id=self.id)
            except Error as error:
                if error.code != grpc.StatusCode.NOT_FOUND:
                    raise
        return call(graph=self.graph)


@dataclasses.dataclass
class Call:
    """One execution, from its request to its outputs."""

    request: proto.ExecuteRequest
    ports: Mapping[Any, Port]
    # What must outlive the call, and the part of it that was made for the call alone.
    keep_alive: list[object]
    temporaries: list[ResidentTensor]
    large_outputs: dict[Port, ResidentTensor]
    variant: Variant | None = None  # None if the request names a bound plan.

    def aimed(self, graph_id: str = "", graph: proto.Graph | None = None) -> proto.ExecuteRequest:
        if graph is None:
            self.request.graph_id = graph_id
        else:
            self.request.graph.CopyFrom(graph)
        return self.request

    def finish(self, reply: proto.ExecuteResponse) -> Outputs:
        if self.variant is not None and reply.graph_id:
            self.variant.id = reply.graph_id
        outputs = Outputs()
        outputs.cache_hit = reply.cache_hit
        for output in reply.outputs:
            port = self.ports[output.uid]
            outputs[port.key] = port.decode(output.data)
        for port, tensor in self.large_outputs.items():
            outputs[port.key] = tensor.numpy()
        for tensor in self.temporaries:
            tensor.release()
        return outputs


class Runnable(abc.ABC):
    """What plans and bound plans have in common. Thread-safe."""

    def __init__(self, session: Session, ports: Mapping[Any, Port], outputs: list[Port]) -> None:
        self._session = session
        self._ports = ports
        self._output_ports = outputs
        self._fixed: _Tied = {}

    def __call__(self, values: Values | None = None, /, **named: Any) -> Outputs:
        """Runs once. An output that is given a resident tensor is written to it."""
        return self.run(_merged(values, named))

    def run(
        self,
        values: Values,
        *,
        dim_sizes: Mapping[str, int] | None = None,
        timeout: float | None = None,
    ) -> Outputs:
        """Like a call, with the sizes that no tensor settles and a deadline in seconds."""
        call = self._prepare(values, dim_sizes or {})
        deadline = {} if timeout is None else {"timeout": timeout}
        execute = self._session.rpc.Execute
        if call.variant is None:
            return call.finish(execute(call.request, **deadline))
        return call.finish(
            call.variant.send(lambda **plan: execute(call.aimed(**plan), **deadline))
        )

    @abc.abstractmethod
    def _choose_plan(self, call: Call, relayouts: _Relayouts) -> None: ...

    def _prepare(self, values: Values, dim_sizes: Mapping[str, int]) -> Call:
        tied = self._tie(values)
        large_outputs = self._allocate_large_outputs(tied, dim_sizes)
        temporaries = {**self._upload_large_inputs(tied), **large_outputs}
        bindings, relayouts = make_bindings({**tied, **temporaries})
        request = proto.ExecuteRequest(bindings=bindings, dim_sizes=dim_sizes)
        call = Call(request, self._ports, [self, tied], list(temporaries.values()), large_outputs)
        self._choose_plan(call, relayouts)
        return call

    def _tie(self, values: Values) -> _Tied:
        tied: _Tied = {}
        for key, value in values.items():
            port = self._ports.get(key)
            if port is None:
                known = list(dict.fromkeys(each.key for each in self._ports.values()))
                message = f"the graph has no input or output {key!r}; it has {known}"
                raise invalid(message, "TENSOR_NOT_FOUND")
            if port in tied:
                raise invalid(f"{port.key!r} is given twice, by name and by uid")
            if not isinstance(value, ResidentTensor):
                if port in self._output_ports:
                    raise invalid(f"output {key!r} can only be written to a resident tensor")
                value = _dtypes.as_array(value, port.dtype)  # noqa: PLW2901
            tied[port] = value
        return tied

    def _upload_large_inputs(self, tied: _Tied) -> dict[Port, ResidentTensor]:
        arrays = {port: a for port, a in tied.items() if not isinstance(a, ResidentTensor)}
        large = self._overflow({port: port.size_bytes(a.shape) for port, a in arrays.items()})
        return {port: port.upload(self._session, arrays[port]) for port in large}

    def _allocate_large_outputs(
        self, tied: _Tied, dim_sizes: Mapping[str, int]
    ) -> dict[Port, ResidentTensor]:
        inline = [p for p in self._output_ports if p not in tied and p not in self._fixed]
        if self._session.fits_inline(sum(port.max_bytes for port in inline)):
            return {}
        equations = [
            equation
            for port, value in {**self._fixed, **tied}.items()
            for equation in zip(port.shape, value.shape, strict=False)
        ]
        sizes = _dim.solve(equations, dim_sizes)
        shapes = {port: shape for port in inline if (shape := port.shape_at(sizes))}
        large = self._overflow({port: port.size_bytes(shape) for port, shape in shapes.items()})
        return {port: port.allocate(self._session, shapes[port]) for port in large}

    def _overflow(self, sizes_bytes: Mapping[Port, int]) -> list[Port]:
        """The largest tensors, which must leave a message for the rest to fit."""
        ports = sorted(sizes_bytes, key=sizes_bytes.__getitem__)
        total_bytes = sum(sizes_bytes.values())
        large = []
        while not self._session.fits_inline(total_bytes):
            large.append(ports.pop())
            total_bytes -= sizes_bytes[large[-1]]
        return large


def _merged(values: Values | None, named: Values) -> Values:
    if values is not None and not isinstance(values, Mapping):
        raise TypeError("a plan takes its tensors by name: plan(x=x), or plan({'x': x})")
    return {**(values or {}), **named}


def make_bindings(tied: _Tied) -> tuple[list[proto.Binding], _Relayouts]:
    bindings, relayouts = [], set()
    for port, value in tied.items():
        if isinstance(value, ResidentTensor):
            view, relayout = port.view(value)
            source = {"resident": view}
            if relayout is not None:
                relayouts.add(relayout)
        elif port.is_scalar:
            source = {"scalar": _dtypes.to_scalar(value, port.dtype)}
        else:
            source = {"data": port.encode(value)}
        bindings.append(proto.Binding(uid=port.descriptor.uid, **source))
    return bindings, frozenset(relayouts)


class Plan(Runnable):
    """A compiled graph. It stays usable when the server evicts it or restarts."""

    def __init__(self, session: Session, graph: proto.Graph) -> None:
        reply = session.rpc.Compile(proto.CompileRequest(graph=graph))
        self.id: str = reply.graph_id
        self.cache_hit: bool = reply.cache_hit  # Whether the server had compiled it before.
        inputs, outputs = list(map(Port, reply.inputs)), list(map(Port, reply.outputs))
        # The descriptors, with types and dims resolved.
        self.inputs: dict[Any, proto.Tensor] = {port.key: port.descriptor for port in inputs}
        self.outputs: dict[Any, proto.Tensor] = {port.key: port.descriptor for port in outputs}
        ports = {key: p for p in inputs + outputs for key in (p.key, p.descriptor.uid)}
        super().__init__(session, ports, outputs)
        self._declared = Variant(copy.deepcopy(graph), self.id)
        self._siblings: LruCache[Variant] = LruCache(_MAX_LAYOUTS)

    def explain(self, **dim_sizes: int) -> Explanation:
        """What runs at these sizes of named dimensions. The others are at their maxima."""
        request = proto.CompileRequest(graph=self._declared.graph, dim_sizes=dim_sizes)
        return Explanation.from_proto(self._session.rpc.Compile(request).explanation)

    def bind(self, values: Values | None = None, /, **named: Any) -> BoundPlan:
        """Fixes tensors, so that calls send only the others. Arrays are uploaded."""
        return BoundPlan(self, _merged(values, named))

    def _choose_plan(self, call: Call, relayouts: _Relayouts) -> None:
        call.variant = self._variant(relayouts)

    def _variant(self, relayouts: _Relayouts) -> Variant:
        def make_sibling() -> Variant:
            graph = copy.deepcopy(self._declared.graph)
            tensors = {tensor.uid: tensor for tensor in graph.tensors}
            limits: list[tuple[_dim.Size, int]] = []
            for relayout in relayouts:
                port = self._ports[relayout.uid]
                port.redeclare(tensors[relayout.uid], relayout)
                limits += zip(port.shape, relayout.shape, strict=False)
            if limits:
                lower_maxima(graph, _dim.solve(limits, {}))
            return Variant(graph)

        return self._siblings.get(relayouts, make_sibling) if relayouts else self._declared


class BoundPlan(Runnable):
    """A plan with resident tensors fixed to it. Releasing one of them invalidates it."""

    def __init__(self, plan: Plan, values: Values) -> None:
        super().__init__(plan._session, plan._ports, plan._output_ports)
        self.plan = plan
        tied = self._tie(values)
        self._uploads = {
            port: port.upload(self._session, value)
            for port, value in tied.items()
            if not isinstance(value, ResidentTensor)
        }
        self._fixed = {**tied, **self._uploads}
        self._bindings, self._relayouts = make_bindings(self._fixed)
        self.id, self._handle = self._bind(frozenset())
        self._siblings: LruCache[tuple[str, Handle]] = LruCache(_MAX_LAYOUTS)
        self._released = False

    def release(self) -> None:
        """Frees the bound plan, and the arrays that `bind` uploaded."""
        self._released = True
        for handle in (self._handle, *(handle for _, handle in self._siblings.values())):
            handle.release()
        for tensor in self._uploads.values():
            tensor.release()

    def __enter__(self) -> BoundPlan:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def _choose_plan(self, call: Call, relayouts: _Relayouts) -> None:
        call.request.bound_plan_id = self.id
        if relayouts and not self._released:
            sibling = self._siblings.get(relayouts, lambda: self._bind(relayouts))
            call.request.bound_plan_id = sibling[0]
            call.keep_alive.append(sibling)

    def _bind(self, relayouts: _Relayouts) -> tuple[str, Handle]:
        variant = self.plan._variant(self._relayouts | relayouts)

        def bind(lease_id: str) -> proto.BindResponse:
            return variant.send(
                lambda **plan: self._session.rpc.Bind(
                    proto.BindRequest(lease_id=lease_id, bindings=self._bindings, **plan)
                )
            )

        bound_id = self._session.lease.create(bind).bound_plan_id
        return bound_id, Handle(self._session, proto.ReleaseRequest(bound_plan_ids=[bound_id]))
