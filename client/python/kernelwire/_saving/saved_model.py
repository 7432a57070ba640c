"""Writes the folders that `kernelwire-server --model_dir` loads. model.proto defines them."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import math
import os
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias, TypedDict

import grpc
from google.protobuf import json_format

from kernelwire import proto
from kernelwire._error import Error, invalid
from kernelwire._execution.graph_io import IoTensor
from kernelwire._saving import model_folder
from kernelwire._tensors import dim, dtypes, layout
from kernelwire._tensors.dtypes import Array, DType
from kernelwire._tensors.layout import Ints
from kernelwire._tensors.resident import Resident, download

FORMAT_VERSION = 2

Folder: TypeAlias = str | os.PathLike[str]

SAFETENSORS_TYPES = {
    dtypes.as_dtype(ours): theirs
    for ours, theirs in {
        "float32": "F32",
        "float16": "F16",
        "bfloat16": "BF16",
        "float64": "F64",
        "uint8": "U8",
        "int8": "I8",
        "int32": "I32",
        "int64": "I64",
        "bool": "BOOL",
        "fp8_e4m3": "F8_E4M3",
        "fp8_e5m2": "F8_E5M2",
        "fp8_e8m0": "F8_E8M0",
    }.items()
}


class BatchOptions(TypedDict, total=False):
    """How waiting calls may share a launch. The server takes these promises on trust."""

    # The dimension whose rows are independent of each other. It defaults to the graph's.
    batch_dim: str
    # Extending the inputs at the end of these changes nothing in the outputs, once they are cut.
    padded_dims: Sequence[str]
    # What extends each input, by its name. The others get 0.
    pad_values: Mapping[str, float]
    # For each input that holds lengths, the padded dimension that they count along.
    length_inputs: Mapping[str, str]


@dataclasses.dataclass(frozen=True, eq=False)
class LazyWeight:
    """Is loaded only while it is written, so that a model need not fit in memory."""

    shape: Ints
    dtype: DType
    load: Callable[[], Array]
    # If it has any: the same elements end to end, in pieces of whole bytes that load by themselves.
    parts: Sequence[LazyWeight] = ()


Weight: TypeAlias = Array | Resident | LazyWeight


@dataclasses.dataclass
class _Entry:
    """A tensor of the weights file."""

    name: str
    value: Weight
    strides: Ints
    is_flat: bool

    @property
    def size_bytes(self) -> int:
        return dtypes.size_bytes(self.value.dtype, layout.span(self.value.shape, self.strides))

    def describe(self, offset_bytes: int) -> dict[str, Any]:
        flat = [self.size_bytes // self.value.dtype.itemsize]
        return {
            "dtype": SAFETENSORS_TYPES.get(self.value.dtype, "U8"),
            "shape": flat if self.is_flat else list(self.value.shape),
            "data_offsets": [offset_bytes, offset_bytes + self.size_bytes],
        }

    def pieces(self) -> list[_Entry]:
        parts = self.value.parts if isinstance(self.value, LazyWeight) else ()
        if not parts or not layout.is_contiguous(self.value.shape, self.strides):
            return [self]
        return [_Entry(self.name, p, layout.contiguous_strides(p.shape), True) for p in parts]

    async def read(self) -> memoryview:
        array = await download(self.value) if isinstance(self.value, Resident) else self.value
        if isinstance(array, LazyWeight):
            array = array.load()
            if (array.shape, array.dtype) != (self.value.shape, self.value.dtype):
                found = f"{array.dtype} {list(array.shape)}"
                expected = f"{self.value.dtype} {list(self.value.shape)}"
                raise invalid(f"weight {self.name!r} loads as {found}; expected {expected}")
        return dtypes.pack(layout.to_storage(array, self.strides)).data


async def save(
    folder: Folder,
    graph: proto.Graph,
    weights: Mapping[IoTensor, Weight],
    options: BatchOptions,
    files: Mapping[str, bytes] | None = None,
    generation: proto.Generation | None = None,
) -> None:
    """`graph` must declare the layouts that the resident weights have.

    `files` go beside model.json, for the model's callers. `generation` makes it a language model.
    """
    if unknown := options.keys() - BatchOptions.__optional_keys__:
        raise TypeError(f"save() got unexpected keyword arguments {sorted(unknown)}")
    if Path(folder).name.startswith("."):
        raise invalid(f"servers pass over {os.fspath(folder)}, since its name starts with a dot")
    model = proto.SavedModel(format_version=FORMAT_VERSION, graph=graph, generation=generation)
    files = files or {}
    for name, content in files.items():
        model_folder.check_file_name(name)
        model.file_sha256[name] = hashlib.sha256(content).hexdigest()
    entries = _add_weights(model, weights)
    _check_names(model)
    _add_batching(model, options)
    try:
        with model_folder.replacing(Path(folder).resolve(), files) as (model_file, weights_file):
            model.entry_sha256.update(await _write_safetensors(weights_file, entries))
            model_file.write(_to_json(model))
    except OSError as error:
        message = f"cannot save a model in {os.fspath(folder)}: {error.strerror}"
        raise Error(grpc.StatusCode.FAILED_PRECONDITION, message) from error


def _add_weights(model: proto.SavedModel, weights: Mapping[IoTensor, Weight]) -> list[_Entry]:
    updated = {n.cache_append.cache for n in model.graph.nodes if n.HasField("cache_append")}
    entries: dict[Hashable, _Entry] = {}
    names = {"__metadata__"}
    for io, value in weights.items():
        uid = io.uid
        if uid in updated:
            raise invalid(
                f"the graph updates {io.key!r}, and every caller of a saved model would share "
                "it; leave it out, so that each call binds its own"
            )
        _check_fits(io, value)
        if isinstance(value, Resident):
            strides = tuple(io.view(value)[0].strides)
        else:
            strides = io.strides_at(value.shape)
        is_contiguous = layout.is_contiguous(value.shape, strides)
        storage = _storage_of(value, strides)
        if entry := entries.get(storage):
            entry.is_flat |= not is_contiguous or value.shape != entry.value.shape
        else:
            name = io.descriptor.name or f"uid {uid}"
            while name in names:
                name += "_"
            names.add(name)
            is_flat = not is_contiguous or value.dtype not in SAFETENSORS_TYPES
            entry = entries[storage] = _Entry(name, value, strides, is_flat)
        model.weights.add(uid=uid, dims=value.shape, entry=entry.name)
    return list(entries.values())


def _check_fits(io: IoTensor, value: Weight) -> None:
    if value.dtype != io.dtype:
        message = f"weight {io.key!r} is {value.dtype}; expected {io.dtype}"
        raise invalid(message, "TYPE_MISMATCH")
    if value.shape != io.shape_at(dim.solve(zip(io.shape, value.shape, strict=False), {})):
        message = f"weight {io.key!r} is {list(value.shape)}; expected {list(io.shape)}"
        raise invalid(message, "SHAPE_MISMATCH")


def _storage_of(value: Weight, strides: Ints) -> Hashable:
    """Is equal for tied weights, which are stored once."""
    if not isinstance(value, Resident):
        return id(value), strides
    count = math.prod(value.shape)
    is_dense = count == layout.span(value.shape, strides)
    is_dense = is_dense and not layout.may_overlap(value.shape, strides)
    return value.id, value.offset, count if is_dense else (value.shape, strides)


def _check_names(model: proto.SavedModel) -> None:
    weights = {weight.uid for weight in model.weights}
    caches = {n.cache_append.output for n in model.graph.nodes if n.HasField("cache_append")}
    for tensor in model.graph.tensors:
        is_supplied = tensor.uid in weights or tensor.uid in caches or tensor.HasField("value")
        if not (tensor.name or tensor.is_virtual or is_supplied):
            raise invalid(f"the tensor with uid {tensor.uid} needs a name, for calls to use it by")


def _add_batching(model: proto.SavedModel, options: BatchOptions) -> None:
    graph, padding = model.graph, model.padding
    graph.batch_dim_name = options.get("batch_dim", graph.batch_dim_name)
    if isinstance(options.get("padded_dims"), str):
        raise invalid("padded_dims is one string; expected a list of them")
    padding.dim_names.extend(options.get("padded_dims", ()))
    padding.values.update(options.get("pad_values", {}))
    padding.length_inputs.update(options.get("length_inputs", {}))
    if padding.ByteSize() == 0:
        model.ClearField("padding")
    elif not graph.batch_dim_name:
        raise invalid("padding serves only batching, so it needs a batch_dim")

    def require(option: str, given: Iterable[str], known: Iterable[str]) -> None:
        if unknown := set(given) - set(known):
            raise invalid(f"{option} has {sorted(unknown)}; expected some of {sorted(known)}")

    weights = {weight.uid for weight in model.weights}
    dims = {name for t in graph.tensors for text in t.dim_names for name in dim.names_in(text)}
    named = {
        t.name: t for t in graph.tensors if t.name and not t.is_virtual and t.uid not in weights
    }
    require("batch_dim", filter(None, [graph.batch_dim_name]), dims)
    require("padded_dims", padding.dim_names, dims - {graph.batch_dim_name})
    require("pad_values", padding.values, named)
    require("length_inputs", padding.length_inputs, named)
    require("length_inputs", padding.length_inputs.values(), list(padding.dim_names))
    for name, value in padding.values.items():
        dtype = dtypes.FROM_WIRE[named[name].data_type or graph.io_data_type]
        if not dtypes.can_hold(dtype, value):
            raise invalid(f"pad_values: {name!r} is {dtype}, which cannot hold {value}")


async def _write_safetensors(file: BinaryIO, entries: Sequence[_Entry]) -> dict[str, str]:
    """Returns their checksums. Unlike the format's library, it holds one weight at a time."""
    entries = sorted(entries, key=lambda entry: -entry.value.dtype.itemsize)  # Aligns them all.
    header, offset_bytes = {}, 0
    for entry in entries:
        header[entry.name] = entry.describe(offset_bytes)
        offset_bytes += entry.size_bytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    return {entry.name: await _write_entry(file, entry) for entry in entries}


async def _write_entry(file: BinaryIO, entry: _Entry) -> str:
    checksum = hashlib.sha256()
    for piece in entry.pieces():
        data = await piece.read()
        file.write(data)
        checksum.update(data)
    return checksum.hexdigest()


def _to_json(model: proto.SavedModel) -> bytes:
    """Fills in the checksum, which covers the text around it."""
    fields = json_format.MessageToDict(model, preserving_proto_field_name=True)

    def text(sha256: str) -> bytes:
        return f"{json.dumps({**fields, 'sha256': sha256}, indent=2, sort_keys=True)}\n".encode()

    return text(hashlib.sha256(text("").translate(None, b" \t\r\n")).hexdigest())
