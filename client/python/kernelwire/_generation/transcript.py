"""Turns a sequence's replies into text as they come, and ends it at a stop string."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

from kernelwire import proto

FinishReason: TypeAlias = Literal["stop", "length"]
Decode: TypeAlias = Callable[[list[int]], str]

_FINISH_REASONS: dict[int, FinishReason] = {
    proto.FINISH_REASON_STOP: "stop",
    proto.FINISH_REASON_LENGTH: "length",
}
# What the bytes of a character decode to until the last of them has come.
_INCOMPLETE = "\ufffd"
# A character has up to 4 bytes, and special tokens may follow the last.
_MAX_CONTEXT_TOKENS = 8


@dataclasses.dataclass(frozen=True)
class Logprobs:
    """The model's own log-probabilities at one place, which no sampling setting changes."""

    logprob: float  # Of the token that was drawn.
    top: dict[int, float]  # By token id, the likeliest first.


@dataclasses.dataclass(frozen=True)
class Completion:
    """What a model wrote, or in a stream the next piece of that."""

    text: str  # Without special tokens, the stop token or the stop string.
    tokens: list[int]  # With them.
    logprobs: list[Logprobs]  # One for each token, if the call asked.
    finish_reason: FinishReason | None  # None while the sequence goes on.
    prompt_tokens: int
    cached_tokens: int  # Those of the prompt that the server's prefix cache had.


def join(pieces: Sequence[Completion]) -> Completion:
    return dataclasses.replace(
        pieces[-1],
        text="".join(piece.text for piece in pieces),
        tokens=[token for piece in pieces for token in piece.tokens],
        logprobs=[each for piece in pieces for each in piece.logprobs],
    )


class Transcript:
    """Holds back text that may turn out to be part of a character or of a stop string."""

    def __init__(
        self, decode: Decode | None, stops: Sequence[str], prompt: Sequence[int] = ()
    ) -> None:
        """Many tokenizers drop a text's first space. Text that continues a `prompt` keeps it."""
        self._detokenizer = None if decode is None else _Detokenizer(decode, prompt)
        self._stops = stops
        self._held = ""

    def add(self, reply: proto.GenerateResponse) -> Completion:
        """A piece with a finish reason is the last, even if the server would go on."""
        tokens, finish_reason = list(reply.tokens), _FINISH_REASONS.get(reply.finish_reason)
        text = self._held
        if self._detokenizer is not None:
            for count, token in enumerate(tokens[:-1] if finish_reason == "stop" else tokens, 1):
                text += self._detokenizer.add(token)
                if found := [text.index(stop) for stop in self._stops if stop in text]:
                    text, tokens, finish_reason = text[: min(found)], tokens[:count], "stop"
                    break
        certain = len(text) if finish_reason else self._start_of_possible_stop(text)
        self._held = text[certain:]
        logprobs = [
            Logprobs(each.logprob, dict(zip(each.top_tokens, each.top_logprobs, strict=True)))
            for each in reply.logprobs[: len(tokens)]
        ]
        counts = reply.usage.prompt_tokens, reply.usage.cached_tokens
        return Completion(text[:certain], tokens, logprobs, finish_reason, *counts)

    def _start_of_possible_stop(self, text: str) -> int:
        longest = max(map(len, self._stops), default=0)
        for start in range(max(len(text) - longest, 0), len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                return start
        return len(text)


class _Detokenizer:
    """Decodes each token after a few earlier ones, on which its text may depend."""

    def __init__(self, decode: Decode, prompt: Sequence[int]) -> None:
        self._decode = decode
        # The shortest end of the prompt that has whole characters, if there is one.
        ends = (list(prompt[-count:]) for count in range(1, _MAX_CONTEXT_TOKENS + 1))
        self._context = next((e for e in ends if (t := decode(e)) and _INCOMPLETE not in t), [])
        self._pending: list[int] = []
        # How many characters of the two lists' text are not new.
        self._given = len(decode(self._context))

    def add(self, token: int) -> str:
        self._pending.append(token)
        text = self._decode(self._context + self._pending)
        new = text.rstrip(_INCOMPLETE)[self._given :]
        self._given += len(new)
        if new and not text.endswith(_INCOMPLETE):
            self._context, self._pending = self._pending, []
            self._given = len(self._decode(self._context))
        return new
