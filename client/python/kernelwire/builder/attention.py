"""Attention, and the ops that feed it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from kernelwire._error import enum_value, invalid
from kernelwire._tensors.dim import Size
from kernelwire._tensors.dtypes import FLOAT32, INT32, INT64, DTypeLike, to_python
from kernelwire.builder.core import GraphCore, NodeOptions, Operand, Result
from kernelwire.builder.tensor import Tensor

if TYPE_CHECKING:
    from typing_extensions import Unpack

# The optional inputs: the option, the message's field, and the type that a number is given.
OPTIONAL_INPUTS = (
    ("mask", "mask", None),
    ("alibi_slopes", "alibi_slopes", FLOAT32),
    ("sinks", "sinks", FLOAT32),
    ("q_lens", "q_lens", INT32),
    ("kv_lens", "kv_lens", INT32),
    ("q_offset", "q_offset", INT32),
    ("page_table", "page_table", None),
    ("k_scale", "k_scale", FLOAT32),
    ("v_scale", "v_scale", FLOAT32),
    ("seed", "dropout_seed", INT64),
    ("dropout_offset", "dropout_offset", INT64),
)


class AttentionOptions(TypedDict, total=False):
    """The variants of attention, which combine. None means the same as leaving one out."""

    # Hides later keys. True puts the last query at the last key; "top_left" is PyTorch's rule.
    causal: bool | Literal["bottom_right", "top_left"]
    # The same choice, for a window or ALiBi without `causal`.
    alignment: Literal["bottom_right", "top_left"] | None
    scale: float | None  # It defaults to 1 / sqrt(head_dim).
    softcap: float | None
    # Keeps keys from position - left to position + right. None or -1 is unbounded.
    window: tuple[int | None, int | None] | None
    mask: Any  # Bool (true keeps) or additive, broadcast to [batch, q_heads, q_len, kv_len].
    alibi_slopes: Any  # float32 [q_heads] or [batch, q_heads].
    sinks: Any  # float32 [q_heads].
    q_lens: Any  # [batch] or [1], as are the next two.
    kv_lens: Any
    q_offset: Any  # The key position of query 0.
    # [batch + 1] first rows of the sequences in a q, or a k and v, of [tokens, heads, head_dim].
    q_ragged_offsets: Any
    kv_ragged_offsets: Any
    # int32 [batch, max_pages], into a k and v of [pages, page_size, kv_heads, head_dim].
    page_table: Any
    k_scale: Any  # float32 [1] or [kv_heads], for an FP8 cache.
    v_scale: Any
    dropout: float  # It applies only when `training` is set.
    training: bool
    seed: Any  # With dropout_offset, it decides dropout's mask. The default is a fresh one.
    dropout_offset: Any
    return_lse: bool
    return_softmax: bool
    # "flash_attn", "mem_efficient" or "math", or those that are allowed.
    backend: str | Sequence[str] | None
    dtype: DTypeLike
    compute: DTypeLike
    name: str


class AttentionOps(GraphCore):
    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, **options: Unpack[AttentionOptions]
    ) -> Any:
        """softmax(q k^T) v, for operands of [batch, length, heads, head_dim].

        Returns the output, or a tuple of it, the log-sum-exp and the probabilities, as asked for.
        """
        q, k, v = self._match_weak(q, k, v)
        rest: dict[str, Any] = {name: v for name, v in options.items() if v is not None}
        if "q_ragged_offsets" in rest:
            q.ragged(rest.pop("q_ragged_offsets"))
        if "kv_ragged_offsets" in rest:
            k.ragged(rest["kv_ragged_offsets"])
            v.ragged(rest.pop("kv_ragged_offsets"))
        fields: dict[str, Any] = {"q": q, "k": k, "v": v, **_take_attributes(rest)}
        for option, field, dtype in OPTIONAL_INPUTS:
            fields[field] = self._optional(rest.pop(option, None), dtype)

        results: dict[str, Result] = {"o": ([*q.shape[:-1], v.shape[-1]], self._float_type(q))}
        # [batch, q_heads, q_len], or [q_heads, tokens].
        rows = [*q.shape[:-3], *q.shape[-2:-1], *q.shape[-3:-2]]
        if rest.pop("return_lse", False):
            results["lse"] = rows, FLOAT32
        if rest.pop("return_softmax", False):
            keys: Size = k.shape[-3 % k.ndim]
            if fields["page_table"] is not None:
                keys = keys * fields["page_table"].shape[-1]
            results["softmax"] = [*q._ragged_batch, *rows, keys], self._float_type(q)
        outputs = self._add_node("attention", fields, results, NodeOptions(**rest))  # type: ignore[typeddict-item]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def merge_attention(
        self, outputs: Sequence[Tensor], lses: Sequence[Tensor], **options: Unpack[NodeOptions]
    ) -> tuple[Tensor, Tensor]:
        """Joins results over disjoint keys into the output and log-sum-exp over all of them."""
        fields = {"partial_o": list(outputs), "partial_lse": list(lses)}
        results: dict[str, Result] = {
            "o": (outputs[0].shape, self._float_type(*outputs)),
            "lse": (lses[0].shape, FLOAT32),
        }
        o, lse = self._add_node("merge_attention", fields, results, options)
        return o, lse

    def rope(
        self,
        x: Tensor,
        cos: Tensor,
        sin: Tensor,
        positions: Tensor | None = None,
        *,
        interleaved: bool = False,
        **options: Unpack[NodeOptions],
    ) -> Tensor:
        """Rotates the first 2 * pairs elements of each head of x, [..., heads, head_dim].

        With positions, cos and sin are tables of [max_positions, pairs]. Without, they hold a row
        for each token.
        """
        fields = {"x": x, "cos": cos, "sin": sin, "positions": positions}
        result = x.shape, self._float_type(x)
        return self._add_node(
            "rope", {**fields, "interleaved": interleaved}, {"y": result}, options
        )[0]

    def cache_append(
        self,
        cache: Tensor,
        values: Tensor,
        positions: Operand,
        *,
        lengths: Operand | None = None,
        page_table: Tensor | None = None,
        scale: Operand | None = None,
        **options: Unpack[NodeOptions],
    ) -> Tensor:
        """Writes each sequence's new rows into a resident cache, from its position on.

        Returns the cache after the write, for attention to read.
        """
        fields = {
            "cache": cache,
            "values": values,
            "positions": self._operand(positions, INT32),
            "lengths": self._optional(lengths, INT32),
            "page_table": page_table,
            "scale": self._optional(scale, FLOAT32),
        }
        return self._add_move("cache_append", fields, cache, cache.shape, options)


def _take_attributes(options: dict[str, Any]) -> dict[str, Any]:
    """Removes the options that are not tensors, and returns them as fields of the message."""
    fields = {name: options.pop(name, None) for name in ("scale", "softcap", "dropout", "training")}
    causal = options.pop("causal", False)
    alignment = options.pop("alignment", causal if isinstance(causal, str) else None)
    if isinstance(causal, str) and alignment != causal:
        raise invalid(f"causal={causal!r} contradicts alignment={alignment!r}")
    fields["causal"] = bool(causal)
    if alignment is not None:
        fields["alignment"] = enum_value("QUERY_ALIGNMENT", alignment)
    match to_python(options.pop("window", (None, None))):
        case (left, right):
            fields["window_left"], fields["window_right"] = left, right
        case window:
            raise invalid(f"window is {window!r}; expected (left, right)")
    backends = options.pop("backend", [])
    names = [backends] if isinstance(backends, str) else backends
    fields["backends"] = [enum_value("ATTENTION_BACKEND", name) for name in names]
    return fields
