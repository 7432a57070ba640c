"""The back end for `torch.compile`.

Dynamo's graph takes weights, data and sizes alike as arguments, and serves every module of one
class. So it is compiled in a call, for the weights of that call.
"""

from __future__ import annotations

import functools
import re
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from kernelwire._error import Error, invalid
from kernelwire.torch import _compiled, _fast_paths

_OPTIONS = {"client", "allow_tf32"}
# After which of a call's refusals compiling again helps.
_OUTDATED = {"MODULE_CHANGED", "SHAPE_MISMATCH"}


def backend(
    graph: torch.fx.GraphModule, _examples: Sequence[Any], options: Mapping[str, Any] | None = None
) -> _RemoteGraph:
    """Takes `client` and `allow_tf32` as `options`."""
    options = options or {}
    if unknown := options.keys() - _OPTIONS:
        raise invalid(f"options has {sorted(unknown)}; expected some of {sorted(_OPTIONS)}")
    _fast_paths.spell_out(graph)
    return _RemoteGraph(graph, options)


class _RemoteGraph:
    def __init__(self, graph: torch.fx.GraphModule, options: Mapping[str, Any]) -> None:
        self.graph, self._options = graph, options
        nodes = graph.graph.find_nodes(op="placeholder")
        examples = [node.meta["example_value"] for node in nodes]
        # Each of these goes by the arguments' positions. Data has the names of its dynamic axes.
        self.weights = [place for place, node in enumerate(nodes) if _is_weight(node)]
        self.data = {
            place: {axis: str(n) for axis, n in enumerate(x.shape) if isinstance(n, torch.SymInt)}
            for place, x in enumerate(examples)
            if isinstance(x, torch.Tensor)
            and place not in self.weights
            and not _is_number(nodes[place])
        }
        axes = {n: (place, axis) for place, names in self.data.items() for axis, n in names.items()}
        self.sizes = {
            place: axes[str(x)]
            for place, x in enumerate(examples)
            if isinstance(x, torch.SymInt) and str(x) in axes
        }
        self.constants = sorted(set(range(len(nodes))) - {*self.weights, *self.data, *self.sizes})
        # By the weights' identities: what else it was compiled for, and the compiled module.
        self._compiled: dict[tuple[int, ...], tuple[object, _compiled.CompiledModule]] = {}

    def __call__(self, *args: Any) -> Any:
        weights, data = [args[place] for place in self.weights], [args[p] for p in self.data]
        key = tuple(map(id, weights))
        state = (
            [w.data_ptr() for w in weights],
            [_Number.of(args[place]) for place in self.constants],
        )
        compiled_for, remote = self._compiled.get(key, (None, None))
        if remote is not None and compiled_for == state:
            try:
                return remote(*data)
            except Error as error:
                if error.reason not in _OUTDATED:
                    raise
        axes = (dict.fromkeys(names, torch.export.Dim.AUTO) for names in self.data.values())
        shapes = {"data": tuple(axes)} if data else None
        remote = _compiled.compile(_Bound(self, args), data, None, shapes, **self._options)
        if weights and key not in self._compiled:
            weakref.finalize(weights[0], self._compiled.pop, key, None)
        self._compiled[key] = state, remote
        return remote(*data)


class _Bound(torch.nn.Module):  # type: ignore[misc]
    """The graph as a module that holds one call's weights and constants."""

    def __init__(self, remote: _RemoteGraph, args: Sequence[Any]) -> None:
        super().__init__()
        self.graph, self._remote = remote.graph, remote
        self._constants = {place: _Number.of(args[place]) for place in remote.constants}
        # These share the weights' memory and versions, but let the module that owns them go.
        self.weights = torch.nn.ParameterList(
            torch.nn.Parameter(w, w.requires_grad and not w.is_inference())
            for w in (args[place] for place in remote.weights)
        )
        for node in self.graph.graph.nodes:
            self.add_module(_scope_of(node), _Scope())

    def forward(self, *data: torch.Tensor) -> Any:
        remote = self._remote
        args = dict(zip([*remote.weights, *remote.data], [*self.weights, *data], strict=True))
        args |= {place: args[of].shape[axis] for place, (of, axis) in remote.sizes.items()}
        args |= self._constants
        return _ScopedInterpreter(self).run(*(args[place] for place in range(len(args))))


class _Scope(torch.nn.Module):  # type: ignore[misc]
    """Stands for a submodule that Dynamo inlined, so that a refusal can name it."""

    def forward(self, run: Callable[[], Any]) -> Any:
        return run()


class _ScopedInterpreter(torch.fx.Interpreter):  # type: ignore[misc]
    def __init__(self, bound: _Bound) -> None:
        super().__init__(bound.graph)
        self._bound = bound

    def run_node(self, node: torch.fx.Node) -> Any:
        return getattr(self._bound, _scope_of(node))(functools.partial(super().run_node, node))


def _scope_of(node: torch.fx.Node) -> str:
    """Such as "module/encoder/warp" for Dynamo's "L['self'].encoder.warp"."""
    stack = node.meta.get("nn_module_stack")
    path = next(reversed(stack.values()))[0] if stack else ""
    return "/".join(["module", *re.findall(r"\w+", path)[2:]])


def _is_weight(node: torch.fx.Node) -> bool:
    """Whether it is a parameter or a buffer."""
    is_static = "_dynamo_static_input_type" in node.meta.get("tensor_dict", {})
    return is_static or isinstance(node.meta["example_value"], torch.nn.Parameter)


def _is_number(node: torch.fx.Node) -> bool:
    """Dynamo passes a float that may vary as a tensor, which the graph reads at once."""
    return bool(node.meta["grapharg"].pass_arg_as_tensor)


class _Number(float):
    """Stands for such a tensor, so that the exporter sees a constant."""

    @classmethod
    def of(cls, constant: Any) -> Any:
        return cls(constant) if isinstance(constant, torch.Tensor) else constant

    def item(self) -> float:
        return float(self)
