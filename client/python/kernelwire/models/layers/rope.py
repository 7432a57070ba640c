"""Rotary position embeddings, and the ways in which models stretch them over longer texts."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

import kernelwire as kw
from kernelwire._saving.saved_model import LazyWeight
from kernelwire._tensors.dtypes import FLOAT32, Array
from kernelwire.models.config import Config
from kernelwire.models.errors import require
from kernelwire.models.layers.architecture import Sequences
from kernelwire.models.network import Network

ORIGINAL_CONTEXT = "original_max_position_embeddings"
# The kinds that transformers applies to any family.
COMMON_KINDS = ("default", "linear", "llama3", "yarn")
_COMMON_PARAMETERS = ["type", "rope_type", "rope_theta", "partial_rotary_factor"]


class Stretch(NamedTuple):
    speeds: Array | float  # Of each pair, relative to plain RoPE.
    amplitude: float = 1.0  # Multiplies the cosines and sines.


def rope_settings(config: Config) -> Config:
    """Older checkpoints have another name for them, and keep the base outside."""
    stored = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    outside = {"rope_theta": config.number("rope_theta", 10000)}
    return Config(stored.place, outside | {k: v for k, v in stored.items() if v is not None})


def rope_kind(rope: Config) -> str:
    return rope.text("rope_type", rope.text("type", "default"))


class Rope:
    """Rotates the first `size` elements of each head."""

    def __init__(
        self, config: Config, rope: Config, size: int, kinds: Collection[str] = COMMON_KINDS
    ) -> None:
        stretch, parameters = _KINDS[rope.choice("rope_type", kinds, rope_kind(rope))]
        for name in rope:
            require("a key", name, _COMMON_PARAMETERS + parameters, rope.place)
        exponents = (np.arange(0, size, 2, dtype=np.float32) / size).astype(np.float64)
        # Rounded where transformers rounds, since a position multiplies the last bit's error.
        frequencies = 1 / (rope.number("rope_theta") ** exponents).astype(np.float32)
        speeds, self._amplitude = stretch(config, rope, frequencies)
        # The angles are worked out in float32, as they were in training.
        self._frequencies = np.asarray(frequencies * speeds, np.float32)

    def rotate(
        self, graph: Network, sequences: Sequences, x: kw.Tensor, name: str, interleaved: bool
    ) -> kw.Tensor:
        """x is [..., heads, head_dim]. Layers that give the same `name` share their tables."""
        shape = (sequences.max_length, len(self._frequencies))

        def table(wave: np.ufunc) -> kw.Tensor:
            def load() -> Array:
                angles = np.outer(np.arange(shape[0], dtype=FLOAT32), self._frequencies)
                return np.asarray(wave(angles) * self._amplitude, FLOAT32)

            return graph.declare(f"{name}.{wave.__name__}", LazyWeight(shape, FLOAT32, load))

        cos, sin = table(np.cos), table(np.sin)
        return graph.rope(x, cos, sin, sequences.positions, interleaved=interleaved)


def original_context(config: Config, rope: Config) -> int:
    """The length that the model was first trained for."""
    context = rope.integer(ORIGINAL_CONTEXT, config.integer("max_position_embeddings"))
    return config.integer(ORIGINAL_CONTEXT, context)


def yarn_amplitude(factor: float, weight: float = 1) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _factor(config: Config, rope: Config) -> float:
    ratio = config.integer("max_position_embeddings") / original_context(config, rope)
    return rope.number("factor", ratio)


def _llama3(config: Config, rope: Config, frequencies: Array) -> Stretch:
    """Pairs that turn often in the original context keep their speed, and slow ones are slowed."""
    turns = frequencies * original_context(config, rope) / (2 * np.pi)
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if high < low:
        raise rope.mistake("high_freq_factor", "at least low_freq_factor")
    return Stretch(np.interp(turns, [low, high], [1 / rope.number("factor"), 1]))


def _yarn(config: Config, rope: Config, frequencies: Array) -> Stretch:
    """Like llama3, but blends by a pair's index, and sharpens attention."""
    pairs, factor = len(frequencies), _factor(config, rope)

    def pair_that_turns(setting: str, default: float) -> float:
        turns = rope.number(setting, 0, may_be_0=True) or default
        period = original_context(config, rope) / turns
        return pairs * math.log(period / (2 * math.pi), rope.number("rope_theta"))

    if rope.number("rope_theta") <= 1:
        raise rope.mistake("rope_theta", "a number above 1")
    first, last = pair_that_turns("beta_fast", 32), pair_that_turns("beta_slow", 1)
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    slowed = np.clip((np.arange(pairs) - first) / (last - first or 1e-3), 0, 1)

    own, overall = (rope.number(name, 0, may_be_0=True) for name in ("mscale", "mscale_all_dim"))
    amplitude = yarn_amplitude(factor)
    if own and overall:
        amplitude = yarn_amplitude(factor, own) / yarn_amplitude(factor, overall)
    return Stretch(1 - slowed + slowed / factor, rope.number("attention_factor", amplitude))


def _longrope(config: Config, rope: Config, frequencies: Array) -> Stretch:
    """By the factors for short texts. Phi3 says when the others take their place."""
    factors = rope.numbers("short_factor", len(frequencies))
    growth = math.log(max(_factor(config, rope), 1), max(original_context(config, rope), 2))
    return Stretch(1 / np.array(factors), rope.number("attention_factor", math.sqrt(1 + growth)))


_STRETCHED = ["factor", ORIGINAL_CONTEXT]
_YARN = ["beta_fast", "beta_slow", "truncate", "mscale", "mscale_all_dim", "attention_factor"]
# Each kind, and the parameters that it takes.
_KINDS: dict[str, tuple[Callable[[Config, Config, Array], Stretch], list[str]]] = {
    "default": (lambda *_: Stretch(1.0), []),
    "linear": (lambda _, rope, __: Stretch(1 / rope.number("factor")), ["factor"]),
    "llama3": (_llama3, [*_STRETCHED, "low_freq_factor", "high_freq_factor"]),
    "yarn": (_yarn, [*_STRETCHED, *_YARN]),
    "longrope": (_longrope, [*_STRETCHED, "short_factor", "long_factor", "attention_factor"]),
}
