"""The tensors in which a checkpoint holds one linear layer."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from kernelwire._saving.saved_model import LazyWeight
from kernelwire._tensors.dtypes import Array, DType
from kernelwire.models.matrix import Matrix
from kernelwire.models.tensor_files import FLOAT_TYPES, TensorFiles


class Expert(NamedTuple):
    number: int
    total: int


@dataclasses.dataclass(frozen=True)
class StoredLayer:
    """Its tensors go by the last part of their names: "weight", "weight_scale", "qweight".

    Attributes:
        outputs: None stands for any number.
        dtype: That of the activations.
        transposed: Whether an unquantized weight is stored as [inputs, outputs].
        expert: Its place in tensors that stack several experts. Their names lack ".weight".
    """

    tensors: TensorFiles
    name: str
    outputs: int | None
    inputs: int
    dtype: DType
    has_bias: bool = False
    transposed: bool = False
    expert: Expert | None = None

    def name_of(self, part: str) -> str:
        if self.expert and part.startswith("weight"):
            return self.name + part.removeprefix("weight")
        return f"{self.name}.{part}"

    def has(self, part: str) -> bool:
        return self.name_of(part) in self.tensors

    def shape_of(self, part: str) -> list[int]:
        return self.tensors.shape(self.name_of(part))[1 if self.expert else 0 :]

    def claim(
        self, part: str, shape: Sequence[int | None], types: Collection[str] = FLOAT_TYPES
    ) -> list[int]:
        experts = [self.expert.total] if self.expert else []
        return self.tensors.claim(self.name_of(part), [*experts, *shape], types)[len(experts) :]

    def read(self, part: str, dtype: DType | None = None) -> Array:
        return self.tensors.read(self.name_of(part), dtype, self.expert and self.expert.number)

    def matrix(self, outputs: int, dtype: DType, load: Callable[[], Array]) -> Matrix:
        """With values alone."""
        return Matrix(self.name_of("weight"), LazyWeight((outputs, self.inputs), dtype, load))

    def unquantized(self) -> Matrix:
        turn = -1 if self.transposed else 1
        outputs = self.claim("weight", [self.outputs, self.inputs][::turn])[::turn][0]

        def load() -> Array:
            weight = self.read("weight", self.dtype)
            return np.ascontiguousarray(weight.T) if self.transposed else weight

        return self.matrix(outputs, self.dtype, load)

    def by_group(
        self, outputs: int, block: tuple[int, int], dtype: DType, load: Callable[[], Array]
    ) -> LazyWeight:
        """Scales or zero points as a `Matrix` has them, from one for each block of the weights.

        The last block of a row may be short. The groups are then smaller, and share their values.
        """
        rows, columns = block
        starts = np.arange(0, self.inputs, math.gcd(self.inputs, columns))

        def spread() -> Array:
            by_output = load().astype(dtype, copy=False)[np.arange(outputs) // rows]
            return np.take(by_output, starts // columns, axis=1)

        return LazyWeight((outputs, len(starts)), dtype, spread)


# Reads the layers of one format. It gives None for a layer that is stored unquantized.
Reader: TypeAlias = Callable[[StoredLayer], Matrix | None]


def count_blocks(size: int, block: int) -> int:
    return -(-size // block)


def unpack(words: Array, bits: int) -> Array:
    """The codes of 4 or 8 bits along the last axis, the least significant first, as uint8."""
    data = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return data
    wide = data.astype("<u2")
    wide |= wide << 4
    wide &= 0x0F0F
    return wide.view(np.uint8)
