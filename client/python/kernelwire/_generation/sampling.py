"""How the server draws tokens."""

from __future__ import annotations

import collections
import dataclasses
import hashlib
import math
import reprlib
import secrets
from collections.abc import Mapping, Sequence

import numpy as np

from kernelwire import proto
from kernelwire._arguments import to_integer, to_real
from kernelwire._error import invalid
from kernelwire._tensors.dtypes import Array

_MAX_FLOAT = float(np.finfo(np.float32).max)
_MAX_INTEGER = 2**31 - 1
_RANGES = {
    "temperature": (0, _MAX_FLOAT),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (float(np.finfo(np.float32).tiny), _MAX_FLOAT),
    "presence_penalty": (-_MAX_FLOAT, _MAX_FLOAT),
    "frequency_penalty": (-_MAX_FLOAT, _MAX_FLOAT),
}


@dataclasses.dataclass(frozen=True)
class Sampling:
    """How the server draws each token. A setting left at None is the checkpoint's, if it has one.

    The logits get the bias, the penalties and the temperature, and then top_k, top_p and min_p.

    Attributes:
        temperature: 0 takes the likeliest token. The default is 1.
        top_k: 0, the default, keeps all tokens.
        top_p: 1, the default, keeps all tokens.
        seed: With one, a prompt gets the same tokens whatever other prompts are in the call, and
            copies of it within a call each get a sample of their own. Without, every call differs.
        min_p: Keeps the tokens that are at least this share as likely as the likeliest.
        repetition_penalty: Divides the positive logits, and multiplies the negative ones, of the
            tokens in the prompt and the output. The default is 1.
        presence_penalty: Is subtracted from the logit of each token in the output.
        frequency_penalty: The same, once for each time that the token is there.
        logit_bias: Is added to the logits, by token id. -inf bans a token.
    """

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None


GREEDY = Sampling(temperature=0)


def to_message(sampling: Sampling, vocabulary: int) -> proto.Sampling:
    """All but the seed, which differs from prompt to prompt."""
    message = proto.Sampling(temperature=1)
    for name, (minimum, maximum) in _RANGES.items():
        if (value := getattr(sampling, name)) is not None:
            setattr(message, name, to_real(name, value, minimum, maximum))
    if sampling.top_k is not None:
        message.top_k = min(to_integer("top_k", sampling.top_k, 0), _MAX_INTEGER)
    biases = {} if sampling.logit_bias is None else sampling.logit_bias
    if not isinstance(biases, Mapping):
        raise invalid(f"logit_bias is {reprlib.repr(biases)}; expected a dict by token id")
    for key, bias in biases.items():
        token = to_token_id("a key of logit_bias", key, vocabulary)
        message.logit_bias[token] = to_real(f"logit_bias[{token}]", bias, -math.inf, _MAX_FLOAT)
    return message


def to_token_id(name: str, value: object, vocabulary: int) -> int:
    token = to_integer(name, value, 0)
    if token >= vocabulary:
        raise invalid(f"{name} is {token}; the model has {vocabulary} tokens")
    return token


def sequence_seeds(seed: int | None, prompts: Sequence[Array]) -> list[int]:
    """A seed for each prompt, from `seed`, its tokens, and how many copies of it came before."""
    seed = secrets.randbits(64) if seed is None else to_integer("seed", seed)
    copies: collections.Counter[bytes] = collections.Counter()
    seeds = []
    for prompt in prompts:
        tokens = prompt.astype("<i4").tobytes()
        digest = hashlib.blake2b(f"{seed} {copies[tokens]} ".encode() + tokens, digest_size=8)
        seeds.append(int.from_bytes(digest.digest(), "little", signed=True))
        copies[tokens] += 1
    return seeds
