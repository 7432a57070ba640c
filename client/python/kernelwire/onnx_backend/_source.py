"""Reads a model from a file, from bytes or from PyTorch's exporter."""

from __future__ import annotations

import ast
import os
import re
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import onnx
import onnx.inliner
import onnx.parser
from google.protobuf import json_format, text_format
from google.protobuf.message import DecodeError, Message

from kernelwire._error import invalid
from kernelwire._tensors.dtypes import Array
from kernelwire.onnx_backend._table import NO_NEGATIVE_INDICES

if TYPE_CHECKING:
    from torch.onnx import ONNXProgram

Model: TypeAlias = "onnx.ModelProto | ONNXProgram | Source | str | os.PathLike[str] | bytes"

# onnx picks a file's format by its extension, and each of its readers has its own error.
_READ_ERRORS = (
    OSError,
    RuntimeError,
    ValueError,
    DecodeError,
    json_format.ParseError,
    text_format.ParseError,
    onnx.checker.ValidationError,
    onnx.parser.ParseError,
)
# These fail for a negative index, such as a label of -100, which ONNX would count from the end.
_LOOKUP = re.compile(r"target=torch\.ops\.aten\.(embedding|index_select|gather)\.")


class Source(NamedTuple):
    proto: onnx.ModelProto
    # Initializers that are not in the message, which would copy them and holds at most 2 GiB.
    weights: Mapping[str, Array]
    output_names: Sequence[str] = ()  # In place of the message's.


def load(model: Model) -> Source:
    """Reads a model, and inlines its local functions."""
    if isinstance(model, Source):
        return model
    exporter = sys.modules.get("torch.onnx")
    weights: Mapping[str, Array] = {}
    try:
        if exporter is not None and isinstance(model, exporter.ONNXProgram):
            model, weights = _from_program(model)
        elif isinstance(model, bytes):
            model = onnx.load_model_from_string(model)
        elif not isinstance(model, onnx.ModelProto):
            model = onnx.load(model)
        _check_names(model)
        if model.functions:
            model = onnx.inliner.inline_local_functions(model)
    except _READ_ERRORS as error:
        raise invalid(f"cannot read the ONNX model: {error}") from error
    if not model.graph.output:
        raise invalid("the ONNX model has no outputs")
    return Source(model, weights)


def _from_program(program: ONNXProgram) -> tuple[onnx.ModelProto, dict[str, Array]]:
    """The weights share the module's memory."""
    from onnx_ir import serde

    model, graph = program.model, program.model.graph
    nodes = [_adapted(serde.serialize_node(node)) for node in graph]
    inputs = [serde.serialize_value(each) for each in graph.inputs if not each.is_initializer()]
    outputs = list(map(serde.serialize_value, graph.outputs))
    proto = onnx.helper.make_model(
        onnx.helper.make_graph(nodes, graph.name, inputs, outputs),
        opset_imports=[onnx.helper.make_opsetid(*each) for each in model.opset_imports.items()],
        functions=list(map(serde.serialize_function, model.functions.values())),
    )
    weights = {name: value.const_value.numpy() for name, value in graph.initializers.items()}
    return proto, weights


def _adapted(node: onnx.NodeProto) -> onnx.NodeProto:
    """Names an exported node after its place in the module, and keeps PyTorch's meaning."""
    for entry in node.metadata_props:
        if entry.key == "pkg.torch.onnx.name_scopes":
            node.name = "/".join(filter(None, ast.literal_eval(entry.value)[-2:]))
        elif entry.key == "pkg.torch.onnx.fx_node" and _LOOKUP.search(entry.value):
            node.doc_string = NO_NEGATIVE_INDICES
    del node.metadata_props[:]
    for attribute in node.attribute:
        if node.op_type == "Resize" and attribute.s == b"align_corners":
            attribute.s = b"pytorch_align_corners"
    return node


def _check_names(message: Message) -> None:
    """Protobuf gives bytes for a string field of ONNX's that is not UTF-8."""
    if isinstance(message, onnx.TensorProto):
        return  # Listing its fields would copy its data.
    for field, value in message.ListFields():
        if field.type not in (field.TYPE_MESSAGE, field.TYPE_STRING) or field.name == "doc_string":
            continue
        for each in [value] if isinstance(value, (Message, str, bytes)) else value:
            if isinstance(each, bytes):
                raise ValueError(f"{field.full_name} {each!r} is not UTF-8")
            if isinstance(each, Message):
                _check_names(each)
