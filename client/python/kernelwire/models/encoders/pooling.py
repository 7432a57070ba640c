"""From a state for each token to one vector for each sequence."""

from __future__ import annotations

import numpy as np

import kernelwire as kw
from kernelwire.models.encoders.layouts import Layout

# By sentence-transformers' names, in the order in which it joins them.
POOLING_MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
# Keeps the embedding of a zero vector at zero.
_MIN_SQUARED_NORM = 1e-24


def pool(layout: Layout, x: kw.Tensor, mode: str, first: kw.Tensor | None = None) -> kw.Tensor:
    """float32 [batch, width], of each sequence's tokens from position `first` on."""
    graph = x.graph
    if mode == "cls":
        return layout.pick(x, 0 if first is None else first).astype("float32")
    if mode == "lasttoken":
        return layout.pick(x, layout.lengths - 1).astype("float32")

    is_pooled = layout.columns < layout.lengths[:, None]
    if first is not None:
        is_pooled &= layout.columns >= first[:, None]
    x = graph.select(is_pooled[..., None], layout.spread(x), -np.inf if mode == "max" else 0.0)
    if mode == "max":
        return graph.reduce("max", x, 1, dtype="float32")
    weights = is_pooled
    if mode == "weightedmean":
        weights = graph.select(is_pooled, layout.columns + 1, 0)
        x = graph.pointwise("mul", x, weights[..., None], dtype="float32")
    total = graph.maximum(graph.reduce("sum", weights, 1, keep_dims=True), 1).astype("float32")
    if mode == "mean_sqrt_len_tokens":
        total = graph.pointwise("sqrt", total, dtype="float32")
    return graph.pointwise("div", graph.reduce("sum", x, 1, dtype="float32"), total)


def normalize(x: kw.Tensor) -> kw.Tensor:
    """Scales each row to length 1."""
    squared_norm = x.graph.reduce("sum", x * x, -1, keep_dims=True)
    return x * x.graph.rsqrt(x.graph.maximum(squared_norm, _MIN_SQUARED_NORM))
