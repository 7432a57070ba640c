"""The builder of a language model's one graph. generation.proto has the contract that it keeps."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypedDict

from kernelwire import proto
from kernelwire._arguments import to_integer
from kernelwire._error import invalid
from kernelwire._execution.call import Values
from kernelwire._execution.graph_io import IoTensor
from kernelwire._generation.text_files import with_text_files
from kernelwire._rpc.blocking import block
from kernelwire._saving import saved_model
from kernelwire._tensors import dtypes
from kernelwire._tensors.dtypes import DTypeLike
from kernelwire.builder import Graph, Tensor
from kernelwire.builder.core import shape_fields

if TYPE_CHECKING:
    from typing_extensions import Unpack

_DEFAULT_MAX_BATCH = 512
# More than any device holds. The server sets the pools' real size.
_MAX_CACHE_TOKENS = 1 << 28
_FP8_TYPES = ("fp8_e4m3", "fp8_e5m2")


class StepOptions(TypedDict, total=False):
    """The arguments of `StepGraph` that do not follow from a model's architecture."""

    max_batch: int | None
    max_tokens: int
    page_size: int
    cache_tokens: int | None
    cache_dtype: DTypeLike


class AttendOptions(TypedDict, total=False):
    """As for `Graph.attention`, but for `window`. None means the same as leaving one out."""

    scale: float | None
    softcap: float | None
    window: int | None  # How many keys a token sees, its own included.
    alibi_slopes: Tensor | None
    sinks: Tensor | None


