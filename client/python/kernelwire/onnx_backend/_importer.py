"""Walks a model's nodes and converts each into a part of one graph."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import grpc
import onnx

from kernelwire._error import Error, Fault, invalid
from kernelwire._tensors.dim import Shape
from kernelwire.onnx_backend import _ops, _table  # noqa: F401 (_ops fills the table)
from kernelwire.onnx_backend._inputs import SymbolicDims, fed_inputs
from kernelwire.onnx_backend._projections import JoinedProjections
from kernelwire.onnx_backend._refusal import RefusalError, dtype_of, require, supported
from kernelwire.onnx_backend._sizes import UnequalSizesError
from kernelwire.onnx_backend._source import Source
from kernelwire.onnx_backend._target import Target
from kernelwire.onnx_backend._value import Value


def import_model(
    source: Source,
    max_dims: Mapping[str, int],
    allow_tf32: bool,
    samples: Mapping[str, Any],
) -> Importer:
    """Converts the whole model, or raises one error that lists all that stands in the way."""
    model, rounds_sizes = source.proto, False
    opset = _opset_of(model)
    dims = SymbolicDims(fed_inputs(model.graph), max_dims)
    # A model names its dimensions without saying how they relate, as in total = past + new. Each
    # relation that a node reveals removes a name. That pass goes on only to find more relations,
    # and the conversion then starts over.
    while True:
        importer = Importer(Target(allow_tf32, rounds_sizes), opset, dims)
        importer.convert(source, samples)
        if importer.has_tied_dims:
            continue
        if not (importer.faults and importer.target.has_rounded_data):
            break
        # A node may have needed `length / 2` as a size. That limits the calls and rules out
        # saving, so it is only the second choice.
        rounds_sizes = True
    if importer.faults:
        lines = "".join(f"\n  {fault.message}" for fault in importer.faults)
        message = f"the ONNX model cannot be converted:{lines}"
        raise Error(grpc.StatusCode.UNIMPLEMENTED, message, importer.faults)
    return importer


def _opset_of(model: onnx.ModelProto) -> int:
    versions = [each.version for each in model.opset_import if each.domain in _table.DOMAINS]
    # A file lists its opsets after its graph, so one that was cut there still parses.
    if not versions and model.ir_version >= 3:
        raise invalid("the ONNX model imports no opset of ai.onnx; it may be truncated")
    return max(versions, default=1)


class Importer:
    def __init__(self, target: Target, opset: int, dims: SymbolicDims) -> None:
        self.target = target
        self.inputs: dict[str, Value] = {}
        self.outputs: list[tuple[str, Value]] = []
        self.faults: list[Fault] = []
        # Once true, the graph uses names that are gone, and must be thrown away.
        self.has_tied_dims = False
        self._dims = dims
        self._opset = opset
        # By name. None for one that a refused node would have given.
        self._values: dict[str, Value | None] = {}

    def convert(self, source: Source, samples: Mapping[str, Any]) -> None:
        graph = source.proto.graph
        self._values.update({n: Value.known(self.target, a) for n, a in source.weights.items()})
        for each in fed_inputs(graph):
            self._values[each.name] = None
            with self._blaming("graph.input", f'input "{each.name}"'):
                self._add_input(each, self._dims.shape_of(each), samples.get(each.name))
        self._convert_nodes(graph, "graph")
        names = source.output_names or [each.name for each in graph.output]
        for name, each in zip(names, graph.output, strict=True):
            with self._blaming("graph.output", f'output "{each.name}"'):
                if value := self._value(each.name):
                    self._add_output(name, value)

    def _add_input(self, info: onnx.ValueInfoProto, shape: Shape, sample: Any) -> None:
        dtype = supported(dtype_of(info.type.tensor_type.elem_type))
        if 0 in shape:
            value = Value.empty(self.target, shape, dtype)
        else:
            tensor = self.target.graph.input(info.name, shape, dtype)
            value = Value.computed(self.target, tensor, shape)
        value.sample = sample
        self._values[info.name] = self.inputs[info.name] = value

    def _add_output(self, name: str, value: Value) -> None:
        if value.data is None:
            # Results go by uid, as an output may have the name of an input.
            value = value.like(self.target.graph.output("", value.tensor, value.dtype))
        self.outputs.append((name, value))

    def _convert_nodes(self, graph: onnx.GraphProto, path: str) -> None:
        for weight in graph.initializer:
            self._values[weight.name] = None
            with self._blaming(f"{path}.initializer", f'initializer "{weight.name}"'):
                self._values[weight.name] = Value.from_proto(self.target, weight)
        live = _live_nodes(graph)
        reads = Counter(name for node in live.values() for name in _names_read(node))
        reads.update(each.name for each in graph.output)
        joined = JoinedProjections(list(live.values()), reads, self._values)
        for index, node in live.items():
            field = f"{path}.node[{index}]"
            label = node.name or next(filter(None, node.output))
            self._values.update(dict.fromkeys(node.output))
            with self._blaming(field, f'{field} "{label}" ({node.op_type})'):
                results = self._convert_tying_dims(node, field, label, joined)
                self._values.update(zip(node.output, results, strict=False))

    def _convert_tying_dims(
        self, node: onnx.NodeProto, field: str, label: str, joined: JoinedProjections
    ) -> Sequence[Value | None]:
        while True:
            try:
                return self._convert_node(node, field, label, joined)
            except UnequalSizesError as error:  # noqa: PERF203 (Each try follows a tie.)
                if not self._dims.tie(*error.sizes):
                    raise
                self.has_tied_dims = True

    def _convert_node(
        self, node: onnx.NodeProto, field: str, label: str, joined: JoinedProjections
    ) -> Sequence[Value | None]:
        converter, attributes = _table.look_up(node, self._opset)
        inputs = {name: self._value(name) for name in node.input if name}
        if None in inputs.values():
            return []
        operands = [inputs.get(name) for name in node.input]
        _table.check_types(node.op_type, self._opset, operands)
        nodes = self.target.graph.proto.nodes
        first_added = len(nodes)
        context = _table.Node(self.target, node, self._opset, lambda g: self._inline(g, field))
        result = joined.result(node, operands) or converter(context, *operands, **attributes)
        results = [result] if isinstance(result, Value) else result
        require(not any(node.output[len(results) :]), f"it gives only {len(results)} outputs")
        for added in nodes[first_added:]:
            added.name = added.name or label
        return results

    def _inline(self, graph: onnx.GraphProto, field: str) -> list[Value | None]:
        self._convert_nodes(graph, field)
        return [self._value(each.name) for each in graph.output]

    def _value(self, name: str) -> Value | None:
        require(name in self._values, f'no earlier node, input or dense initializer gives "{name}"')
        value = self._values[name]
        return value.stand_in(self._dims.resolve) if value and self.has_tied_dims else value

    @contextmanager
    def _blaming(self, field: str, subject: str) -> Iterator[None]:
        try:
            yield
        except (RefusalError, Error) as error:
            reason = error.message if isinstance(error, Error) else error
            self.faults.append(Fault("ONNX_UNSUPPORTED", field, f"{subject}: {reason}"))


def _live_nodes(graph: onnx.GraphProto) -> dict[int, onnx.NodeProto]:
    """The nodes that the outputs depend on, by their indices."""
    needed = {each.name for each in graph.output}
    live = []
    for index, node in reversed(list(enumerate(graph.node))):
        if not needed.isdisjoint(filter(None, node.output)):
            needed.update(_names_read(node))
            live.append((index, node))
    return dict(reversed(live))


def _names_read(node: onnx.NodeProto) -> Iterator[str]:
    yield from node.input
    for attribute in node.attribute:
        yield from (each.name for each in attribute.g.output)
        for inner in attribute.g.node:
            yield from _names_read(inner)
