"""A program's dynamic dimensions: their names and maxima, and what its trace took for granted."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch.utils import _pytree as pytree

from kernelwire._error import invalid
from kernelwire.torch._signature import Input, Signature

# A size that nothing bounds may reach this, or this many times the example's if that is more.
DEFAULT_MAXIMUM, DEFAULT_GROWTH = 8192, 64


class DynamicShapes:
    def __init__(
        self, signature: Signature, program: torch.export.ExportedProgram, dynamic_shapes: Any
    ) -> None:
        if isinstance(dynamic_shapes, (tuple, list)):
            dynamic_shapes = dict(zip(signature.passed, dynamic_shapes, strict=False))
        axes = [
            (each, axis, size.node)
            for each in signature.inputs
            for axis, size in enumerate(each.example.shape)
            if isinstance(size, torch.SymInt) and size.node.expr.free_symbols
        ]
        # By the trace's expression for the size. Axes that share a name must be equal in a call.
        names: dict[Any, str] = {}
        for each, axis, size in axes:
            if name := _given_name(dynamic_shapes, each, axis):
                names.setdefault(size.expr, name)
        self.names = {
            (each.name, axis): names.setdefault(size.expr, f"{each.name}_{axis}")
            for each, axis, size in axes
        }

        self._fixed = [
            (each.name, each.example.ndim, axis, int(size))
            for each in signature.inputs
            for axis, size in enumerate(each.example.shape)
            if (each.name, axis) not in self.names
        ]
        self._declared = {
            each.name: ", ".join(
                self.names.get((each.name, axis), str(size))
                for axis, size in enumerate(each.example.shape)
            )
            for each in signature.inputs
        }

        self.maxima: dict[str, int] = {}
        facts = list(axes[0][2].shape_env.get_axioms()) if axes else []
        for _, _, size in axes:
            name, bounds = names[size.expr], program.range_constraints[size.expr]
            roomy = max(DEFAULT_MAXIMUM, DEFAULT_GROWTH * (size.hint or 0))
            most = int(bounds.upper) if bounds.upper < 2**31 else roomy
            self.maxima[name] = min(most, self.maxima.get(name, most))
            # As torch.export has it, a trace of larger sizes holds for 0 and 1 too.
            if bounds.lower > 2:
                facts.append(size.expr >= bounds.lower)
        traced = _sizes_in(program)
        facts = [f for f in facts if not _rules_out_0_or_1(f, traced)]
        # What a call must meet for the module to take the branches that were traced.
        self.conditions = self._beyond_maxima(_in_names(facts, names))
        for each, axis, size in axes:
            name = names[size.expr]
            is_named_one = size.hint == 1 and _given_name(dynamic_shapes, each, axis)
            if is_named_one and any(
                condition.xreplace({_symbol(name): sympy.Integer(2)}) is sympy.false
                for condition in self.conditions
            ):
                raise invalid(
                    f"{name} is 1 in the example, and the trace holds for no larger size; "
                    "give an example in which it is at least 2"
                )
        self._check_sizes = functools.lru_cache(1024)(self._check_conditions)

    def check(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Shapes that disagree with each other, or in rank, are left to the model."""
        for key, rank, axis, size in self._fixed:
            shape = tensors[key].shape
            if len(shape) == rank and shape[axis] != size:
                raise invalid(
                    f"{key} is {list(shape)}; expected [{self._declared[key]}]. Axis {axis} has "
                    "the example's size unless dynamic_shapes names it",
                    "SHAPE_MISMATCH",
                )
        sizes = {
            name: tensors[key].shape[axis]
            for (key, axis), name in self.names.items()
            if axis < tensors[key].ndim
        }
        for name, size in sizes.items():
            if size > self.maxima[name]:
                raise invalid(
                    f"{name} is {size}, above its maximum of {self.maxima[name]}. Unless the "
                    "module sets that, torch.export.Dim(name, max=...) raises it",
                    "SHAPE_MISMATCH",
                )
        self._check_sizes(tuple(sizes.items()))

    def _beyond_maxima(self, facts: list[Any]) -> list[Any]:
        """Drops the facts that the maxima ensure."""
        # These are private to PyTorch, and attention alone must not depend on them.
        from torch.utils._sympy.functions import Min
        from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

        # `table[:length]` leaves length == Min(512, length), which is only another maximum.
        for fact in facts:
            for least in fact.args if isinstance(fact, sympy.Eq) else ():
                if isinstance(least, Min) and len(least.args) == 2:
                    most, size = least.args
                    if most.is_Integer and size.is_Symbol and size in fact.args:
                        self.maxima[size.name] = min(self.maxima[size.name], int(most))
                        facts = [each.xreplace({least: size}) for each in facts]
        ranges = {_symbol(n): ValueRanges(min(2, most), most) for n, most in self.maxima.items()}
        facts = [f for f in dict.fromkeys(facts) if bound_sympy(f, ranges).lower is not sympy.true]
        return [f for f in facts if not _always_holds(f)]

    def _check_conditions(self, sizes: tuple[tuple[str, int], ...]) -> None:
        values = {_symbol(name): sympy.Integer(size) for name, size in sizes}
        for condition in self.conditions:
            if condition.xreplace(values) is sympy.false:
                raise invalid(
                    f"the module was traced for {condition}, but the sizes are {dict(sizes)}",
                    "SHAPE_MISMATCH",
                )


