"""Reasoning about sizes that may be named."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from kernelwire._tensors.dim import Dim, Shape, Size, divide
from kernelwire.onnx_backend._refusal import RefusalError, require


class UnequalSizesError(RefusalError):
    """Two sizes must be equal. If one is a bare name, the importer can define it as the other."""

    def __init__(self, a: Size, b: Size) -> None:
        super().__init__(f"sizes {a} and {b} must be equal")
        self.sizes = a, b


def common(a: Size, b: Size) -> Size:
    if a != b:
        raise UnequalSizesError(a, b)
    return a


def quotient(dividend: Size, divisor: Size) -> Size:
    """Exact. If each has one name that the other lacks, as two batch sizes, those must be equal."""
    if isinstance(dividend, Dim) and isinstance(divisor, Dim):
        a, b = dividend.maxima.items(), divisor.maxima.items()
        if len(a - b) == len(b - a) == 1:
            raise UnequalSizesError(Dim(*(a - b).pop()), Dim(*(b - a).pop()))
    return divide(dividend, divisor)


def is_static(sizes: Iterable[Size]) -> bool:
    return not any(isinstance(size, Dim) for size in sizes)


def static(size: Size, what: str) -> int:
    if isinstance(size, Dim):
        raise RefusalError(f"{what} is {size}; it must be a fixed number")
    return size


def padded(shape: Sequence[Size], rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + tuple(shape)


def broadcast(*shapes: Sequence[Size]) -> Shape:
    """NumPy's rule. A named size never counts as 1."""
    rank = max(map(len, shapes))
    result = []
    for column in zip(*(padded(shape, rank) for shape in shapes), strict=True):
        sizes = [size for size in column if size != 1] or [1]
        for size in sizes:
            common(sizes[0], size)
        result.append(sizes[0])
    return tuple(result)


def axis_in(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"axis {axis} is outside rank {rank}")
    return axis % rank


def axes_in(axes: Sequence[int], rank: int) -> list[int]:
    result = [axis_in(axis, rank) for axis in axes]
    require(len(set(result)) == len(result), f"axes {list(axes)} repeat")
    return result


def substituted(size: Dim, values: Mapping[str, Any]) -> Any:
    """Evaluates a size on whatever can be added and multiplied, such as other sizes or tensors."""
    return sum(
        coefficient * math.prod(values[name] for name, _ in product)
        for product, coefficient in size._terms.items()
    )
