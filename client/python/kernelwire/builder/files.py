"""Graph files: the Graph message as Protobuf JSON, text or binary."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from google.protobuf import json_format, message, text_format

from kernelwire import proto
from kernelwire._error import invalid

_TEXT_SUFFIXES = (".txtpb", ".textproto", ".pbtxt", ".txt")
_BINARY_SUFFIXES = (".binpb", ".pb", ".bin")


def read(path: str | os.PathLike[str]) -> proto.Graph:
    """Goes by the suffix, or else by whether the file starts as JSON does."""
    suffix, data = Path(path).suffix, Path(path).read_bytes()
    try:
        if suffix in _BINARY_SUFFIXES:
            return proto.Graph.FromString(data)
        if suffix == ".json" or data.lstrip().startswith(b"{"):
            return json_format.Parse(data, proto.Graph())
        return text_format.Parse(data.decode(), proto.Graph())
    except (message.DecodeError, json_format.Error, text_format.Error, UnicodeError) as error:
        raise invalid(f"{path} is not a graph file: {error}") from None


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
        return json_format.ParseDict(dict(fields), proto.Graph())
    except json_format.Error as error:
        raise invalid(f"not a graph: {error}") from None
