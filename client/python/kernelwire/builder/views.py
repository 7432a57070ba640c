"""Ops that rearrange elements."""

from __future__ import annotations

import builtins
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from kernelwire import proto
from kernelwire._error import invalid
from kernelwire._tensors import dim, layout
from kernelwire._tensors.dim import Dim, Shape, Size, SizeLike
from kernelwire._tensors.dtypes import INT32, to_python
from kernelwire.builder.core import GraphCore, NodeOptions, integer_type, is_counted, shape_fields
from kernelwire.builder.tensor import Tensor

if TYPE_CHECKING:
    from typing_extensions import Unpack


def from_front(axis: int, rank: int) -> int:
    axis = to_python(axis)
    return axis + rank if -rank <= axis < 0 else axis


def replace_axis(shape: Sequence[Size], axis: int, *sizes: Size) -> Shape:
    axis = from_front(axis, len(shape))
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


class ViewOps(GraphCore):
    def reshape(
        self, x: Tensor, shape: Sequence[SizeLike], **options: Unpack[NodeOptions]
    ) -> Tensor:
        """0 copies x's dimension, and one -1 is inferred."""
        asked = self._shape(shape) or (1,)
        sizes = [x.shape[i] if size == 0 and i < x.ndim else size for i, size in enumerate(asked)]
        if sizes.count(-1) == 1:
            sizes[sizes.index(-1)] = dim.divide(dim.volume(x.shape), -dim.volume(sizes))
        return self._add_move("reshape", {"input": x, **shape_fields(asked)}, x, sizes, options)

    def transpose(
        self, x: Tensor, permutation: Sequence[int], **options: Unpack[NodeOptions]
    ) -> Tensor:
        """Dimension i of the result is dimension permutation[i] of x."""
        axes = [from_front(axis, x.ndim) for axis in permutation]
        shape = [x.shape[axis % x.ndim] for axis in axes]
        return self._add_move("transpose", {"input": x, "permutation": axes}, x, shape, options)

    def broadcast(
        self, x: Tensor, shape: Sequence[SizeLike], **options: Unpack[NodeOptions]
    ) -> Tensor:
        sizes = self._shape(shape)
        return self._add_move("broadcast", {"input": x, **shape_fields(sizes)}, x, sizes, options)

    def slice(self, x: Tensor, index: Any, **options: Unpack[NodeOptions]) -> Tensor:
        """x[index]. Bounds may be named dimensions, and must then lie within x in every call."""
        ranges = []
        sliced: list[Size] = []
        shape: list[Size] = []
        for entry in layout.expand_index(index, x.ndim):
            if entry is None:
                shape.append(1)
                continue
            axis = len(sliced)
            size = x.shape[axis]
            begin, end, step = self._bounds(entry, size)
            sliced.append(_count(end - begin, step))
            if isinstance(entry, builtins.slice):
                shape.append(sliced[-1])
            if (begin, end, step) != (0, size, 1):
                bounds = {**_size_field("begin", begin), **_size_field("end", end)}
                ranges.append(proto.Slice.Range(axis=axis, step=step, **bounds))
        if shape == sliced or ranges:
            x = self._add_move("slice", {"input": x, "ranges": ranges}, x, sliced, options)
        return x if shape == sliced else self.reshape(x, shape, **options)

    def _bounds(self, entry: Any, size: Size) -> tuple[Size, Size, int]:
        def position(bound: SizeLike) -> Size:
            place = self._size(bound)
            return place + size if isinstance(place, int) and place < 0 else place

        def clamped(bound: SizeLike | None, default: Size) -> Size:
            place = default if bound is None else position(bound)
            if isinstance(place, int) and isinstance(size, int):
                return min(max(place, 0), size)
            return place

        if not isinstance(entry, builtins.slice):
            begin = position(entry)
            if isinstance(begin, int) and not 0 <= begin < dim.maximum_of(size):
                raise IndexError(f"index {entry} is outside a dimension of {size}")
            return begin, begin + 1, 1
        step = 1 if entry.step is None else operator.index(entry.step)
        if step < 1:
            raise invalid(f"a slice's step is {step}; expected a positive one")
        return clamped(entry.start, 0), clamped(entry.stop, size), step

    def iota(self, size: SizeLike, **options: Unpack[NodeOptions]) -> Tensor:
        """0, 1, ..., size - 1, as int32 by default."""
        count = self._size(size)
        fields = _size_field("size", count)
        return self._add_node("iota", fields, {"output": ([count], INT32)}, options)[0]

    def concatenate(
        self, tensors: Sequence[Tensor], axis: int = 0, **options: Unpack[NodeOptions]
    ) -> Tensor:
        """Tensors of different types are joined in one that suits them all."""
        first, axis = tensors[0], to_python(axis)
        total = sum((tensor.shape[axis % tensor.ndim] for tensor in tensors), start=0)
        shape = replace_axis(first.shape, axis, total)
        fields = {"inputs": list(tensors), "axis": axis}
        if all(tensor.dtype == first.dtype for tensor in tensors):
            return self._add_move("concatenate", fields, first, shape, options)
        dtype = integer_type(*tensors) if is_counted(*tensors) else self._wide_float_type(*tensors)
        return self._add_node("concatenate", fields, {"output": (shape, dtype)}, options)[0]

    def gather(
        self,
        data: Tensor,
        indices: Tensor,
        axis: int = 0,
        *,
        wrap_negative: bool = False,
        **options: Unpack[NodeOptions],
    ) -> Tensor:
        """NumPy's take. An index outside the dimension fails the call."""
        fields = {"data": data, "indices": indices, "axis": axis, "wrap_negative": wrap_negative}
        shape = replace_axis(data.shape, axis, *indices.shape)
        return self._add_move("gather", fields, data, shape, options)


def _size_field(field: str, size: Size) -> dict[str, Any]:
    return {f"{field}_name": str(size)} if isinstance(size, Dim) else {field: size}


def _count(extent: Size, step: int) -> Size:
    """How many of 0, step, 2 * step, ... lie below `extent`."""
    if isinstance(extent, int):
        return len(range(0, extent, step))
    constant = extent.evaluate(dict.fromkeys(extent.maxima, 0))
    return dim.divide(extent - constant, step) - (-constant // step)
