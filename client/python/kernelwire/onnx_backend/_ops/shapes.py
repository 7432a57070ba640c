"""Ops that rearrange elements."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from kernelwire._tensors import dim
from kernelwire._tensors.dim import Size
from kernelwire.builder.views import replace_axis
from kernelwire.onnx_backend import _sizes
from kernelwire.onnx_backend._refusal import require
from kernelwire.onnx_backend._table import Node, converts
from kernelwire.onnx_backend._value import Value, concatenate


@converts("Reshape", since=5)
def reshape(_: Node, x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    sizes = shape.elements("the shape")
    if not allowzero:
        require(0 not in sizes[x.rank :], f"{sizes} copies a dimension beyond rank {x.rank}")
        sizes = [x.shape[axis] if size == 0 else size for axis, size in enumerate(sizes)]
    if sizes.count(-1) == 1:
        sizes[sizes.index(-1)] = _sizes.quotient(dim.volume(x.shape), -dim.volume(sizes))
    for size in sizes:
        x.target.assume_at_least(size, 0)
    return x.reshape(sizes)


@converts("Flatten")
def flatten(_: Node, x: Value, *, axis: int = 1) -> Value:
    require(-x.rank <= axis <= x.rank, f"axis {axis} is outside rank {x.rank}")
    return x.reshape([dim.volume(x.shape[:axis]), dim.volume(x.shape[axis:])])


@converts("Squeeze")
def squeeze_by_attribute(_: Node, x: Value, *, axes: list[int] | None = None) -> Value:
    if axes is None:
        require(_sizes.is_static(x.shape), f"without axes, it would guess which of {x.shape} are 1")
        axes = [axis for axis, size in enumerate(x.shape) if size == 1]
    gone = _sizes.axes_in(axes, x.rank)
    for axis in gone:
        _sizes.common(x.shape[axis], 1)
    return x.reshape([size for axis, size in enumerate(x.shape) if axis not in gone])


@converts("Squeeze", since=13)
def squeeze(node: Node, x: Value, axes: Value | None = None) -> Value:
    return squeeze_by_attribute(node, x, axes=None if axes is None else axes.ints("axes"))


@converts("Unsqueeze")
def unsqueeze_by_attribute(_: Node, x: Value, *, axes: list[int]) -> Value:
    shape = list(x.shape)
    for axis in sorted(_sizes.axes_in(axes, x.rank + len(axes))):
        shape.insert(axis, 1)
    return x.reshape(shape)


@converts("Unsqueeze", since=13)
def unsqueeze(node: Node, x: Value, axes: Value) -> Value:
    return unsqueeze_by_attribute(node, x, axes=axes.ints("axes"))


@converts("Transpose")
def transpose(_: Node, x: Value, *, perm: list[int] | None = None) -> Value:
    order = list(reversed(range(x.rank))) if perm is None else perm
    require(sorted(order) == list(range(x.rank)), f"{order} does not permute {x.rank} axes")
    return x.transpose(*order)


@converts("Expand")
def expand(_: Node, x: Value, shape: Value) -> Value:
    return x.broadcast(shape.elements("the shape"))


@converts("Tile", since=6)
def tile(_: Node, x: Value, repeats: Value) -> Value:
    counts = repeats.elements("repeats")
    require(len(counts) == x.rank, f"it has {len(counts)} repeats for rank {x.rank}")
    for axis, count in enumerate(counts):
        shape, size = x.shape, x.shape[axis]
        if count != 1:
            x = x.reshape(replace_axis(shape, axis, 1, size))
            x = x.broadcast(replace_axis(shape, axis, count, size))
            x = x.reshape(replace_axis(shape, axis, count * size))
    return x


@converts("Concat", since=4)
def concat(_: Node, first: Value, *others: Value, axis: int) -> Value:
    return concatenate([first, *others], _sizes.axis_in(axis, first.rank))


@converts("Split", since=2)
def split_by_attribute(
    node: Node, x: Value, *, axis: int = 0, split: Sequence[Size] | None = None
) -> list[Value]:
    axis = _sizes.axis_in(axis, x.rank)
    size, parts = x.shape[axis], len(node.outputs)
    if split is None and isinstance(size, int) and node.opset >= 18:
        part = -(-size // parts)
        split = [min(part, max(size - index * part, 0)) for index in range(parts)]
    elif split is None:
        split = [dim.divide(size, parts)] * parts
    require(len(split) == parts, f"it has {len(split)} sizes for {parts} outputs")
    for length in split:
        node.target.assume_at_least(length, 0)
    edges = [0, *itertools.accumulate(split)]
    _sizes.common(size, edges[-1])
    return [x.slice(axis, begin, end) for begin, end in itertools.pairwise(edges)]


@converts("Split", since=13)
def split_by_input(
    node: Node,
    x: Value,
    split: Value | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
) -> list[Value]:
    require(num_outputs in (None, len(node.outputs)), "num_outputs is not the number of outputs")
    sizes = None if split is None else split.elements("split")
    return split_by_attribute(node, x, axis=axis, split=sizes)


@converts("Pad", since=11)
def pad(
    node: Node,
    x: Value,
    pads: Value,
    fill: Value | None = None,
    axes: Value | None = None,
    *,
    mode: bytes = b"constant",
) -> Value:
    name = mode.decode(errors="replace")
    require(name == "constant", f"mode {name} is not supported, only constant")
    chosen = range(x.rank) if axes is None else _sizes.axes_in(axes.ints("axes"), x.rank)
    widths = pads.elements("pads")
    require(len(widths) == 2 * len(chosen), f"it has {len(widths)} pads for {len(chosen)} axes")
    element = (x.constant(0) if fill is None else fill).reshape([])
    for index, axis in enumerate(chosen):
        ends = widths[index :: len(chosen)]
        cuts = [-width if isinstance(width, int) and width < 0 else 0 for width in ends]
        node.target.assume_at_least(x.shape[axis], sum(cuts))
        x = x.slice(axis, cuts[0], x.shape[axis] - cuts[1])
        before, after = (
            element.broadcast(replace_axis(x.shape, axis, width + cut))
            for width, cut in zip(ends, cuts, strict=True)
        )
        x = concatenate([before, x, after], axis)
    return x
