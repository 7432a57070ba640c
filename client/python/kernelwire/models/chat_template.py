"""A checkpoint's chat template, rendered as transformers does it."""

from __future__ import annotations

import datetime
import functools
import json
import reprlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox

from kernelwire._error import invalid
from kernelwire._generation.conventions import Messages
from kernelwire.models.checkpoint import Checkpoint
from kernelwire.models.config import Config
from kernelwire.models.tokenizer import TEMPLATE_FILES, named_tokens

# Marks the end of a message that the model is to continue. Its space shows whether that is trimmed.
_CUT = "CONTINUE_FINAL_MESSAGE_TAG "


class ChatTemplate:
    """It comes with a download, so it runs in Jinja's sandbox."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._name = checkpoint.name
        self.sources = _sources(checkpoint)
        self._special_tokens = named_tokens(checkpoint)

    def render(self, messages: Messages, variables: Mapping[str, Any]) -> str:
        _check(messages, variables.get("tools"))
        if not variables.get("continue_final_message"):
            return self._run(messages, variables)
        *earlier, last = messages
        if not isinstance(last.get("content"), str) or variables.get("add_generation_prompt"):
            raise invalid(
                "continue_final_message needs a last message whose content is a string,"
                " and no add_generation_prompt"
            )
        marked = [*earlier, {**last, "content": last["content"] + _CUT}]
        whole = self._run(marked, {**variables, "add_generation_prompt": False})
        text, cut, rest = whole.rpartition(_CUT.rstrip())
        if not cut:
            raise invalid(f"the chat template of {self._name} drops the message to be continued")
        return text if rest.startswith(" ") else text.rstrip()

    def _run(self, messages: Messages, variables: Mapping[str, Any]) -> str:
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


def _check(messages: Messages, tools: Any) -> None:
    """Jinja renders what is missing as nothing, so a template would let these mistakes pass."""
    for index, message in enumerate(messages):
        is_message = isinstance(message, Mapping) and "role" in message
        if not is_message or not message.keys() & {"content", "tool_calls"}:
            expected = 'expected a dict with "role" and "content"'
            raise invalid(f"message {index} is {reprlib.repr(message)}; {expected}")
    are_schemas = isinstance(tools, Sequence) and all(isinstance(t, Mapping) for t in tools)
    if tools is not None and not are_schemas:
        raise invalid(f"tools is {reprlib.repr(tools)}; expected a list of JSON schemas, as dicts")


def _read(path: Path) -> str:
    try:
        return path.read_text("utf-8")
    except (OSError, UnicodeError) as error:
        raise invalid(f"cannot read {path}: {error}") from None


def _sources(checkpoint: Checkpoint) -> dict[str, str]:
    """By name. Files win over tokenizer_config.json."""
    if files := {name: file for name, file in TEMPLATE_FILES.items() if checkpoint.has(file)}:
        return {name: _read(checkpoint.path(file)) for name, file in files.items()}
    config = checkpoint.settings("tokenizer_config.json")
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
