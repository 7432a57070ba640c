"""Attention and rotary embeddings. ONNX puts heads before tokens; the graph puts them after."""

from __future__ import annotations

import math
from collections.abc import Sequence

from kernelwire._tensors import dim, dtypes
from kernelwire._tensors.dim import Size
from kernelwire._tensors.dtypes import BOOL, INT64, DType
from kernelwire.onnx_backend import _sizes
from kernelwire.onnx_backend._arithmetic import apply, cast, working_type
from kernelwire.onnx_backend._ops.layers import compute_type, product
from kernelwire.onnx_backend._refusal import RefusalError, require
from kernelwire.onnx_backend._table import Node, converts
from kernelwire.onnx_backend._value import Value, concatenate, tensor_or_none

# The values of qk_matmul_output_mode: the last step that the returned scores have been through.
_SCALED, _CAPPED, _MASKED, _SOFTMAX = range(4)


@converts("Attention")
def attention(
    node: Node,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    kv_lens: Value | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: int = _SCALED,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
) -> list[Value | None]:
    require(_SCALED <= qk_matmul_output_mode <= _SOFTMAX, "qk_matmul_output_mode is unknown")
    require(softcap >= 0, f"softcap is {softcap}")
    require((past_key is None) == (past_value is None), "it has only one of past key and value")
    require(not (past_key and kv_lens), "it has both a past and nonpad_kv_seqlen")
    q = _split_heads(query, q_num_heads)
    k, v = _split_heads(key, kv_num_heads), _split_heads(value, kv_num_heads)
    present: list[Value | None] = [None, None]
    # The key position of the first query.
    offset = q.constant(0, INT64) if kv_lens is None else apply("sub", kv_lens, q.shape[1])
    if past_key and past_value:
        keys = concatenate([past_key, _swap(k)], 2)
        values = concatenate([past_value, _swap(v)], 2)
        present, k, v = [keys, values], _swap(keys), _swap(values)
        offset = q.constant(past_key.shape[2], INT64)
    elif node.wants(1) or node.wants(2):
        present = [_swap(k), _swap(v)]
    for a, b in [(q.shape[0], k.shape[0]), *zip(k.shape[:3], v.shape[:3], strict=True)]:
        _sizes.common(a, b)
    scores_shape = q.shape[0], q.shape[2], q.shape[1], k.shape[1]
    mask = mask and _fit_mask(node, mask, scores_shape, working_type(q.dtype))
    if mask and mask.dtype == BOOL and mask.distinct is not None and mask.distinct.all():
        mask = None  # Exports of models without padding have one, and it would slow the kernel.

    right = 0 if is_causal else right_window_size
    is_banded = max(left_window_size, right) >= 0
    wants_probabilities = node.wants(3) and qk_matmul_output_mode == _SOFTMAX
    result = q.graph.attention(
        q.tensor,
        k.tensor,
        v.tensor,
        scale=scale,
        softcap=softcap if softcap > 0 else None,
        mask=tensor_or_none(mask),
        causal=bool(is_causal),
        window=(left_window_size, right_window_size),
        q_offset=offset.tensor if is_banded else None,
        kv_lens=tensor_or_none(kv_lens),
        return_softmax=wants_probabilities,
        dtype=q.dtype,
        compute=compute_type(softmax_precision),
    )
    o = result[0] if wants_probabilities else result
    y = _join_heads(q.like(o, o.shape), query.rank)
    if not node.wants(3):
        return [y, *present]
    if wants_probabilities:
        return [y, *present, cast(q.like(result[1], scores_shape), q.dtype)]

    # The attention op never stores its scores, so those that are asked for are computed beside it.
    scores = _scores(q, k, scale, softcap if qk_matmul_output_mode >= _CAPPED else 0)
    if qk_matmul_output_mode == _MASKED:
        scores = _masked(scores, mask, kv_lens, offset, left_window_size, right)
    return [y, *present, cast(scores, q.dtype)]


