"""What we add to the exporter's table of PyTorch's ops in ONNX."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import onnx_ir
import torch
from onnxscript import opset23 as op
from onnxscript.function_libs.torch_lib.ops.core import aten_index_put
from torch.utils import _pytree as pytree


def _index_put(x: Any, indices: Any, values: Any, accumulate: bool = False) -> Any:
    """`x[mask] = number` as a Where. The exporter's NonZero has a shape that depends on data."""
    mask = indices[0]
    is_masked = len(indices) == 1 and mask is not None and mask.dtype == onnx_ir.DataType.BOOL
    if not is_masked or accumulate or any(size != 1 for size in values.shape):
        return aten_index_put(x, indices, values, accumulate)
    if trailing := list(range(len(mask.shape), len(x.shape))):
        mask = op.Unsqueeze(mask, trailing)  # type: ignore[arg-type]
    return op.Where(mask, op.Squeeze(values), x)


TRANSLATIONS = {torch.ops.aten.index_put.default: _index_put}


def stand_in(missing: Any) -> Callable[..., Any]:
    """Keeps an op that ONNX lacks under its own name, for the importer to refuse with the rest."""

    def translate(*args: Any, **kwargs: Any) -> Any:
        inputs = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, onnx_ir.Value)]
        results: list[Any] = [op.Constant(value_int=0) for _ in missing._schema.returns]
        for node in (result.producer() for result in results):
            node.domain, node.op_type = "pytorch", str(missing)
            node.resize_inputs(len(inputs))
            for index, value in enumerate(inputs):
                node.replace_input_with(index, value)
        return results[0] if len(results) == 1 else results

    return translate