def by_parameter(
    dynamic_shapes: Any,
    forward: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Any:
    """PyTorch wants an entry for every argument, tensor or not."""
    try:
        arguments = inspect.signature(forward).bind(*args, **kwargs).arguments
    except TypeError as error:
        raise invalid(f"the example is no call of the module: {error}") from None
    if not isinstance(dynamic_shapes, dict):
        return dynamic_shapes
    if unknown := dynamic_shapes.keys() - arguments.keys():
        raise invalid(f"dynamic_shapes has {sorted(unknown)}, which the example does not pass")

    return {
        name: dynamic_shapes.get(name, pytree.tree_map(lambda _: None, value))
        for name, value in arguments.items()
    }


def _given_name(dynamic_shapes: Any, tensor: Input, axis: int) -> str | None:
    """A string, or the name of a `torch.export.Dim`."""
    try:
        entry = functools.reduce(lambda tree, key: key.get(tree), tensor.path, dynamic_shapes)[axis]
    except (AttributeError, LookupError, TypeError):
        return None
    return entry if isinstance(entry, str) else getattr(entry, "__name__", None)


def _in_names(facts: list[Any], names: Mapping[Any, str]) -> list[Any]:
    """Rewrites facts about the trace's symbols as facts about the named dimensions."""
    solved: dict[Any, Any] = {}
    for size in sorted(names, key=lambda size: not size.is_Symbol):
        equation = sympy.Eq(_symbol(names[size]), size)
        for symbol in size.free_symbols - solved.keys():  # Of a derived size, such as 2 * n.
            (solved[symbol],) = sympy.solve(equation, symbol, check=False)
            facts = [*facts, sympy.Eq(solved[symbol], sympy.floor(solved[symbol]))]
        facts = [*facts, equation]
    known = solved.keys() | set(map(_symbol, names.values()))
    return [fact.xreplace(solved) for fact in facts if fact.free_symbols <= known]


def _sizes_in(program: torch.export.ExportedProgram) -> set[Any]:
    """The dynamic sizes of all its tensors."""
    values = pytree.tree_leaves([node.meta.get("val") for node in program.graph.nodes])
    sizes = (size for x in values if isinstance(x, torch.Tensor) for size in x.shape)
    return {size.node.expr for size in sizes if isinstance(size, torch.SymInt)}


def _rules_out_0_or_1(fact: Any, sizes: set[Any]) -> bool:
    """Whether it says only that of a tensor's size. `n % 2 != 0` is a branch of the module's."""
    if not (isinstance(fact, sympy.Ne) and {0, 1} & set(fact.args)):
        return False
    differences = fact.lhs - fact.rhs, fact.rhs - fact.lhs
    return any(each + extra in sizes for each in differences for extra in (0, 1))


def _always_holds(fact: Any) -> bool:
    """As n < 4 * batch * n does, which comes of comparing strides and which no ranges can show."""
    if not isinstance(fact, sympy.Rel):
        return False
    sizes = {size: 1 + sympy.Dummy(integer=True, nonnegative=True) for size in fact.free_symbols}
    return fact.func(sympy.expand((fact.lhs - fact.rhs).xreplace(sizes)), 0) is sympy.true


def _symbol(name: str) -> Any:
    return sympy.Symbol(name, integer=True, positive=True)
