"""Language models, and calls on them."""

from __future__ import annotations

import collections.abc
import contextlib
import reprlib
from collections.abc import AsyncGenerator, Callable, Iterable
from typing import TYPE_CHECKING, Any

from kernelwire._arguments import Prompt
from kernelwire._error import invalid
from kernelwire._generation.conventions import Messages
from kernelwire._generation.runner import GenerationRunner, StopTokens, TextOptions, is_chat
from kernelwire._generation.sampling import Sampling
from kernelwire._generation.transcript import Completion, join
from kernelwire._rpc.blocking import block, block_to_free
from kernelwire._tensors.dtypes import Array

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack


class BaseGenerator:
    """What the generators of both clients have in common."""

    def __init__(self, runner: GenerationRunner) -> None:
        self._bound = runner

    @property
    def _runner(self) -> GenerationRunner:
        return self._bound

    @property
    def vocabulary(self) -> int:
        """How many tokens there are."""
        return int(self._runner.info.vocabulary)

    @property
    def max_length(self) -> int:
        """The most tokens in a sequence, by the model's context and the cache's size."""
        return int(self._runner.info.max_length)

    @property
    def cache_tokens(self) -> int:
        """The size of the KV cache, which all sequences share."""
        return int(self._runner.info.cache_tokens)

    @property
    def bound_plan_id(self) -> str | None:
        """By which other programs can call a model made at run time. A saved one has none."""
        return self._runner.plan.get("bound_plan_id")

    @property
    def end_tokens(self) -> list[int]:
        """The ids at which the model stops by default."""
        return list(self._runner.info.stop_tokens)

    @property
    def tokenizer(self) -> Any:
        """A `tokenizers.Tokenizer`."""
        return self._runner.conventions.tokenizer

    @property
    def can_chat(self) -> bool:
        """Whether it has a chat template."""
        return self._runner.conventions.has_chat_template

    async def _chat(
        self, messages: Messages, max_new_tokens: int | None, options: TextOptions
    ) -> Completion:
        if not is_chat(messages):
            example = '[{"role": "user", "content": "Hello"}]'
            raise invalid(f"messages is {reprlib.repr(messages)}; expected a list like {example}")
        return await self._complete(messages, max_new_tokens, options)

    async def _complete(
        self, source: Messages | Prompt, max_new_tokens: int | None, options: TextOptions
    ) -> Completion:
        pieces = self._runner.stream(source, max_new_tokens, options, is_live=False)
        async with contextlib.aclosing(pieces):
            return join([piece async for piece in pieces])


class Generator(BaseGenerator):
    """A language model on a server. Thread-safe: all calls share its steps on the device.

    A prompt is a list of token ids or, if the model has a tokenizer, text.
    """

    def generate(
        self,
        prompts: Iterable[Prompt],
        max_new_tokens: int = 64,
        sampling: Sampling | None = None,
        stop_tokens: StopTokens | None = None,
        *,
        on_token: Callable[[int, int], object] | None = None,
        timeout: float | None = None,
    ) -> list[list[int]]:
        """The new tokens of each prompt, up to and including one of `stop_tokens`.

        Those are ids or the texts of single tokens, and default to the model's `end_tokens`.
        Without `sampling` it takes the likeliest tokens. `on_token` is told each token as it
        arrives, after its prompt's index. `timeout` is in seconds; the client's does not apply.
        """
        arguments = max_new_tokens, sampling, stop_tokens, on_token, timeout
        return block(self._runner.generate(prompts, *arguments))

    def logits(self, prompts: Iterable[Prompt], *, greedy_tokens: int = 0) -> Array:
        """The scores of the next token, [prompts, vocabulary].

        Each prompt is first continued with `greedy_tokens` of the tokens that `generate` gives.
        """
        return block(self._runner.logits(prompts, greedy_tokens))

    def chat(
        self, messages: Messages, max_new_tokens: int | None = None, **options: Unpack[TextOptions]
    ) -> Completion:
        """The assistant's answer, by the model's chat template. None leaves its length open."""
        return block(self._chat(messages, max_new_tokens, options))

    def complete(
        self, prompt: Prompt, max_new_tokens: int | None = None, **options: Unpack[TextOptions]
    ) -> Completion:
        """Like `chat`, for a prompt that is continued as it is."""
        return block(self._complete(prompt, max_new_tokens, options))

    def stream(
        self,
        messages_or_prompt: Messages | Prompt,
        max_new_tokens: int | None = None,
        **options: Unpack[TextOptions],
    ) -> collections.abc.Generator[Completion, None, None]:
        """What `chat` or `complete` gives, piece by piece. Closing or dropping it cancels it."""
        return _in_place(self._runner.stream(messages_or_prompt, max_new_tokens, options))

    def release(self) -> None:
        """Frees the cache, and the weights that were uploaded for it. A saved model stays."""
        block_to_free(self._runner.release())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()


def _in_place(
    pieces: AsyncGenerator[Completion, None],
) -> collections.abc.Generator[Completion, None, None]:
    async def take() -> Completion | None:
        return await anext(pieces, None)

    try:
        while piece := block(take()):
            yield piece
    finally:
        block_to_free(pieces.aclose())
