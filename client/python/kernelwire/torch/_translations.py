"""What we add to the exporter's table of PyTorch's ops in ONNX."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import onnx_ir
import torch
from onnxscript import opset23 as op
from onnxscript.function_libs.torch_lib.ops.common import merge_dims
from onnxscript.function_libs.torch_lib.ops.core import aten_index_put, aten_split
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


def _split_with_sizes(x: Any, sizes: Any, dim: int = 0) -> Any:
    """As slices. The exporter's result is a sequence, which a graph cannot hold."""
    parts, end = [], op.Constant(value_ints=[0])
    for size in sizes:
        begin, end = end, op.Add(end, merge_dims([size]))
        parts.append(op.Slice(x, begin, end, op.Constant(value_ints=[dim])))
    return parts


def _split(x: Any, size: Any, dim: int = 0) -> Any:
    length = x.shape[dim]
    if not isinstance(length, int) or not isinstance(size, int):
        return aten_split(x, size, dim)
    sizes = [min(size, length - begin) for begin in range(0, length, size)]
    return _split_with_sizes(x, sizes, dim)


TRANSLATIONS = {
    torch.ops.aten.index_put.default: _index_put,
    torch.ops.aten.split.Tensor: _split,
    torch.ops.aten.split_with_sizes.default: _split_with_sizes,
}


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
