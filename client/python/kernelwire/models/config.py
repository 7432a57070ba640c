"""A checkpoint's JSON files, read by type, with errors that name the file and the setting."""

from __future__ import annotations

import contextlib
import json
import math
import reprlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from kernelwire._error import Error, invalid
from kernelwire.models.errors import require

_T = TypeVar("_T")
_MAX_INTEGER = 2**31 - 1


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise invalid(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise invalid(f"{path} is not JSON: {error}") from None


class Config(dict[str, Any]):
    """A JSON object of settings.

    A getter gives its default for a setting that is absent or null, and fails if it has none.
    Numbers may be written as `2`, `2.0` or `"2"`.

    Attributes:
        place: The file, and the way to this object within it.
    """

    def __init__(self, place: str, values: Any) -> None:
        if not isinstance(values, Mapping):
            raise invalid(f"{place} is {reprlib.repr(values)}; expected a JSON object")
        super().__init__(values)
        self.place = place

    def has(self, name: str) -> bool:
        return self.get(name) is not None

    def integer(self, name: str, default: int | None = None, *, minimum: int = 1) -> int:
        return self._to_integer(name, self._value(name, default), minimum)

    def token_ids(self, name: str) -> list[int]:
        """Written as one id or as a list."""
        ids = self._value(name, [])
        ids = ids if isinstance(ids, list | tuple) else [ids]
        return [self._to_integer(name, each, 0) for each in ids]

    def number(self, name: str, default: float | None = None, *, may_be_0: bool = False) -> float:
        """A finite, positive number."""
        number = _to_number(self._value(name, default))
        if not (0 < number < math.inf or (may_be_0 and number == 0)):
            raise self.mistake(name, "a number of at least 0" if may_be_0 else "a number above 0")
        return number

    def numbers(self, name: str, count: int) -> list[float]:
        """A list of so many finite, positive numbers."""
        numbers = list(map(_to_number, self.array(name)))
        if len(numbers) != count or not all(0 < number < math.inf for number in numbers):
            raise self.mistake(name, f"{count} numbers above 0")
        return numbers

    def flag(self, name: str, default: bool = False) -> bool:
        value = self._value(name, default)
        if value not in (True, False):
            raise self.mistake(name, "true or false")
        return bool(value)

    def text(self, name: str, default: str | None = None) -> str:
        return self._typed(name, default, str, "a string")

    def array(self, name: str) -> list[Any]:
        return self._typed(name, [], list, "a list")

    def section(self, name: str) -> Config:
        return Config(f"{self.place}: {name}", self._value(name, {}))

    def choice(self, name: str, supported: Iterable[str], default: str | None = None) -> str:
        """Refuses a value that is not implemented."""
        value = self.text(name, default)
        require(name, value, supported, self.place)
        return value

    def require_default(self, name: str, default: Any = None) -> None:
        """Refuses a setting that is not implemented, unless it is empty or has no effect."""
        if not self.is_default(name, default):
            require(name, self[name], [default], self.place)

    def is_default(self, name: str, default: Any = None) -> bool:
        value = self.get(name)
        return value in (None, {}, [], default) or _to_number(value) == default

    def mistake(self, name: str, expected: str) -> Error:
        found = reprlib.repr(self.get(name))
        return invalid(f"{self.place}: {name} is {found}; expected {expected}")

    def _value(self, name: str, default: Any) -> Any:
        if self.has(name):
            return self[name]
        if default is None:
            raise invalid(f"{self.place} lacks {name}", "ATTRIBUTE_NOT_SET")
        return default

    def _typed(self, name: str, default: _T | None, kind: type[_T], expected: str) -> _T:
        value = self._value(name, default)
        if not isinstance(value, kind):
            raise self.mistake(name, expected)
        return value

    def _to_integer(self, name: str, value: Any, minimum: int) -> int:
        number = _to_number(value)
        if not (number.is_integer() and minimum <= number <= _MAX_INTEGER):
            raise self.mistake(name, f"a whole number from {minimum} to {_MAX_INTEGER}")
        return int(number)


def _to_number(value: Any) -> float:
    """NaN for what is no number."""
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, bool):
            return float(value)
    return math.nan
