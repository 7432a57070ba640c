"""Matmul, normalization, reductions, sampling and quantization."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import ml_dtypes

from kernelwire._error import enum_value
from kernelwire._tensors import dtypes, layout
from kernelwire._tensors.dim import Size, maximum_of
from kernelwire._tensors.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, DType, DTypeLike
from kernelwire.builder.core import (
    GraphCore,
    NodeOptions,
    Operand,
    Result,
    broadcast_shapes,
    exact_type,
    is_counted,
    is_weak,
)
from kernelwire.builder.tensor import Tensor
from kernelwire.builder.views import from_front

if TYPE_CHECKING:
    from typing_extensions import Unpack


def _reduced(x: Tensor, axes: Sequence[int], keep_dims: bool) -> list[Size]:
    gone = {from_front(axis, x.ndim) for axis in axes}
    if keep_dims:
        return [1 if axis in gone else size for axis, size in enumerate(x.shape)]
    return [size for axis, size in enumerate(x.shape) if axis not in gone]


def _accumulator_type(a: Tensor, b: Tensor, has_zero_point: bool) -> DType:
    """Of an integer matmul. 32-bit operands keep their type, as in NumPy."""
    if max(a.dtype.itemsize, b.dtype.itemsize) > 1:
        return exact_type(a, b) or INT32
    bound = maximum_of(a.shape[-1])
    for x, is_shifted in ((a, False), (b, has_zero_point)):
        if x.dtype != BOOL:
            limits = ml_dtypes.iinfo(x.dtype)  # type: ignore[no-untyped-call]
            bound *= limits.max - limits.min if is_shifted else max(limits.max, -limits.min)
    return INT32 if bound < 2**31 else INT64


class LayerOps(GraphCore):
    def matmul(
        self,
        a: Tensor,
        b: Tensor,
        *,
        a_scale: Operand | None = None,
        b_scale: Operand | None = None,
        b_zero_point: Operand | None = None,
        c_scale: Operand | None = None,
        **options: Unpack[NodeOptions],
    ) -> Tensor:
        """(a * a_scale) @ ((b - b_zero_point) * b_scale) / c_scale, over the last two dimensions.

        Scales stretch over their tensor: [1] is one per tensor, [m, 1] one per row and [k / 32, n]
        one per block of 32. Integers and bools without scales give int32, or int64 for an int64
        operand or where k is long enough for bytes to overflow int32.
        """
        a, b = self._operand(a), self._operand(b)
        is_scaled = any(scale is not None for scale in (a_scale, b_scale, c_scale))
        exact = None
        if is_scaled or not is_weak(a, b):
            a, b = self._match_weak(a, b)
            dtype = self._float_type(a, b)
        elif is_counted(a, b):
            dtype = exact = _accumulator_type(a, b, b_zero_point is not None)
        else:
            dtype = self._wide_float_type(a, b)
        fields = {
            "a": a,
            "b": b,
            "a_scale": self._optional(a_scale, FLOAT32),
            "b_scale": self._optional(b_scale, FLOAT32),
            "b_zero_point": self._optional(b_zero_point),
            "c_scale": self._optional(c_scale, FLOAT32),
        }
        shape = [*broadcast_shapes(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], b.shape[-1]]
        return self._add_node("matmul", fields, {"c": (shape, dtype)}, options, exact=exact)[0]

    def grouped_matmul(
        self,
        a: Tensor,
        b: Tensor,
        groups: Tensor,
        bias: Tensor | None = None,
        *,
        b_scale: Operand | None = None,
        b_zero_point: Operand | None = None,
        **options: Unpack[NodeOptions],
    ) -> Tensor:
        """c[t, s] = a[t, s] @ b[groups[t, s]] + bias[groups[t, s]], as in a mixture of experts.

        Args:
            a: [tokens, slots, k], or [tokens, 1, k] where a token's slots share their row.
            b: [count, k, n]. It is fastest as the transpose of a [count, n, k] tensor.
            groups: int32 or int64 [tokens, slots]. An id outside the count fails the call.
            bias: [count, n].
            b_scale: Stretches over b as in `matmul`: [count, k / 32, n] is one per block of 32.
            b_zero_point: Likewise.
            options: As for every op.
        """
        a, b = self._match_weak(self._operand(a), self._operand(b))
        fields = {
            "a": a,
            "b": b,
            "groups": groups,
            "bias": bias,
            "b_scale": self._optional(b_scale, FLOAT32),
            "b_zero_point": self._optional(b_zero_point),
        }
        result = [*self._operand(groups).shape, b.shape[-1]], self._float_type(a, b)
        return self._add_node("grouped_matmul", fields, {"c": result}, options)[0]

    def layer_norm(
        self,
        x: Tensor,
        scale: Tensor | None = None,
        bias: Tensor | None = None,
        *,
        epsilon: float | None = None,
        axis: int = -1,
        **options: Unpack[NodeOptions],
    ) -> Tensor:
        """Normalizes the dimensions from `axis` on. Epsilon defaults to 1e-5."""
        fields = {"x": x, "scale": scale, "bias": bias, "epsilon": epsilon, "axis": axis}
        return self._add_node("layer_norm", fields, {"y": self._like(x)}, options)[0]

    def layer_norm_with_stats(
        self,
        x: Tensor,
        scale: Tensor | None = None,
        bias: Tensor | None = None,
        *,
        epsilon: float | None = None,
        axis: int = -1,
        **options: Unpack[NodeOptions],
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Also gives the mean and 1 / sqrt(variance + epsilon), in float32 or float64."""
        fields = {"x": x, "scale": scale, "bias": bias, "epsilon": epsilon, "axis": axis}
        shape = _reduced(x, range(from_front(axis, x.ndim), x.ndim), keep_dims=True)
        statistic = shape, FLOAT64 if x.dtype == FLOAT64 else FLOAT32
        results = {"y": self._like(x), "mean": statistic, "inv_std": statistic}
        y, mean, inv_std = self._add_node("layer_norm", fields, results, options)
        return y, mean, inv_std

    def rms_norm(
        self,
        x: Tensor,
        scale: Tensor | None = None,
        *,
        epsilon: float | None = None,
        axis: int = -1,
        **options: Unpack[NodeOptions],
    ) -> Tensor:
        """x / sqrt(mean(x^2) + epsilon) * scale, with the defaults of layer_norm."""
        fields = {"x": x, "scale": scale, "epsilon": epsilon, "axis": axis}
        return self._add_node("rms_norm", fields, {"y": self._like(x)}, options)[0]

    def softmax(self, x: Tensor, axis: int = -1, **options: Unpack[NodeOptions]) -> Tensor:
        return self._add_node("softmax", {"x": x, "axis": axis}, {"y": self._like(x)}, options)[0]

    def reduce(
        self,
        mode: str,
        x: Tensor,
        axes: int | Sequence[int] | None = None,
        *,
        keep_dims: bool = False,
        **options: Unpack[NodeOptions],
    ) -> Tensor:
        """The "sum", "mean", "min", "max" or "prod" over `axes`, which default to all.

        Of integers and bools, a sum or a product is int64, and a mean is at least float32.
        """
        axes = [] if axes is None else layout.spread((axes,))
        number = enum_value("REDUCE_MODE", mode)
        fields = {"mode": number, "x": x, "axes": axes, "keep_dims": keep_dims}
        exact = None if mode == "mean" else exact_type(x)
        if mode in ("sum", "prod") and is_counted(x):
            exact = INT64
        dtype = self._wide_float_type(x) if exact is None else exact
        if mode in ("min", "max") and not dtypes.is_wide_float(x.dtype):
            dtype = x.dtype
        result = _reduced(x, axes or range(x.ndim), keep_dims), dtype
        return self._add_node("reduce", fields, {"y": result}, options, exact=exact)[0]

    def argmax(
        self, x: Tensor, axis: int = -1, *, keep_dims: bool = False, **options: Unpack[NodeOptions]
    ) -> Tensor:
        """The index of the first largest element, as int64 by default."""
        fields = {"x": x, "axis": axis, "keep_dims": keep_dims}
        result = _reduced(x, [axis], keep_dims), INT64
        return self._add_node("argmax", fields, {"indices": result}, options, exact=exact_type(x))[
            0
        ]

    def top_k(
        self,
        x: Tensor,
        k: int,
        axis: int = -1,
        *,
        smallest: bool = False,
        index_dtype: DTypeLike = "int64",
        **options: Unpack[NodeOptions],
    ) -> tuple[Tensor, Tensor]:
        """The k largest elements along `axis`, the largest first, and their indices.

        Equal elements keep their order, and NaN counts as the largest.
        """
        fields = {"x": x, "k": k, "axis": axis, "smallest": smallest}
        shape = [k if i == from_front(axis, x.ndim) else size for i, size in enumerate(x.shape)]
        results = {"values": (shape, x.dtype), "indices": (shape, dtypes.as_dtype(index_dtype))}
        values, indices = self._add_node("top_k", fields, results, options, exact=exact_type(x))
        values._follows_graph = x._follows_graph and options.get("dtype") is None
        return values, indices

    def cumsum(
        self,
        x: Tensor,
        axis: int = -1,
        *,
        exclusive: bool = False,
        reverse: bool = False,
        **options: Unpack[NodeOptions],
    ) -> Tensor:
        """Running sums along `axis`. Those of integers and booleans are int64 by default."""
        fields = {"x": x, "axis": axis, "exclusive": exclusive, "reverse": reverse}
        exact = INT64 if is_counted(x) else None
        result = x.shape, exact or self._wide_float_type(x)
        return self._add_node("cumsum", fields, {"y": result}, options, exact=exact)[0]

    def sample(
        self,
        logits: Tensor,
        *,
        temperature: Operand | None = None,
        top_k: Operand | None = None,
        top_p: Operand | None = None,
        min_p: Operand | None = None,
        seed: Operand | None = None,
        offset: Operand | None = None,
        entries: tuple[Tensor, Tensor] | None = None,
        bias: Operand | None = None,
        factor: Operand | None = None,
        penalty: Operand | None = None,
        **options: Unpack[NodeOptions],
    ) -> Tensor:
        """Draws an int32 token from each row; the likeliest if there is no temperature.

        Each setting holds one value or one per row. Without a seed, every call gets a fresh one.
        With a seed, advance `offset` with every draw.

        `entries` are offsets [rows + 1] into a list of tokens, and that list. Each of those logits
        gains its `bias`, is lowered by its `factor`, and loses its `penalty`.
        """
        entry_offsets, entry_tokens = entries or (None, None)
        fields = {
            "logits": logits,
            "temperature": self._optional(temperature, FLOAT32),
            "top_k": self._optional(top_k, INT32),
            "top_p": self._optional(top_p, FLOAT32),
            "min_p": self._optional(min_p, FLOAT32),
            "seed": self._optional(seed, INT64),
            "offset": self._optional(offset, INT64),
            "entry_offsets": entry_offsets,
            "entry_tokens": entry_tokens,
            "bias": self._optional(bias, FLOAT32),
            "factor": self._optional(factor, FLOAT32),
            "penalty": self._optional(penalty, FLOAT32),
        }
        return self._add_node("sample", fields, {"tokens": (logits.shape[:-1], INT32)}, options)[0]

    def sample_with_logprobs(
        self, logits: Tensor, top_count: int = 1, **settings: Any
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Also gives each token's log-probability, the `top_count` likeliest tokens, and theirs.

        Those follow from the logits alone, whatever the settings, which are those of `sample`.
        """
        tokens = self.sample(logits, **settings)
        top = *logits.shape[:-1], top_count
        logprobs = self._add_tensor(tokens.shape, FLOAT32, is_virtual=True)
        top_tokens = self._add_tensor(top, INT32, is_virtual=True)
        top_logprobs = self._add_tensor(top, FLOAT32, is_virtual=True)
        op = self.proto.nodes[-1].sample
        op.logprobs, op.top_count = logprobs.uid, top_count
        op.top_tokens, op.top_logprobs = top_tokens.uid, top_logprobs.uid
        return tokens, logprobs, top_tokens, top_logprobs

    def quantize(
        self,
        x: Tensor,
        scale: Operand,
        zero_point: Operand | None = None,
        *,
        axis: int = -1,
        block_size: int = 0,
        **options: Unpack[NodeOptions],
    ) -> Tensor:
        """saturate(round(x / scale) + zero_point), in `dtype`, the zero point's type or int8.

        The scale is [1], one per index of `axis`, or has x's shape with `axis` cut into blocks.
        """
        dtype = zero_point.dtype if isinstance(zero_point, Tensor) else dtypes.as_dtype("int8")
        fields = self._quantization(x, scale, zero_point, axis, block_size)
        return self._add_node("quantize", fields, {"y": (x.shape, dtype)}, options)[0]

    def dequantize(
        self,
        x: Tensor,
        scale: Operand,
        zero_point: Operand | None = None,
        *,
        axis: int = -1,
        block_size: int = 0,
        **options: Unpack[NodeOptions],
    ) -> Tensor:
        """(x - zero_point) * scale, laid out as in quantize."""
        fields = self._quantization(x, scale, zero_point, axis, block_size)
        return self._add_node("dequantize", fields, {"y": self._like(x)}, options)[0]

    def _quantization(
        self, x: Tensor, scale: Operand, zero_point: Operand | None, axis: int, block_size: int
    ) -> dict[str, object]:
        return {
            "x": x,
            "scale": self._operand(scale, FLOAT32),
            "zero_point": self._optional(zero_point),
            "axis": axis,
            "block_size": block_size,
        }

    def _like(self, x: Tensor) -> Result:
        return x.shape, self._float_type(x)
