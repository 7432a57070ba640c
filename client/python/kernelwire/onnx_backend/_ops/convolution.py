"""Convolution and pooling."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable

import numpy as np

from kernelwire._tensors import dim, dtypes
from kernelwire._tensors.dtypes import INT64, DType
from kernelwire.onnx_backend import _sizes
from kernelwire.onnx_backend._arithmetic import apply, cast, working_type
from kernelwire.onnx_backend._ops.layers import product
from kernelwire.onnx_backend._ops.reductions import along
from kernelwire.onnx_backend._refusal import require
from kernelwire.onnx_backend._table import Node, converts
from kernelwire.onnx_backend._value import Value
from kernelwire.onnx_backend._windows import Axis, Windows, channels_first, channels_last


@converts("Conv")
def convolution(
    _: Node,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    auto_pad: bytes = b"NOTSET",
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Value:
    """A matmul with a row for each window and a column for each filter."""
    kernel = [_sizes.static(size, "a kernel size") for size in weights.shape[2:]]
    require(kernel_shape in (None, kernel), f"kernel_shape is not that of its weights, {kernel}")
    windows = Windows(x, kernel, strides, dilations, pads, auto_pad)
    filters, channels = (_sizes.static(size, "a channel count") for size in weights.shape[:2])
    require(0 not in weights.shape, "its weights are empty")
    require(group > 0 and filters % group == 0, f"{group} groups do not divide {filters} filters")
    _sizes.common(x.shape[1], group * channels)
    weights = channels_last(weights).reshape([filters, windows.taps, channels])
    rows = x.shape[0] * dim.volume(windows.counts)
    groups = [group] if group > 1 else []

    # Only the last step rounds to x's type.
    wide = working_type(x.dtype)
    products = []
    for taps, seen in windows.parts(x, 0, filters // (group * channels)):
        inner = len(taps) * channels
        a = (
            seen.reshape([rows, len(taps), group, channels]).transpose(2, 0, 1, 3)
            if groups
            else seen
        )
        b = weights.slice(1, taps.start, taps.stop).reshape([*groups, filters // group, inner])
        b = b.transpose(0, 2, 1) if groups else b.transpose(1, 0)
        dtype = x.dtype if bias is None and len(taps) == windows.taps else wide
        products.append(product(a.reshape([*groups, rows, inner]), b, dtype))
    y = functools.reduce(functools.partial(apply, "add"), products)
    y = y.transpose(1, 0, 2).reshape([rows, filters]) if groups else y
    y = (
        cast(y, x.dtype)
        if bias is None
        else apply("add", y, bias.reshape([filters]), dtype=x.dtype)
    )
    return channels_first(y.reshape([x.shape[0], *windows.counts, filters]))


@converts("MaxPool")
def max_pool(
    node: Node,
    x: Value,
    *,
    kernel_shape: list[int],
    auto_pad: bytes = b"NOTSET",
    ceil_mode: int = 0,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    storage_order: int = 0,
    strides: list[int] | None = None,
) -> list[Value]:
    windows = Windows(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    lowest = np.iinfo(x.dtype).min if x.dtype.kind in "iu" else -math.inf
    parts = [seen for _, seen in windows.parts(x, lowest)]
    peaks = _over_taps("max", parts, x.dtype)
    if not node.wants(1):
        return [_pooled(peaks)]

    places = Value.iota(x.target, dim.volume(x.shape))
    order = [0, 1, *(range(x.rank - 1, 1, -1) if storage_order else range(2, x.rank))]
    places = places.reshape([x.shape[axis] for axis in order]).transpose(*order)
    nowhere = np.iinfo(INT64).max
    candidates = (
        apply("select", apply("or", apply("eq", seen, peaks), apply("ne", seen, seen)), at, nowhere)
        for seen, (_, at) in zip(parts, windows.parts(places, nowhere), strict=True)
    )
    return [_pooled(peaks), _pooled(_over_taps("min", candidates, INT64))]


@converts("AveragePool")
def average_pool(
    _: Node,
    x: Value,
    *,
    kernel_shape: list[int],
    auto_pad: bytes = b"NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Value:
    require(dtypes.is_wide_float(x.dtype), f"its input is {x.dtype}; expected floats")
    windows = Windows(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    parts = (seen for _, seen in windows.parts(x, 0))
    sums = _pooled(_over_taps("sum", parts, working_type(x.dtype)))
    count = x.constant(1, INT64)
    for axis in windows.axes:
        taps = _counted_taps(x, axis, bool(count_include_pad))
        count = apply("mul", count.reshape([*count.shape, 1]), taps)
    return apply("div", sums, cast(count, sums.dtype), dtype=x.dtype)


def _counted_taps(x: Value, axis: Axis, counts_padding: bool) -> Value:
    """How many of each window's taps fall on the input, or on that and its padding."""
    starts = apply("mul", Value.iota(x.target, axis.windows), axis.stride)
    offsets = apply("mul", Value.iota(x.target, axis.taps), axis.dilation)
    places = apply("add", starts.reshape([axis.windows, 1]), offsets)
    begin, end = axis.before, axis.before + axis.size
    if counts_padding:
        begin, end = 0, end + axis.after
    counts = apply("and", apply("ge", places, begin), apply("lt", places, end))
    return along("sum", cast(counts, INT64), [1]).reshape([axis.windows])


@converts("GlobalAveragePool", "GlobalMaxPool")
def global_pool(node: Node, x: Value) -> Value:
    return along("max" if node.op == "GlobalMaxPool" else "mean", x, range(2, x.rank))


def _over_taps(mode: str, parts: Iterable[Value], dtype: DType) -> Value:
    """Reduces the parts of `Windows` to one tap."""
    partials = (along(mode, seen, [seen.rank - 2], dtype=dtype) for seen in parts)
    return functools.reduce(functools.partial(apply, "add" if mode == "sum" else mode), partials)


def _pooled(x: Value) -> Value:
    return channels_first(x.reshape([*x.shape[:-2], x.shape[-1]]))
