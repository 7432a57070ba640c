"""Functions of each element."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from kernelwire._tensors import dtypes
from kernelwire._tensors.dtypes import BOOL, FLOAT32, FLOAT64, INT64, DType
from kernelwire.onnx_backend._arithmetic import apply, cast, headroom_type, working_type
from kernelwire.onnx_backend._refusal import dtype_of, require, supported
from kernelwire.onnx_backend._table import Node, converts
from kernelwire.onnx_backend._value import Value

_UNARY = ["Abs", "Ceil", "Cos", "Erf", "Exp", "Floor", "Log", "Neg", "Not", "Reciprocal", "Round"]
_UNARY += ["Sigmoid", "Sin", "Softplus", "Sqrt", "Tanh"]
_BINARY = {op: op.lower() for op in ("Add", "And", "Div", "Mul", "Or", "Sub", "Xor")}
_BINARY |= {
    "Equal": "eq",
    "Greater": "gt",
    "GreaterOrEqual": "ge",
    "Less": "lt",
    "LessOrEqual": "le",
}
_FP8_TYPES = dtypes.as_dtype("fp8_e4m3"), dtypes.as_dtype("fp8_e5m2")


@converts(*_UNARY)
def unary(node: Node, x: Value) -> Value:
    return apply(node.op.lower(), x)


@converts(*_BINARY)
def binary(node: Node, a: Value, b: Value) -> Value:
    return apply(_BINARY[node.op], a, b)


@converts("Pow")
def power(_: Node, base: Value, exponent: Value) -> Value:
    if not dtypes.is_integer(base.dtype):
        return apply("pow", base, exponent, compute=FLOAT64 if _exceeds_float32(exponent) else None)
    if dtypes.is_integer(exponent.dtype):
        return apply("pow", base, exponent)
    # Whole powers are computed in integers, as float64 holds only 53 of their bits.
    is_whole = apply("eq", exponent, apply("floor", exponent))
    exact = apply("pow", base, cast(exponent, INT64))
    return apply("select", is_whole, exact, apply("pow", base, exponent, compute=FLOAT64))


def _exceeds_float32(x: Value) -> bool:
    """Whether it may hold an integer that float32 would round, and so turn from odd to even."""
    if not dtypes.is_integer(x.dtype):
        return False
    return (
        x.data is None or x.data.dtype == object or bool((x.data.astype(FLOAT32) != x.data).any())
    )


@converts("Max", "Min")
def extreme(node: Node, first: Value, *others: Value) -> Value:
    return functools.reduce(functools.partial(apply, node.op.lower()), others, first)


@converts("Sum")
def sum_of(_: Node, first: Value, *others: Value) -> Value:
    if not others:
        return first
    partial_sum = _total([first, *others[:-1]], working_type(first.dtype))
    return apply("add", partial_sum, others[-1], dtype=first.dtype)


@converts("Mean")
def mean_of(_: Node, first: Value, *others: Value) -> Value:
    total = _total([first, *others], headroom_type(first.dtype))
    return apply("div", total, 1 + len(others), dtype=first.dtype)


def _total(terms: Sequence[Value], dtype: DType) -> Value:
    return functools.reduce(functools.partial(apply, "add", dtype=dtype), terms)


@converts("Where")
def where(_: Node, condition: Value, x: Value, y: Value) -> Value:
    return apply("select", condition, x, y)


@converts("Mod")
def mod(_: Node, a: Value, b: Value, *, fmod: int = 0) -> Value:
    require(dtypes.is_integer(a.dtype), f"it is supported for integers, not for {a.dtype}")
    rest = apply("sub", a, apply("mul", apply("div", a, b), b))
    if fmod:
        return rest
    signs_differ = apply("xor", apply("lt", rest, 0), apply("lt", b, 0))
    wraps = apply("and", signs_differ, apply("ne", rest, 0))
    return apply("select", wraps, apply("add", rest, b), rest)


@converts("Sign")
def sign(_: Node, x: Value) -> Value:
    return apply("select", apply("gt", x, 0), 1, apply("select", apply("lt", x, 0), -1, x))


@converts("IsNaN")
def is_nan(_: Node, x: Value) -> Value:
    return apply("ne", x, x)


@converts("IsInf")
def is_inf(_: Node, x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    # Some types cannot hold an infinity to compare with, and NaN equals nothing.
    ends = -math.inf if detect_negative else math.nan, math.inf if detect_positive else math.nan
    return apply("or", *(apply("eq", x, x.constant(end, FLOAT32)) for end in ends))


@converts("Relu")
def relu(_: Node, x: Value) -> Value:
    return apply("max", x, 0) if dtypes.is_integer(x.dtype) else apply("relu", x)


@converts("LeakyRelu")
def leaky_relu(_: Node, x: Value, *, alpha: float = 0.01) -> Value:
    return apply("relu", x, relu_slope=alpha)


@converts("PRelu", since=7)
def prelu(_: Node, x: Value, slope: Value) -> Value:
    return apply("select", apply("lt", x, 0), apply("mul", x, slope), x)


@converts("Elu")
def elu(_: Node, x: Value, *, alpha: float = 1.0) -> Value:
    return apply("elu", x, elu_alpha=alpha)


@converts("Gelu")
def gelu(_: Node, x: Value, *, approximate: bytes = b"none") -> Value:
    require(approximate in (b"none", b"tanh"), f"approximate={approximate!r} is unknown")
    return apply("gelu_tanh" if approximate == b"tanh" else "gelu", x)


@converts("Swish")
def swish(_: Node, x: Value, *, alpha: float = 1.0) -> Value:
    return apply("swish", x, swish_beta=alpha)


@converts("HardSigmoid")
def hard_sigmoid(_: Node, x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return _ramp(x, alpha, beta, x.dtype)


@converts("HardSwish")
def hard_swish(_: Node, x: Value) -> Value:
    return apply("mul", x, _ramp(x, 1 / 6, 0.5, working_type(x.dtype)))


def _ramp(x: Value, slope: float, intercept: float, dtype: DType) -> Value:
    """slope * x + intercept, clamped to [0, 1]."""
    line = apply("add", apply("mul", x, slope, dtype=working_type(x.dtype)), intercept)
    return apply("relu", line, dtype=dtype, relu_upper_clip=1)


@converts("Clip", since=11)
def clip(_: Node, x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    x = x if low is None else apply("max", x, low)
    return x if high is None else apply("min", x, high)


@converts("Clip")
def clip_by_attributes(
    node: Node, x: Value, *, min: float | None = None, max: float | None = None
) -> Value:
    bounds = (None if bound is None else x.constant(bound, FLOAT32) for bound in (min, max))
    return clip(node, x, *bounds)


@converts("Cast", since=6)
def cast_to(
    node: Node, x: Value, *, to: int, saturate: int = 1, round_mode: bytes = b"up"
) -> Value:
    like = Value.empty(x.target, (0,), dtype_of(to))
    return cast_like(node, x, like, saturate=saturate, round_mode=round_mode)


@converts("CastLike")
def cast_like(
    _: Node, x: Value, like: Value, *, saturate: int = 1, round_mode: bytes = b"up"
) -> Value:
    is_e8m0 = like.dtype == dtypes.as_dtype("fp8_e8m0")
    rounding = round_mode.decode(errors="replace")
    require(not is_e8m0, f"rounding {rounding} to {like.dtype} is not supported")
    if saturate and like.dtype in _FP8_TYPES:
        return x.like(x.graph.quantize(x.tensor, 1.0, dtype=like.dtype))
    return cast(x, supported(like.dtype))


@converts("Identity")
def identity(_: Node, x: Value) -> Value:
    return x


@converts("Dropout", since=7)
def dropout(
    node: Node,
    x: Value,
    _ratio: Value | None = None,
    training_mode: Value | None = None,
    *,
    ratio: float = 0.5,  # noqa: ARG001 (It and the seed apply only in training.)
    seed: int = 0,  # noqa: ARG001
) -> list[Value | None]:
    is_training = training_mode is not None and training_mode.element("training_mode")
    require(not is_training, "training_mode is not supported")
    kept = x.constant(1, BOOL if node.opset >= 10 else x.dtype)
    return [x, kept.broadcast(x.shape) if node.wants(1) else None]
