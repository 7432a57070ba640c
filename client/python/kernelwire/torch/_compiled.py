"""A module whose weights are on the server."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import grpc
import torch
from torch.utils import _pytree as pytree

from kernelwire._client.client import Client
from kernelwire._error import Error, invalid, refusal
from kernelwire._execution.explanation import Explanation
from kernelwire._saving.saved_model import BatchOptions
from kernelwire.torch._calls import ForwardOnly, default_client, to_torch
from kernelwire.torch._export import Decomposer, converted, export, named_keywords, unsupported
from kernelwire.torch._shapes import DynamicShapes, by_parameter
from kernelwire.torch._signature import Signature
from kernelwire.torch._weights import WeightWatch

if TYPE_CHECKING:
    from typing_extensions import Unpack


def compile(  # noqa: A001
    module: torch.nn.Module | torch.export.ExportedProgram,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    *,
    client: Client | None = None,
    dtype: torch.dtype | None = None,
    allow_tf32: bool = False,
) -> CompiledModule:
    """Exports a module, and uploads its weights.

    Args:
        module: On the CPU. A program that is exported already takes no example.
        args: With `kwargs`, an example call. Later calls may differ only in their tensors.
        kwargs: See `args`.
        dynamic_shapes: The axes whose sizes may vary, as for `torch.export.export`. A string
            stands for a `Dim` of that name.
        client: By default, one for KERNELWIRE_SERVER or else 127.0.0.1:50051.
        dtype: Runs a float32 module as `module.to(dtype)` would. Calls still take and give float32.
        allow_tf32: Lets float32 matmuls round their inputs to TF32.

    Raises:
        Error: UNIMPLEMENTED, with a fault for each op that cannot run.
    """
    dtype = None if dtype == torch.float32 else dtype
    if isinstance(module, torch.export.ExportedProgram):
        if args or kwargs or dynamic_shapes is not None or dtype is not None:
            raise invalid("an ExportedProgram fixes its own arguments, shapes and dtype")
        source, module = module, module.module()
    elif isinstance(module, torch.nn.Module):
        source = module if dtype is None else converted(module, dtype)
    else:
        raise invalid(f"got a {type(module).__name__}; expected a Module or an ExportedProgram")
    if isinstance(args, Mapping):
        raise invalid("args is a mapping; pass it as kwargs=..., or in a tuple as one argument")
    args = (args,) if isinstance(args, torch.Tensor) else tuple(args)
    args, kwargs = _retyped((args, dict(kwargs or {})), torch.float32, dtype)
    forward = module.forward
    if isinstance(source, torch.nn.Module):
        with named_keywords(source, kwargs):
            forward = source.forward
            dynamic_shapes = by_parameter(dynamic_shapes, forward, args, kwargs)
            program = export(source, args, kwargs, dynamic_shapes)
    else:
        program = export(source, args, kwargs, dynamic_shapes)
    options = dynamic_shapes, default_client() if client is None else client, dtype, allow_tf32
    decomposer = Decomposer(program)
    while True:
        signature = Signature(forward, program.exported_program)
        try:
            return CompiledModule(module, program, signature, *options)
        except Error as error:
            if (simpler := decomposer.without(error.faults, program)) is None:
                raise
        program = simpler


class CompiledModule:
    """What `compile` gives. Thread-safe. Releasing it, or dropping it, frees its weights."""

    def __init__(
        self,
        module: torch.nn.Module,
        program: torch.onnx.ONNXProgram,
        signature: Signature,
        dynamic_shapes: Any,
        client: Client,
        dtype: torch.dtype | None,
        allow_tf32: bool,
    ) -> None:
        from kernelwire import onnx_backend  # Attention alone needs no onnx.

        self._dtype, self._allow_tf32 = dtype, allow_tf32
        self._signature = signature
        self._weights = WeightWatch(module, program.exported_program.constants.items())
        self._shapes = DynamicShapes(self._signature, program.exported_program, dynamic_shapes)
        self._source = onnx_backend._source.load(program)._replace(
            output_names=self._signature.output_names()
        )
        for each in self._source.proto.graph.input:
            for axis, dim in enumerate(each.type.tensor_type.shape.dim):
                if name := self._shapes.names.get((each.name, axis)):
                    dim.dim_param = name
        try:
            self._model = onnx_backend.prepare(
                self._source, client=client, max_dims=self._shapes.maxima, allow_tf32=allow_tf32
            )
        except Error as error:
            if error.reason != "ONNX_UNSUPPORTED":
                raise
            lines = "".join(f"\n  {f.message.removeprefix(f'{f.field} ')}" for f in error.faults)
            raise Error(error.code, f"the module cannot run:{lines}", error.faults) from None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Takes and gives what the module does, with tensors on the CPU."""
        tensors = self._signature.tensors(args, kwargs)
        self._shapes.check(tensors)
        self._check_weights()
        trainable = None
        if torch.is_grad_enabled():
            if needy := [name for name, tensor in tensors.items() if tensor.requires_grad]:
                raise unsupported(
                    f"{needy[0]} requires gradients, and kernelwire runs no backward pass; "
                    "call it under torch.no_grad()"
                )
            trainable = self._weights.first_trainable()
        arrays = self._model.run(_retyped(tensors, torch.float32, self._dtype))
        outputs = _retyped(list(map(to_torch, arrays)), self._dtype, torch.float32)
        if trainable is not None:
            outputs = [ForwardOnly.apply(lambda y, _: y, y, trainable) for y in outputs]
        return self._signature.result(outputs)

    def explain(self, **dim_sizes: int) -> Explanation:
        """What runs at these sizes of the dynamic dimensions. The others are at their maxima."""
        return self._model.explain(**dim_sizes)

    def save(self, folder: str | os.PathLike[str], **batching: Unpack[BatchOptions]) -> None:
        """Writes a folder for `kernelwire-server --model_dir`, like `Plan.save`."""
        from kernelwire import onnx_backend

        self._check_weights(reads_all=True)
        if self._shapes.conditions:
            raise invalid(
                f"the module was traced for {self._shapes.conditions[0]}, which a server cannot "
                "check; compile it with that size fixed to save it"
            )
        maxima, allow_tf32 = self._shapes.maxima, self._allow_tf32
        onnx_backend.save(self._source, folder, max_dims=maxima, allow_tf32=allow_tf32, **batching)

    def release(self) -> None:
        self._model.release()

    def __enter__(self) -> CompiledModule:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def _check_weights(self, *, reads_all: bool = False) -> None:
        if name := self._weights.first_change(reads_all=reads_all):
            message = f"{name} changed after the module was compiled; compile it again"
            raise refusal(grpc.StatusCode.FAILED_PRECONDITION, "MODULE_CHANGED", message)


def _retyped(tree: Any, old: torch.dtype | None, new: torch.dtype | None) -> Any:
    if old is None or new is None:
        return tree
    return pytree.tree_map_only(torch.Tensor, lambda x: x.to(new) if x.dtype == old else x, tree)
