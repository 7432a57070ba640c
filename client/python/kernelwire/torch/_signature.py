"""Relates a module's arguments and results to the flat tensors of its exported program."""

from __future__ import annotations

import inspect
import re
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.utils import _pytree as pytree

from kernelwire._error import invalid
from kernelwire.torch._export import unsupported

# The parameter's name, and then the keys that lead into its lists and dicts.
Path: TypeAlias = tuple[Any, ...]


class Input(NamedTuple):
    name: str
    path: Path
    example: torch.Tensor  # It has no data, and its dynamic sizes are symbols.


class Signature:
    def __init__(self, forward: Callable[..., Any], program: torch.export.ExportedProgram) -> None:
        self._parameters = inspect.signature(forward)
        nodes = {node.name: node for node in program.graph.nodes}
        specs = program.graph_signature.input_specs
        # A constant argument stands for itself, and a tensor is its node.
        flat = [
            spec.arg.value if hasattr(spec.arg, "value") else nodes[spec.arg.name]
            for spec in specs
            if spec.kind.name == "USER_INPUT"
        ]
        args, kwargs = pytree.tree_unflatten(flat, program.call_spec.in_spec)
        self.passed = list(self._parameters.bind(*args, **kwargs).arguments)
        self._expected = self._leaves(args, kwargs)
        self.inputs = [
            Input(leaf.name, path, leaf.meta["val"])
            for path, leaf in self._expected.items()
            if isinstance(leaf, torch.fx.Node)
        ]
        for each in self.inputs:
            if not isinstance(each.example, torch.Tensor):
                raise unsupported(f"{_spelled(each.path)} is a dynamic number; pass it as a tensor")

        self._result_spec = program.call_spec.out_spec
        self._results = [spec.arg for spec in program.graph_signature.output_specs]

    def tensors(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        """A call's tensors by input name. All else in the call must be as in the example."""
        given = self._leaves(args, kwargs)
        for path in self._expected | given:
            expected, actual = self._expected.get(path, _ABSENT), given.get(path, _ABSENT)
            if not _matches(actual, expected):
                raise invalid(
                    f"{_spelled(path)} is {_described(actual)}, but was {_described(expected)} "
                    "when the module was compiled"
                )
        return {each.name: given[each.path] for each in self.inputs}

    def output_names(self) -> list[str]:
        """Such as "logits" for a field of the result, and "output" or "output_1" without one."""
        result = pytree.tree_unflatten(list(range(len(self._results))), self._result_spec)
        names: list[str] = []
        for path, index in pytree.tree_leaves_with_path(result):
            if not hasattr(self._results[index], "value"):
                name = "_".join(re.findall(r"\w+", pytree.keystr(path)))
                name = name if name[:1].isalpha() else f"output_{name}".rstrip("_")
                while name in names or name in (each.name for each in self.inputs):
                    name += "_"
                names.append(name)
        return names

    def result(self, outputs: Sequence[torch.Tensor]) -> Any:
        """Puts the outputs, and the results that are constant, into the module's structure."""
        rest = iter(outputs)

        def leaf(argument: Any) -> Any:
            if hasattr(argument, "value"):
                return argument.value
            is_tensor = isinstance(argument, torch.export.graph_signature.TensorArgument)
            return next(rest) if is_tensor else next(rest).item()

        return pytree.tree_unflatten(list(map(leaf, self._results)), self._result_spec)

    def _leaves(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[Path, Any]:
        """It makes no difference whether an argument goes by position, by name or by default."""
        bound = self._parameters.bind(*args, **kwargs)
        bound.apply_defaults()
        return dict(pytree.tree_leaves_with_path(dict(bound.arguments)))


_ABSENT = inspect.Parameter.empty


def _matches(actual: Any, expected: Any) -> bool:
    if isinstance(expected, torch.fx.Node):
        return isinstance(actual, torch.Tensor)
    return actual is expected or (type(actual) is type(expected) and actual == expected)


def _spelled(path: Path) -> str:
    return f"{path[0].key}{pytree.keystr(path[1:])}"


def _described(leaf: Any) -> str:
    if isinstance(leaf, (torch.Tensor, torch.fx.Node)):
        return "a tensor"
    return "absent" if leaf is _ABSENT else reprlib.repr(leaf)
