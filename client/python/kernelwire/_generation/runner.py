"""Makes a language model's requests. The generators of both clients wrap this."""

from __future__ import annotations

import dataclasses
import reprlib
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypedDict, TypeGuard

import numpy as np

from kernelwire import proto
from kernelwire._arguments import Prompt, to_integer, to_real, to_token_ids
from kernelwire._concurrency.task import Abandoned
from kernelwire._error import Error, invalid
from kernelwire._execution.call import Values
from kernelwire._generation.calls import Calls
from kernelwire._generation.conventions import Conventions, Messages
from kernelwire._generation.sampling import (
    GREEDY,
    Sampling,
    sequence_seeds,
    to_message,
    to_token_id,
)
from kernelwire._generation.step_graph import StepGraph
from kernelwire._generation.transcript import Completion, Transcript
from kernelwire._rpc.retry import Idempotence
from kernelwire._rpc.session import Handle, Session
from kernelwire._tensors import dtypes
from kernelwire._tensors.dtypes import Array
from kernelwire._tensors.resident import Resident

# Ids, or the texts of single tokens.
StopTokens: TypeAlias = Iterable[int | str] | int | str

_MAX_LOGPROBS = 20


class TextOptions(TypedDict, total=False):
    """None means the same as leaving one out."""

    sampling: Sampling | None  # By default it samples if generation_config.json has do_sample.
    stop: Iterable[str] | str | None  # The text ends before the first of these.
    stop_tokens: StopTokens | None  # They replace the model's `end_tokens`.
    logprobs: int | None  # Asks for each token's, and for those of so many likeliest tokens.
    template_variables: Mapping[str, Any] | None  # For the chat template: {"tools": [...]}.
    timeout: float | None  # In seconds, for the whole call. The client's own does not apply.


async def find_language_model(session: Session, name: str, use_files: bool) -> GenerationRunner:
    request = proto.GetModelRequest(model=name, return_files=bool(use_files))
    reply = await session.transport.call("GetModel", request, Idempotence.STATELESS)
    if not reply.HasField("generation"):
        raise invalid(f"{name!r} is no language model; call it through client.model")
    conventions = Conventions()
    if reply.files:
        from kernelwire.models.conventions import served_conventions

        conventions = served_conventions(name, dict(reply.files))
    return GenerationRunner(session, {"model": name}, reply.generation, conventions)


async def bind_language_model(
    session: Session, graph: StepGraph, weights: Values, conventions: Conventions
) -> GenerationRunner:
    request = proto.BindRequest(graph=graph.proto, generation=graph.generation)
    tensors: list[Resident] = []
    uploads: list[Handle] = []
    for name, io in graph.weight_inputs(weights).items():
        tensor = weights[name]
        if not isinstance(tensor, Resident):
            tensor = await io.upload(session, dtypes.as_array(tensor, io.dtype))
            uploads.append(tensor._handle)
        tensors.append(tensor)
        request.bindings.add(uid=io.uid, resident=io.view(tensor)[0])

    async def make(lease_id: str, abandoned: Abandoned) -> GenerationRunner:
        request.lease_id = lease_id
        reply = await session.transport.call_to_the_end("Bind", lambda: request, abandoned)
        plan_id = reply.bound_plan_id
        handle = Handle(session, lease_id, proto.ReleaseRequest(bound_plan_ids=[plan_id]))
        plan, handles = {"bound_plan_id": plan_id}, [handle, *uploads]
        return GenerationRunner(session, plan, reply.generation, conventions, handles, tensors)

    try:
        return await session.lease.create(make)
    except Error as error:
        await session.lease.raise_if_lost(error, [tensor._handle.lease_id for tensor in tensors])
        raise


