"""Writes at indices, which the graph has no op for: each place looks for the updates that name it.

So these take time and memory of places times updates along the indexed axes.
"""

from __future__ import annotations

import math

import numpy as np

from kernelwire._tensors import dim
from kernelwire._tensors.dtypes import INT64
from kernelwire.builder.views import replace_axis
from kernelwire.onnx_backend import _sizes
from kernelwire.onnx_backend._arithmetic import apply, working_type
from kernelwire.onnx_backend._ops.indexing import coordinates, flat_index, gather_elements
from kernelwire.onnx_backend._ops.reductions import along
from kernelwire.onnx_backend._refusal import require
from kernelwire.onnx_backend._table import Node, converts
from kernelwire.onnx_backend._value import Value, concatenate

# Each one's mode of reducing, and the number that changes nothing in it.
_REDUCTIONS = {
    b"add": ("sum", 0),
    b"mul": ("prod", 1),
    b"max": ("max", -math.inf),
    b"min": ("min", math.inf),
}


@converts("ScatterElements")
def scatter_elements(
    node: Node,
    data: Value,
    indices: Value,
    updates: Value,
    *,
    axis: int = 0,
    reduction: bytes = b"none",
) -> Value:
    axis = _sizes.axis_in(axis, data.rank)
    require(data.rank == indices.rank == updates.rank, "its inputs differ in rank")
    for shape in (indices.shape, replace_axis(data.shape, axis, updates.shape[axis])):
        for a, b in zip(shape, updates.shape, strict=True):
            _sizes.common(a, b)
    places = flat_index([data.shape[axis]], [indices])
    if reduction != b"none":
        return _accumulated(data, places, updates, axis, reduction)
    pool = concatenate([data, updates], axis)
    return gather_elements(node, pool, _sources(data, places, axis), axis=axis)


@converts("ScatterND")
def scatter_nd(
    _: Node, data: Value, indices: Value, updates: Value, *, reduction: bytes = b"none"
) -> Value:
    require(indices.rank, "its indices are a scalar")
    depth = _sizes.static(indices.shape[-1], "the length of an index")
    require(0 < depth <= data.rank, f"indices of {depth} do not fit rank {data.rank}")
    count, width = dim.volume(indices.shape[:-1]), dim.volume(data.shape[depth:])
    picks = [indices.take(data.constant(i, INT64), indices.rank - 1) for i in range(depth)]
    places = flat_index(data.shape, picks).reshape([count, 1])
    rows = data.reshape([dim.volume(data.shape[:depth]), width])
    updates = updates.reshape([count, width])
    if reduction != b"none":
        return _accumulated(rows, places, updates, 0, reduction).reshape(data.shape)
    sources = _sources(rows, places, 0).reshape(rows.shape[:1])
    return concatenate([rows, updates], 0).take(sources, 0).reshape(data.shape)


def _hits(data: Value, places: Value, axis: int) -> Value:
    """Whether each place along the axis is that of each update, along a new axis after it."""
    own = coordinates(data, axis, data.rank + 1)
    return apply("eq", own, _spread(places, axis))


def _spread(updates: Value, axis: int) -> Value:
    return updates.reshape(replace_axis(updates.shape, axis, 1, updates.shape[axis]))


def _sources(data: Value, places: Value, axis: int) -> Value:
    """Where each result lies in the data and the updates end to end. The last update wins."""
    size = data.shape[axis]
    numbers = apply("add", _spread(coordinates(places, axis, data.rank), axis), size)
    last = along("max", apply("select", _hits(data, places, axis), numbers, -1), [axis + 1])
    last = last.reshape(replace_axis(places.shape, axis, size))
    return apply("max", last, coordinates(data, axis, data.rank))


def _accumulated(data: Value, places: Value, updates: Value, axis: int, reduction: bytes) -> Value:
    require(reduction in _REDUCTIONS, f"reduction {reduction!r} is unknown")
    mode, neutral = _REDUCTIONS[reduction]
    if data.dtype.kind in "iu":
        limits = np.iinfo(data.dtype)
        neutral = max(limits.min, min(neutral, limits.max))
    terms = apply("select", _hits(data, places, axis), _spread(updates, axis), neutral)
    total = along(mode, terms, [axis + 1], dtype=working_type(data.dtype))
    return apply(reduction.decode(), data, total.reshape(data.shape))
