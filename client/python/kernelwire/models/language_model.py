"""The client's side of generation: pages, ragged batches and the loop over a stream."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

import kernelwire as kw
from kernelwire._error import invalid
from kernelwire._tensors.dtypes import Array, DTypeLike
from kernelwire.models.arguments import Prompt, to_integer, to_token_ids
from kernelwire.models.checkpoint import Checkpoint, Source
from kernelwire.models.decoder import Capacity, Decoder, Step
from kernelwire.models.errors import unsupported
from kernelwire.models.generation import GenerationConfig, Sampling, sequence_seeds
from kernelwire.models.gpt2 import Gpt2
from kernelwire.models.llama import Llama
from kernelwire.models.network import Weights
from kernelwire.models.quantization import Quantization
from kernelwire.models.tokenizer import encode_prompt, single_token

_DECODERS: dict[str, Callable[[Weights, Step], Decoder]] = {
    "gpt2": Gpt2,
    "llama": Llama,
    "mistral": Llama,
    "qwen2": Llama,
}
# Steps sent ahead of the one whose tokens are awaited, so that the server never waits for us.
_STEPS_AHEAD = 2
_GREEDY = Sampling(temperature=0, seed=0)
# The endings of `architectures` whose head scores something other than the next token.
_OTHER_TASKS = ("Classification", "QuestionAnswering", "RewardModel")


class LanguageModel:
    """A Llama, Mistral, Qwen2, SmolLM2 or GPT-2 whose weights and KV cache stay on the server.

    Calls from several threads take turns, because they share the cache.

    Args:
        client: The server's.
        source: A hub name or a folder.
        dtype: It defaults to float32 on a CPU. On a GPU it defaults to bfloat16 for a checkpoint
            in that type, and to float16 for any other.
        quantize: Rounds the layers' matrices to "int4" (in groups of 128), "fp8" or "mxfp4" as they
            load. Embeddings, the output head and all else stay in `dtype`.
        cache_tokens: The size of the KV cache. Prompts that do not fit together run in turn.
        page_size: The tokens in a page of the cache.
        max_batch: The most sequences in one call.
        max_tokens: The most tokens in one call. Longer prompts take several.
        generation_config: Settings that replace those of generation_config.json. None unsets one.
        progress: Shows bars while weights download and upload.

    Attributes:
        max_length: The most tokens in a sequence, by the model's context and the cache's size.
        end_tokens: The ids at which the checkpoint says to stop.
        prefill_plan: Reads prompts. It is here for its `explain`, as is `decode_plan`.
    """

    def __init__(
        self,
        client: kw.Client,
        source: Source,
        *,
        dtype: DTypeLike = None,
        quantize: Quantization | None = None,
        cache_tokens: int = 4096,
        page_size: int = 64,
        max_batch: int = 32,
        max_tokens: int = 2048,
        generation_config: Mapping[str, Any] | None = None,
        progress: bool = True,
    ) -> None:
        page_size = to_integer("page_size", page_size, 1)
        pages = -(-to_integer("cache_tokens", cache_tokens, 1) // page_size)
        max_batch = to_integer("max_batch", max_batch, 1)
        max_tokens = to_integer("max_tokens", max_tokens)
        if max_tokens < max_batch:
            raise invalid(f"max_tokens is {max_tokens}; expected at least max_batch, {max_batch}")
        self.checkpoint = Checkpoint(source, progress)
        config = self.checkpoint.config
        decoder = _DECODERS[config.choice("model_type", _DECODERS)]
        for name in config.array("architectures"):
            if str(name).endswith(_OTHER_TASKS):
                message = f"{config.place}: architectures has {name}, whose head generates no text"
                raise unsupported("architectures", message)
        self._generation = GenerationConfig(self.checkpoint, generation_config or {})
        self.end_tokens = self._generation.end_tokens
        self._client = client
        self._lock = threading.Lock()
        self._capacity = Capacity(max_batch, max_tokens, pages, page_size)
        self._weights = Weights.of(client, self.checkpoint, dtype, quantize)
        self.dtype = self._weights.dtype
        penalty = self._generation.repetition_penalty
        prefill = decoder(self._weights, Step("prefill", self._capacity, penalty))
        self.max_length, self._vocabulary = prefill.max_length, prefill.vocabulary
        self._prefill = prefill.bind()
        self._decode = decoder(self._weights, Step("decode", self._capacity, penalty)).bind()
        self.prefill_plan, self.decode_plan = self._prefill.plan, self._decode.plan
        self._logits = client.allocate([max_batch, self._vocabulary], self.dtype)
        # What a step hands to the next. It reads one of each pair, and writes the other.
        carried = {"tokens": ([max_batch], "int32"), "starts": ([max_batch], "int32")}
        if penalty != 1:
            carried["seen"] = [max_batch, self._vocabulary], "bool"
        self._carried = [
            {name: client.allocate(*layout) for name, layout in carried.items()} for _ in range(2)
        ]

    def release(self) -> None:
        """Frees the weights and the cache."""
        for part in (self._prefill, self._decode, self._weights):
            part.release()
        for tensor in (self._logits, *self._carried[0].values(), *self._carried[1].values()):
            tensor.release()

    @functools.cached_property
    def tokenizer(self) -> Any:
        """A `tokenizers.Tokenizer`."""
        return self.checkpoint.tokenizer()

    def generate(
        self,
        prompts: Iterable[Prompt],
        max_new_tokens: int = 64,
        *,
        sampling: Sampling | None = None,
        stop_tokens: Iterable[int | str] | int | str | None = None,
        on_token: Callable[[int, int], object] | None = None,
    ) -> list[list[int]]:
        """The new tokens of each prompt, up to and including one of `stop_tokens`.

        Those are ids or the texts of single tokens, and default to the model's `end_tokens`.
        Without `sampling` it takes the likeliest tokens. `on_token` is told each token as it
        arrives, after its prompt's index.
        """
        steps = to_integer("max_new_tokens", max_new_tokens, 1)
        stops = set(self.end_tokens) if stop_tokens is None else self._stop_ids(stop_tokens)
        sampling = sampling or _GREEDY
        scalars = self._generation.scalars(sampling)
        sequences = self._sequences(prompts, steps)
        seeds = sequence_seeds(sampling.seed, sequences)
        results: list[list[int]] = [[] for _ in sequences]
        for rows in self._batches(sequences, steps):
            first, running = rows.start, list(range(rows.stop - rows.start))
            with self._turn() as stream:
                for tokens in self._run(stream, sequences[rows], steps, seeds[rows], scalars):
                    for row in running:
                        results[first + row].append(tokens[row])
                        if on_token is not None:
                            on_token(first + row, tokens[row])
                    running = [row for row in running if tokens[row] not in stops]
                    if not running:
                        break
        return results

    def logits(self, prompts: Iterable[Prompt], *, greedy_tokens: int = 0) -> Array:
        """The scores of the next token, [prompts, vocabulary].

        Each prompt is first continued with `greedy_tokens` of the tokens that `generate` gives.
        """
        steps = to_integer("greedy_tokens", greedy_tokens, 0) + 1
        sequences = self._sequences(prompts, steps)
        scores = np.empty((len(sequences), self._vocabulary), self.dtype)
        seeds, scalars = np.zeros(len(sequences), np.int64), self._generation.scalars(_GREEDY)
        for rows in self._batches(sequences, steps):
            with self._turn() as stream:
                list(self._run(stream, sequences[rows], steps, seeds[rows], scalars))
                scores[rows] = self._logits[: rows.stop - rows.start].numpy()
        return scores

    @contextlib.contextmanager
    def _turn(self) -> Iterator[kw.Stream]:
        # Closed and never cancelled: steps still in flight would write to the next turn's pages.
        with self._lock, contextlib.closing(self._client.stream()) as stream:
            yield stream

    def _stop_ids(self, stop_tokens: Any) -> set[int]:
        is_one = isinstance(stop_tokens, str | bytes) or not np.iterable(stop_tokens)
        return set(map(self._stop_id, [stop_tokens] if is_one else stop_tokens))

    def _stop_id(self, token: Any) -> int:
        if isinstance(token, str):
            token = single_token(self.tokenizer, token, "one of stop_tokens")
        token_id = to_integer("one of stop_tokens", token, 0)
        if token_id >= self._vocabulary:
            raise invalid(f"stop_tokens has {token_id}; the model has {self._vocabulary} tokens")
        return token_id

    def _sequences(self, prompts: Iterable[Prompt], new_tokens: int) -> list[Array]:
        sequences = to_token_ids(prompts, lambda text: encode_prompt(self.tokenizer, text))
        for index, sequence in enumerate(sequences):
            # The last new token is never read, so it needs no room.
            if len(sequence) + new_tokens - 1 > self.max_length:
                raise invalid(
                    f"sequence {index} has {len(sequence)} tokens, and is to get {new_tokens} more;"
                    f" the model's context and cache_tokens leave room for {self.max_length + 1}"
                )
        return sequences

    def _batches(self, sequences: list[Array], new_tokens: int) -> Iterator[slice]:
        """Groups sequences that fit the cache together."""
        pages = self._pages(sequences, new_tokens)
        first = 0
        while first < len(sequences):
            fitting = np.cumsum(pages[first:][: self._capacity.max_batch]) <= self._capacity.pages
            count = int(fitting.sum())
            yield slice(first, first + count)
            first += count

    def _pages(self, prompts: list[Array], new_tokens: int) -> list[int]:
        return [-(-(len(p) + new_tokens - 1) // self._capacity.page_size) for p in prompts]

    def _run(
        self,
        stream: kw.Stream,
        prompts: list[Array],
        steps: int,
        seeds: Array,
        scalars: Mapping[str, float],
    ) -> Iterator[list[int]]:
        """Yields each step's tokens."""
        batch = len(prompts)
        fixed = {
            "page_table": self._client.upload(_page_table(self._pages(prompts, steps))),
            "logits": self._logits[:batch],
            "seeds": self._client.upload(seeds),
            **scalars,
        }
        carried = [{name: each[:batch] for name, each in side.items()} for side in self._carried]

        def shared(step: int) -> dict[str, Any]:
            written = {f"next_{name}": each for name, each in carried[step % 2].items()}
            return {**fixed, **written, "draw": step}

        prefill = shared(0)
        if "seen" in carried[0]:
            prefill["seen"] = self._client.upload(_seen_tokens(prompts, self._vocabulary))
        *leading, final = _prefill_calls(prompts, self._capacity.max_tokens)
        for inputs in leading:
            stream.submit(self._prefill, prefill | inputs).result()
        pending = deque([stream.submit(self._prefill, prefill | final)])
        for step in range(1, steps):
            inputs = shared(step) | carried[(step - 1) % 2]
            pending.append(stream.submit(self._decode, inputs, depends_on_previous=True))
            if len(pending) > _STEPS_AHEAD:
                yield pending.popleft().result()["sampled"].tolist()
        for future in pending:
            yield future.result()["sampled"].tolist()


