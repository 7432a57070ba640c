"""A tensor of a graph under construction, and its operators."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from kernelwire import proto
from kernelwire._error import invalid
from kernelwire._tensors import dim, dtypes, layout
from kernelwire._tensors.dim import Shape, SizeLike
from kernelwire._tensors.dtypes import DType, DTypeLike, Number

if TYPE_CHECKING:
    from kernelwire.builder import Graph


def _operate(graph: Graph, mode: str, *operands: Tensor | Number) -> Tensor:
    """Refuses an operator where its mode would not do what Python's does."""
    tensors = graph._promote_numbers(operands)
    types = [x.dtype for x in tensors]
    if mode in ("and", "or", "xor", "not") and any(map(dtypes.is_integer, types)):
        raise invalid(
            "& | ^ ~ take bools, as graphs have no bitwise ops; write `x != 0` for an integer x"
        )
    if mode in ("sub", "neg") and all(dtype == dtypes.BOOL for dtype in types):
        raise invalid("- does not take bools alone; write `~a`, `a ^ b` or `a.astype('int32')`")
    return graph.pointwise(mode, *tensors)


def _binary(mode: str) -> Callable[[Tensor, Tensor | Number], Tensor]:
    return lambda self, other: _operate(self.graph, mode, self, other)


def _reflected(mode: str) -> Callable[[Tensor, Tensor | Number], Tensor]:
    return lambda self, other: _operate(self.graph, mode, other, self)


class Tensor:
    """Stands for a value in a graph. Its operators add nodes, and broadcast as NumPy's do."""

    # Makes `numpy_scalar * tensor` come here.
    __array_ufunc__ = None

    def __init__(
        self,
        graph: Graph,
        descriptor: proto.Tensor,
        shape: Shape,
        dtype: DType,
        follows_graph: bool,
    ) -> None:
        self.graph = graph
        self.descriptor = descriptor
        self.shape = shape
        self.dtype = dtype
        # Whether it has the intermediate type for want of another.
        self._follows_graph = follows_graph
        # Whether it is a by-value scalar, or made of those alone.
        self._is_scalar = descriptor.is_runtime_value or descriptor.HasField("value")
        # Whether it is that, or a float made of integers and numbers. It decides no result's type.
        self._is_weak = self._is_scalar
        # The batch, as a shape, if the tensor is ragged.
        self._ragged_batch: Shape = ()

    @property
    def uid(self) -> int:
        return int(self.descriptor.uid)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __repr__(self) -> str:
        return f"Tensor({self.descriptor.name or self.uid!r}, {self.dtype}, {list(self.shape)})"

    def ragged(self, offsets: Tensor, multiplier: int | None = None) -> Tensor:
        """Marks this tensor as ragged: sequences end to end along its first dimension. Returns it.

        The batch + 1 offsets count rows, or else units of `multiplier` elements.
        """
        self.graph._check_owner(offsets)
        if multiplier is None:
            strides = self.descriptor.strides
            row = strides[0] if strides else dim.volume(self.shape[1:])
            if not isinstance(row, int):
                raise invalid(f"the rows of ragged {self} must have a fixed size")
            multiplier = row
        self._ragged_batch = (offsets.shape[0] - 1,)
        self.descriptor.ragged_offset_uid = offsets.uid
        self.descriptor.ragged_offset_multiplier = multiplier
        return self

    def astype(self, dtype: DTypeLike) -> Tensor:
        return self.graph.cast(self, dtype)

    def reshape(self, *shape: SizeLike | Sequence[SizeLike]) -> Tensor:
        """0 copies a dimension, and one -1 is inferred."""
        return self.graph.reshape(self, layout.spread(shape))

    def transpose(self, *permutation: int | Sequence[int]) -> Tensor:
        return self.graph.transpose(self, layout.spread(permutation))

    @property
    def T(self) -> Tensor:  # noqa: N802
        """Swaps the last two dimensions."""
        return self.transpose(*range(self.ndim - 2), -1, -2) if self.ndim > 1 else self

    def __getitem__(self, index: Any) -> Tensor:
        """Takes integers, slices, `...` and None; or one tensor of row indices."""
        if isinstance(index, Tensor):
            return self.graph.gather(self, index)
        return self.graph.slice(self, index)

    def __matmul__(self, other: Tensor) -> Tensor:
        return self.graph.matmul(self, other)

    def __truediv__(self, other: Tensor | Number) -> Tensor:
        return self.graph._divide(self, other)

    def __rtruediv__(self, other: Number) -> Tensor:
        return self.graph._divide(other, self)

    def __neg__(self) -> Tensor:
        return _operate(self.graph, "neg", self)

    def __abs__(self) -> Tensor:
        return self.graph.pointwise("abs", self)

    def __invert__(self) -> Tensor:
        return _operate(self.graph, "not", self)

    __add__, __radd__ = _binary("add"), _reflected("add")
    __sub__, __rsub__ = _binary("sub"), _reflected("sub")
    __mul__, __rmul__ = _binary("mul"), _reflected("mul")
    __pow__, __rpow__ = _binary("pow"), _reflected("pow")
    __and__, __rand__ = _binary("and"), _reflected("and")
    __or__, __ror__ = _binary("or"), _reflected("or")
    __xor__, __rxor__ = _binary("xor"), _reflected("xor")
    __lt__, __le__, __gt__, __ge__ = _binary("lt"), _binary("le"), _binary("gt"), _binary("ge")
    __eq__, __ne__ = _binary("eq"), _binary("ne")  # type: ignore[assignment]
    __hash__ = object.__hash__

    def __bool__(self) -> NoReturn:
        raise TypeError(f"{self} has no value until the graph runs; use Graph.select")
