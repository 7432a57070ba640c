"""A model's inputs, and the named dimensions that their symbolic ones become."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import onnx

from kernelwire._error import invalid
from kernelwire._tensors import dtypes
from kernelwire._tensors.dim import Dim, Shape, Size, bounds
from kernelwire.onnx_backend._refusal import require
from kernelwire.onnx_backend._sizes import substituted

# Generous, because a call's memory follows its own sizes and not the maxima.
DEFAULT_MAX_DIM = 8192


def fed_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """The inputs that have no initializer."""
    weights = {tensor.name for tensor in graph.initializer}
    return [each for each in graph.input if each.name not in weights]


def by_name(inputs: Any, names: Sequence[str]) -> dict[str, Any]:
    """Takes a mapping, a sequence in the order of `names`, or one array."""
    if not isinstance(inputs, Mapping):
        arrays = inputs if isinstance(inputs, (list, tuple)) else [inputs]
        if len(arrays) != len(names):
            raise invalid(f"got {len(arrays)} inputs; the model has {list(names)}")
        return dict(zip(names, arrays, strict=True))
    if inputs.keys() != set(names):
        raise invalid(f"got inputs {list(inputs)}; the model has {list(names)}")
    return dict(inputs)


class SymbolicDims:
    """Gives each symbolic dimension a size: a name of its own, until it is tied to others."""

    def __init__(self, inputs: Sequence[onnx.ValueInfoProto], max_dims: Mapping[str, int]) -> None:
        symbols = dict.fromkeys(s for each in inputs for s in _dims(each) if isinstance(s, str))
        if unknown := max_dims.keys() - symbols.keys():
            raise invalid(f"max_dims has {sorted(unknown)}; the model has {list(symbols)}")
        self._names: dict[str, str] = {}  # By the model's symbol.
        self._sizes: dict[str, Size] = {}  # By name, in terms of the free names.
        self._free: dict[str, Dim] = {}
        self._bounded: set[Size] = set()
        for symbol in symbols:
            name = re.sub(r"\W+|^(?=\d)", "_", symbol, flags=re.ASCII)
            while name in self._free:
                name += "_"
            maximum = dtypes.to_python(max_dims.get(symbol, DEFAULT_MAX_DIM))
            if not isinstance(maximum, int) or maximum < 1:
                raise invalid(f"max_dims[{symbol!r}] is {maximum!r}; expected an integer from 1")
            self._names[symbol] = name
            self._sizes[name] = self._free[name] = Dim(name, maximum)
            if symbol in max_dims:
                self._bounded.add(self._free[name])

    def shape_of(self, value: onnx.ValueInfoProto) -> Shape:
        require(value.type.HasField("tensor_type"), "it is not a tensor")
        require(value.type.tensor_type.HasField("shape"), "its rank is not declared")
        return tuple(self._sizes[self._names[d]] if isinstance(d, str) else d for d in _dims(value))

    def resolve(self, size: Size) -> Size:
        """Writes a size in the names that are still free."""
        if not isinstance(size, Dim):
            return size
        # A quotient's name stays.
        sizes = {name: self._sizes.get(name, Dim(name, most)) for name, most in size.maxima.items()}
        resolved: Size = substituted(size, sizes)
        return resolved

    def tie(self, a: Size, b: Size) -> bool:
        """Makes two sizes equal by defining a name through the others, if one can be."""
        difference = a - b
        if not isinstance(difference, Dim) or not difference.maxima.keys() <= self._free.keys():
            return False
        # Keep the names that the caller gave a bound, and then the earlier ones.
        latest_first = list(self._free)[::-1]
        for name in sorted(latest_first, key=lambda n: self._free[n] in self._bounded):
            for size in (self._free[name] - difference, self._free[name] + difference):
                if _can_define(name, size):
                    self._define(name, size)
                    return True
        return False

    def _define(self, name: str, size: Size) -> None:
        del self._free[name]
        self._sizes[name] = size
        self._sizes = {each: self.resolve(old) for each, old in self._sizes.items()}


def _can_define(name: str, size: Size) -> bool:
    if isinstance(size, Dim):
        return name not in size.maxima and bounds(size)[0] >= 0
    return size > 0


def _dims(value: onnx.ValueInfoProto) -> list[int | str]:
    """Numbers and symbols. A dimension that has neither is called "input:axis"."""
    return [
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else dim.dim_param or f"{value.name}:{axis}"
        for axis, dim in enumerate(value.type.tensor_type.shape.dim)
    ]