class StepGraph(Graph):
    """One step of generation: the new tokens of several sequences in, the logits of each out.

        g = StepGraph("float16", max_length=4096)
        x = g.input("embedding", [vocabulary, width])[g.tokens]
        x = x + g.attend(q, k, v)  # Each is made from x, as [tokens, heads, head_dim].
        g.output_logits(g.last(x) @ g.input("head", [width, vocabulary]))

    A step begins with `decodes` sequences of one new token each. Then come `chunks` pieces of
    prompts, with `chunk_tokens` tokens between them. These are named dimensions, and any may be 0.

    Attributes:
        tokens: int32 [tokens], the new tokens end to end.
        positions: int32 [tokens], each token's place in its sequence.
        generation: Tells the server which tensor plays which role.
    """

    def __init__(
        self,
        dtype: DTypeLike = "float32",
        *,
        max_length: int,
        max_batch: int | None = None,
        max_tokens: int = 2048,
        page_size: int = 64,
        cache_tokens: int | None = None,
        cache_dtype: DTypeLike = None,
        stop_tokens: Iterable[int] = (),
        **graph_options: Any,
    ) -> None:
        """Declares the inputs that the server supplies.

        Args:
            dtype: As for `Graph`.
            max_length: The most tokens in a sequence that the model can read.
            max_batch: The most sequences in a step. It defaults to 512, or a smaller `max_tokens`.
            max_tokens: The most tokens in a step. Longer prompts take several.
            page_size: The tokens in a page of the cache.
            cache_tokens: The size of the cache. By default the server goes by its free memory.
            cache_dtype: Of the cache. It defaults to `dtype`; "fp8_e4m3" takes half of 16 bits.
            stop_tokens: They end a sequence, unless its request says otherwise.
            **graph_options: The other arguments of `Graph`.
        """
        super().__init__(dtype, **graph_options)
        self.max_length = to_integer("max_length", max_length, 1)
        self._page_size = to_integer("page_size", page_size, 1)
        self._cache_dtype = self.dtype if cache_dtype is None else _to_cache_dtype(cache_dtype)
        max_tokens = to_integer("max_tokens", max_tokens, 1)
        if max_batch is None:
            max_batch = min(_DEFAULT_MAX_BATCH, max_tokens)
        max_batch = to_integer("max_batch", max_batch, 1)
        if max_tokens < max_batch:
            raise invalid(f"max_tokens is {max_tokens}; expected at least max_batch, {max_batch}")

        self._decodes = self.dim("decodes", max_batch)
        tokens = self._decodes + self.dim("chunk_tokens", max_tokens)
        sequences = self._decodes + self.dim("chunks", max_batch)
        pages = self.dim("pages", self._pages_for(self.max_length))
        self._pool_pages = self.dim("pool_pages", self._pages_for(_MAX_CACHE_TOKENS))
        shapes = {
            **{role: [tokens] for role in ("tokens", "positions", "token_pages", "token_slots")},
            "offsets": [sequences + 1],
            "lengths": [sequences],
            "page_table": [sequences, pages],
        }
        inputs = {role: self.input(role, shape, "int32") for role, shape in shapes.items()}
        self.generation = proto.Generation(
            **{role: tensor.uid for role, tensor in inputs.items()},
            decode_dim_name=str(self._decodes),
            max_length=self.max_length,
            max_batch=max_batch,
            max_tokens=max_tokens,
            stop_tokens=[to_integer("one of stop_tokens", token, 0) for token in stop_tokens],
        )
        if cache_tokens is not None:
            cache_pages = self._pages_for(to_integer("cache_tokens", cache_tokens, 1))
            self.generation.cache_tokens = cache_pages * self._page_size

        self.tokens, self.positions = inputs["tokens"], inputs["positions"]
        self._token_slots = inputs["token_slots"]
        self._token_pages = inputs["token_pages"][:, None]
        self._page_tables = self._split(inputs["page_table"])
        self._lengths = self._split(inputs["lengths"])
        # The inputs have only sums of dimensions, which do not tell the server each one's maximum.
        decode_lengths = self._lengths[0]
        decode_lengths.descriptor.MergeFrom(proto.Tensor(**shape_fields(decode_lengths.shape)))
        self._chunk_bounds = inputs["offsets"][self._decodes :]
        self._chunk_offsets = self._chunk_bounds - self._chunk_bounds[:1]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Unpack[AttendOptions]) -> Tensor:
        """A layer's causal attention, with a cache of its own for k and v.

        They and q are [tokens, heads, head_dim]. The result is [tokens, heads * head_dim].
        """
        return self.attend_to_pools(q, self.cache(k), self.cache(v), **options)

    def cache(self, rows: Tensor) -> Tensor:
        """Makes a pool, and gives it with this step's rows, [tokens, heads, head_dim], appended."""
        shape = [self._pool_pages, self._page_size, *rows.shape[1:]]
        pool = self.input(f"pool.{len(self.generation.pools)}", shape, self._cache_dtype)
        self.generation.pools.append(pool.uid)
        # Each token is a sequence of its own here, since ragged appends do not fuse into a matmul.
        return self.cache_append(
            pool, rows[:, None], self._token_slots, page_table=self._token_pages
        )

    def attend_to_pools(
        self, q: Tensor, k_pool: Tensor, v_pool: Tensor, **options: Unpack[AttendOptions]
    ) -> Tensor:
        """Like `attend`, over results of `cache`, which several layers may share."""
        if unknown := options.keys() - AttendOptions.__optional_keys__:
            raise TypeError(f"unexpected keyword arguments {sorted(unknown)}")
        variants: dict[str, Any] = {**options, "causal": True}
        if (window := options.get("window")) is not None:
            variants["window"] = to_integer("window", window, 1) - 1, None
        # Only queries of a fixed length get the decode kernels.
        decodes, chunks = self._split(q)
        queries = decodes[:, None], chunks.ragged(self._chunk_offsets)
        parts = [
            self.attention(part, k_pool, v_pool, page_table=table, kv_lens=lengths, **variants)
            for part, table, lengths in zip(queries, self._page_tables, self._lengths, strict=True)
        ]
        return self.concatenate([part.reshape(0, -1) for part in parts])

    def last(self, x: Tensor) -> Tensor:
        """From a row for each token to the row of each sequence's last token."""
        chunk_ends = self.maximum(self._chunk_bounds[1:] - 1, 0)
        return self.concatenate([x[: self._decodes], x[chunk_ends]])

    def output_logits(self, logits: Tensor) -> None:
        """Ends the graph with the scores of each sequence's next token: [sequences, vocabulary]."""
        self.generation.logits = self.output("logits", logits).uid

    def save_model(
        self, folder: saved_model.Folder, weights: Values, files: Mapping[str, bytes] | None = None
    ) -> None:
        """Writes a language model for `kernelwire-server --model_dir`. It asks no server.

        `weights` has an array for each input of your own, by name. `files`, such as a tokenizer's,
        are handed to callers. A tokenizer.json needs the `models` extra.
        """
        inputs = self.weight_inputs(weights)
        arrays = {io: dtypes.as_array(weights[name], io.dtype) for name, io in inputs.items()}
        files = with_text_files(str(folder), files or {})
        block(saved_model.save(folder, self.proto, arrays, {}, files, self.generation))

    def weight_inputs(self, names: Iterable[str] | None = None) -> dict[str, IoTensor]:
        """The inputs that the server does not supply. If `names` are given, they must match."""
        roles = self.generation
        if not roles.HasField("logits"):
            raise invalid("the step graph has no logits; end it with output_logits")
        supplied = {roles.tokens, roles.positions, roles.token_pages, roles.token_slots}
        supplied |= {roles.offsets, roles.lengths, roles.page_table, roles.logits, *roles.pools}
        inputs = {
            tensor.name: IoTensor.declared(self.proto, tensor)
            for tensor in self.proto.tensors
            if not (tensor.is_virtual or tensor.HasField("value") or tensor.uid in supplied)
        }
        names = inputs.keys() if names is None else names
        if unknown := set(names) - inputs.keys():
            raise invalid(f"the graph has no weights {sorted(unknown)}", "TENSOR_NOT_FOUND")
        if missing := inputs.keys() - set(names):
            raise invalid(f"the weights lack {sorted(missing)}", "TENSOR_NOT_FOUND")
        return inputs

    def _split(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The rows of the decodes, and those of the chunks."""
        return x[: self._decodes], x[self._decodes :]

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self._page_size)


def _to_cache_dtype(value: DTypeLike) -> dtypes.DType:
    dtype = dtypes.as_dtype(value)
    if not dtypes.is_wide_float(dtype) and dtype not in map(dtypes.as_dtype, _FP8_TYPES):
        raise invalid(f"cache_dtype is {dtype}; expected a float type of 16 bits or more, or FP8")
    return dtype
