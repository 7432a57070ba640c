"""Ops that combine the elements along axes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from kernelwire._tensors import dim, dtypes
from kernelwire._tensors.dim import Size
from kernelwire._tensors.dtypes import FLOAT64, INT64, DType
from kernelwire.onnx_backend import _sizes
from kernelwire.onnx_backend._arithmetic import apply, cast, headroom_type, working_type
from kernelwire.onnx_backend._refusal import require
from kernelwire.onnx_backend._table import Node, converts
from kernelwire.onnx_backend._value import Value

_REDUCTIONS = [
    f"Reduce{kind}" for kind in ("L1", "L2", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")
]


@converts(*_REDUCTIONS)
def reduce_by_attribute(
    node: Node, x: Value, *, axes: Sequence[int] = (), keepdims: int = 1
) -> Value:
    return _reduce(node.op, x, axes or range(x.rank), keepdims)


@converts("ReduceSum", since=13)
@converts(*_REDUCTIONS, since=18)
def reduce_by_input(
    node: Node,
    x: Value,
    axes: Value | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Value:
    chosen = [] if axes is None else axes.ints("axes")
    return _reduce(node.op, x, chosen or range(0 if noop_with_empty_axes else x.rank), keepdims)


def _reduce(op: str, x: Value, axes: Sequence[int], keepdims: int) -> Value:
    axes = _sizes.axes_in(axes, x.rank)
    if op == "ReduceL1":
        y = along("sum", apply("abs", x), axes)
    elif op == "ReduceL2":
        y = _l2_norm(x, axes)
    elif op == "ReduceSumSquare":
        y = _sum_of_squares(x, axes, working_type(x.dtype))
    elif op == "ReduceProd":
        y = _product(x, axes)
    elif op == "ReduceMean" and x.dtype == INT64:
        y = _int64_mean(x, axes)
    else:
        y = along(op.removeprefix("Reduce").lower(), x, axes)
    return cast(y, x.dtype).reshape(_reduced_shape(x, axes, keepdims))


def along(
    mode: str,
    x: Value,
    axes: Sequence[int],
    compute: DType | None = None,
    dtype: DType | None = None,
) -> Value:
    """The graph's reduce op. The result keeps the axes, and by default x's type."""
    dtype = x.dtype if dtype is None else dtype
    if not axes:
        return cast(x, dtype)
    tensor = x.graph.reduce(mode, x.tensor, axes, keep_dims=True, dtype=dtype, compute=compute)
    return x.like(tensor, _reduced_shape(x, axes, keepdims=1))


def _sum_of_squares(x: Value, axes: Sequence[int], dtype: DType) -> Value:
    return along("sum", apply("mul", x, x, dtype=dtype), axes)


def _l2_norm(x: Value, axes: Sequence[int]) -> Value:
    if x.dtype == FLOAT64:
        # No type is wider, so a power of two brings the squares into range.
        peak = along("max", apply("abs", x), axes)
        scale = apply("select", apply("lt", peak, 2.0**-480), 2.0**600, x.constant(1))
        scale = apply("select", apply("gt", peak, 2.0**480), 2.0**-600, scale)
        squares = _sum_of_squares(apply("mul", x, scale), axes, FLOAT64)
        return apply("div", apply("sqrt", squares), scale)
    if not dtypes.is_integer(x.dtype):
        return apply("sqrt", _sum_of_squares(x, axes, headroom_type(x.dtype)), dtype=x.dtype)
    # Float64 finds the nearest integer, which may be one too many. Its square is so near the sum
    # that their difference is right in int64 even where both wrap around.
    estimate = apply("sqrt", _sum_of_squares(cast(x, FLOAT64), axes, FLOAT64))
    root = cast(apply("round", estimate), INT64)
    excess = apply("sub", apply("mul", root, root), _sum_of_squares(x, axes, INT64))
    return apply("select", apply("gt", excess, 0), apply("sub", root, 1), root)


def _product(x: Value, axes: Sequence[int]) -> Value:
    if x.rank == 1 and axes and x.data is not None and x.dtype == INT64:
        # Of a shape, so that another shape can depend on it.
        return x.constant(np.prod(x.data, keepdims=True))
    # Partial products leave float32's range long before the whole one does.
    return along("prod", x, axes, None if dtypes.is_integer(x.dtype) else FLOAT64)


def _int64_mean(x: Value, axes: Sequence[int]) -> Value:
    """Sums quotients and remainders apart, as the sum of the elements may not fit."""
    count = dim.volume(x.shape[axis] for axis in axes)

    def divided(dividend: Value) -> tuple[Value, Value]:
        quotient = apply("div", dividend, count)
        return quotient, apply("sub", dividend, apply("mul", quotient, count))

    quotients, remainders = (along("sum", part, axes) for part in divided(x))
    carry, remainder = divided(remainders)
    mean = apply("add", quotients, carry)
    # The true mean is mean + remainder / count, which is truncated towards zero.
    for inward, outward, step in [("lt", "gt", -1), ("gt", "lt", 1)]:
        overshoots = apply("and", apply(inward, remainder, 0), apply(outward, mean, 0))
        mean = apply("select", overshoots, apply("add", mean, step), mean)
    return mean


def _reduced_shape(x: Value, axes: Sequence[int], keepdims: int) -> list[Size]:
    return [1 if a in axes else size for a, size in enumerate(x.shape) if keepdims or a not in axes]


@converts("ArgMax", "ArgMin")
def arg_extreme(
    node: Node, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Value:
    axis = _sizes.axis_in(axis, x.rank)
    last = x.shape[axis] - 1
    if node.op == "ArgMin":
        # Unlike -x, this cannot overflow.
        x = apply("sub", -1, cast(x, INT64)) if dtypes.is_integer(x.dtype) else apply("neg", x)
    if select_last_index:
        x = x.take(apply("sub", last, Value.iota(x.target, last + 1)), axis)
    tensor = x.graph.argmax(x.tensor, axis, keep_dims=bool(keepdims))
    index = x.like(tensor, _reduced_shape(x, [axis], keepdims))
    return apply("sub", last, index) if select_last_index else index


@converts("TopK", since=10)
def top_k(
    _: Node,
    x: Value,
    k: Value,
    *,
    axis: int = -1,
    largest: int = 1,
    sorted: int = 1,  # noqa: ARG001 (Without it, any order will do.)
) -> list[Value]:
    axis = _sizes.axis_in(axis, x.rank)
    count = _sizes.static(k.element("k"), "k")
    require(count > 0, f"k is {count}")
    x.target.assume_at_least(x.shape[axis], count)
    values, indices = x.graph.top_k(x.tensor, count, axis, smallest=not largest)
    return [x.like(values, values.shape), cast(x.like(indices, indices.shape), INT64)]


@converts("CumSum")
def cumulative_sum(
    _: Node, x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0
) -> Value:
    along = _sizes.axis_in(_sizes.static(axis.element("axis"), "axis"), x.rank)
    return x.like(
        x.graph.cumsum(
            x.tensor, along, exclusive=bool(exclusive), reverse=bool(reverse), dtype=x.dtype
        )
    )
