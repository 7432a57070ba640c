"""A drop-in for PyTorch's attention that runs CPU tensors on a kernelwire server."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Sequence
from typing import Any

import torch

from kernelwire._client.client import Client
from kernelwire._error import invalid
from kernelwire.torch._calls import ForwardOnly, default_client, to_torch


def scaled_dot_product_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    client: Client | None = None,
) -> torch.Tensor:
    """As `torch.nn.functional.scaled_dot_product_attention`, except that it has no backward pass.

    Without a `client`, it calls the server that KERNELWIRE_SERVER names, or else the one at
    127.0.0.1:50051. Dropout follows `torch.manual_seed`, but its mask is not PyTorch's.
    """
    if client is None:
        client = default_client()
    if not 0 <= dropout_p <= 1:
        raise invalid(f"dropout_p is {dropout_p}; expected 0 to 1")
    options: dict[str, Any] = {"causal": "top_left" if is_causal else False, "scale": scale}
    if alignment := _causal_bias_alignment(attn_mask):
        if is_causal:
            raise invalid("attn_mask is a CausalBias, and is_causal is set too; expected one")
        options["causal"], attn_mask = alignment, None
    if dropout_p > 0:
        options |= {"dropout": dropout_p, "training": True, "seed": torch.randint(2**62, [1])}
    attend = functools.partial(_attend, client, enable_gqa, options)
    return ForwardOnly.apply(attend, *map(_autocast, (query, key, value)), attn_mask)


def _causal_bias_alignment(mask: torch.Tensor | None) -> str | None:
    """What `causal_upper_left` or `causal_lower_right` stands for. Its elements are garbage."""
    # That module takes seconds to import, and whoever has such a mask has imported it.
    bias = sys.modules.get("torch.nn.attention.bias")
    if bias is None or not isinstance(mask, bias.CausalBias):
        return None
    return "top_left" if mask.variant == bias.CausalVariant.UPPER_LEFT else "bottom_right"


def _autocast(tensor: torch.Tensor) -> torch.Tensor:
    is_eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
    if is_eligible and torch.is_autocast_enabled("cpu"):
        return tensor.to(torch.get_autocast_dtype("cpu"))
    return tensor


def _attend(
    client: Client,
    enable_gqa: bool,
    options: dict[str, Any],
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
) -> torch.Tensor:
    operands = query, key, value
    if min(x.ndim for x in operands) < 2 or len({x.dtype for x in operands}) > 1:
        raise invalid(
            f"query, key and value are {_describe(operands)}; "
            "expected one type, and at least [length, head_dim]"
        )
    rank = max(x.ndim for x in operands)
    query, key, value = (x[(None,) * (max(rank, 3) - x.ndim)] for x in operands)
    mask = None if mask is None else mask[(None,) * (query.ndim - mask.ndim)]
    try:
        batch = torch.broadcast_shapes(*(x.shape[:-3] for x in (query, key, value)))
        heads, kv_heads = _head_counts([x.shape[-3] for x in (query, key, value)], enable_gqa)
        if mask is not None:
            mask.expand(*batch, heads, query.shape[-2], key.shape[-2])
    except RuntimeError as error:
        shapes = _describe(operands if mask is None else (*operands, mask))
        raise invalid(f"{shapes} do not broadcast: {error}") from None

    shape = (*batch, heads, query.shape[-2], value.shape[-1])[-rank:]
    if 0 in shape or key.shape[-2] == 0 or options.get("dropout") == 1:
        return query.new_zeros(shape)
    if mask is not None:
        mask_batch = batch if math.prod(mask.shape[:-3]) > 1 else mask.shape[:-3]
        mask = _as_one_batch(mask, mask_batch, mask.shape[-3])
    q = _as_one_batch(query, batch, heads).transpose(1, 2)
    k, v = (_as_one_batch(x, batch, kv_heads).transpose(1, 2) for x in (key, value))
    o = client.attention(q, k, v, mask=mask, **options)
    return to_torch(o).transpose(1, 2).contiguous().view(shape)


def _head_counts(counts: Sequence[int], enable_gqa: bool) -> tuple[int, int]:
    """The heads of the result, and those that key and value are both given."""
    heads, kv_heads = counts[0], math.lcm(*counts[1:])
    if enable_gqa and kv_heads > 0 and heads % kv_heads == 0:
        return heads, kv_heads
    return torch.broadcast_shapes(*([count] for count in counts))[0], kv_heads


def _as_one_batch(tensor: torch.Tensor, batch: Sequence[int], heads: int) -> torch.Tensor:
    """As [batch, heads, rows, columns]."""
    if tensor.shape[-3] != heads:
        tensor = tensor.repeat_interleave(heads // tensor.shape[-3], -3)
    return tensor.expand(*batch, *tensor.shape[-3:]).reshape(math.prod(batch), *tensor.shape[-3:])


def _describe(tensors: Sequence[torch.Tensor]) -> str:
    return ", ".join(f"{tensor.dtype} {list(tensor.shape)}" for tensor in tensors)
