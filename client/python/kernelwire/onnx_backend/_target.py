"""The graph that a model turns into, and what running it takes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from kernelwire._saving.saved_model import LazyWeight
from kernelwire._tensors import dim, dtypes
from kernelwire._tensors.dim import Dim, Size
from kernelwire._tensors.dtypes import INT64, Array, DType
from kernelwire.builder import Graph, Tensor
from kernelwire.onnx_backend._quotients import Quotients
from kernelwire.onnx_backend._refusal import require, supported

_BY_VALUE_TYPES = frozenset(
    map(dtypes.as_dtype, ["float16", "bfloat16", "float32", "float64", "int32", "int64", "bool"])
)


class Target:
    def __init__(self, allow_tf32: bool, rounds_sizes: bool) -> None:
        self.graph = Graph(allow_tf32=allow_tf32)
        # By uid: the inputs to bind once, and the run-time scalars that hold a size.
        self.weights: dict[int, Array | LazyWeight] = {}
        self.size_scalars: dict[Dim, Tensor] = {}
        # What must not be negative in a call, for the folded shapes to be right.
        self.assumptions: set[Dim] = set()
        self.quotients = Quotients(self.graph)
        # Whether an inexact Div of a size gives a size, or else data; and whether it gave data.
        self.rounds_sizes = rounds_sizes
        self.has_rounded_data = False
        # By address, shape, strides and type. `weights` keeps each address in use.
        self._weight_tensors: dict[tuple[object, ...], Tensor] = {}
        # The uids of the weights that are also read transposed.
        self._transposed: set[int] = set()

    def assume_at_least(self, size: Size, least: Size) -> None:
        """Makes each call check what its sizes alone can settle."""
        margin = size - least
        low, high = dim.bounds(margin)
        require(high >= 0, f"{size} is below {least}")
        if isinstance(margin, Dim) and low < 0:
            self.assumptions.add(margin)

    def tensor_of(self, data: Array, dtype: DType) -> Tensor:
        """Brings known elements, which may be sizes, into the graph."""
        if data.dtype == object:
            elements = [self._size_tensor(size) for size in data.flat]
            joined = self.graph.concatenate(elements) if len(elements) > 1 else elements[0]
            return self.graph.identity(joined.reshape(data.shape), dtype=dtype)
        require(data.size, "a tensor is always empty")
        if data.size == 1 and dtype in _BY_VALUE_TYPES:
            constant = self.graph.constant(data.item(), dtype)
            return constant.reshape(data.shape) if data.ndim > 1 else constant
        if data.ndim == 2 and data.flags.f_contiguous and not data.flags.c_contiguous:
            # So a table of embeddings that is also a layer's weight is uploaded once.
            stored = self._weight(data.T, dtype)
            self._transposed.add(stored.uid)
            return stored.T
        return self._weight(data, dtype)

    def joined_weight(self, matrices: Sequence[Array]) -> Tensor:
        """Their rows in one tensor. That copy lasts only while it is uploaded or saved."""
        shape, dtype = (sum(map(len, matrices)), matrices[0].shape[1]), matrices[0].dtype
        tensor = self.graph.input("", shape, dtype)
        self.weights[tensor.uid] = LazyWeight(shape, dtype, lambda: np.concatenate(matrices))
        return tensor

    def prefer_columns(self, b: Tensor) -> None:
        """Stores a matmul's weight contiguous along K, which is how the fast kernels read it."""
        is_free = b.uid in self.weights and b.uid not in self._transposed
        if is_free and b.ndim == 2 and dtypes.bits(b.dtype) >= 8:
            b.descriptor.strides[:] = 1, self.weights[b.uid].shape[0]

    def _weight(self, data: Array, dtype: DType) -> Tensor:
        # Nodes that share a weight each make their own view of it.
        view = data.ctypes.data, data.shape, data.strides, dtype
        if view not in self._weight_tensors:
            tensor = self.graph.input_like("", data.astype(supported(dtype), copy=False))
            self.weights[tensor.uid] = np.atleast_1d(data)
            self._weight_tensors[view] = tensor
        return self._weight_tensors[view]

    def _size_tensor(self, size: Any) -> Tensor:
        if not isinstance(size, Dim):
            return self.graph.constant(size, INT64)
        if size not in self.size_scalars:
            self.size_scalars[size] = self.graph.scalar("", dtype=INT64)
        return self.size_scalars[size]
