"""What we add to the exporter's table of PyTorch's ops in ONNX."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any, cast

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
    parts = []
    end: Any = op.Constant(value_ints=[0])
    axes: Any = op.Constant(value_ints=[dim])
    for size in sizes:
        begin, end = end, op.Add(end, cast("Any", merge_dims([size])))
        parts.append(op.Slice(x, begin, end, axes))
    return parts


def _split(x: Any, size: Any, dim: int = 0) -> Any:
    length = x.shape[dim]
    if not isinstance(length, int) or not isinstance(size, int):
        return aten_split(x, size, dim)
    sizes = [min(size, length - begin) for begin in range(0, length, size)]
    return _split_with_sizes(x, sizes, dim)


def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """The exporter's takes four axes only, does not broadcast them, and ignores dropout."""
    operands = [query, key, value]
    shapes = [list(x.shape) for x in operands]
    rank = max(map(len, shapes))
    shapes = [[1] * (rank - len(shape)) + shape for shape in shapes]
    # Of three axes the first is taken for the batch, which unlike the heads may be dynamic.
    new_axes = [0, 1] if rank == 2 else [] if rank > 3 else [0] if enable_gqa else [1]
    for shape, axis in itertools.product(shapes, new_axes):
        shape.insert(axis, 1)

    def widened(x: Any) -> Any:
        for axes in filter(None, [list(range(rank - len(x.shape))), new_axes]):
            x = op.Unsqueeze(x, axes)  # type: ignore[arg-type]
        return x

    def joined(*sizes: Any) -> Any:
        parts: Any = (op.Constant(value_ints=[n]) if isinstance(n, int) else n for n in sizes)
        return op.Concat(*parts, axis=0)

    operands = list(map(widened, operands))
    mask = None if attn_mask is None else widened(attn_mask)
    # The result's batch axes and heads, each from an operand that is not broadcast along it.
    leading = []
    for axis in range(len(shapes[0]) - 2):
        source = next((i for i, shape in enumerate(shapes) if shape[axis] != 1), 0)
        leading.append(op.Shape(operands[source], start=axis, end=axis + 1))
    *batch, heads = leading
    # The op shares heads of key and value among queries, if the two have equally many.
    needs_heads = [shapes[0][-3] == 1 and any(shape[-3] != 1 for shape in shapes)]
    needs_heads += [shape[-3] == 1 and shapes[1][-3] != shapes[2][-3] for shape in shapes[1:]]
    is_broadcast = any(shape[:-3] != shapes[0][:-3] for shape in shapes)
    for i, count in enumerate([heads, *(op.Shape(x, start=-3, end=-2) for x in operands[:0:-1])]):
        if is_broadcast or needs_heads[i]:
            sizes = joined(*batch, count if needs_heads[i] else 1, 1, 1)
            operands[i] = op.Expand(operands[i], sizes)

    def in_one_batch(x: Any) -> Any:
        return op.Reshape(x, joined(functools.reduce(op.Mul, batch), op.Shape(x, start=-3)))

    if len(batch) > 1:
        operands = list(map(in_one_batch, operands))
        mask = None if mask is None else in_one_batch(op.Expand(mask, joined(*batch, 1, 1, 1)))
    query, key, value = operands
    y = op.Attention(query, key, value, mask, scale=scale, is_causal=is_causal)[0]
    if len(batch) > 1:
        y = op.Reshape(y, joined(*batch, op.Shape(y, start=1)))
    if dropout_p:  # For the importer to refuse, like any dropout in training.
        y = op.Dropout(y, dropout_p, True)[0]  # type: ignore[arg-type, type-var]
    return op.Squeeze(y, new_axes) if new_axes else y  # type: ignore[arg-type]


TRANSLATIONS = {
    torch.ops.aten.index_put.default: _index_put,
    torch.ops.aten.scaled_dot_product_attention.default: _attention,
    torch.ops.aten.split.Tensor: _split,
    torch.ops.aten.split_with_sizes.default: _split_with_sizes,
    torch.ops.aten.unsafe_split.Tensor: _split,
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
