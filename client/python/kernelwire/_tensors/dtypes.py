"""The sixteen data types: as NumPy types, as wire numbers and as bytes."""

from __future__ import annotations

import math
import reprlib
import sys
from collections.abc import Mapping
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from kernelwire import proto
from kernelwire._error import Error, invalid

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
# A NumPy, ml_dtypes or PyTorch type, or the name of one: "bfloat16", "fp8_e4m3".
DTypeLike: TypeAlias = Any
Number: TypeAlias = bool | int | float | np.generic

BOOL = np.dtype(np.bool_)
INT32 = np.dtype(np.int32)
INT64 = np.dtype(np.int64)
FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)

_BY_NAME: dict[str, DType] = {
    "float32": FLOAT32,
    "float16": np.dtype(np.float16),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    "float64": FLOAT64,
    "uint8": np.dtype(np.uint8),
    "int8": np.dtype(np.int8),
    "int32": INT32,
    "int64": INT64,
    "bool": BOOL,
    "fp8_e4m3": np.dtype(ml_dtypes.float8_e4m3fn),
    "fp8_e5m2": np.dtype(ml_dtypes.float8_e5m2),
    "fp8_e8m0": np.dtype(ml_dtypes.float8_e8m0fnu),
    "fp6_e2m3": np.dtype(ml_dtypes.float6_e2m3fn),
    "fp6_e3m2": np.dtype(ml_dtypes.float6_e3m2fn),
    "fp4_e2m1": np.dtype(ml_dtypes.float4_e2m1fn),
    "int4": np.dtype(ml_dtypes.int4),
}
TO_WIRE: dict[DType, int] = {
    dtype: getattr(proto, f"DATA_TYPE_{name.upper()}") for name, dtype in _BY_NAME.items()
}
FROM_WIRE = {number: dtype for dtype, number in TO_WIRE.items()}

# NumPy keeps each of these in the low bits of a byte of its own.
_SUB_BYTE_BITS = {
    _BY_NAME["fp6_e2m3"]: 6,
    _BY_NAME["fp6_e3m2"]: 6,
    _BY_NAME["fp4_e2m1"]: 4,
    _BY_NAME["int4"]: 4,
}


def as_dtype(like: DTypeLike) -> DType:
    if isinstance(like, np.dtype) and like in TO_WIRE:
        return like
    name = like.__name__ if isinstance(like, type) else str(like).removeprefix("torch.")
    try:
        dtype = _BY_NAME[name] if name in _BY_NAME else np.dtype(name).newbyteorder("=")
    except TypeError:
        dtype = None
    if dtype is None or dtype not in TO_WIRE:
        raise invalid(f"{name} is not a kernelwire data type; expected one of {list(_BY_NAME)}")
    return dtype


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu" or dtype == _BY_NAME["int4"]


def is_wide_float(dtype: DType) -> bool:
    """Whether it is a float of 16 bits or more: one to compute in, not only to store."""
    return dtype.itemsize > 1 and not is_integer(dtype)


def can_hold(dtype: DType, number: float) -> bool:
    """Floats take any number, by rounding it."""
    if dtype == BOOL:
        return number in (0, 1)
    if is_integer(dtype):
        values = 1 << bits(dtype)
        least = 0 if dtype.kind == "u" else -values // 2
        return float(number).is_integer() and least <= int(number) < least + values
    return True


def bits(dtype: DType) -> int:
    return _SUB_BYTE_BITS.get(dtype, 8 * dtype.itemsize)


def size_bytes(dtype: DType, count: int) -> int:
    return (count * bits(dtype) + 7) // 8


def group_size(dtype: DType) -> int:
    """The fewest elements that fill whole bytes."""
    return 8 // math.gcd(bits(dtype), 8)


def as_array(value: Any, dtype: DType | None = None) -> Array:
    """Views an array or a CPU PyTorch tensor as a NumPy array with at least one dimension.

    Python numbers and lists have no type of their own. They take `dtype`, or else the 32-bit one.
    So does a NumPy scalar, and an array of integers where `dtype` is for integers and holds them.
    """
    if type(value) is np.ndarray and value.ndim and dtype is not None and value.dtype == dtype:
        return value
    if is_scalar(value) and (dtype is not None or not has_wire_type(value)):
        value = value.item()
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        if value.device.type != "cpu" or value.layout != torch.strided:
            found = f"{value.layout} on {value.device}"
            raise invalid(f"a PyTorch tensor is {found}; expected torch.strided on the CPU")
        own_type = as_dtype(value.dtype)
        same_size = getattr(torch, f"int{8 * value.element_size()}")
        value = value.detach().resolve_neg().view(same_size).numpy().view(own_type)
    elif isinstance(value, (int, float, list, tuple, range)) and not isinstance(value, np.generic):
        value = _from_python(value, dtype)
    array: Array = np.atleast_1d(value)
    if array.dtype.kind in "OSU":
        raise invalid(f"expected an array of numbers, not {reprlib.repr(value)}")
    if (
        dtype is not None
        and array.dtype != dtype
        and array.dtype.kind in "iu"
        and is_integer(dtype)
    ):
        return _convert_integers(array, dtype)
    return array.astype(as_dtype(array.dtype), copy=False)


