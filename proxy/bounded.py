"""A cache that forgets its least recently used entries."""

from collections import OrderedDict
from collections.abc import Hashable
from threading import Lock
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class BoundedCache(Generic[K, V]):
    """Holds about `limit_bytes`, by the sizes that `put` is told. Safe across threads."""

    def __init__(self, limit_bytes: int) -> None:
        self._limit_bytes = limit_bytes
        self._held_bytes = 0
        self._items: OrderedDict[K, tuple[V, int]] = OrderedDict()
        self._lock = Lock()

    def get(self, key: K) -> V | None:
        if (found := self._items.get(key)) is None:
            return None
        with self._lock:
            if key in self._items:
                self._items.move_to_end(key)
        return found[0]

    def put(self, key: K, value: V, size_bytes: int = 256) -> None:
        with self._lock:
            if old := self._items.pop(key, None):
                self._held_bytes -= old[1]
            self._items[key] = (value, size_bytes)
            self._held_bytes += size_bytes
            while self._held_bytes > self._limit_bytes:
                self._held_bytes -= self._items.popitem(last=False)[1][1]

    def drop(self, key: K) -> None:
        with self._lock:
            if old := self._items.pop(key, None):
                self._held_bytes -= old[1]

    def clear(self) -> None:
        with self._lock:
            self._items.clear()
            self._held_bytes = 0
