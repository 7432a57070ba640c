"""What a model's files tell its callers: how text becomes tokens, and how to sample by default."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from kernelwire._error import Error, invalid
from kernelwire._generation.sampling import GREEDY, Sampling

# Each has a "role" and a "content".
Messages: TypeAlias = Sequence[Mapping[str, Any]]


class Conventions:
    """Those of a model without files. `kernelwire.models` has the subclass that reads them."""

    @property
    def has_tokenizer(self) -> bool:
        return False

    @property
    def has_chat_template(self) -> bool:
        return False

    @property
    def tokenizer(self) -> Any:
        """A `tokenizers.Tokenizer`."""
        raise _no_tokenizer()

    def encode(self, text: str) -> list[int]:  # noqa: ARG002
        raise _no_tokenizer()

    def encode_token(self, text: str, name: str) -> int:  # noqa: ARG002
        """Of text that must be one token. `name` is the argument that holds it."""
        raise _no_tokenizer()

    def encode_chat(self, messages: Messages, variables: Mapping[str, Any]) -> list[int]:  # noqa: ARG002
        raise _no_tokenizer()

    def default_sampling(self) -> Sampling:
        """For text, when the caller gives no settings."""
        return GREEDY

    def with_defaults(self, sampling: Sampling) -> Sampling:
        return sampling


def _no_tokenizer() -> Error:
    return invalid("the model has no tokenizer; pass token ids")
