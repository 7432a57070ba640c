"""Quantized tensors."""

from __future__ import annotations

from typing import Any

from kernelwire._tensors import dim, dtypes
from kernelwire._tensors.dtypes import FLOAT64, INT32
from kernelwire.builder import Tensor
from kernelwire.onnx_backend import _sizes
from kernelwire.onnx_backend._arithmetic import apply, cast
from kernelwire.onnx_backend._ops.layers import compute_type, product
from kernelwire.onnx_backend._refusal import dtype_of, require, supported
from kernelwire.onnx_backend._table import Node, converts
from kernelwire.onnx_backend._value import Value, tensor_or_none

_UINT8 = dtypes.as_dtype("uint8")


@converts("QuantizeLinear")
def quantize(
    _: Node,
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    dtype = dtype_of(output_dtype) if output_dtype else zero_point.dtype if zero_point else _UINT8
    require(not zero_point or zero_point.dtype == dtype, "output_dtype is not the zero point's")
    is_fp8 = dtypes.bits(supported(dtype)) == 8 and not dtypes.is_integer(dtype)
    require(saturate or not is_fp8, "saturate=0 is not supported")
    operands, layout = _scaling(x, scale, zero_point, axis, block_size)
    compute = compute_type(precision)
    return x.like(x.graph.quantize(*operands, **layout, dtype=dtype, compute=compute))


@converts("DequantizeLinear")
def dequantize(
    _: Node,
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    dtype = supported(dtype_of(output_dtype)) if output_dtype else scale.dtype
    operands, layout = _scaling(x, scale, zero_point, axis, block_size)
    return x.like(x.graph.dequantize(*operands, **layout, dtype=dtype))


def _scaling(
    x: Value, scale: Value, zero_point: Value | None, axis: int, block_size: int
) -> tuple[tuple[Tensor, Tensor, Tensor | None], dict[str, Any]]:
    layout = {}
    if dim.volume(scale.shape) == 1:
        scale = scale.reshape([1])
    else:
        layout = {"axis": _sizes.axis_in(axis, x.rank), "block_size": block_size}
    if dtypes.is_integer(scale.dtype):
        scale = cast(scale, FLOAT64)
    zero_point = zero_point and zero_point.reshape(scale.shape)
    return (x.tensor, scale.tensor, tensor_or_none(zero_point)), layout


@converts("DynamicQuantizeLinear")
def dynamic_quantize(node: Node, x: Value) -> list[Value]:
    low, high = (apply(m, x.like(x.graph.reduce(m, x.tensor), []), 0) for m in ("min", "max"))
    # Unlike the whole extent, half of it cannot overflow.
    half_extent = apply("sub", apply("mul", high, 0.5), apply("mul", low, 0.5))
    scale = apply("div", apply("select", apply("eq", half_extent, 0), 0.5, half_extent), 255 / 2)
    zero_point = quantize(node, apply("neg", low), scale)
    return [quantize(node, x, scale, zero_point), scale, zero_point]


@converts("MatMulInteger")
def matmul_integer(
    _: Node, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    if a_zero is not None:
        # A vector holds one for each row.
        a_zero = a_zero.reshape([*a_zero.shape, 1]) if a_zero.rank == 1 < a.rank else a_zero
        a = apply("sub", a, a_zero, dtype=INT32)
    if b_zero is not None:
        b = apply("sub", b, b_zero, dtype=INT32)
    return product(a, b, INT32)
