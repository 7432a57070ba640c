"""How the values of a graph's inputs and outputs are laid out, encoded and decoded."""

from __future__ import annotations

import functools
import math
import operator
import weakref
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from kernelwire import proto
from kernelwire._error import invalid
from kernelwire._rpc.session import Session
from kernelwire._tensors import dim, dtypes, layout, resident
from kernelwire._tensors.dtypes import Array
from kernelwire._tensors.layout import Ints
from kernelwire._tensors.resident import Resident

DEFAULT_ALIGNMENT = 16


class Relayout(NamedTuple):
    """How a descriptor has to change to describe a resident tensor."""

    uid: int
    strides: Ints  # Empty for contiguous.
    alignment: int
    # Set if the strides leave no room for the declared maxima, which must then shrink to this.
    shape: Ints = ()


_View: TypeAlias = tuple[proto.TensorView, Relayout | None]


def alignment_of(tensor: Resident, at_most: int = DEFAULT_ALIGNMENT) -> int:
    offset_bytes = tensor.offset * dtypes.bits(tensor.dtype) // 8
    return min(at_most, offset_bytes & -offset_bytes or at_most)


def _shape_of(descriptor: proto.Tensor) -> dim.Shape:
    """Only good for evaluating: the names do not know their maxima."""
    names = descriptor.dim_names or [""] * len(descriptor.dims)
    return tuple(
        dim.parse(name, dict.fromkeys(dim.names_in(name), 0)) if name else size
        for name, size in zip(names, descriptor.dims, strict=True)
    )


def lower_maxima(graph: proto.Graph, sizes: Mapping[str, int]) -> None:
    """Makes these sizes the maxima of their names."""
    named = [(tensor, _shape_of(tensor)) for tensor in graph.tensors if tensor.dim_names]
    maxima = dim.solve((pair for t, shape in named for pair in zip(shape, t.dims, strict=True)), {})
    maxima.update({name: min(max(size, 1), maxima[name]) for name, size in sizes.items()})
    for tensor, shape in named:
        tensor.dims[:] = [dim.evaluate(size, maxima) for size in shape]


