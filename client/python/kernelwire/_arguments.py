"""What callers pass, as plain Python values. NumPy's scalars and arrays do as well as those."""

from __future__ import annotations

import contextlib
import math
import numbers
import operator
import reprlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from kernelwire._error import invalid
from kernelwire._tensors.dtypes import Array

# Text, or token ids.
Prompt: TypeAlias = str | Sequence[int] | Array


def to_integer(name: str, value: Any, minimum: float = -math.inf, maximum: float = math.inf) -> int:
    try:
        integer = operator.index(value)
    except TypeError:
        raise invalid(f"{name} is {reprlib.repr(value)}; expected an integer") from None
    if integer < minimum:
        raise invalid(f"{name} is {integer}; expected at least {minimum}")
    if integer > maximum:
        raise invalid(f"{name} is {integer}; expected at most {maximum}")
    return integer


def to_real(name: str, value: Any, minimum: float, maximum: float = math.inf) -> float:
    number = value.item() if hasattr(value, "item") and np.ndim(value) == 0 else value
    if not isinstance(number, numbers.Real) or not minimum <= float(number) <= maximum:
        expected = f"a number from {minimum:.3g} to {maximum:.3g}"
        raise invalid(f"{name} is {reprlib.repr(value)}; expected {expected}")
    return float(number)


def to_token_ids(prompts: Iterable[Prompt], encode: Callable[[str], Sequence[int]]) -> list[Array]:
    """Of each text or list of ids."""
    if isinstance(prompts, str):
        raise invalid("got one string; expected a list of them")
    if not np.iterable(prompts):
        raise invalid(f"got {reprlib.repr(prompts)}; expected a list of texts or of token id lists")
    return [
        _to_ids(f"sequence {index}", encode(prompt) if isinstance(prompt, str) else prompt)
        for index, prompt in enumerate(prompts)
    ]


def _to_ids(name: str, sequence: Any) -> Array:
    with contextlib.suppress(TypeError, ValueError):
        ids = np.asarray(sequence)
        if ids.size == 0:
            raise invalid(f"{name} has no tokens")
        is_whole = ids.ndim == 1 and ids.dtype.kind in "iu"
        if is_whole and (ids.dtype == np.int32 or (ids.astype(np.int32) == ids).all()):
            return ids.astype(np.int32)
    raise invalid(f"{name} is {reprlib.repr(sequence)}; expected text or a list of token ids")
