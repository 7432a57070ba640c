"""An ONNX value: elements that are known now, or a tensor that the graph computes."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx

from kernelwire._tensors import dim, dtypes
from kernelwire._tensors.dim import Dim, Shape, Size
from kernelwire._tensors.dtypes import INT64, Array, DType
from kernelwire.builder import Graph, Tensor
from kernelwire.builder.views import replace_axis
from kernelwire.onnx_backend import _sizes
from kernelwire.onnx_backend._refusal import RefusalError, dtype_of, require
from kernelwire.onnx_backend._target import Target

# Folding is for shapes and scalars. Arithmetic on anything larger is left to the server.
MAX_FOLDED_ELEMENTS = 1024


@dataclasses.dataclass(eq=False)
class Value:
    """Its methods fold what is known, and add nodes for the rest. Axes are not negative."""

    target: Target
    shape: Shape  # May have rank 0, where the graph's tensor has [1].
    dtype: DType
    # The elements, if they are known. An array of objects holds named sizes and ints.
    data: Array | None = None
    # What an input holds in the only call that there will be, for a node that has to know.
    sample: Any = None
    # What it is a transpose of, and by which permutation.
    origin: tuple[Value, tuple[int, ...]] | None = None
    # What it is a broadcast of, if those elements are known.
    repeated: Array | None = None
    _tensor: Tensor | None = None

    @staticmethod
    def known(target: Target, elements: Any, dtype: DType | None = None) -> Value:
        data = np.asarray(elements)
        dtype = data.dtype if dtype is None else dtype
        if data.dtype != object or _sizes.is_static(data.flat):
            data = data.astype(dtype, copy=False)
        return Value(target, data.shape, dtype, data)

    @staticmethod
    def from_proto(target: Target, tensor: onnx.TensorProto) -> Value:
        is_loaded = tensor.data_location != onnx.TensorProto.EXTERNAL
        require(is_loaded, "its external data is not loaded; pass the model's path")
        require(tensor.data_type != onnx.TensorProto.STRING, "kernelwire has no strings")
        dtype = dtype_of(tensor.data_type)
        require(min(tensor.dims, default=0) >= 0, f"its shape is {list(tensor.dims)}")
        try:
            return Value.known(target, onnx.numpy_helper.to_array(tensor))
        except ValueError as error:
            raise RefusalError(f"its data is not {dtype} {list(tensor.dims)}: {error}") from None

    @staticmethod
    def empty(target: Target, shape: Shape, dtype: DType) -> Value:
        """A graph has no fixed size of 0, so this can be concatenated, but never be a tensor."""
        sizes = [1 if isinstance(size, Dim) else size for size in shape]
        require(math.prod(filter(None, sizes)) <= 2**56, f"{list(shape)} is too large")
        return Value(target, shape, dtype, np.empty(sizes, dtype))

    @staticmethod
    def computed(target: Target, tensor: Tensor, shape: Sequence[Size]) -> Value:
        return Value(target, tuple(shape), tensor.dtype, _tensor=tensor)

    @staticmethod
    def iota(target: Target, count: Size) -> Value:
        if isinstance(count, int) and count <= MAX_FOLDED_ELEMENTS:
            return Value.known(target, np.arange(count), INT64)
        return Value.computed(target, target.graph.iota(count, dtype=INT64), [count])

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def graph(self) -> Graph:
        return self.target.graph

    @property
    def distinct(self) -> Array | None:
        """Each of its elements at least once, if they are known."""
        return self.repeated if self.data is None else self.data

    @property
    def tensor(self) -> Tensor:
        if self._tensor is None:
            assert self.data is not None
            self._tensor = self.target.tensor_of(self.data, self.dtype)
        return self._tensor

    def like(self, tensor: Tensor, shape: Sequence[Size] | None = None) -> Value:
        """Wraps a tensor that has this value's shape, unless another is given."""
        return Value.computed(self.target, tensor, self.shape if shape is None else shape)

    def constant(self, elements: Any, dtype: DType | None = None) -> Value:
        """A known value of this one's type, unless another is given."""
        return Value.known(self.target, elements, self.dtype if dtype is None else dtype)

    def stand_in(self, resolve: Callable[[Size], Size]) -> Value:
        """A value with its sizes rewritten. Only shapes can be worked out from it."""
        if self.data is not None and self.data.dtype == object:
            return self.constant(np.frompyfunc(resolve, 1, 1)(self.data))
        shape = tuple(map(resolve, self.shape))
        if shape == self.shape:
            return self
        if 0 in shape:
            return Value.empty(self.target, shape, self.dtype)
        tensor = self.graph.input("", shape, self.dtype)
        return dataclasses.replace(self, shape=shape, origin=None, _tensor=tensor)

    def elements(self, what: str) -> list[Any]:
        """The numbers and named sizes in it, which a shape is about to depend on."""
        data = self.data
        if data is None and self.sample is not None:
            data = dtypes.as_array(self.sample, self.dtype)
            require(data.dtype == self.dtype, f"{what} is {data.dtype}; expected {self.dtype}")
        if data is None:
            raise RefusalError(f"{what} must follow from constants and shapes, not from input data")
        return list(data.reshape(-1).tolist())

    def element(self, what: str) -> Any:
        require(dim.volume(self.shape) == 1, f"{what} must be one number")
        return self.elements(what)[0]

    def ints(self, what: str) -> list[int]:
        return [_sizes.static(size, what) for size in self.elements(what)]

    def reshape(self, shape: Sequence[Size]) -> Value:
        shape = tuple(shape)
        _sizes.common(dim.volume(self.shape), dim.volume(shape))
        if shape == self.shape:
            return self
        if 0 in shape:
            return Value.empty(self.target, shape, self.dtype)
        if self.data is not None:
            return self.constant(self.data.reshape([_sizes.static(n, "a size") for n in shape]))
        return self.like(self.tensor.reshape(shape), shape)

    def transpose(self, *permutation: int) -> Value:
        if permutation == tuple(range(self.rank)):
            return self
        if 0 in self.shape:
            return self.reshape([self.shape[axis] for axis in permutation])
        if self.data is not None:
            return self.constant(self.data.transpose(permutation))
        if self.origin is not None:
            source, earlier = self.origin
            return source.transpose(*(earlier[axis] for axis in permutation))
        tensor = self.tensor.transpose(permutation)
        return dataclasses.replace(self.like(tensor, tensor.shape), origin=(self, permutation))

    def broadcast(self, shape: Sequence[Size]) -> Value:
        """Repeats it as an operation with a tensor of that shape would."""
        require(all(dim.bounds(size)[1] >= 0 for size in shape), f"{shape} has a negative size")
        shape = _sizes.broadcast(self.shape, shape)
        if shape == self.shape:
            return self
        if 0 in shape:
            return Value.empty(self.target, shape, self.dtype)
        if self.data is not None and can_fold(shape):
            return self.constant(np.broadcast_to(self.data, tuple(map(dim.maximum_of, shape))))
        result = self.like(self.graph.broadcast(self.tensor, shape), shape)
        return dataclasses.replace(result, repeated=self.distinct)

    def slice(self, axis: int, begin: Size, end: Size, step: int = 1) -> Value:
        """The bounds lie within the axis, and the step is positive."""
        if (begin, end, step) == (0, self.shape[axis], 1):
            return self
        require(0 not in self.shape, "a tensor is always empty")
        if begin == end:
            return Value.empty(self.target, replace_axis(self.shape, axis, 0), self.dtype)
        index = (*[slice(None)] * axis, slice(begin, end, step))
        if self.data is not None and _sizes.is_static([begin, end]):
            return self.constant(self.data[index])
        tensor = self.tensor[index]
        return self.like(tensor, tensor.shape)

    def take(self, indices: Value, axis: int, *, wraps: bool = True) -> Value:
        """NumPy's take. Unless it `wraps`, a negative index in a call's data fails that call."""
        size = self.shape[axis]
        shape = replace_axis(self.shape, axis, *indices.shape)
        if indices.data is not None and indices.data.size == 1:
            index = indices.data.item()
            if isinstance(index, int) and isinstance(size, int):
                require(-size <= index < size, f"index {index} is outside a dimension of {size}")
            begin = index + size if dim.bounds(index)[1] < 0 else index
            if isinstance(index, int) or dim.bounds(index)[0] >= 0:
                self.target.assume_at_least(begin, 0)
                self.target.assume_at_least(size, begin + 1)
                return self.slice(axis, begin, begin + 1).reshape(shape)
        folds = indices.data is not None and indices.data.dtype != object and can_fold(shape)
        if self.data is not None and indices.data is not None and folds:
            is_inside = np.all((-size <= indices.data) & (indices.data < size))
            require(is_inside, f"an index is outside a dimension of {size}")
            return self.constant(np.take(self.data, indices.data, axis))
        tensor = self.graph.gather(self.tensor, indices.tensor, axis, wrap_negative=wraps)
        return self.like(tensor, tensor.shape).reshape(shape)


def can_fold(shape: Sequence[Size]) -> bool:
    return _sizes.is_static(shape) and dim.maximum_of(dim.volume(shape)) <= MAX_FOLDED_ELEMENTS


def concatenate(values: Sequence[Value], axis: int) -> Value:
    first = values[0]
    for value in values:
        require(value.rank == first.rank, f"ranks {first.rank} and {value.rank} differ")
        for other in set(range(first.rank)) - {axis}:
            _sizes.common(first.shape[other], value.shape[other])
    parts = [value for value in values if value.shape[axis] != 0] or [first]
    if len(parts) == 1:
        return parts[0]
    arrays = [part.data for part in parts if part.data is not None]
    if len(arrays) == len(parts):
        return first.constant(np.concatenate(arrays, axis))
    tensor = first.graph.concatenate([part.tensor for part in parts], axis)
    return first.like(tensor, tensor.shape)


def tensor_or_none(value: Value | None) -> Tensor | None:
    return None if value is None else value.tensor
