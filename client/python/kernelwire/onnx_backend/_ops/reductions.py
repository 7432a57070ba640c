"""Ops that combine the elements along axes."""

from __future__ import annotations

from collections.abc import Sequence

from kernelwire import _dim, _dtypes
from kernelwire._dim import Size
from kernelwire._dtypes import INT64
from kernelwire.onnx_backend import _sizes
from kernelwire.onnx_backend._arithmetic import apply, cast, working_type
from kernelwire.onnx_backend._table import Node, converts
from kernelwire.onnx_backend._value import Value

_MODES = {f"Reduce{mode.title()}": mode for mode in ("max", "mean", "min", "prod", "sum")}
_MODES |= {"ReduceL1": "sum", "ReduceL2": "sum", "ReduceSumSquare": "sum"}


@converts(*_MODES)
def reduce_by_attribute(
    node: Node, x: Value, *, axes: Sequence[int] = (), keepdims: int = 1
) -> Value:
    return _reduce(node.op, x, axes or range(x.rank), keepdims)


@converts("ReduceSum", since=13)
@converts(*_MODES, since=18)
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
    dtype = x.dtype
    if op == "ReduceL1":
        x = apply("abs", x)
    elif op in ("ReduceL2", "ReduceSumSquare"):
        x = apply("mul", x, x, dtype=working_type(dtype))
    shape = _reduced_shape(x, axes, keepdims)
    if op == "ReduceProd" and x.rank == 1 and axes and x.data is not None and dtype == INT64:
        x = x.constant(_dim.volume(x.elements("its input"))).reshape(shape)
    elif axes:
        mode = _MODES[op]
        x = x.like(
            x.graph.reduce(mode, x.tensor, axes, keep_dims=bool(keepdims), dtype=x.dtype), shape
        )
    return cast(apply("sqrt", x) if op == "ReduceL2" else x, dtype)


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
        x = apply("sub", -1, cast(x, INT64)) if _dtypes.is_integer(x.dtype) else apply("neg", x)
    if select_last_index:
        x = x.take(apply("sub", last, Value.iota(x.target, last + 1)), axis)
    tensor = x.graph.argmax(x.tensor, axis, keep_dims=bool(keepdims))
    index = x.like(tensor, _reduced_shape(x, [axis], keepdims))
    return apply("sub", last, index) if select_last_index else index


@converts("CumSum")
def cumulative_sum(
    _: Node, x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0
) -> Value:
    """Sums a masked copy of the axis for each output, which suits positions but not long scans."""
    along = _sizes.axis_in(_sizes.static(axis.element("axis"), "axis"), x.rank)
    size = x.shape[along]
    places = Value.iota(x.target, size)
    mode = ("g" if reverse else "l") + ("t" if exclusive else "e")
    counts = apply(mode, places, places.reshape([size, 1]))
    rows = x.move_axis(along, x.rank - 1)
    terms = apply("select", counts, rows.reshape([*rows.shape[:-1], 1, size]), 0)
    return _reduce("ReduceSum", terms, [-1], keepdims=0).move_axis(x.rank - 1, along)
