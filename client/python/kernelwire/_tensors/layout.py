"""Where a tensor's elements lie in its storage. Strides count elements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import as_strided

from kernelwire._error import invalid
from kernelwire._tensors.dtypes import Array, to_python

Ints: TypeAlias = tuple[int, ...]


def contiguous_strides(shape: Sequence[int]) -> Ints:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The elements of storage from the tensor's first to its last."""
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def same_layout(shape: Sequence[int], a: Sequence[int], b: Sequence[int]) -> bool:
    """Whether both strides put every element in the same place."""
    return 0 in shape or all(size == 1 or x == y for size, x, y in zip(shape, a, b, strict=True))


def is_contiguous(shape: Sequence[int], strides: Sequence[int]) -> bool:
    return same_layout(shape, strides, contiguous_strides(shape))


def may_overlap(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """False if each dimension steps past all that the ones with smaller strides cover."""
    covered = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride < covered:
            return True
        covered += max(size - 1, 0) * stride
    return False


def dense_strides(array: Array) -> Ints:
    """The array's own strides if it is a transposed contiguous array, or else row-major ones."""
    if array.flags.c_contiguous:
        return contiguous_strides(array.shape)
    order = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
    if not array.transpose(order).flags.c_contiguous:
        return contiguous_strides(array.shape)
    strides = contiguous_strides([array.shape[axis] for axis in order])
    return tuple(strides[order.index(axis)] for axis in range(array.ndim))


def from_storage(storage: Array, shape: Sequence[int], strides: Sequence[int]) -> Array:
    """Views flat storage as a tensor."""
    if storage.size < span(shape, strides):
        raise invalid(f"{storage.size} elements cannot hold {list(shape)} at {list(strides)}")
    # as_strided loses the types that NumPy does not know.
    codes = storage.view(f"u{storage.itemsize}")
    strided = as_strided(codes, shape, [stride * storage.itemsize for stride in strides])
    return strided.view(storage.dtype)


def to_storage(array: Array, strides: Sequence[int]) -> Array:
    """The flat storage that holds the array at these strides."""
    if same_layout(array.shape, strides, dense_strides(array)):
        order = sorted(range(array.ndim), key=lambda axis: -strides[axis])
        return array.transpose(order).reshape(-1)
    codes = array.view(f"u{array.itemsize}")
    storage = np.zeros(span(array.shape, strides), codes.dtype)
    tensor = from_storage(storage, array.shape, strides)
    tensor[...] = codes
    if not np.array_equal(tensor, codes):
        raise invalid(f"strides {list(strides)} overlap where the array's elements differ")
    return storage.view(array.dtype)


def reshaped_strides(shape: Ints, strides: Ints, new_shape: Ints) -> Ints | None:
    """The strides that show the same elements in a new shape, or None if that takes a copy."""
    if 0 in shape:
        return contiguous_strides(new_shape)
    old = [(size, stride) for size, stride in zip(shape, strides, strict=True) if size != 1]
    result = []
    # Each new dimension is cut from the inner end of a run of `left` evenly spaced elements.
    left, step = 1, 1
    for size in reversed(new_shape):
        while left % size:
            old_size, old_stride = old.pop()
            if left == 1:
                step = old_stride
            elif old_stride != left * step:
                return None
            left *= old_size
        result.append(step)
        left, step = left // size, step * size
    return tuple(reversed(result))


def expand_index(index: Any, rank: int) -> list[Any]:
    """Spells out an index: one entry per dimension, and a None for each new one."""
    entries = to_python(index if isinstance(index, tuple) else [index])
    if any(isinstance(entry, (bool, list)) for entry in entries):
        raise invalid(f"cannot index with {index}; expected integers, slices, ... and None")
    ellipses = [place for place, entry in enumerate(entries) if entry is ...]
    missing = rank - sum(entry is not None and entry is not ... for entry in entries)
    if missing < 0 or len(ellipses) > 1:
        raise invalid(f"cannot index a tensor of rank {rank} with {index}")
    place = ellipses[0] if ellipses else len(entries)
    return [*entries[:place], *[slice(None)] * missing, *entries[place + 1 :]]


def spread(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Lets a method take f(2, 3) as well as f([2, 3]), as NumPy's do."""
    values = to_python(arguments)
    return tuple(values[0] if len(values) == 1 and isinstance(values[0], (list, range)) else values)
