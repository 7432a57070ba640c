"""Turns a module into an ONNX program, with PyTorch's exporter."""

from __future__ import annotations

import copy
import functools
import inspect
import itertools
import logging
import operator
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import grpc
import torch
from torch.utils import _pytree as pytree

from kernelwire._error import Error, Fault, invalid, refusal

# The first in which attention and RMSNorm, like LayerNorm and GELU, are single ops.
OPSET = 23
_UNTRANSLATED = re.compile(r"No ONNX function found for <OpOverload\(op='(.+?)', overload='(\w+)'")

# The traced node in a fault such as '"encoder.warp/tan_1" (Tan): this op is not supported'.
_BLAMED = re.compile(r'(\w+)" \(')


def export(
    module: Any, args: Sequence[Any], kwargs: Mapping[str, Any], dynamic_shapes: Any
) -> torch.onnx.ONNXProgram:
    """The exporter stops at the first op that it cannot translate, so each costs another try."""
    from kernelwire.torch._translations import TRANSLATIONS, stand_in  # Needs onnxscript.

    translations: dict[Any, Callable[..., Any]] = dict(TRANSLATIONS)
    while True:
        try:
            with _quiet(), torch.inference_mode(False), torch.no_grad():
                # The exporter would take a tensor that is passed twice for one input.
                own = pytree.tree_map_only(torch.Tensor, torch.clone, (tuple(args), dict(kwargs)))
                program = torch.onnx.export(
                    module,
                    own[0] if kwargs else (*own[0], {}),  # Or a last dict would be kwargs.
                    kwargs=own[1],
                    dynamic_shapes=pytree.tree_map(_as_hint, dynamic_shapes),
                    opset_version=OPSET,
                    custom_translation_table=translations,
                    optimize=False,  # The importer folds constants, without copying weights.
                    verbose=False,
                )
            break
        except torch.onnx.OnnxExporterError as error:
            causes = list(_causes(error))[1:] or [error]
            op = _untranslated_op(causes[-1])
            if op is None or op in translations:
                raise unsupported(_failure(causes)) from error
            translations[op] = stand_in(op)
    _refuse_updates(program.exported_program.graph_signature)
    return program


class Decomposer:
    """Has PyTorch spell the ops that the importer refuses in simpler ones, as einsum in matmuls."""

    def __init__(self, first: torch.onnx.ONNXProgram) -> None:
        # Each try starts from this: what the exporter makes of a result may not decompose again.
        self._traced = first.exported_program
        self._rules: dict[Any, Callable[..., Any]] = {}

    def without(
        self, faults: Sequence[Fault], refused: torch.onnx.ONNXProgram
    ) -> torch.onnx.ONNXProgram | None:
        """The next program to try, if PyTorch has a further rule that works."""
        names = {name for fault in faults for name in _BLAMED.findall(fault.message)}
        ops = {node.target for node in refused.exported_program.graph.nodes if node.name in names}
        known = torch.export.default_decompositions()
        if not (rules := {op: known[op] for op in ops - self._rules.keys() if op in known}):
            return None
        self._rules |= rules
        with suppress(RuntimeError, Error), _quiet():
            return export(self._traced.run_decompositions(dict(self._rules)), (), {}, None)
        return None


@contextmanager
def named_keywords(module: torch.nn.Module, kwargs: Mapping[str, Any]) -> Iterator[None]:
    """Makes parameters of what `**kwargs` would take, which the exporter cannot make dynamic."""
    forward, signature = module.forward, inspect.signature(module.forward)
    named = {n: p for n, p in signature.parameters.items() if p.kind is not p.VAR_KEYWORD}
    extra = [name for name in kwargs if name not in named]
    if not extra or len(named) == len(signature.parameters):
        yield
        return
    added = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in extra]
    *_, rest = signature.parameters.values()

    @functools.wraps(forward)
    def declared(*args: Any, **kwargs: Any) -> Any:
        return forward(*args, **kwargs)

    vars(declared)["__signature__"] = signature.replace(parameters=[*named.values(), *added, rest])
    is_own = "forward" in vars(module)
    module.forward = declared
    try:
        yield
    finally:
        if is_own:
            module.forward = forward
        else:
            del module.forward


def converted(module: torch.nn.Module, dtype: torch.dtype) -> torch.nn.Module:
    """Like `module.to(dtype)` on a copy, but without a second set of float32 weights."""
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise invalid(f"dtype is {dtype!r}; expected a float type such as torch.float16")
    copies = {}
    for name, tensor in itertools.chain(module.named_parameters(), module.named_buffers()):
        if tensor.is_floating_point() and tensor.dtype != torch.float32:
            raise invalid(f"dtype is for a float32 module, but {name} is {tensor.dtype}")
        data = tensor.detach().to(dtype) if tensor.is_floating_point() else tensor.detach()
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        copies[id(tensor)] = torch.nn.Parameter(data, False) if is_parameter else data
    return copy.deepcopy(module, copies)


def unsupported(message: str) -> Error:
    return refusal(grpc.StatusCode.UNIMPLEMENTED, "TORCH_UNSUPPORTED", message)


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter remarks on its own workings, such as that torchvision is not installed."""
    with ExitStack() as stack, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for logger in map(logging.getLogger, ["torch.onnx", "onnx_ir"]):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield


def _as_hint(size: Any) -> Any:
    """The exporter would narrow a `Dim` until all in the trace is provable, as to multiples of 320.

    A hint keeps its range, and leaves the rest to be checked in each call.
    """
    if type(size) is not torch.export.Dim:
        return size
    return torch.export.Dim.DYNAMIC(min=size.min, max=size.max if size.max < 2**63 else None)


def _causes(error: BaseException) -> Iterator[BaseException]:
    yield error
    if error.__cause__ is not None:
        yield from _causes(error.__cause__)


def _failure(causes: list[BaseException]) -> str:
    message = "\n  ".join(["PyTorch cannot export the module:", *map(str, causes)])
    hint = "\nPass use_cache=False, so that the module returns no cache."
    return message + hint if "transformers.cache_utils" in message else message


def _untranslated_op(error: BaseException) -> Any:
    found = _UNTRANSLATED.search(str(error))
    return operator.attrgetter(".".join(found.groups()))(torch.ops) if found else None


def _refuse_updates(signature: Any) -> None:
    specs = [spec for spec in signature.output_specs if spec.kind.name.endswith("_MUTATION")]
    if specs:
        raise unsupported(
            f"the module writes to {', '.join(spec.target for spec in specs)}, which a server "
            "cannot do for it. If it is in training mode, call eval() first"
        )