@dataclasses.dataclass(frozen=True)
class GenerationRunner:
    """Thread-safe."""

    session: Session
    plan: Mapping[str, str]  # The field by which a request names the model.
    info: proto.GenerationInfo
    conventions: Conventions
    owned: Sequence[Handle] = ()  # A bound plan, and then what was uploaded for it.
    weights: Sequence[Resident] = ()  # They must outlive the bound plan.

    async def release(self) -> None:
        for handle in self.owned:
            await handle.release()

    async def generate(
        self,
        prompts: Iterable[Prompt],
        max_new_tokens: int,
        sampling: Sampling | None,
        stop_tokens: StopTokens | None,
        on_token: Callable[[int, int], object] | None,
        timeout: float | None,
    ) -> list[list[int]]:
        new_tokens = to_integer("max_new_tokens", max_new_tokens, 1)
        requests = self._requests(prompts, new_tokens, sampling or GREEDY, stop_tokens)
        results: list[list[int]] = [[] for _ in requests]
        with self._calls(requests, timeout, is_live=on_token is not None) as calls:
            while arrival := await calls.next():
                index, reply = arrival
                results[index] += reply.tokens
                if on_token is not None:
                    for token in reply.tokens:
                        on_token(index, token)
        return results

    async def logits(self, prompts: Iterable[Prompt], greedy_tokens: int) -> Array:
        new_tokens = to_integer("greedy_tokens", greedy_tokens, 0) + 1
        requests = self._requests(prompts, new_tokens, GREEDY, stop_tokens=[])
        for request in requests:
            request.return_logits = True
        rows = [np.empty(0)] * len(requests)
        with self._calls(requests, None, is_live=False) as calls:
            while arrival := await calls.next():
                index, reply = arrival
                if reply.finish_reason:
                    dtype = dtypes.FROM_WIRE[reply.logits_data_type]
                    rows[index] = np.frombuffer(reply.logits, dtype)
        return np.stack(rows) if rows else np.empty((0, self.info.vocabulary), np.float32)

    def stream(
        self,
        source: Messages | Prompt,
        max_new_tokens: int | None,
        options: TextOptions,
        *,
        is_live: bool = True,
    ) -> AsyncGenerator[Completion, None]:
        """Checks its arguments at once, and calls the server when the first piece is asked for."""
        if unknown := options.keys() - TextOptions.__optional_keys__:
            raise TypeError(f"unexpected keyword arguments {sorted(unknown)}")
        conventions = self.conventions
        prompt: Any = source
        variables = options.get("template_variables") or {}
        if not isinstance(variables, Mapping):
            raise invalid(f"template_variables is {reprlib.repr(variables)}; expected a dict")
        if is_chat(source):
            prompt = conventions.encode_chat(source, variables)
        elif variables:
            raise invalid("template_variables are for a chat's messages, and this is a prompt")
        (request,) = self._requests(
            [prompt],
            None if max_new_tokens is None else to_integer("max_new_tokens", max_new_tokens, 1),
            options.get("sampling") or conventions.default_sampling(),
            options.get("stop_tokens"),
        )
        if (logprobs := options.get("logprobs")) is not None:
            request.logprobs = to_integer("logprobs", logprobs, 0, _MAX_LOGPROBS)
        stops = _stop_strings(options.get("stop"))
        if stops:  # A special token has no text, so only its id can stop the sequence.
            added = conventions.tokenizer.get_added_tokens_decoder().items()
            request.stop_tokens.extend(i for i, t in added if t.special and t.content in stops)
        decode = conventions.tokenizer.decode if conventions.has_tokenizer else None
        calls = self._calls([request], options.get("timeout"), is_live=is_live or bool(stops))
        is_new_text = is_chat(source) and not variables.get("continue_final_message")
        return self._pieces(calls, Transcript(decode, stops, () if is_new_text else request.prompt))

    async def _pieces(
        self, calls: Calls, transcript: Transcript
    ) -> AsyncGenerator[Completion, None]:
        """As a method, it keeps the weights alive."""
        with calls:
            while arrival := await calls.next():
                piece = transcript.add(arrival[1])
                if piece.finish_reason:
                    break
                yield piece
        yield piece

    def _calls(
        self, requests: Sequence[proto.GenerateRequest], timeout: float | None, *, is_live: bool
    ) -> Calls:
        """`is_live` says that the caller has a use for tokens before the last."""
        lease_id = self.owned[0].lease_id if self.owned else None
        seconds = None if timeout is None else to_real("timeout", timeout, 0)
        for request in requests:
            request.buffer_output = not is_live
        return Calls(self.session, requests, lease_id, seconds)

    def _requests(
        self,
        prompts: Iterable[Prompt],
        new_tokens: int | None,
        sampling: Sampling,
        stop_tokens: StopTokens | None,
    ) -> list[proto.GenerateRequest]:
        """All are checked before any is sent, so that a bad one wastes no work on the others."""
        if not isinstance(sampling, Sampling):
            raise invalid(f"sampling is {reprlib.repr(sampling)}; expected a Sampling")
        shared = {
            **self.plan,
            "max_new_tokens": new_tokens,
            "sampling": to_message(self.conventions.with_defaults(sampling), self.info.vocabulary),
            "ignore_model_stop_tokens": stop_tokens is not None,
            "stop_tokens": [] if stop_tokens is None else self._stop_ids(stop_tokens),
        }
        sequences = to_token_ids(prompts, self.conventions.encode)
        requests = []
        for index, seed in enumerate(sequence_seeds(sampling.seed, sequences)):
            self._check_prompt(f"sequence {index}", sequences[index], new_tokens or 1)
            requests.append(proto.GenerateRequest(prompt=sequences[index].tolist(), **shared))
            requests[-1].sampling.seed = seed
        return requests

    def _check_prompt(self, name: str, prompt: Array, new_tokens: int) -> None:
        for extreme in (prompt.min(), prompt.max()):
            to_token_id(f"a token of {name}", extreme, self.info.vocabulary)
        room = self.info.max_length + 1  # The last new token is never read.
        if len(prompt) + new_tokens > room:
            raise invalid(
                f"{name} has {len(prompt)} tokens, and is to get {new_tokens} more;"
                f" the model's context and cache_tokens leave room for {room}"
            )

    def _stop_ids(self, stop_tokens: Any) -> list[int]:
        name = "one of stop_tokens"
        is_one = isinstance(stop_tokens, str | bytes) or not np.iterable(stop_tokens)
        ids = (
            self.conventions.encode_token(token, name) if isinstance(token, str) else token
            for token in ([stop_tokens] if is_one else stop_tokens)
        )
        return [to_token_id(name, token, self.info.vocabulary) for token in ids]


def is_chat(source: Any) -> TypeGuard[Messages]:
    return isinstance(source, Sequence) and any(isinstance(each, Mapping) for each in source[:1])


def _stop_strings(stop: Any) -> list[str]:
    stops = [] if stop is None else [stop] if isinstance(stop, str) else stop
    stops = list(stops) if np.iterable(stops) else [stops]
    if not all(isinstance(each, str) and each for each in stops):
        raise invalid(f"stop is {reprlib.repr(stop)}; expected strings that are not empty")
    return stops
