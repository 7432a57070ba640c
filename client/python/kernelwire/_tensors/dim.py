"""Named dimensions, and the sizes derived from them."""

from __future__ import annotations

import ast
import math
import operator
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import TypeAlias

from kernelwire._error import invalid

_NAME = re.compile(r"[A-Za-z_\x80-\U0010ffff][A-Za-z0-9_\x80-\U0010ffff]*")
_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}

# A polynomial: the coefficient of each sorted product of (name, maximum) pairs.
_Product: TypeAlias = tuple[tuple[str, int], ...]
_Terms: TypeAlias = dict[_Product, int]


class Dim:
    """A size that each call sets: a name with its maximum, or arithmetic on such names.

    Arithmetic in which the names cancel gives a plain int.
    """

    # Makes `numpy_integer * dim` come here.
    __array_ufunc__ = None

    def __init__(self, name: str, maximum: int) -> None:
        if not _NAME.fullmatch(name):
            raise invalid(f"dimension name {name!r} must be made of letters, digits and _")
        self._terms: _Terms = {((name, operator.index(maximum)),): 1}

    @property
    def maxima(self) -> dict[str, int]:
        """The maximum of each name in it."""
        return {name: maximum for product in self._terms for name, maximum in product}

    @property
    def maximum(self) -> int:
        """Its value with every name at its maximum."""
        return self.evaluate(self.maxima)

    def evaluate(self, sizes: Mapping[str, int]) -> int:
        return sum(
            coefficient * math.prod(operator.index(sizes[name]) for name, _ in product)
            for product, coefficient in self._terms.items()
        )

    def __add__(self, other: Size) -> Size:
        return _collect([*self._terms.items(), *_terms_of(other).items()])

    def __mul__(self, other: Size) -> Size:
        return _collect(
            (tuple(sorted(a + b)), x * y)
            for a, x in self._terms.items()
            for b, y in _terms_of(other).items()
        )

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -_as_size(other)

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return divide(self, _as_size(other))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Dim) and self._terms == other._terms

    def __hash__(self) -> int:
        return hash(frozenset(self._terms.items()))

    def __repr__(self) -> str:
        text = ""
        for product in sorted(self._terms, key=lambda each: (self._terms[each] < 0, _order(each))):
            coefficient = self._terms[product]
            factors = [name for name, _ in product]
            if abs(coefficient) != 1 or not factors:
                factors.insert(0, str(abs(coefficient)))
            text += ("-" if coefficient < 0 else "+") + "*".join(factors)
        return text.removeprefix("+")


Size: TypeAlias = int | Dim
# A string is written with the graph's names: "batch", "batch*seq+1".
SizeLike: TypeAlias = int | Dim | str
Shape: TypeAlias = tuple[Size, ...]


def _as_size(size: Size) -> Size:
    return size if isinstance(size, Dim) else operator.index(size)


def _terms_of(size: Size) -> _Terms:
    return size._terms if isinstance(size, Dim) else {(): operator.index(size)}


def _order(product: _Product) -> tuple[int, _Product]:
    """Puts the leading term first, in an order that multiplication keeps."""
    return -len(product), product


def _collect(terms: Iterable[tuple[_Product, int]]) -> Size:
    total: Counter[_Product] = Counter()
    for product, coefficient in terms:
        total[product] += coefficient
    nonzero = {product: coefficient for product, coefficient in total.items() if coefficient}
    if not any(nonzero):
        return total[()]
    dim = Dim.__new__(Dim)
    dim._terms = nonzero
    return dim


def evaluate(size: Size, sizes: Mapping[str, int]) -> int:
    return size.evaluate(sizes) if isinstance(size, Dim) else size


def maximum_of(size: Size) -> int:
    return size.maximum if isinstance(size, Dim) else size


def bounds(size: Size) -> tuple[int, int]:
    """Numbers that it is never below and never above."""
    terms = _terms_of(size)
    peaks = [c * math.prod(most for _, most in product) for product, c in terms.items() if product]
    constant = terms.get((), 0)
    return constant + sum(min(p, 0) for p in peaks), constant + sum(max(p, 0) for p in peaks)


def volume(shape: Iterable[Size]) -> Size:
    total: Size = 1
    for size in shape:
        total = total * size
    return total


def divide(dividend: Size, divisor: Size) -> Size:
    """Long division, which must be exact at all sizes."""
    divisor_terms = _terms_of(divisor)
    lead = min(divisor_terms, key=_order)
    quotient: Size = 0
    rest = dividend
    while rest != 0:
        terms = _terms_of(rest)
        product = min(terms, key=_order)
        if divisor == 0 or Counter(lead) - Counter(product) or terms[product] % divisor_terms[lead]:
            raise invalid(f"{dividend} is not always a multiple of {divisor}")
        names = tuple(sorted((Counter(product) - Counter(lead)).elements()))
        step = _collect([(names, terms[product] // divisor_terms[lead])])
        quotient, rest = quotient + step, rest - step * divisor
    return quotient


def names_in(text: str) -> list[str]:
    return _NAME.findall(text)


def parse(text: str, maxima: Mapping[str, int]) -> Size:
    """Reads sums, differences and products of integers and the names in `maxima`."""

    def read(node: ast.expr) -> Size:
        match node:
            case ast.Constant(value=int(value)):
                return value
            case ast.Name(id=spelling):
                name = bytes.fromhex(spelling[1:]).decode()
                if name not in maxima:
                    raise invalid(f"dimension {name!r} is unknown; declare it with Graph.dim")
                return Dim(name, maxima[name])
            case ast.UnaryOp(op=ast.USub()):
                return -read(node.operand)
            case ast.BinOp() if type(node.op) in _OPERATORS:
                result: Size = _OPERATORS[type(node.op)](read(node.left), read(node.right))
                return result
        raise SyntaxError

    # In hex, a name such as "in" is no keyword, and Python does not normalize one such as "µ".
    spelled = _NAME.sub(lambda name: f"_{name[0].encode().hex()}", text)
    try:
        return read(ast.parse(spelled.strip(), mode="eval").body)
    except SyntaxError:
        raise invalid(f"dimension {text!r} is not made of names, integers, +, - and *") from None


def solve(equations: Iterable[tuple[Size, int]], known: Mapping[str, int]) -> dict[str, int]:
    """The sizes of the names that (dimension, value) pairs settle, one unknown at a time."""
    sizes = dict(known)
    pending = [(dim, value) for dim, value in equations if isinstance(dim, Dim)]
    for _ in pending:
        settled = len(sizes)
        for dim, value in pending:
            if len(unknown := dim.maxima.keys() - sizes.keys()) == 1:
                name = unknown.pop()
                base = dim.evaluate({**sizes, name: 0})
                slope = dim.evaluate({**sizes, name: 1}) - base
                size = (value - base) // slope if slope else -1
                if size >= 0 and dim.evaluate({**sizes, name: size}) == value:
                    sizes[name] = size
        if len(sizes) == settled:
            break
    return sizes
