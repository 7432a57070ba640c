"""A small cache of things that are costly to make."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

_V = TypeVar("_V")


class LruCache(Generic[_V]):
    """Thread-safe. Threads that miss on one key together may each make a value; one is kept."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._lock = threading.Lock()
        self._values: OrderedDict[Hashable, _V] = OrderedDict()

    def find(self, key: Hashable) -> _V | None:
        with self._lock:
            value = self._values.get(key)
            if value is not None:
                self._values.move_to_end(key)
            return value

    def add(self, key: Hashable, made: _V) -> _V:
        """Returns the value that is kept."""
        with self._lock:
            value = self._values.setdefault(key, made)
            if len(self._values) > self._capacity:
                self._values.popitem(last=False)
            return value

    def values(self) -> list[_V]:
        with self._lock:
            return list(self._values.values())
