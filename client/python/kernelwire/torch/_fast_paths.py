"""PyTorch's fused CPU layers in plain ops, which can be exported.

`nn.TransformerEncoderLayer` and `nn.MultiheadAttention` call them in inference. They hold back
under `torch.export`, but not under `torch.compile`.
"""

from __future__ import annotations

import functools

import torch
from torch import Tensor
from torch.nn import functional


def spell_out(graph: torch.fx.GraphModule) -> None:
    for fused, plain in [
        (torch._native_multi_head_attention, _multi_head_attention),
        (torch._transformer_encoder_layer_fwd, _encoder_layer),
    ]:
        for node in graph.graph.find_nodes(op="call_function", target=fused):
            node.target = plain
    graph.recompile()


def _multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The layers call it for self-attention alone, and with a mask that is to be added."""
    assert query is key is value
    projected = functional.linear(query, in_weight, in_bias).unflatten(-1, (3, heads, -1))
    q, k, v = projected.permute(2, 0, 3, 1, 4).unbind()
    if mask is not None and mask_type == 1:  # Padding, as [batch, keys].
        mask = mask[:, None, None]
    weights = None
    if need_weights:
        scores = q @ k.mT * (width // heads) ** -0.5
        weights = (scores if mask is None else scores + mask).softmax(-1)
        attended = weights @ v
        weights = weights.mean(1) if average_weights else weights
    else:
        attended = functional.scaled_dot_product_attention(q, k, v, mask)
    return functional.linear(attended.transpose(1, 2).flatten(2), out_weight, out_bias), weights


def _encoder_layer(
    x: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    scale_1: Tensor,
    shift_1: Tensor,
    scale_2: Tensor,
    shift_2: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    def attend(x: Tensor) -> Tensor:
        weights = in_weight, in_bias, out_weight, out_bias
        return _multi_head_attention(
            x, x, x, width, heads, *weights, mask, False, False, mask_type
        )[0]

    def feed_forward(x: Tensor) -> Tensor:
        up = functional.linear(x, up_weight, up_bias)
        activated = functional.gelu(up) if use_gelu else functional.relu(up)
        return functional.linear(activated, down_weight, down_bias)

    for block, scale, shift in [(attend, scale_1, shift_1), (feed_forward, scale_2, shift_2)]:
        norm = functools.partial(
            functional.layer_norm, normalized_shape=[width], weight=scale, bias=shift, eps=eps
        )
        x = x + block(norm(x)) if norm_first else norm(x + block(x))
    return x