def is_scalar(value: Any) -> bool:
    """Whether it is one number of NumPy's or PyTorch's: a scalar, or an array of no dimensions."""
    return getattr(value, "ndim", None) == 0 and hasattr(value, "item")


def has_wire_type(value: Any) -> bool:
    try:
        as_dtype(value.dtype)
    except Error:
        return False
    return True


def _convert_integers(exact: Array, dtype: DType) -> Array:
    if exact.size and not (can_hold(dtype, exact.min()) and can_hold(dtype, exact.max())):
        raise invalid(f"{dtype} cannot hold {np.array2string(exact, threshold=8)}")
    return exact.astype(dtype)


def _from_python(value: Any, dtype: DType | None) -> Array:
    try:
        exact = np.array(value)
        if dtype is None:
            dtype = {"i": INT32, "u": INT32, "f": FLOAT32}.get(exact.dtype.kind, exact.dtype)
        converted = exact.astype(dtype)
    except (OverflowError, TypeError, ValueError) as error:
        raise invalid(f"cannot make an array of a {type(value).__name__}: {error}") from None
    if is_integer(dtype):
        # An int64 takes the bits of a number from 2^63 to 2^64, as a seed may be.
        restored = converted.astype(exact.dtype if dtype == INT64 else INT64)
        if not np.array_equal(restored, exact):
            raise invalid(f"{dtype} cannot hold {np.array2string(exact, threshold=8)}")
    return converted


def to_python(value: Any) -> Any:
    """Makes numbers or lists of what NumPy or PyTorch hold, at any depth, and leaves all else."""
    if isinstance(value, (list, tuple)):
        return list(map(to_python, value))
    if isinstance(value, Mapping):
        return {key: to_python(each) for key, each in value.items()}
    return value.tolist() if hasattr(value, "tolist") and not isinstance(value, type) else value


def pack(array: Array) -> NDArray[np.uint8]:
    """The wire bytes of the elements in row-major order. Shares the array's memory if it can."""
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    width, group = bits(array.dtype), group_size(array.dtype)
    if group == 1:
        return data
    # A word holds a group of codes, one in each byte, and then the same without the gaps.
    spread = np.pad(data, (0, -data.size % group)).view(f"<u{group}")
    words = spread & 2**width - 1
    for index in range(1, group):
        words |= spread >> index * (8 - width) & (2**width - 1) << index * width
    stream = words.view(np.uint8).reshape(-1, group)[:, : group * width // 8]
    return np.ascontiguousarray(stream).reshape(-1)[: size_bytes(array.dtype, data.size)]


def unpack(data: NDArray[np.uint8], dtype: DType, count: int) -> Array:
    """The first `count` elements of wire bytes, as a flat array."""
    width, group = bits(dtype), group_size(dtype)
    if group == 1:
        return data[: size_bytes(dtype, count)].view(dtype)
    group_bytes = group * width // 8
    stream = np.pad(data, (0, -data.size % group_bytes)).reshape(-1, group_bytes)
    words = np.pad(stream, ((0, 0), (0, 4 - group_bytes))).view(np.uint32).reshape(-1)
    codes = np.empty((len(words), group), np.uint8)
    for index in range(group):
        codes[:, index] = (words >> np.uint32(index * width)) & np.uint32(2**width - 1)
    return codes.reshape(-1)[:count].view(dtype)


def to_number(value: Any) -> Any:
    """Makes a NumPy scalar of an array of no dimensions, or a Python one if it cannot be sent."""
    if not is_scalar(value):
        return value
    fields = proto.Scalar.DESCRIPTOR.fields_by_name
    keeps_type = has_wire_type(value) and as_dtype(value.dtype).name in fields
    return as_array(value)[0] if keeps_type else value.item()


def to_scalar(value: Any, dtype: DType) -> proto.Scalar:
    """Makes a by-value scalar of a number, or of an array that holds one."""
    field = "boolean" if dtype == BOOL else dtype.name
    if field not in proto.Scalar.DESCRIPTOR.fields_by_name:
        raise invalid(f"a scalar cannot be {dtype}; cast a float32 one")
    array = as_array(value, dtype)
    if array.size != 1:
        raise invalid(f"expected one number for a scalar, not an array of {list(array.shape)}")
    return proto.Scalar(**{field: _from_python(array.item(), dtype).item()})
