"""The table of converters.

A converter takes a `Node`, then the node's inputs (None for one that is left out), then its
attributes as keyword-only parameters with ONNX's defaults. It returns a value for each output. An
attribute that is not among its parameters gets the node refused, so none can be ignored.
"""

from __future__ import annotations

import dataclasses
import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import onnx

from kernelwire._tensors import dtypes
from kernelwire._tensors.dtypes import DType
from kernelwire.onnx_backend._refusal import RefusalError, require
from kernelwire.onnx_backend._target import Target
from kernelwire.onnx_backend._value import Value

# The converters know every change to their ops up to this opset.
LATEST_OPSET = 28
# The two names of the standard ops' domain.
DOMAINS = "", "ai.onnx"
# The doc string of a Gather or GatherElements that must fail for one.
NO_NEGATIVE_INDICES = "kernelwire: no negative indices"

Converter: TypeAlias = Callable[..., Value | Sequence[Value | None]]
_C = TypeVar("_C", bound=Converter)

# By op, then by the first opset that the converter is for.
CONVERTERS: defaultdict[str, dict[int, Converter]] = defaultdict(dict)


@dataclasses.dataclass
class Node:
    """What a converter may need beside the inputs and attributes."""

    target: Target
    proto: onnx.NodeProto
    opset: int
    inline: Callable[[onnx.GraphProto], Sequence[Value | None]]  # Converts a subgraph in place.

    @property
    def op(self) -> str:
        return self.proto.op_type

    @property
    def outputs(self) -> Sequence[str]:
        """An empty name stands for one that is left out."""
        return self.proto.output

    @property
    def wraps_indices(self) -> bool:
        return self.proto.doc_string != NO_NEGATIVE_INDICES

    def wants(self, output: int) -> bool:
        return output < len(self.outputs) and bool(self.outputs[output])


def converts(*ops: str, since: int = 1) -> Callable[[_C], _C]:
    """Enters a converter for the opsets from `since` to the next entry's."""

    def enter(converter: _C) -> _C:
        for op in ops:
            CONVERTERS[op][since] = converter
        return converter

    return enter


def look_up(node: onnx.NodeProto, opset: int) -> tuple[Converter, dict[str, Any]]:
    """The node's converter and attributes. Refuses what shows without knowing its inputs."""
    require(node.domain in DOMAINS, f"ops of domain {node.domain!r} are not supported")
    require(node.op_type in CONVERTERS, "this op is not supported")
    entries = CONVERTERS[node.op_type]
    require(opset >= min(entries), f"it is supported from opset {min(entries)}, not in {opset}")
    if opset > LATEST_OPSET:
        is_installed = opset <= onnx.defs.onnx_opset_version()
        require(
            is_installed
            and onnx.defs.get_schema(node.op_type, opset).since_version <= LATEST_OPSET,
            f"it is supported up to opset {LATEST_OPSET}, not in {opset}",
        )
    converter = entries[max(since for since in entries if since <= opset)]
    require(not any(each.ref_attr_name for each in node.attribute), "an attribute has no value")
    attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
    unknown = sorted(attributes.keys() - inspect.getfullargspec(converter).kwonlyargs)
    require(not unknown, f"attribute {', '.join(unknown)} is not supported in opset {opset}")
    _check_against_schema(node, opset)
    return converter, attributes


def check_types(op: str, opset: int, inputs: Sequence[Value | None]) -> None:
    """Refuses inputs that ONNX gives one type but that differ, and indices that are no integers."""
    formals = onnx.defs.get_schema(op, opset).inputs
    types: dict[str, DType] = {}
    for index, value in enumerate(inputs):
        if value is None:
            continue
        formal = formals[min(index, len(formals) - 1)]  # The last may be variadic.
        dtype = types.setdefault(formal.type_str, value.dtype)
        require(
            value.dtype == dtype, f"its inputs are {dtype} and {value.dtype}; expected one type"
        )
        if formal.types <= {"tensor(int32)", "tensor(int64)"}:
            require(dtypes.is_integer(dtype), f"{formal.name} is {dtype}; expected integers")


def _check_against_schema(node: onnx.NodeProto, opset: int) -> None:
    """Spares the converters missing inputs, and attributes of the wrong type or opset."""
    if any(each.HasField("g") for each in node.attribute):
        return  # Alone, a subgraph fails the check for each name that it takes from outside.
    context = onnx.checker.C.CheckerContext()
    context.ir_version = onnx.IR_VERSION
    context.opset_imports = {node.domain: opset}
    try:
        onnx.checker.check_node(node, context)
    except onnx.checker.ValidationError as error:
        raise RefusalError(str(error).splitlines()[0]) from None
