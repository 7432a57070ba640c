"""The graphs behind `Client.matmul` and `Client.attention`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from kernelwire._error import invalid
from kernelwire._execution.graph_io import alignment_of
from kernelwire._tensors import dtypes, layout
from kernelwire._tensors.dtypes import FLOAT32, FLOAT64, INT32, Array, DType
from kernelwire._tensors.resident import Resident
from kernelwire.builder import Graph
from kernelwire.builder.attention import OPTIONAL_INPUTS, AttentionOptions

_ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "swish")
_REQUIRED = frozenset({"x", "w", "q", "k", "v"})
# A list among these takes the float type of the arrays beside it.
_DATA = ("x", "w", "bias", "q", "k", "v")

# The other operands, with the type that a Python number or list takes, where there is only one.
_MATMUL_EXTRAS = {"a_scale": FLOAT32, "b_scale": FLOAT32, "c_scale": FLOAT32, "b_zero_point": None}
_ATTENTION_EXTRAS = {
    **{option: dtype for option, _, dtype in OPTIONAL_INPUTS},
    **dict.fromkeys(["q_ragged_offsets", "kv_ragged_offsets"]),
    "page_table": INT32,
}
_EXTRAS: dict[str, DType | None] = {**_MATMUL_EXTRAS, **_ATTENTION_EXTRAS}

_MATMUL_OPERANDS = frozenset({"x", "w", "bias", *_MATMUL_EXTRAS})
_MATMUL_ATTRIBUTES = frozenset({"activation", "dtype", "allow_tf32"})
_ATTENTION_OPERANDS = frozenset({"q", "k", "v", *_ATTENTION_EXTRAS})
_ATTENTION_ATTRIBUTES = frozenset(AttentionOptions.__annotations__) - _ATTENTION_OPERANDS


@dataclasses.dataclass
class SingleOp:
    """One call's arguments, split into the data to send and what decides the graph."""

    operands: dict[str, Array | Resident]
    attributes: dict[str, Any]
    make_graph: Callable[[SingleOp], Graph]

    def key(self) -> Hashable:
        """Equal for calls that have the same graph."""
        operands = tuple((name, *_signature(value)) for name, value in self.operands.items())
        return self.make_graph, operands, repr(self.attributes)

    def declare(self, graph: Graph) -> dict[str, Any]:
        return {name: graph.input_like(name, value) for name, value in self.operands.items()}


def matmul(
    x: Any, w: Any, bias: Any, activation: str | None, options: Mapping[str, Any]
) -> SingleOp:
    arguments = {"x": x, "w": w, "bias": bias, "activation": activation, **options}
    return _split(arguments, _MATMUL_OPERANDS, _MATMUL_ATTRIBUTES, _matmul_graph)


def attention(q: Any, k: Any, v: Any, options: Mapping[str, Any]) -> SingleOp:
    arguments = {"q": q, "k": k, "v": v, **options}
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
    arrays = [arguments[name] for name in _DATA if getattr(arguments.get(name), "ndim", 0)]
    types = (dtypes.as_dtype(array.dtype) for array in arrays)
    float_type = next(filter(dtypes.is_wide_float, types), None)
    for name, value in sorted(arguments.items()):
        if value is None:
            if name in _REQUIRED:
                raise invalid(f"{name} is None; expected an array", "ATTRIBUTE_NOT_SET")
        elif name in attribute_names:
            # The key holds its repr, and an array's repr leaves digits out.
            op.attributes[name] = dtypes.to_python(value)
        elif isinstance(value, Resident):
            op.operands[name] = value
        else:
            op.operands[name] = _as_operand(name, value, float_type)
    return op


def _as_operand(name: str, value: Any, float_type: DType | None) -> Array:
    dtype = _EXTRAS.get(name, float_type)
    is_factor = name in _EXTRAS and dtype == FLOAT32 and isinstance(value, np.ndarray)
    # Whatever NumPy made of a list of scales, slopes or sinks is taken as that list is.
    if is_factor and (value.dtype == FLOAT64 or value.dtype.kind in "iu"):
        value = value.tolist()
    return dtypes.as_array(value, dtype)


def _signature(value: Array | Resident) -> tuple[Hashable, ...]:
    if isinstance(value, Resident):
        return value.dtype, value.shape, value.strides, alignment_of(value)
    return value.dtype, value.shape, value.flags.c_contiguous or layout.dense_strides(value)


def _io_type(operand: Array | Resident) -> DType:
    return operand.dtype if dtypes.is_wide_float(operand.dtype) else dtypes.as_dtype("bfloat16")


def _matmul_graph(op: SingleOp) -> Graph:
    activation, dtype = op.attributes.get("activation"), op.attributes.get("dtype")
    if activation not in (None, *_ACTIVATIONS):
        raise invalid(f"unknown activation {activation!r}; expected one of {_ACTIVATIONS}")
    graph = Graph(_io_type(op.operands["x"]), allow_tf32=op.attributes.get("allow_tf32", False))
    tensors = op.declare(graph)
    x, w, bias = tensors.pop("x"), tensors.pop("w"), tensors.pop("bias", None)
    # The product is stored in `dtype` unless an epilogue follows and that would round it early.
    narrow = dtype is not None and not dtypes.is_wide_float(dtypes.as_dtype(dtype))
    has_epilogue = bias is not None or activation is not None
    y = graph.matmul(x, w, **tensors, dtype=None if narrow and has_epilogue else dtype)
    is_exact = activation in (None, "relu") and (bias is None or dtypes.is_integer(bias.dtype))
    epilogue_type = FLOAT32 if dtypes.is_integer(y.dtype) and not is_exact else y.dtype
    if bias is not None:
        y = graph.pointwise("add", y, bias, dtype=epilogue_type)
    if activation is not None:
        y = graph.pointwise(activation, y, dtype=epilogue_type)
    graph.output("y", y, dtype=dtype)
    return graph


def _attention_graph(op: SingleOp) -> Graph:
    graph = Graph(_io_type(op.operands["q"]))
    tensors = op.declare(graph)
    results = graph.attention(**tensors, **op.attributes)
    for index, result in enumerate(results if isinstance(results, tuple) else [results]):
        graph.output(f"result{index}", result)
    return graph
