"""Language models, and calls on them."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Callable, Iterable
from typing import TYPE_CHECKING

from kernelwire._arguments import Prompt
from kernelwire._client.generator import BaseGenerator
from kernelwire._generation.conventions import Messages
from kernelwire._generation.runner import StopTokens, TextOptions
from kernelwire._generation.sampling import Sampling
from kernelwire._generation.transcript import Completion
from kernelwire._tensors.dtypes import Array

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Generator(BaseGenerator):
    """Like `kernelwire.Generator`. Cancelling a task cancels its requests."""

    async def generate(
        self,
        prompts: Iterable[Prompt],
        max_new_tokens: int = 64,
        sampling: Sampling | None = None,
        stop_tokens: StopTokens | None = None,
        *,
        on_token: Callable[[int, int], object] | None = None,
        timeout: float | None = None,
    ) -> list[list[int]]:
        arguments = max_new_tokens, sampling, stop_tokens, on_token, timeout
        return await self._runner.generate(prompts, *arguments)

    async def logits(self, prompts: Iterable[Prompt], *, greedy_tokens: int = 0) -> Array:
        return await self._runner.logits(prompts, greedy_tokens)

    async def chat(
        self, messages: Messages, max_new_tokens: int | None = None, **options: Unpack[TextOptions]
    ) -> Completion:
        return await self._chat(messages, max_new_tokens, options)

    async def complete(
        self, prompt: Prompt, max_new_tokens: int | None = None, **options: Unpack[TextOptions]
    ) -> Completion:
        return await self._complete(prompt, max_new_tokens, options)

    def stream(
        self,
        messages_or_prompt: Messages | Prompt,
        max_new_tokens: int | None = None,
        **options: Unpack[TextOptions],
    ) -> AsyncGenerator[Completion, None]:
        """For `async for`, without an `await`."""
        return self._runner.stream(messages_or_prompt, max_new_tokens, options)

    async def release(self) -> None:
        await self._runner.release()

    async def __aenter__(self) -> Generator:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.release()
