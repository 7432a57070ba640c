"""A layer's weights on their way to the server: how they are joined, and read in parts."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from kernelwire._saving.saved_model import LazyWeight
from kernelwire._tensors.dtypes import Array, DType, as_dtype, group_size

_FP8_BLOCK = 128


def join(parts: Sequence[LazyWeight], shape: Sequence[int] | None = None) -> LazyWeight:
    """Along the first dimension, unless the result is given another `shape`."""
    first = parts[0]
    if len(parts) == 1 and shape is None:
        return first
    shape = shape or (sum(part.shape[0] for part in parts), *first.shape[1:])
    leaves = [leaf for part in parts for leaf in part.parts or [part]]

    def load() -> Array:
        whole = np.empty(math.prod(shape), first.dtype)
        for place, leaf in places(leaves):
            whole[place] = leaf.load().reshape(-1)
        return whole.reshape(shape)

    fill_bytes = all(math.prod(leaf.shape) % group_size(first.dtype) == 0 for leaf in leaves)
    return LazyWeight(tuple(shape), first.dtype, load, leaves if fill_bytes else ())


def places(parts: Sequence[LazyWeight]) -> Iterator[tuple[slice, LazyWeight]]:
    """Each part, with the elements that it takes up."""
    end = 0
    for part in parts:
        begin, end = end, end + math.prod(part.shape)
        yield slice(begin, end), part


def mapped(weight: LazyWeight, change: Callable[[Array], Array]) -> LazyWeight:
    """`change` keeps the shape and the type."""
    return LazyWeight(weight.shape, weight.dtype, lambda: change(weight.load()))


@dataclasses.dataclass(frozen=True)
class Matrix:
    """[outputs, inputs], with experts in front if it has any. It is (values - zero) * scale.

    Scales and zero points are [outputs, groups], and a group is a range of the columns.

    Attributes:
        order: If the columns were sorted to make that so, the input that each one multiplies.
        order_name: The checkpoint's tensor that the order follows from.
    """

    name: str
    values: LazyWeight
    scales: LazyWeight | None = None
    zero_points: LazyWeight | None = None
    order: LazyWeight | None = None
    order_name: str = ""

    @property
    def outputs(self) -> int:
        return self.values.shape[-2]

    @property
    def kind(self) -> object:
        """Is equal for matrices that can be joined or stacked."""
        parts = (self.values, self.scales, self.zero_points, self.order)
        return [part and (part.dtype, part.shape[-1]) for part in parts]

    @property
    def fp8_input_block(self) -> int | None:
        """The `block_size` of FP8 inputs that suit it, if any do. 0 is a whole row."""
        if self.values.dtype != as_dtype("fp8_e4m3") or self.scales is None:
            return None
        groups = self.scales.shape[-1]
        if groups == 1:
            return 0
        return _FP8_BLOCK if self.values.shape[-1] % (groups * _FP8_BLOCK) == 0 else None

    @staticmethod
    def join(matrices: Sequence[Matrix]) -> Matrix:
        """One whose result is theirs side by side. They have one kind, and one order."""
        name = "+".join(matrix.name for matrix in matrices)
        joined = _combine(name, matrices, join)
        return dataclasses.replace(joined, order=matrices[0].order)

    @staticmethod
    def stack(experts: Sequence[Matrix]) -> Matrix:
        """They have one kind. The result is named after the first."""
        return _combine(
            experts[0].name, experts, lambda parts: join(parts, (len(parts), *parts[0].shape))
        )

    def with_rows(self, rows: Array) -> Matrix:
        """With its outputs in another order."""
        moved = _combine(self.name, [self], lambda parts: mapped(parts[0], lambda a: a[rows]))
        return dataclasses.replace(moved, order=self.order)

    def dequantize(self, dtype: DType) -> Array:
        """Reads it, for a formula that needs the weights themselves."""
        values = self.values.load()
        if self.scales is None:
            return values
        scales = self.scales.load().astype(np.float64)[..., None]
        groups = values.astype(np.float32).reshape(*scales.shape[:2], -1)
        if self.zero_points:
            groups -= self.zero_points.load().astype(np.float32)[..., None]
        weights: Array = (groups * scales).astype(dtype).reshape(values.shape)
        return weights[:, np.argsort(self.order.load())] if self.order else weights


def _combine(
    name: str, matrices: Sequence[Matrix], combine: Callable[[list[LazyWeight]], LazyWeight]
) -> Matrix:
    def combined(field: str) -> LazyWeight | None:
        parts = [getattr(matrix, field) for matrix in matrices]
        return combine(parts) if parts[0] else None

    values = combine([matrix.values for matrix in matrices])
    return Matrix(name, values, combined("scales"), combined("zero_points"), combined("order"))