def _fit_mask(node: Node, mask: Value, scores_shape: Sequence[Size], scores_type: DType) -> Value:
    mask = mask.reshape(_sizes.padded(mask.shape, 4))
    if dtypes.is_integer(mask.dtype):
        mask = cast(mask, scores_type)
    missing = scores_shape[3] - mask.shape[3]
    if node.opset >= 24 and isinstance(mask.shape[3], int) and dim.bounds(missing)[1] > 0:
        node.target.assume_at_least(missing, 0)
        hidden = mask.constant(False if mask.dtype == BOOL else -math.inf)
        mask = concatenate([mask, hidden.broadcast([*mask.shape[:3], missing])], 3)
    _sizes.broadcast(mask.shape, scores_shape)
    return mask


def _scores(q: Value, k: Value, scale: float | None, softcap: float) -> Value:
    batch, q_len, heads, head_dim = q.shape
    _, kv_len, kv_heads, _ = k.shape
    groups = _swap(q).reshape([batch, kv_heads, dim.divide(heads, kv_heads) * q_len, head_dim])
    scores = product(groups, k.transpose(0, 2, 3, 1), working_type(q.dtype))
    if scale is None:
        scale = 1 / math.sqrt(_sizes.static(head_dim, "the head size"))
    scores = apply("mul", scores.reshape([batch, heads, q_len, kv_len]), scale)
    if softcap > 0:
        scores = apply("mul", apply("tanh", apply("div", scores, softcap)), softcap)
    return scores


def _masked(
    scores: Value, mask: Value | None, kv_lens: Value | None, offset: Value, left: int, right: int
) -> Value:
    _, _, q_len, kv_len = scores.shape
    keys = Value.iota(scores.target, kv_len)
    queries = Value.iota(scores.target, q_len).reshape([q_len, 1])
    ahead = apply("sub", keys, apply("add", queries, offset.reshape([*offset.shape, 1, 1, 1])))
    conditions = []
    if mask is not None and mask.dtype == BOOL:
        conditions.append(mask)
    elif mask is not None:
        scores = apply("add", scores, mask)
    if kv_lens is not None:
        conditions.append(apply("lt", keys, kv_lens.reshape([*kv_lens.shape, 1, 1, 1])))
    if left >= 0:
        conditions.append(apply("ge", ahead, -left))
    if right >= 0:
        conditions.append(apply("le", ahead, right))
    for is_visible in conditions:
        scores = apply("select", is_visible, scores, -math.inf)
    return scores


@converts("RotaryEmbedding")
def rotary_embedding(
    _: Node,
    x: Value,
    cos: Value,
    sin: Value,
    positions: Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
) -> Value:
    heads = _split_heads(x, num_heads)
    require(cos.rank and cos.shape == sin.shape, "its caches must have one shape")
    _sizes.common(2 * cos.shape[-1], rotary_embedding_dim or heads.shape[3])
    tokens = heads.shape[:2]
    if positions is None:
        cos, sin = (each.broadcast([*tokens, each.shape[-1]]) for each in (cos, sin))
    else:
        positions = positions.broadcast(tokens)
    operands = heads.tensor, cos.tensor, sin.tensor, tensor_or_none(positions)
    y = x.graph.rope(*operands, interleaved=bool(interleaved), dtype=x.dtype)
    return _join_heads(heads.like(y), x.rank)


def _swap(x: Value) -> Value:
    return x.transpose(0, 2, 1, 3)


def _split_heads(x: Value, heads: int | None) -> Value:
    """Gives [batch, tokens, heads, head_dim]."""
    require(x.rank in (3, 4), f"an input has rank {x.rank}; expected 3 or 4")
    if x.rank == 4:
        _sizes.common(x.shape[1], heads or x.shape[1])
        return _swap(x)
    if heads is None or heads < 1:
        raise RefusalError("an input of rank 3 needs its number of heads")
    return x.reshape([*x.shape[:2], heads, dim.divide(x.shape[2], heads)])


def _join_heads(x: Value, rank: int) -> Value:
    return _swap(x) if rank == 4 else x.reshape([*x.shape[:2], x.shape[2] * x.shape[3]])
