"""From what a caller passes to token ids. A saved model keeps this part beside its graph."""

from __future__ import annotations

import dataclasses
import functools
import json
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from kernelwire._arguments import Prompt, to_token_ids
from kernelwire._error import invalid
from kernelwire.models.encoders.layouts import Limits, Tokens
from kernelwire.models.tokenizer import encode, encode_batch

# Text, token ids, two texts, or `input_ids` and `token_type_ids` as transformers makes them.
TextOrPair: TypeAlias = Prompt | Sequence[str] | Mapping[str, Prompt]


@dataclasses.dataclass(frozen=True)
class Settings:
    """What callers must know of a model, apart from its tokenizer."""

    limits: Limits
    prompts: dict[str, str] = dataclasses.field(default_factory=dict)
    default_prompt: str = ""
    labels: list[str] = dataclasses.field(default_factory=list)
    has_token_types: bool = False  # Whether the tokenizer's reach the model.
    split_special_tokens: bool = False  # tokenizer.json has no place for it.

    def to_json(self) -> bytes:
        return json.dumps(dataclasses.asdict(self), indent=2).encode()

    @classmethod
    def from_json(cls, text: bytes) -> Settings:
        fields = json.loads(text)
        return cls(**fields | {"limits": Limits(**fields["limits"])})


class Preprocessor:
    """It makes its tokenizer for the first text, so token ids need none."""

    def __init__(self, settings: Settings, make_tokenizer: Callable[[], Any]) -> None:
        self.settings = settings
        self._make_tokenizer = make_tokenizer

    @functools.cached_property
    def tokenizer(self) -> Any:
        return self._make_tokenizer()

    def texts(
        self, texts: Iterable[Prompt], prompt: str | None = None, prompt_name: str | None = None
    ) -> list[Tokens]:
        items = _to_list(texts)
        chosen = self._choose_prompt(prompt, prompt_name)
        for index, item in enumerate(items):
            if not isinstance(item, str) and (prompt or prompt_name):
                raise invalid(f"sequence {index} is not text, so it cannot take a prompt")
            if isinstance(item, Mapping) or _is_pair(item):
                found = reprlib.repr(item)
                raise invalid(f"sequence {index} is {found}; expected text or a list of token ids")
        return self._read(items, chosen)

    def texts_or_pairs(self, items: Iterable[TextOrPair]) -> list[Tokens]:
        return self._read(_to_list(items), self.settings.default_prompt)

    def pairs(self, query: str, documents: Iterable[str]) -> list[Tokens]:
        pairs = [(query, document) for document in _to_list(documents)]
        for pair in pairs:
            if not _is_pair(pair):
                raise invalid(f"a query and a document are {reprlib.repr(pair)}; expected text")
        return self.texts_or_pairs(pairs)

    def _choose_prompt(self, prompt: str | None, name: str | None) -> str:
        if name is None:
            if not isinstance(prompt, str | None):
                raise invalid(f"prompt is {reprlib.repr(prompt)}; expected text")
            return self.settings.default_prompt if prompt is None else prompt
        if prompt is not None:
            raise invalid("got both prompt and prompt_name; expected at most one")
        if name not in (known := list(self.settings.prompts)):
            raise invalid(f"prompt_name is {name!r}; the model has {known}")
        return self.settings.prompts[name]

    def _read(self, items: list[Any], prompt: str) -> list[Tokens]:
        types: list[Any] = [None] * len(items)
        texts: dict[int, str | tuple[str, str]] = {}
        for index, item in enumerate(items):
            if isinstance(item, str):
                texts[index] = prompt + item
            elif isinstance(item, Mapping):
                items[index], types[index] = _ids_and_types(index, item)
            elif _is_pair(item):
                texts[index] = prompt + item[0], str(item[1])
        if texts:
            encodings = encode_batch(self.tokenizer, list(texts.values()))
            for index, encoding in zip(texts, encodings, strict=True):
                items[index] = encoding.ids
                types[index] = encoding.type_ids if self.settings.has_token_types else None
        prompt_length = self._prompt_length(prompt) if texts and prompt else 0
        return [
            self._checked(index, ids, types[index], prompt_length if index in texts else 0)
            for index, ids in enumerate(to_token_ids(items, self._encode))
        ]

    def _encode(self, text: str) -> list[int]:
        return encode(self.tokenizer, text)

    def _prompt_length(self, prompt: str) -> int:
        """As sentence-transformers counts: with the special tokens before it, but not one after."""
        ids = self._encode(prompt)
        last = self.tokenizer.get_added_tokens_decoder().get(ids[-1]) if ids else None
        return len(ids) - bool(last and last.special)

    def _checked(self, index: int, ids: Any, types: Any, prompt_length: int) -> Tokens:
        if len(ids) > (most := self.settings.limits.max_length):
            limit = f"the model reads at most {most}"
            raise invalid(f"sequence {index} has {len(ids)} tokens; {limit}")
        if types is not None:
            given = np.asarray(types)
            is_whole = given.shape == ids.shape and given.dtype.kind in "iu"
            types = given.astype(np.int32, copy=False) if is_whole else None
            if types is None or (types is not given and (types != given).any()):
                found = f"the token_type_ids of sequence {index} are {reprlib.repr(given.tolist())}"
                raise invalid(f"{found}; expected a type for each of its {len(ids)} tokens")
        return Tokens(ids, types, min(prompt_length, len(ids) - 1))


def _to_list(items: Any) -> list[Any]:
    if isinstance(items, str):
        raise invalid("got one string; expected a list of them")
    if isinstance(items, Mapping) or not np.iterable(items):
        raise invalid(f"got {reprlib.repr(items)}; expected a list, with an item for each sequence")
    return list(items)


def _is_pair(item: Any) -> bool:
    is_list = isinstance(item, list | tuple) or (isinstance(item, np.ndarray) and item.ndim == 1)
    return is_list and len(item) == 2 and isinstance(item[0], str) and isinstance(item[1], str)


def _ids_and_types(index: int, item: Mapping[str, Any]) -> tuple[Any, Any]:
    known = {"input_ids", "token_type_ids", "attention_mask"}
    if "input_ids" not in item or not item.keys() <= known:
        raise invalid(f"sequence {index} has {list(item)}; expected input_ids and token_type_ids")
    if "attention_mask" in item and not np.all(item["attention_mask"]):
        raise invalid(f"the attention_mask of sequence {index} hides tokens; pass it unpadded")
    return item["input_ids"], item.get("token_type_ids")
