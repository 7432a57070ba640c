"""Files by which a server, which has no tokenizer, does what the OpenAI gateway leaves undone."""

from __future__ import annotations

import re
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from kernelwire._error import Error
from kernelwire._generation.conventions import Conventions

# For finding stop strings. Its format is in server/rpc/services/stop_strings.h.
TOKEN_BYTES_FILE = "token_bytes.bin"
# The id of the BOS, which the server puts before each prompt that lacks it.
FIRST_TOKEN_FILE = "first_token.txt"

# A byte-level vocabulary spells the visible bytes as themselves, and the others from U+0100 on.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_HIDDEN = [byte for byte in range(256) if byte not in _VISIBLE]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {chr(256 + i): b for i, b in enumerate(_HIDDEN)}


def with_text_files(model: str, files: Mapping[str, bytes]) -> dict[str, bytes]:
    """A language model's files, and those of the two that follow from them and are missing."""
    if "tokenizer.json" not in files:
        return dict(files)
    from kernelwire.models.conventions import served_conventions

    made = {}
    try:
        conventions = served_conventions(model, files)
        framed = conventions.encode("a")
        made[TOKEN_BYTES_FILE] = _token_bytes_file(conventions.tokenizer)
        if framed and _is_bos(framed[0], conventions):
            made[FIRST_TOKEN_FILE] = str(framed[0]).encode()
    except Error as error:  # The model still takes token ids.
        effect = "get no BOS" if made else "get no BOS, and run on past a stop string"
        message = f"behind an OpenAI gateway, requests will {effect}: {error.message}"
        warnings.warn(message, stacklevel=3)
    return made | dict(files)


def _is_bos(first: int, conventions: Conventions) -> bool:
    """Whether the tokenizer has added that first token of "a", and every prompt should have it."""
    if conventions.tokenizer.encode("a", add_special_tokens=False).ids[:1] == [first]:
        return False
    # The server cannot tell a chat from a plain prompt, so the template must want it as well.
    chat = [{"role": "user", "content": "a"}]
    return not conventions.has_chat_template or conventions.encode_chat(chat, {})[:1] == [first]


def _token_bytes_file(tokenizer: Any) -> bytes:
    pairs = zip(token_bytes(tokenizer, after=""), token_bytes(tokenizer, after="a"), strict=True)
    spellings = [spelling for pair in pairs for spelling in pair]
    offsets = np.cumsum([4 * (len(spellings) + 1), *map(len, spellings)]).astype("<u4")
    return offsets.tobytes() + b"".join(spellings)


def token_bytes(tokenizer: Any, after: str) -> list[bytes]:
    """What each token adds to that text. Special tokens add nothing."""
    before = tokenizer.encode(after, add_special_tokens=False).ids
    start = len(tokenizer.decode(before))
    count = max(tokenizer.get_vocab().values()) + 1
    texts = tokenizer.decode_batch([[*before, token] for token in range(count)])
    return [
        _spelled(tokenizer.id_to_token(token)) if "\ufffd" in text else text[start:].encode()
        for token, text in enumerate(texts)
    ]


def _spelled(entry: str) -> bytes:
    """For a token with part of a character, which cannot be decoded by itself."""
    if match := re.fullmatch("<0x([0-9A-Fa-f]{2})>", entry):
        return bytes.fromhex(match[1])
    if set(entry) <= _BYTE_OF.keys():
        return bytes(_BYTE_OF[character] for character in entry)
    return entry.encode()
