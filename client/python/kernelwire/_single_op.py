"""The graphs behind `Client.matmul` and `Client.attention`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from kernelwire import _dtypes, _layout
from kernelwire._dtypes import Array, DType
from kernelwire._error import invalid
from kernelwire._port import alignment_of
from kernelwire._resident import ResidentTensor
from kernelwire.builder import Graph
from kernelwire.builder.attention import AttentionOptions

_ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "swish")
_MATMUL_OPERANDS = frozenset({"x", "w", "bias", "a_scale", "b_scale", "b_zero_point", "c_scale"})
_MATMUL_ATTRIBUTES = frozenset({"activation", "dtype", "allow_tf32"})
_ATTENTION_OPERANDS = frozenset(
    {"q", "k", "v", "mask", "alibi_slopes", "sinks", "k_scale", "v_scale", "seed", "dropout_offset"}
    | {"q_lens", "kv_lens", "q_offset", "q_ragged_offsets", "kv_ragged_offsets", "page_table"}
)
_ATTENTION_ATTRIBUTES = frozenset(AttentionOptions.__annotations__) - _ATTENTION_OPERANDS
_INT64_OPERANDS = ("seed", "dropout_offset")


@dataclasses.dataclass
class SingleOp:
    """One call's arguments, split into the data to send and what decides the graph."""

    operands: dict[str, Array | ResidentTensor]
    attributes: dict[str, Any]
    make_graph: Callable[[SingleOp], Graph]

    def key(self) -> Hashable:
        """Equal for calls that have the same graph."""
        operands = tuple((name, *_signature(value)) for name, value in self.operands.items())
        return self.make_graph, operands, repr(self.attributes)

    def declare(self, graph: Graph) -> dict[str, Any]:
        return {name: graph.input_like(name, value) for name, value in self.operands.items()}


def matmul(arguments: Mapping[str, Any]) -> SingleOp:
    return _split(arguments, _MATMUL_OPERANDS, _MATMUL_ATTRIBUTES, _matmul_graph)


def attention(arguments: Mapping[str, Any]) -> SingleOp:
    return _split(arguments, _ATTENTION_OPERANDS, _ATTENTION_ATTRIBUTES, _attention_graph)


def _split(
    arguments: Mapping[str, Any],
    operand_names: frozenset[str],
    attribute_names: frozenset[str],
    make_graph: Callable[[SingleOp], Graph],
) -> SingleOp:
    if unknown := arguments.keys() - operand_names - attribute_names:
        raise TypeError(f"unexpected keyword arguments {sorted(unknown)}")
    op = SingleOp({}, {}, make_graph)
    for name, value in sorted(arguments.items()):
        if value is None:
            continue
        if name in attribute_names:
            op.attributes[name] = value
        elif isinstance(value, ResidentTensor):
            op.operands[name] = value
        else:
            dtype = _dtypes.INT64 if name in _INT64_OPERANDS else None
            op.operands[name] = _dtypes.as_array(value, dtype)
    return op


def _signature(value: Array | ResidentTensor) -> tuple[Hashable, ...]:
    if isinstance(value, ResidentTensor):
        return value.dtype, value.shape, value.strides, alignment_of(value)
    return value.dtype, value.shape, _layout.dense_strides(value)


def _io_type(operand: Array | ResidentTensor) -> DType:
    return operand.dtype if _dtypes.is_wide_float(operand.dtype) else _dtypes.as_dtype("bfloat16")


def _matmul_graph(op: SingleOp) -> Graph:
    activation, dtype = op.attributes.get("activation"), op.attributes.get("dtype")
    if activation not in (None, *_ACTIVATIONS):
        raise invalid(f"unknown activation {activation!r}; expected one of {_ACTIVATIONS}")
    graph = Graph(_io_type(op.operands["x"]), allow_tf32=op.attributes.get("allow_tf32", False))
    tensors = op.declare(graph)
    x, w, bias = tensors.pop("x"), tensors.pop("w"), tensors.pop("bias", None)
    # The product is stored in `dtype` unless an epilogue follows and that would round it early.
    narrow = dtype is not None and not _dtypes.is_wide_float(_dtypes.as_dtype(dtype))
    has_epilogue = bias is not None or activation is not None
    y = graph.matmul(x, w, **tensors, dtype=None if narrow and has_epilogue else dtype)
    if bias is not None:
        y = graph.pointwise("add", y, bias, dtype=y.dtype)
    if activation is not None:
        y = graph.pointwise(activation, y, dtype=y.dtype)
    graph.output("y", y, dtype=dtype)
    return graph


def _attention_graph(op: SingleOp) -> Graph:
    graph = Graph(_io_type(op.operands["q"]))
    tensors = op.declare(graph)
    results = graph.attention(**tensors, **op.attributes)
    for index, result in enumerate(results if isinstance(results, tuple) else [results]):
        graph.output(f"result{index}", result)
    return graph