def _seen_tokens(prompts: list[Array], vocabulary: int) -> Array:
    """Whether each token is in each prompt. The server refuses ids outside the vocabulary."""
    return np.stack([np.isin(np.arange(vocabulary), prompt) for prompt in prompts])


def _page_table(pages: list[int]) -> Array:
    """Deals out so many pages to each sequence."""
    table = np.zeros((len(pages), max(pages)), np.int32)
    table[np.arange(max(pages)) < np.array(pages)[:, None]] = np.arange(sum(pages))
    return table


def _prefill_calls(prompts: list[Array], max_tokens: int) -> Iterator[dict[str, Any]]:
    """Cuts prompts into calls, so that the last call holds the last token of every one."""
    lengths = np.array([len(prompt) for prompt in prompts], np.int32)
    longest = int(lengths.max())
    share = longest if lengths.sum() <= max_tokens else max_tokens // len(prompts)
    for later in reversed(range(0, longest, share)):
        starts, ends = np.maximum(lengths - later - share, 0), np.maximum(lengths - later, 0)
        chunks = [prompt[a:b] for prompt, a, b in zip(prompts, starts, ends, strict=True)]
        yield {
            "tokens": np.concatenate(chunks),
            "positions": np.concatenate(list(map(np.arange, starts, ends)), dtype=np.int32),
            "offsets": np.cumsum([0, *(ends - starts)], dtype=np.int32),
            "starts": starts,
        }
