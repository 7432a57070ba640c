"""Ops that pick elements."""

from __future__ import annotations

import math
from collections.abc import Sequence

from kernelwire._tensors import dim
from kernelwire._tensors.dim import Size
from kernelwire._tensors.dtypes import INT64
from kernelwire.builder.views import replace_axis
from kernelwire.onnx_backend import _sizes
from kernelwire.onnx_backend._arithmetic import apply, cast
from kernelwire.onnx_backend._refusal import require
from kernelwire.onnx_backend._table import Node, converts
from kernelwire.onnx_backend._value import Value


@converts("Slice")
def slice_by_attributes(
    _: Node, x: Value, *, starts: list[int], ends: list[int], axes: list[int] | None = None
) -> Value:
    return _slice(x, starts, ends, axes, None)


@converts("Slice", since=10)
def slice_by_inputs(
    _: Node,
    x: Value,
    starts: Value,
    ends: Value,
    axes: Value | None = None,
    steps: Value | None = None,
) -> Value:
    return _slice(
        x,
        starts.elements("starts"),
        ends.elements("ends"),
        None if axes is None else axes.ints("axes"),
        None if steps is None else steps.ints("steps"),
    )


def _slice(
    x: Value,
    starts: Sequence[Size],
    ends: Sequence[Size],
    axes: list[int] | None,
    steps: list[int] | None,
) -> Value:
    axes = _sizes.axes_in(range(len(starts)) if axes is None else axes, x.rank)
    steps = steps or [1] * len(starts)
    require(len(starts) == len(ends) == len(axes) == len(steps), "its lists differ in length")
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        require(step != 0, "a step is 0")
        if step > 0:
            first, last = (_position(x, axis, bound, 0) for bound in (start, end))
            x = x.slice(axis, first, _no_less(x, last, first), step)
        else:
            first, last = (_position(x, axis, bound, -1) for bound in (start, end))
            extent = _no_less(x, first, last) - last
            count = -(extent // step) if isinstance(extent, int) else dim.divide(extent, -step)
            x = x.take(apply("add", apply("mul", Value.iota(x.target, count), step), first), axis)
    return x


def _position(x: Value, axis: int, bound: Size, shift: int) -> Size:
    """Counts a bound from the front, and clamps it to [shift, size + shift].

    Where clamping would depend on a call's sizes, it is left out, and calls that need it fail.
    """
    size = x.shape[axis]
    if bound != 0 and dim.bounds(bound)[1] <= 0:
        x.target.assume_at_least(-1, bound)
        bound = bound + size
    else:
        x.target.assume_at_least(bound, 0)
    if dim.bounds(bound - size)[0] >= shift:
        return size + shift
    if dim.bounds(bound)[1] <= shift:
        return shift
    x.target.assume_at_least(bound, shift)
    x.target.assume_at_least(size + shift, bound)
    return bound


def _no_less(x: Value, size: Size, least: Size) -> Size:
    if dim.bounds(size - least)[1] <= 0:
        return least
    x.target.assume_at_least(size, least)
    return size


@converts("Gather")
def gather(node: Node, data: Value, indices: Value, *, axis: int = 0) -> Value:
    return data.take(indices, _sizes.axis_in(axis, data.rank), wraps=node.wraps_indices)


@converts("GatherElements")
def gather_elements(node: Node, data: Value, indices: Value, *, axis: int = 0) -> Value:
    require(data.rank == indices.rank, f"ranks {data.rank} and {indices.rank} differ")
    places = [coordinates(indices, each, indices.rank) for each in range(indices.rank)]
    places[_sizes.axis_in(axis, data.rank)] = indices
    return _gather_at(data, places, wraps=node.wraps_indices)


@converts("GatherND")
def gather_nd(_: Node, data: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    require(0 <= batch_dims < indices.rank, f"batch_dims is {batch_dims}")
    depth = _sizes.static(indices.shape[-1], "the length of an index")
    require(0 < depth <= data.rank - batch_dims, f"indices of {depth} do not fit rank {data.rank}")
    batches = [coordinates(indices, axis, indices.rank - 1) for axis in range(batch_dims)]
    picks = [indices.take(data.constant(i, INT64), indices.rank - 1) for i in range(depth)]
    return _gather_at(data, batches + picks)


def _gather_at(data: Value, places: Sequence[Value], *, wraps: bool = True) -> Value:
    """NumPy's data[*places]."""
    rows = data.reshape([dim.volume(data.shape[: len(places)]), *data.shape[len(places) :]])
    return rows.take(flat_index(data.shape, places, wraps=wraps), 0)


def flat_index(shape: Sequence[Size], places: Sequence[Value], *, wraps: bool = True) -> Value:
    """Joins indices along the first axes of `shape` into row-major ones."""
    row = places[0].constant(0, INT64)
    for size, place in zip(shape, places, strict=False):
        # Looking it up wraps a negative one, and fails the call for one that is out of range.
        checked = Value.iota(place.target, size).take(place, 0, wraps=wraps)
        row = apply("add", apply("mul", row, size), checked)
    return row


@converts("OneHot", since=11)
def one_hot(_: Node, indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    axis = _sizes.axis_in(axis, indices.rank + 1)
    count = depth.element("depth")
    if isinstance(count, float):
        require(math.isfinite(count), f"depth is {count}")
        count = int(count)
    indices.target.assume_at_least(count, 1)
    require(values.shape == (2,), f"values is {list(values.shape)}; expected [2]")
    off, on = (values.slice(0, each, each + 1) for each in range(2))
    wanted = cast(indices, INT64).reshape([*indices.shape[:axis], 1, *indices.shape[axis:]])
    wanted = apply("select", apply("lt", wanted, 0), apply("add", wanted, count), wanted)
    classes = Value.iota(indices.target, count).reshape([count, *[1] * (indices.rank - axis)])
    return apply("select", apply("eq", wanted, classes), on, off)


@converts("Trilu")
def trilu(_: Node, x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    require(x.rank >= 2, f"its input has rank {x.rank}")
    diagonal = apply("sub", coordinates(x, x.rank - 1, x.rank), coordinates(x, x.rank - 2, x.rank))
    keeps = apply("ge" if upper else "le", diagonal, 0 if k is None else k.reshape([]))
    return apply("select", keeps, x, 0)


def coordinates(x: Value, axis: int, rank: int) -> Value:
    """The coordinates along one of x's axes, ready to broadcast at `rank`."""
    size = x.shape[axis]
    return Value.iota(x.target, size).reshape(replace_axis((1,) * rank, axis, size))
