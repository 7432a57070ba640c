"""Joins linear layers that read one input, such as attention's q, k and v, into one matmul.

This is the importer's job and not the planner's, since only here can the weights still be laid
side by side for free. Each layer's result becomes a view of the joined one.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx

from kernelwire._tensors import dtypes
from kernelwire._tensors.dtypes import Array
from kernelwire.onnx_backend._arithmetic import apply, working_type
from kernelwire.onnx_backend._ops.layers import product
from kernelwire.onnx_backend._value import Value

# So that the rows of each view start where vector loads and TMA need them.
_COLUMN_MULTIPLE = 8
# A layer joins only its neighbours, or its result would hold memory long before it is needed.
_SEPARATORS = "MatMul", "Gemm", "Attention"


class _Linear(NamedTuple):
    x: str
    weight: Array  # [N, K]
    bias: Array | None
    product: str  # The output of its MatMul or Gemm.
    biased: str | None  # That of the Add after a MatMul, if the bias is there.


class JoinedProjections:
    """Takes over the nodes of the layers that it joins."""

    def __init__(
        self,
        nodes: Sequence[onnx.NodeProto],
        reads: Counter[str],
        weights: Mapping[str, Value | None],
    ) -> None:
        self._reads, self._weights = reads, weights
        self._producers = {name: node for node in nodes for name in node.output}
        self._readers = {name: node for node in nodes for name in node.input}
        layers = (self._as_linear(node) for node in nodes if node.op_type in _SEPARATORS)
        runs = itertools.groupby(layers, lambda n: n and (n.x, n.weight.dtype, n.weight.shape[1]))
        groups = [list(filter(None, run)) for _, run in runs]
        self._groups = {group[0].product: group for group in groups if len(group) > 1}
        self._results: dict[str, Value] = {}

    def result(self, node: onnx.NodeProto, inputs: Sequence[Value | None]) -> Value | None:
        """None for a node that is converted as usual. Nodes must come in order."""
        name = node.output[0]
        if (group := self._groups.get(name)) and inputs[0] and inputs[0].rank > 1:
            self._join(inputs[0], group)
        return self._results.get(name)

    def _join(self, x: Value, group: Sequence[_Linear]) -> None:
        weight = x.target.joined_weight([layer.weight for layer in group]).T
        has_bias = any(layer.bias is not None for layer in group)
        y = product(x, x.like(weight, weight.shape), working_type(x.dtype) if has_bias else x.dtype)
        if has_bias:
            biases = [np.zeros(len(n.weight), x.dtype) if n.bias is None else n.bias for n in group]
            y = apply("add", y, x.constant(np.concatenate(biases)), dtype=x.dtype)
        end = 0
        for layer in group:
            begin, end = end, end + len(layer.weight)
            view = y.slice(y.rank - 1, begin, end)
            self._results.update(dict.fromkeys(filter(None, [layer.product, layer.biased]), view))

    def _as_linear(self, node: onnx.NodeProto) -> _Linear | None:
        """No check has seen the node yet. A malformed one is refused when its turn comes."""
        if node.op_type == "Attention" or any(each.ref_attr_name for each in node.attribute):
            return None
        attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
        is_scaled = attributes.get("alpha", 1) != 1 or attributes.get("beta", 1) != 1
        if is_scaled or attributes.get("transA"):
            return None
        stored = self._own_matrix(node.input[1]) if len(node.input) > 1 else None
        if stored is None:
            return None
        weight = stored if attributes.get("transB") else stored.T
        if not dtypes.is_wide_float(weight.dtype) or len(weight) % _COLUMN_MULTIPLE:
            return None
        layer = _Linear(node.input[0], weight, None, node.output[0], None)
        if any(node.input[2:]):
            bias = self._bias(node.input[2], weight)
            return None if bias is None else layer._replace(bias=bias)
        add = self._readers.get(layer.product)
        if add is not None and add.op_type == "Add" and self._reads[layer.product] == 1:
            for name in add.input:
                if (bias := self._bias(name, weight)) is not None:
                    return layer._replace(bias=bias, biased=add.output[0])
        return layer

    def _own_matrix(self, name: str) -> Array | None:
        """A weight or its transpose that only one node reads, and that so is not stored twice."""
        node = self._producers.get(name)
        if self._reads[name] != 1:
            return None
        if node is None:
            data = self._data(name)
            return data if data is not None and data.ndim == 2 and data.size else None
        swaps = node.op_type == "Transpose" and all(a.ints == [1, 0] for a in node.attribute)
        is_of_weight = swaps and node.input and node.input[0] not in self._producers
        matrix = self._own_matrix(node.input[0]) if is_of_weight else None
        return None if matrix is None else matrix.T

    def _bias(self, name: str, weight: Array) -> Array | None:
        data = self._data(name)
        fits = data is not None and (data.shape, data.dtype) == (weight.shape[:1], weight.dtype)
        return data if fits else None

    def _data(self, name: str) -> Array | None:
        # An earlier subgraph may have left a value under a name that a node here gives anew.
        value = None if name in self._producers else self._weights.get(name)
        return None if value is None else value.data
