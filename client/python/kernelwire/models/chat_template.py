"""A checkpoint's chat template, rendered as transformers does it."""

from __future__ import annotations

import datetime
import functools
import json
import reprlib
from collections.abc import Mapping
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox

from kernelwire._error import invalid
from kernelwire._generation.conventions import Messages
from kernelwire.models.checkpoint import Checkpoint
from kernelwire.models.config import Config

TEMPLATE_FILE = "chat_template.jinja"


class ChatTemplate:
    """It comes with a download, so it runs in Jinja's sandbox."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        config = checkpoint.settings("tokenizer_config.json")
        if not config.has("added_tokens_decoder"):
            config.update(checkpoint.settings("special_tokens_map.json"))
        self._name = checkpoint.name
        self.sources = _sources(checkpoint, config)
        self._special_tokens = {
            name: token.get("content") if isinstance(token, dict) else token
            for name, token in config.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }

    def render(self, messages: Messages, variables: Mapping[str, Any]) -> str:
        for index, message in enumerate(messages):
            is_message = isinstance(message, Mapping) and "role" in message
            if not is_message or not message.keys() & {"content", "tool_calls"}:
                expected = 'expected a dict with "role" and "content"'
                raise invalid(f"message {index} is {reprlib.repr(message)}; {expected}")
        uses_tools = variables.get("tools") is not None and "tool_use" in self.sources
        source = self.sources.get("tool_use" if uses_tools else "default")
        if source is None:
            raise invalid(f"{self._name} has no chat template; pass a prompt instead of messages")
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
        try:
            return _compile(source).render(
                {**self._special_tokens, **defaults, **variables, "messages": messages}
            )
        # A template is a program, and may fail as any does.
        except Exception as error:
            raise invalid(f"the chat template of {self._name} fails: {error}") from error


def _sources(checkpoint: Checkpoint, config: Config) -> dict[str, str]:
    """By name. The file wins over tokenizer_config.json."""
    if checkpoint.has(TEMPLATE_FILE):
        path = checkpoint.path(TEMPLATE_FILE)
        try:
            return {"default": path.read_text("utf-8")}
        except (OSError, UnicodeError) as error:
            raise invalid(f"cannot read {path}: {error}") from None
    if isinstance(config.get("chat_template"), str):
        return {"default": config["chat_template"]}
    entries = (Config(f"{config.place}: chat_template", e) for e in config.array("chat_template"))
    return {entry.text("name"): entry.text("template") for entry in entries}


class _GenerationTag(jinja2.ext.Extension):
    """{% generation %} marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012 - Jinja declares it.

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)


@functools.lru_cache(maxsize=16)
def _compile(source: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    # Jinja's own would sort the keys, and escape the text for HTML.
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    return environment.from_string(source, {"raise_exception": _refuse, "strftime_now": _now})


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _now(pattern: str) -> str:
    return datetime.datetime.now().astimezone().strftime(pattern)
