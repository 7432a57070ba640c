"""Pointwise operations on values. Those on small constants and on named sizes are folded."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from kernelwire._error import Error
from kernelwire._tensors import dim, dtypes
from kernelwire._tensors.dim import Size
from kernelwire._tensors.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, Array, DType
from kernelwire.builder.pointwise import PREDICATES
from kernelwire.onnx_backend import _sizes
from kernelwire.onnx_backend._refusal import supported
from kernelwire.onnx_backend._target import Target
from kernelwire.onnx_backend._value import Value, can_fold


class _UndecidedError(Exception):
    """The result is no polynomial in the sizes, so the graph has to compute it."""


def _divide_numbers(a: Array, b: Array) -> Any:
    return (a - np.fmod(a, b)) // b if dtypes.is_integer(a.dtype) else a / b


def _raise_numbers(base: Array, exponent: Array) -> Any:
    if not (dtypes.is_integer(base.dtype) and dtypes.is_integer(exponent.dtype)):
        return np.float_power(base, exponent)
    # A negative power truncates to 0, except that of 1 or -1.
    power = np.power(base, np.where(exponent < 0, exponent % 2, exponent).astype(base.dtype))
    return np.where((exponent < 0) & (np.abs(base) != 1), 0, power)


def _is_less(a: Size, b: Size) -> bool:
    low, high = dim.bounds(a - b)
    if low < 0 <= high:
        raise _UndecidedError
    return high < 0


def _is_equal(a: Size, b: Size) -> bool:
    low, high = dim.bounds(a - b)
    if a != b and low <= 0 <= high:
        raise _UndecidedError
    return a == b


def _least(a: Size, b: Size) -> Size:
    return a if dim.bounds(a - b)[1] <= 0 or _is_less(a, b) else b


def _divide_sizes(target: Target, a: Size, b: Size) -> Size:
    if isinstance(a, int) and isinstance(b, int) and b != 0:
        return abs(a) // abs(b) * (-1 if a * b < 0 else 1)
    try:
        return dim.divide(a, b)
    except Error:
        if not isinstance(b, int) or b <= 0:
            raise _UndecidedError from None
    if not target.rounds_sizes:
        target.has_rounded_data = True
        raise _UndecidedError
    target.assume_at_least(a, 0)  # Div truncates, which only then is rounding down.
    return target.quotients.floor(a, b)


_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide_numbers,
    "pow": _raise_numbers,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
    "sqrt": np.sqrt,
    "reciprocal": np.reciprocal,
    "floor": np.floor,
    "ceil": np.ceil,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "not": np.logical_not,
    "and": np.logical_and,
    "or": np.logical_or,
    "xor": np.logical_xor,
    "select": np.where,
    "cast": np.asarray,
}

_ON_SIZES: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "abs": lambda a: -a if _is_less(a, 0) else a,
    "min": _least,
    "max": lambda a, b: -_least(-a, -b),
    "eq": _is_equal,
    "ne": lambda a, b: not _is_equal(a, b),
    "lt": _is_less,
    "le": lambda a, b: not _is_less(b, a),
    "gt": lambda a, b: _is_less(b, a),
    "ge": lambda a, b: not _is_less(a, b),
    "select": lambda condition, a, b: a if condition else b,
    "cast": lambda a: a,
}


def apply(
    mode: str,
    *operands: Any,
    dtype: DType | None = None,
    compute: DType | None = None,
    **attributes: float,
) -> Value:
    """Applies a pointwise mode to values, and to numbers or sizes beside them.

    The result is rounded once, to `dtype`, which defaults to the type of the first value.
    """
    if len(operands) == 1 and operands[0].origin is not None:
        # Ahead of the transpose, a convolution's activation fuses into its matmul.
        source, permutation = operands[0].origin
        result = apply(mode, source, dtype=dtype, compute=compute, **attributes)
        return result.transpose(*permutation)
    conditions = 1 if mode == "select" else 0
    model = next(each for each in operands[conditions:] if isinstance(each, Value))
    number_type = working_type(model.dtype)
    values = [x if isinstance(x, Value) else model.constant(x, number_type) for x in operands]
    shape = _sizes.broadcast(*(value.shape for value in values))
    if dtype is None:
        dtype = BOOL if mode in PREDICATES else model.dtype
    arrays = [value.data for value in values if value.data is not None]
    if len(arrays) == len(values) and can_fold(shape):
        with np.errstate(all="ignore"):
            if (folded := _fold(model.target, mode, arrays, dtype)) is not None:
                return model.constant(folded, dtype)
    tensors = [value.tensor for value in values]
    options = {"dtype": supported(dtype), "compute": compute, **attributes}
    return model.like(model.graph.pointwise(mode, *tensors, **options), shape)


def working_type(dtype: DType) -> DType:
    """For what lies between the steps of a composed op: float32 in place of a 16-bit float."""
    return FLOAT32 if dtypes.is_wide_float(dtype) and dtype.itemsize == 2 else dtype


def headroom_type(dtype: DType) -> DType:
    """A float type in which sums and squares of `dtype` stay in range, unless that is float64."""
    return FLOAT32 if dtype == np.float16 else FLOAT64


def cast(x: Value, dtype: DType) -> Value:
    return x if x.dtype == dtype else apply("cast", x, dtype=dtype)


def _fold(target: Target, mode: str, arrays: list[Array], dtype: DType) -> Any:
    """The result's elements, or None if it takes the graph to compute them."""
    if all(array.dtype != object for array in arrays):
        if mode not in _ON_NUMBERS or (mode == "cast" and _rounds_twice(arrays[0], dtype)):
            return None
        return _ON_NUMBERS[mode](*map(_widened, arrays))
    function = functools.partial(_divide_sizes, target) if mode == "div" else _ON_SIZES.get(mode)
    if function is None or dtype not in ((BOOL,) if mode in PREDICATES else (INT32, INT64)):
        return None
    try:
        return np.frompyfunc(function, len(arrays), 1)(*arrays)
    except _UndecidedError:
        return None


def _widened(array: Array) -> Array:
    """NumPy computes in its operands' type, which may be narrower than the result's."""
    if array.dtype == BOOL or array.dtype not in dtypes.TO_WIRE:
        return array
    return array.astype(INT64 if dtypes.is_integer(array.dtype) else FLOAT64)


def _rounds_twice(array: Array, dtype: DType) -> bool:
    """ml_dtypes converts to its floats through float32."""
    if np.issubdtype(dtype, np.number) or dtype == BOOL or array.itemsize < 4:
        return False
    return not np.array_equal(array.astype(FLOAT32), array, equal_nan=True)
