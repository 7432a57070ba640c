"""Matmul, normalization and softmax."""

from __future__ import annotations

from typing import Any

from kernelwire._tensors import dim, dtypes
from kernelwire._tensors.dtypes import FLOAT64, DType
from kernelwire.builder import Tensor
from kernelwire.onnx_backend import _sizes
from kernelwire.onnx_backend._arithmetic import apply, cast, working_type
from kernelwire.onnx_backend._refusal import dtype_of, require
from kernelwire.onnx_backend._table import Node, converts
from kernelwire.onnx_backend._value import Value


def compute_type(element_type: int | None) -> DType | None:
    """For an attribute that asks for a precision. The graph never computes below float32."""
    return FLOAT64 if element_type and dtype_of(element_type) == FLOAT64 else None


def product(a: Value, b: Value, dtype: DType) -> Value:
    """NumPy's matmul."""
    require(a.rank and b.rank, "a scalar cannot be multiplied as a matrix")
    rows, columns = a.shape[-2:-1], b.shape[-1:] if b.rank > 1 else ()
    a = a.reshape(_sizes.padded(a.shape, 2))
    b = b if columns else b.reshape([*b.shape, 1])
    _sizes.common(a.shape[-1], b.shape[-2])
    batch = _sizes.broadcast(a.shape[:-2], b.shape[:-2])
    tensor = a.graph.matmul(a.tensor, b.tensor, dtype=dtype)
    b.target.prefer_columns(b.tensor)
    return a.like(tensor, tensor.shape).reshape([*batch, *rows, *columns])


@converts("MatMul")
def matmul(_: Node, a: Value, b: Value) -> Value:
    return product(a, b, a.dtype)


@converts("Gemm", since=7)
def gemm(
    _: Node,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,  # noqa: N803
    transB: int = 0,  # noqa: N803
) -> Value:
    require(a.rank == b.rank == 2, f"its operands have ranks {a.rank} and {b.rank}, not 2")
    is_whole = float(alpha).is_integer() and float(beta).is_integer()
    require(is_whole or not dtypes.is_integer(a.dtype), "integers need a whole alpha and beta")
    a, b = a.transpose(1, 0) if transA else a, b.transpose(1, 0) if transB else b
    if beta == 0:
        c = None
    # Only the last step rounds to the operands' type. A bias still fuses into the matmul.
    wide = working_type(a.dtype)
    y = product(a, b, a.dtype if alpha == 1 and c is None else wide)
    if alpha != 1:
        y = apply("mul", y, alpha, dtype=a.dtype if c is None else wide)
    if c is None:
        return y
    require(_sizes.broadcast(y.shape, c.shape) == y.shape, f"C is larger than {list(y.shape)}")
    return apply("add", y, c if beta == 1 else apply("mul", c, beta, dtype=wide), dtype=a.dtype)


@converts("LayerNormalization")
def layer_norm(
    node: Node,
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Value]:
    axis = _sizes.axis_in(axis, x.rank)
    is_fused = _is_per_row(x, axis, scale) and (bias is None or _is_per_row(x, axis, bias))
    weights = [_as_row(x, axis, each) for each in (scale, bias) if each and is_fused]
    options: dict[str, Any] = {"epsilon": epsilon, "axis": axis}
    options["dtype"] = x.dtype if is_fused else working_type(x.dtype)
    options["compute"] = compute_type(stash_type)
    if node.wants(1) or node.wants(2):
        tensor, *statistics = x.graph.layer_norm_with_stats(x.tensor, *weights, **options)
    else:
        tensor, statistics = x.graph.layer_norm(x.tensor, *weights, **options), []
    y = x.like(tensor)
    if not is_fused:
        y = apply("mul", y, scale)
        y = cast(y if bias is None else apply("add", y, bias), x.dtype)
    return [y, *(cast(x.like(each, each.shape), dtype_of(stash_type)) for each in statistics)]


@converts("RMSNormalization")
def rms_norm(
    _: Node, x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    axis = _sizes.axis_in(axis, x.rank)
    weight = _as_row(x, axis, scale) if _is_per_row(x, axis, scale) else None
    dtype = working_type(scale.dtype) if weight is None else scale.dtype
    compute = compute_type(stash_type)
    y = x.like(
        x.graph.rms_norm(x.tensor, weight, epsilon=epsilon, axis=axis, dtype=dtype, compute=compute)
    )
    return apply("mul", y, scale, dtype=scale.dtype) if weight is None else y


def _is_per_row(x: Value, axis: int, weight: Value) -> bool:
    """Whether every normalized row shares the weight, as the graph's norms need."""
    return weight.rank <= x.rank - axis


def _as_row(x: Value, axis: int, weight: Value) -> Tensor:
    return weight.broadcast(x.shape[axis:]).tensor


@converts("Softmax", "LogSoftmax", since=13)
def softmax(node: Node, x: Value, *, axis: int = -1) -> Value:
    axis = _sizes.axis_in(axis, x.rank)
    g = x.graph
    if node.op == "Softmax":
        return x.like(g.softmax(x.tensor, axis, dtype=x.dtype))
    wide = cast(x, working_type(x.dtype)).tensor
    shifted = wide - g.reduce("max", wide, axis, keep_dims=True)
    total = g.reduce("sum", g.exp(shifted), axis, keep_dims=True)
    return x.like(g.pointwise("sub", shifted, g.log(total), dtype=x.dtype))


@converts("Softmax", "LogSoftmax")
def softmax_over_trailing_axes(node: Node, x: Value, *, axis: int = 1) -> Value:
    axis = _sizes.axis_in(axis, x.rank)
    rows = x.reshape([*x.shape[:axis], dim.volume(x.shape[axis:])])
    return softmax(node, rows).reshape(x.shape)
