"""The norms of [N, C, ...] that have a scale and a bias for each channel."""

from __future__ import annotations

from kernelwire._tensors import dim
from kernelwire._tensors.dim import Size
from kernelwire._tensors.dtypes import FLOAT64, DType
from kernelwire.onnx_backend._arithmetic import apply, cast, working_type
from kernelwire.onnx_backend._ops.layers import compute_type
from kernelwire.onnx_backend._ops.reductions import along
from kernelwire.onnx_backend._refusal import require
from kernelwire.onnx_backend._table import Node, converts
from kernelwire.onnx_backend._value import Value


@converts("BatchNormalization", since=9)
def batch_norm(
    _: Node,
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> list[Value]:
    wide = FLOAT64 if FLOAT64 in (scale.dtype, mean.dtype) else working_type(x.dtype)
    center, spread = _per_channel(x, mean), _per_channel(x, variance)
    if training_mode:
        others = [0, *range(2, x.rank)]
        center = along("mean", x, others, dtype=wide)
        deviation = apply("sub", x, center, dtype=wide)
        spread = along("mean", apply("mul", deviation, deviation), others)
    deviation = apply("sub", x, center, dtype=wide)
    root = apply("sqrt", apply("add", cast(spread, wide), epsilon))
    y = _affine(
        deviation, apply("div", cast(scale, wide), root.reshape(scale.shape)), bias, x.dtype
    )
    if not training_mode:
        return [y]
    return [y, _blend(mean, center, momentum), _blend(variance, spread, momentum)]


def _blend(running: Value, current: Value, momentum: float) -> Value:
    kept = apply("mul", running, momentum, dtype=current.dtype)
    added = apply("mul", current.reshape(running.shape), 1 - momentum)
    return apply("add", kept, added, dtype=running.dtype)


@converts("GroupNormalization", since=21)
def group_norm(
    _: Node,
    x: Value,
    scale: Value,
    bias: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    require(num_groups > 0, f"num_groups is {num_groups}")
    normalized = _normalized(x, num_groups, epsilon, compute_type(stash_type))
    return _affine(normalized, scale, bias, x.dtype)


@converts("InstanceNormalization", since=6)
def instance_norm(_: Node, x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    return _affine(_normalized(x, _channels(x), epsilon, None), scale, bias, x.dtype)


def _normalized(x: Value, groups: Size, epsilon: float, compute: DType | None) -> Value:
    rows = x.reshape(
        [x.shape[0], groups, dim.divide(_channels(x), groups) * dim.volume(x.shape[2:])]
    )
    dtype = working_type(x.dtype)
    y = x.graph.layer_norm(rows.tensor, epsilon=epsilon, dtype=dtype, compute=compute)
    return rows.like(y).reshape(x.shape)


def _affine(x: Value, scale: Value, bias: Value, dtype: DType) -> Value:
    scaled = apply("mul", x, _per_channel(x, scale))
    return apply("add", scaled, _per_channel(x, bias), dtype=dtype)


def _per_channel(x: Value, weight: Value) -> Value:
    return weight.reshape([_channels(x), *[1] * (x.rank - 2)])


def _channels(x: Value) -> Size:
    require(x.rank >= 2, f"its input has rank {x.rank}; expected at least 2")
    return x.shape[1]
