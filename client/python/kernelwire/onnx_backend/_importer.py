"""Walks a model's nodes and converts each into a part of one graph."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import grpc
import onnx
import onnx.inliner

from kernelwire._dim import Shape, Size
from kernelwire._dtypes import Array
from kernelwire._error import Error, Fault
from kernelwire.onnx_backend import _ops, _table  # noqa: F401 (_ops fills the table)
from kernelwire.onnx_backend._inputs import SymbolicDims, fed_inputs
from kernelwire.onnx_backend._refusal import RefusalError, dtype_of, require, supported
from kernelwire.onnx_backend._sizes import UnequalSizesError
from kernelwire.onnx_backend._target import Target
from kernelwire.onnx_backend._value import Value


def import_model(
    model: onnx.ModelProto,
    max_dims: Mapping[str, int],
    allow_tf32: bool,
    samples: Mapping[str, Array],
) -> Importer:
    """Converts the whole model, or raises one error that lists all that stands in the way."""
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    opset = max((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), default=1)
    dims = SymbolicDims(fed_inputs(model.graph), max_dims)
    # A model names its dimensions without saying how they relate, as in total = past + new. Each
    # relation that a node reveals removes a name, and the conversion starts over.
    while True:
        importer = Importer(Target(allow_tf32), opset)
        importer.convert(model.graph, dims, samples)
        if not any(dims.tie(*sizes) for sizes in importer.unequal_sizes):
            break
    if importer.faults:
        lines = "".join(f"\n  {fault.message}" for fault in importer.faults)
        message = f"the ONNX model cannot be converted:{lines}"
        raise Error(grpc.StatusCode.UNIMPLEMENTED, message, importer.faults)
    return importer


class Importer:
    def __init__(self, target: Target, opset: int) -> None:
        self.target = target
        self.inputs: dict[str, Value] = {}
        self.outputs: list[tuple[str, Value]] = []
        self.faults: list[Fault] = []
        self.unequal_sizes: list[tuple[Size, Size]] = []
        self._opset = opset
        # By name. None for one that a refused node would have given.
        self._values: dict[str, Value | None] = {}

    def convert(
        self, graph: onnx.GraphProto, dims: SymbolicDims, samples: Mapping[str, Array]
    ) -> None:
        for each in fed_inputs(graph):
            self._values[each.name] = None
            with self._blaming("graph.input", f'input "{each.name}"'):
                self._add_input(each, dims.shape_of(each), samples.get(each.name))
        self._convert_nodes(graph, "graph")
        for each in graph.output:
            with self._blaming("graph.output", f'output "{each.name}"'):
                if value := self._value(each.name):
                    self._add_output(each.name, value)

    def _add_input(self, info: onnx.ValueInfoProto, shape: Shape, sample: Array | None) -> None:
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
        for index, node in _live_nodes(graph):
            field = f"{path}.node[{index}]"
            label = node.name or next(filter(None, node.output))
            self._values.update(dict.fromkeys(node.output))
            with self._blaming(field, f'{field} "{label}" ({node.op_type})'):
                results = self._convert_node(node, field, label)
                self._values.update(zip(node.output, results, strict=False))

    def _convert_node(self, node: onnx.NodeProto, field: str, label: str) -> Sequence[Value | None]:
        converter, attributes = _table.look_up(node, self._opset)
        inputs = {name: self._value(name) for name in node.input if name}
        if None in inputs.values():
            return []
        nodes = self.target.graph.proto.nodes
        first_added = len(nodes)
        context = _table.Node(
            self.target, node.op_type, self._opset, node.output, lambda g: self._inline(g, field)
        )
        result = converter(context, *map(inputs.get, node.input), **attributes)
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
        return self._values[name]

    @contextmanager
    def _blaming(self, field: str, subject: str) -> Iterator[None]:
        try:
            yield
        except (RefusalError, Error) as error:
            if isinstance(error, UnequalSizesError):
                self.unequal_sizes.append(error.sizes)
            reason = error.message if isinstance(error, Error) else error
            self.faults.append(Fault("ONNX_UNSUPPORTED", field, f"{subject}: {reason}"))


def _live_nodes(graph: onnx.GraphProto) -> list[tuple[int, onnx.NodeProto]]:
    """The nodes that the outputs depend on, with their indices."""
    needed = {each.name for each in graph.output}
    live = []
    for index, node in reversed(list(enumerate(graph.node))):
        if not needed.isdisjoint(filter(None, node.output)):
            needed.update(_names_read(node))
            live.append((index, node))
    return live[::-1]


def _names_read(node: onnx.NodeProto) -> Iterator[str]:
    yield from node.input
    for attribute in node.attribute:
        yield from (each.name for each in attribute.g.output)
        for inner in attribute.g.node:
            yield from _names_read(inner)
