"""Values that follow from attributes and shapes, and branches on them."""

from __future__ import annotations

import math
from collections.abc import Sequence

import onnx

from kernelwire._tensors import dim, dtypes
from kernelwire._tensors.dim import Dim
from kernelwire._tensors.dtypes import FLOAT32, FLOAT64, INT64
from kernelwire.onnx_backend import _sizes
from kernelwire.onnx_backend._arithmetic import apply, cast
from kernelwire.onnx_backend._refusal import RefusalError, require
from kernelwire.onnx_backend._table import Node, converts
from kernelwire.onnx_backend._value import Value


@converts("Constant")
def constant(
    node: Node,
    *,
    value: onnx.TensorProto | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
) -> Value:
    given = [v for v in (value, value_float, value_floats, value_int, value_ints) if v is not None]
    require(len(given) == 1, "it needs exactly one value")
    if value is not None:
        return Value.from_proto(node.target, value)
    is_float = value_int is None and value_ints is None
    return Value.known(node.target, given[0], FLOAT32 if is_float else INT64)


@converts("Shape")
def shape_of(_: Node, x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return x.constant(x.shape[start:end], INT64)


@converts("Size")
def size_of(_: Node, x: Value) -> Value:
    return x.constant(dim.volume(x.shape), INT64)


@converts("ConstantOfShape")
def constant_of_shape(node: Node, shape: Value, *, value: onnx.TensorProto | None = None) -> Value:
    fill = shape.constant(0, FLOAT32) if value is None else Value.from_proto(node.target, value)
    return fill.reshape([]).broadcast(shape.elements("the shape"))


@converts("Range")
def range_of(
    node: Node,
    start: Value,
    limit: Value,
    delta: Value,
    *,
    stash_type: int = 1,  # noqa: ARG001 (It is a lower bound, and floats are computed in float64.)
) -> Value:
    step = _sizes.static(delta.element("delta"), "delta")
    require(step != 0, "delta is 0")
    first = start.element("start")
    extent = limit.element("limit") - first
    if isinstance(extent, Dim):
        count = dim.divide(extent, step)
        node.target.assume_at_least(count, 0)
    else:
        require(math.isfinite(extent / step), "its bounds are not finite")
        count = max(int(-(-extent // step)), 0)
    result = cast(
        Value.iota(node.target, count), INT64 if dtypes.is_integer(start.dtype) else FLOAT64
    )
    result = result if step == 1 else apply("mul", result, step)
    return cast(result if first == 0 else apply("add", result, first), start.dtype)


@converts("If")
def branch(
    node: Node,
    condition: Value,
    *,
    then_branch: onnx.GraphProto | None = None,
    else_branch: onnx.GraphProto | None = None,
) -> Sequence[Value | None]:
    taken = then_branch if condition.element("the condition") else else_branch
    if not isinstance(taken, onnx.GraphProto):
        raise RefusalError("a branch is missing")
    return node.inline(taken)
