"""Graph files: the Graph message as Protobuf JSON, text or binary."""

from __future__ import annotations

import contextlib
import io
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import grpc
from google.protobuf import json_format, message, text_format
from google.protobuf.descriptor import Descriptor

from kernelwire import proto
from kernelwire._error import Error, invalid
from kernelwire._tensors.dtypes import to_python

_TEXT_SUFFIXES = (".txtpb", ".textproto", ".pbtxt", ".txt")
_BINARY_SUFFIXES = (".binpb", ".pb", ".bin")
# Text has none of these, and every tensor with a uid puts 0x08 into the binary format.
_CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0e-\x1f\x7f]")
_NOT_UTF8 = "it is not UTF-8 (UTF-16, perhaps); save it as UTF-8"
# Python's parsers lean on int() and str.isspace(), and so take more than Protobuf's formats allow.
_TEXT_STRING_OR_COMMENT = re.compile(r"""(["'])(?:\\[abfnrtv?\\'"0-7xXuU]|[^\\\n])*?\1|#.*""")
_NOT_IN_TEXT_FORMAT = re.compile(r"""[^\x00-\x7f]|\\.|(?<![\d.][eE])\+|\b0[bBoO]""")
_NOT_IN_JSON_NUMBER = re.compile(r"[^\x00-\x7f]|_")


def read(path: str | os.PathLike[str]) -> proto.Graph:
    """Goes by the content and not the suffix, as the `kernelwire` command does."""
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        missing = isinstance(error, FileNotFoundError)
        code = grpc.StatusCode.NOT_FOUND if missing else grpc.StatusCode.INVALID_ARGUMENT
        raise Error(code, f"cannot read the graph file {path}: {error.strerror}") from error
    try:
        graph = _parse_binary(data) if _CONTROL_BYTE.search(data) else _parse_text(data)
    except (ValueError, RecursionError, json_format.Error, text_format.Error) as error:
        raise invalid(f"{path} is not a graph file: {error}") from None
    if not graph.tensors and not graph.nodes:
        raise invalid(f"{path} is not a graph file: it has no tensors and no nodes")
    return graph


def _parse_binary(data: bytes) -> proto.Graph:
    with contextlib.suppress(message.DecodeError):
        if (graph := proto.Graph.FromString(data)).tensors:
            return graph
    raise ValueError(f"as binary it is broken or cut short, and as text {_NOT_UTF8}")


def _parse_text(data: bytes) -> proto.Graph:
    try:
        text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    except UnicodeError as error:
        raise ValueError(f"{_NOT_UTF8} ({error})") from None
    if text.lstrip().startswith(("//", "/*")):
        raise ValueError("JSON has no comments; remove this one, or use the text format")
    if text.lstrip().startswith(("{", "[")):
        graph = json_format.Parse(text, proto.Graph())
        _check_json(json.loads(text), proto.Graph.DESCRIPTOR)
        return graph
    for number, line in enumerate(text.split("\n"), 1):
        if stray := _NOT_IN_TEXT_FORMAT.search(_TEXT_STRING_OR_COMMENT.sub(" ", line)):
            raise ValueError(f"line {number}: the text format has no {stray[0]!r} here")
    return text_format.Parse(text, proto.Graph())


def _check_json(fields: Mapping[str, Any], descriptor: Descriptor) -> None:
    """Refuses what `json_format` has read, although it lost a value or guessed at one."""
    keys: dict[str, str] = {}
    for key in fields:
        field = descriptor.fields_by_name.get(key) or descriptor.fields_by_camelcase_name[key]
        values = fields[key] if isinstance(fields[key], (list, tuple)) else [fields[key]]
        if not values or values[0] is None:
            continue
        if (first := keys.setdefault(field.name, key)) != key:
            raise ValueError(f'"{first}" and "{key}" are the same field; keep one')
        for value in values:
            if field.message_type:
                _check_json(value, field.message_type)
            elif field.enum_type:
                if isinstance(value, bool) or (isinstance(value, float) and value % 1):
                    raise ValueError(f'"{key}" takes a {field.enum_type.name}, not {value}')
            elif field.cpp_type != field.CPPTYPE_STRING and _NOT_IN_JSON_NUMBER.search(str(value)):
                raise ValueError(f'"{key}" takes a number, not {value!r}')


def write(graph: proto.Graph, path: str | os.PathLike[str]) -> None:
    """Writes JSON, unless the suffix asks for text or binary."""
    if Path(path).suffix in _BINARY_SUFFIXES:
        data = graph.SerializeToString()
    elif Path(path).suffix in _TEXT_SUFFIXES:
        data = text_format.MessageToString(graph).encode()
    else:
        data = f"{json_format.MessageToJson(graph, preserving_proto_field_name=True)}\n".encode()
    Path(path).write_bytes(data)


def from_dict(fields: Mapping[str, Any]) -> proto.Graph:
    try:
        plain = to_python(fields)
        graph = json_format.ParseDict(plain, proto.Graph())
        _check_json(plain, proto.Graph.DESCRIPTOR)
    except (ValueError, json_format.Error) as error:
        raise invalid(f"not a graph: {error}") from None
    return graph