class IoTensor:
    """An input or output of a compiled graph."""

    def __init__(self, descriptor: proto.Tensor) -> None:
        self.descriptor = descriptor
        self.uid: int = descriptor.uid
        self.key: str | int = descriptor.name or descriptor.uid
        self.dtype = dtypes.FROM_WIRE[descriptor.data_type]
        self.is_scalar: bool = descriptor.is_runtime_value or descriptor.HasField("value")
        self._strides = tuple(descriptor.strides)
        # Whether its elements lie in a message as they do in a plain NumPy array.
        self._is_plain = not self._strides and dtypes.group_size(self.dtype) == 1
        self._alignment: int = descriptor.alignment or DEFAULT_ALIGNMENT
        self.max_bytes = self.size_bytes(descriptor.dims)
        self._views: weakref.WeakKeyDictionary[Resident, _View] = weakref.WeakKeyDictionary()

    @classmethod
    def declared(cls, graph: proto.Graph, descriptor: proto.Tensor) -> IoTensor:
        """An input of a graph that no server has compiled."""
        resolved = proto.Tensor(data_type=graph.io_data_type)
        resolved.MergeFrom(descriptor)
        return cls(resolved)

    @functools.cached_property
    def shape(self) -> dim.Shape:
        return _shape_of(self.descriptor)

    def shape_at(self, sizes: Mapping[str, int]) -> Ints | None:
        """None unless `sizes` settles it."""
        try:
            shape = tuple(dim.evaluate(size, sizes) for size in self.shape)
        except KeyError:
            return None
        fits = all(0 <= n <= most for n, most in zip(shape, self.descriptor.dims, strict=True))
        return shape if fits else None

    def strides_at(self, shape: Sequence[int]) -> Ints:
        """A value of the wrong rank, or too large, is sent contiguous, for the server to refuse."""
        if len(self._strides) == len(shape) and all(map(operator.le, shape, self.descriptor.dims)):
            return self._strides
        return layout.contiguous_strides(shape)

    def size_bytes(self, shape: Sequence[int]) -> int:
        if self._is_plain:
            return math.prod(shape) * self.dtype.itemsize
        return dtypes.size_bytes(self.dtype, layout.span(shape, self.strides_at(shape)))

    def encode(self, array: Array, data: proto.TensorData) -> None:
        data.data_type = dtypes.TO_WIRE[array.dtype]
        data.dims.extend(array.shape)
        if self._is_plain and array.dtype == self.dtype:
            data.raw = array.tobytes()
        else:
            storage = layout.to_storage(array, self.strides_at(array.shape))
            data.raw = dtypes.pack(storage).tobytes()

    def decode(self, data: proto.TensorData) -> Array:
        shape = tuple(data.dims)
        if self._is_plain:
            return np.ndarray(shape, self.dtype, bytearray(data.raw))
        strides = self.strides_at(shape)
        raw = np.frombuffer(data.raw, np.uint8).copy()
        storage = dtypes.unpack(raw, self.dtype, layout.span(shape, strides))
        return layout.from_storage(storage, shape, strides)

    async def upload(self, session: Session, array: Array) -> Resident:
        strides = self.strides_at(array.shape)
        storage = await resident.upload(Resident, session, layout.to_storage(array, strides))
        return storage.view(array.shape, strides)

    async def allocate(self, session: Session, shape: Ints) -> Resident:
        strides = self.strides_at(shape)
        storage = await resident.allocate(
            Resident, session, [layout.span(shape, strides)], self.dtype
        )
        return storage.view(shape, strides)

    def view(self, tensor: Resident) -> _View:
        """Also says what the descriptor must become, if the tensor is not laid out as declared."""
        if (view := self._views.get(tensor)) is None:
            view = self._views[tensor] = self._make_view(tensor)
        return view

    def _make_view(self, tensor: Resident) -> _View:
        strides = self.strides_at(tensor.shape)
        alignment = alignment_of(tensor, self._alignment)
        relayout = None
        if tensor.ndim == len(self.descriptor.dims):
            if not layout.same_layout(tensor.shape, tensor.strides, strides):
                strides = tensor.strides
                relayout = self._relayout(tensor, alignment)
            elif alignment != self._alignment:
                relayout = Relayout(self.uid, self._strides, alignment)
        view = proto.TensorView(
            tensor_id=tensor.id, dims=tensor.shape, strides=strides, offset=tensor.offset
        )
        return view, relayout

    def _relayout(self, tensor: Resident, alignment: int) -> Relayout:
        if tensor.strides == layout.contiguous_strides(tensor.shape):
            return Relayout(self.uid, (), alignment)
        cramped = layout.may_overlap(self.descriptor.dims, tensor.strides)
        shape = (
            tensor.shape if cramped and not layout.may_overlap(tensor.shape, tensor.strides) else ()
        )
        return Relayout(self.uid, tensor.strides, alignment, shape)

    def redeclare(self, tensor: proto.Tensor, relayout: Relayout) -> None:
        """Gives this tensor in a copy of the graph another layout."""
        dims = self.descriptor.dims
        row_stride = self.strides_at(dims)[0]
        tensor.dims[:], tensor.dim_names[:] = dims, self.descriptor.dim_names
        tensor.strides[:], tensor.alignment = relayout.strides, relayout.alignment
        if tensor.HasField("ragged_offset_uid"):
            # The offsets must still point at the same rows.
            scaled = (tensor.ragged_offset_multiplier or 1) * (
                relayout.strides or layout.contiguous_strides(dims)
            )[0]
            if row_stride == 0 or scaled % row_stride:
                raise invalid(
                    f"the ragged offsets of {self.key!r} count elements, so its rows must be "
                    f"{row_stride} elements apart"
                )
            tensor.ragged_offset_multiplier = scaled // row_stride
