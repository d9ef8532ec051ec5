"""Computes each shared value once, however many threads request it."""

import threading
from collections.abc import Callable, Hashable
from typing import Any


class Memo:
    """Unlike `functools.cached_property`, it holds a lock for each key, so no value is computed twice."""

    def __init__(self) -> None:
        self._locks: dict[Hashable, threading.Lock] = {}
        self._values: dict[Hashable, Any] = {}

    def __call__[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._values:
                self._values[key] = compute()
            return self._values[key]
