"""A language model's tokenizer, chat template and generation settings, from its files."""

from __future__ import annotations

import contextlib
import functools
import json
import tempfile
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kernelwire._error import invalid
from kernelwire._generation.conventions import Conventions, Messages
from kernelwire._generation.sampling import GREEDY, Sampling
from kernelwire._tensors.dtypes import to_python
from kernelwire.models.chat_template import ChatTemplate
from kernelwire.models.checkpoint import Checkpoint
from kernelwire.models.generation import GENERATION_FILE, GenerationConfig
from kernelwire.models.tokenizer import TOKENIZER_FILES, encode, encode_prompt, single_token

# By their names in a saved model, which has no subfolders.
_FILES = {f.replace("/", "."): f for f in ("config.json", GENERATION_FILE, *TOKENIZER_FILES)}


class CheckpointConventions(Conventions):
    """Reads the tokenizer only when text needs it, so token ids work whatever that is."""

    def __init__(self, checkpoint: Checkpoint, overrides: Mapping[str, Any]) -> None:
        self._checkpoint = checkpoint
        self._is_overridden = bool(overrides)
        self.generation = GenerationConfig(checkpoint, overrides)

    @property
    def has_tokenizer(self) -> bool:
        return self._checkpoint.has("tokenizer.json")

    @property
    def has_chat_template(self) -> bool:
        return bool(self._template.sources)

    @functools.cached_property
    def tokenizer(self) -> Any:
        return self._checkpoint.tokenizer()

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._checkpoint)

    def encode(self, text: str) -> list[int]:
        return encode_prompt(self.tokenizer, text)

    def encode_token(self, text: str, name: str) -> int:
        return single_token(self.tokenizer, text, name)

    def encode_chat(self, messages: Messages, variables: Mapping[str, Any]) -> list[int]:
        text = self._template.render(messages, variables)
        return encode(self.tokenizer, text, add_special_tokens=False)

    def default_sampling(self) -> Sampling:
        return Sampling() if self.generation.do_sample else GREEDY

    def with_defaults(self, sampling: Sampling) -> Sampling:
        return self.generation.with_defaults(sampling)

    def files(self) -> dict[str, bytes]:
        """For a saved model, under the checkpoint's own names, by which other tools know them."""
        checkpoint = self._checkpoint
        try:
            files = {
                name: checkpoint.path(file).read_bytes()
                for name, file in _FILES.items()
                if checkpoint.has(file)
            }
        except OSError as error:
            raise invalid(f"cannot read {error.filename}: {error.strerror}") from None
        if self._is_overridden:
            text = json.dumps(self.generation.settings, indent=2, default=to_python)
            files[GENERATION_FILE] = text.encode()
        return files


def served_conventions(model: str, files: Mapping[str, bytes]) -> CheckpointConventions:
    """From the files that a server handed over. A model of one's own may have no config.json."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kernelwire-")))
        for name, content in {"config.json": b"{}", **files}.items():
            if name in _FILES:
                path = folder / _FILES[name]
                path.parent.mkdir(exist_ok=True)
                path.write_bytes(content)
        checkpoint = Checkpoint(folder)
        checkpoint.name = model
        conventions = CheckpointConventions(checkpoint, {})
        weakref.finalize(conventions, stack.pop_all().close)
    return conventions
