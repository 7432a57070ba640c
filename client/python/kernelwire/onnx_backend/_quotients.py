"""Sizes that are rounded down, such as the length after a strided convolution.

A graph's sizes are polynomials. So each such quotient becomes a named dimension of its own, which
the client works out for every call.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

from kernelwire._tensors import dim
from kernelwire._tensors.dim import Dim, Size
from kernelwire.builder import Graph


class Quotients:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        # The dividend and the divisor of each. A dividend may use those before it.
        self.definitions: dict[Dim, tuple[Dim, int]] = {}

    def floor(self, dividend: Size, divisor: int) -> Size:
        """Rounds down. Ways to write one size, such as n // 2 // 3 and n // 6, give one name."""
        if not isinstance(dividend, Dim):
            return dividend // divisor
        whole = dim.divide(dividend - _remainder(dividend, divisor), divisor)
        rest = dividend - whole * divisor
        if not isinstance(rest, Dim) or rest.maximum < divisor:
            return whole
        constant = rest._terms.get((), 0)
        shared = math.gcd(divisor, *(c for product, c in rest._terms.items() if product))
        if shared > 1:
            reduced = dim.divide(rest - constant, shared) + constant // shared
            return whole + self.floor(reduced, divisor // shared)
        for name, (inner, inner_divisor) in self.definitions.items():
            if name + constant == rest:
                return whole + self.floor(inner + constant * inner_divisor, inner_divisor * divisor)
        spelled = str(rest).replace("+", "_plus_").replace("*", "_")
        name = Dim(f"floor_{spelled}_by_{divisor}", rest.maximum // divisor)
        self.definitions[name] = rest, divisor
        self._graph.iota(name)  # Never runs. It tells the server the name's maximum.
        return whole + name

    def evaluate(self, sizes: Mapping[str, int]) -> dict[str, int]:
        """The quotients at these sizes, with the other names at their maxima."""
        values: dict[str, int] = {}
        for name, (dividend, divisor) in self.definitions.items():
            values[str(name)] = dividend.evaluate({**dividend.maxima, **sizes, **values}) // divisor
        return values


def _remainder(size: Dim, divisor: int) -> Size:
    """Of each coefficient."""
    return dim._collect((product, c % divisor) for product, c in size._terms.items())
