"""Quantize and dequantize, by their formulas."""

import ml_dtypes
import numpy as np


def stretch(scale, shape, axis, block_size):
    """A scale or zero point in float64, so that it broadcasts to `shape`."""
    scale = scale.astype(np.float64)
    if scale.size == 1:
        return scale.item()
    if block_size:
        return np.take(scale, np.arange(shape[axis]) // block_size, axis)
    return np.expand_dims(scale, [i for i in range(len(shape)) if i != axis % len(shape)])


def saturate(values, dtype, zero_point=0.0):
    """Rounds to nearest even, adds the zero point and clamps to the type's finite range."""
    if np.dtype(dtype).kind in "iu" or dtype == ml_dtypes.int4:
        info = ml_dtypes.iinfo(dtype)
        return np.clip(np.rint(values) + zero_point, info.min, info.max).astype(int).astype(dtype)
    info = ml_dtypes.finfo(dtype)
    return np.clip(values, float(info.min), float(info.max)).astype(dtype)


def quantize(x, scale, zero_point, dtype, axis=-1, block_size=0):
    """The quotient is rounded to the compute type, float32, as that decides ties."""
    quotient = x.astype(np.float64) / stretch(scale, x.shape, axis, block_size)
    zero = 0.0 if zero_point is None else stretch(zero_point, x.shape, axis, block_size)
    return saturate(quotient.astype(np.float32).astype(np.float64), dtype, zero)


def dequantize(x, scale, zero_point, axis=-1, block_size=0):
    zero = 0.0 if zero_point is None else stretch(zero_point, x.shape, axis, block_size)
    return (x.astype(np.float64) - zero) * stretch(scale, x.shape, axis, block_size)


def dynamic_scales(x, dtype, block_size=0):
    """In float32: what takes each block's largest magnitude to the type's largest number."""
    blocks = x.astype(np.float64).reshape(*x.shape[:-1], -1, block_size or x.shape[-1])
    scales = np.abs(blocks).max(-1) / float(ml_dtypes.finfo(dtype).max)
    return np.maximum(scales, 2.0**-64).astype(np.float32)
