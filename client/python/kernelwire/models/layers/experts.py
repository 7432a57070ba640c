"""Mixtures of experts: a router picks a few MLPs for each token, and weighs their results."""

from __future__ import annotations

import abc
import math
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import numpy as np

import kernelwire as kw
from kernelwire._tensors.dtypes import FLOAT32, DType
from kernelwire.models.errors import unsupported
from kernelwire.models.formats.stored_layer import Expert
from kernelwire.models.layers.architecture import Sequences
from kernelwire.models.layers.transformer import Transformer
from kernelwire.models.matrix import Matrix
from kernelwire.models.network import Network


class Routes(NamedTuple):
    """Both are [tokens, slots]."""

    weights: kw.Tensor
    experts: kw.Tensor


class Mixture(Transformer, abc.ABC):
    """Routes as Mixtral does. A checkpoint holds a tensor for each expert, or stacks them."""

    COUNT_SETTING: ClassVar[str] = "num_local_experts"
    WIDTH_SETTING: ClassVar[str] = "intermediate_size"
    # The gate, up and down projections of an expert that is stored by itself.
    PROJECTIONS: ClassVar[tuple[str, str, str]] = ("gate_proj", "up_proj", "down_proj")

    def __init__(self, graph: Network, sequences: Sequences) -> None:
        super().__init__(graph, sequences)
        config = self.config
        # transformers reads each of these names as the family's own.
        names = ("num_local_experts", self.COUNT_SETTING, "num_experts")
        self.experts = config.integer(next(filter(config.has, names), self.COUNT_SETTING))
        self.expert_width = config.integer(self.WIDTH_SETTING)
        self.slots = config.integer("num_experts_per_tok")
        if self.slots > self.experts:
            raise config.mistake("num_experts_per_tok", f"at most the {self.experts} experts")
        # Scores that were rounded to 16 bits would often tie.
        self.score_dtype: DType = FLOAT32 if graph.dtype.itemsize < 4 else graph.dtype

    def mixture(self, x: kw.Tensor, name: str) -> kw.Tensor:
        weights, experts = self.route(x, name)
        h = self.gate(self.project_experts(x[:, None], experts, f"{name}.experts", "gate_up_proj"))
        h = self.project_experts(h, experts, f"{name}.experts", "down_proj")
        h = self.graph.pointwise("mul", h, weights[..., None], dtype=self.graph.dtype)
        return self.graph.reduce("sum", h, 1)

    def route(self, x: kw.Tensor, name: str) -> Routes:
        return self.softmax_of_best(self.router_logits(x, f"{name}.gate"))

    def router_logits(self, x: kw.Tensor, name: str, bias: bool = False) -> kw.Tensor:
        return self.graph.linear(
            x, name, outputs=[self.experts], bias=bias, may_quantize=False, dtype=self.score_dtype
        )

    def best(self, scores: kw.Tensor) -> Routes:
        return Routes(*self.graph.top_k(scores, self.slots, index_dtype="int32"))

    def softmax_of_best(self, logits: kw.Tensor) -> Routes:
        """The same as the best of a softmax, scaled to add up to 1."""
        best = self.best(logits)
        return Routes(self.graph.softmax(best.weights), best.experts)

    def project_experts(
        self, x: kw.Tensor, experts: kw.Tensor, name: str, projection: str
    ) -> kw.Tensor:
        """Each slot's "gate_up_proj", side by side, or its "down_proj"."""
        is_down = projection == "down_proj"
        if not self.graph.checkpoint.tensors.has_module(f"{name}.0"):
            stacked = self.stacked(f"{name}.{projection}", is_down)
            return expert_linear(self.graph, x, experts, [[matrix] for matrix in stacked])
        parts = self.PROJECTIONS[2:] if is_down else self.PROJECTIONS[:2]
        shape = (self.width, self.expert_width) if is_down else (self.expert_width, self.width)
        matrices = [
            [self.graph.matrix(f"{name}.{number}.{part}", *shape) for part in parts]
            for number in range(self.experts)
        ]
        return expert_linear(self.graph, x, experts, matrices)

    def stacked(self, name: str, is_down: bool, transposed: bool = False) -> list[Matrix]:
        """Each expert's matrix, from tensors that hold them all."""
        inner = self.expert_width
        shape = (self.width, inner) if is_down else (2 * inner, self.width)
        return [
            self.graph.matrix(
                name, *shape, transposed=transposed, expert=Expert(number, self.experts)
            )
            for number in range(self.experts)
        ]


def expert_linear(
    graph: Network,
    x: kw.Tensor,
    experts: kw.Tensor,
    matrices: Sequence[Sequence[Matrix]],
    bias: kw.Tensor | None = None,
) -> kw.Tensor:
    """Multiplies [tokens, slots or 1, inputs] by the chosen experts' `matrices`, side by side."""
    if not all(map(graph.can_join, matrices)):
        columns = [[[matrix] for matrix in column] for column in zip(*matrices, strict=True)]
        return graph.concatenate([expert_linear(graph, x, experts, c) for c in columns], -1)
    joined = list(map(Matrix.join, matrices))
    for matrix in joined:
        if matrix.kind != joined[0].kind:
            problem = f"{matrix.name} is not quantized like {joined[0].name}"
            raise unsupported(matrix.name, f"{problem}; a layer's experts run as one product")
    stack = Matrix.stack(joined)
    if stack.order:
        x = take_along_rows(x, graph.declare(f"{stack.name}.order", stack.order)[experts])
    w, scales = graph.operands(stack)
    return graph.grouped_matmul(x, w, experts, bias, name=stack.name, **scales)


def take_along_rows(x: kw.Tensor, indices: kw.Tensor) -> kw.Tensor:
    """NumPy's take_along_axis, for the last axis."""
    *rows, width = x.shape
    starts = x.graph.iota(math.prod(rows)).reshape(*rows, 1) * np.int32(width)  # type: ignore[arg-type]
    return x.reshape(-1)[starts + indices]
