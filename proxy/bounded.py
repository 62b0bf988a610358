"""A least-recently-used cache that is bounded in bytes."""

from collections.abc import Hashable
from operator import itemgetter
from threading import Lock
from typing import Generic, TypeVar

from cachetools import LRUCache

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class BoundedCache(Generic[K, V]):
    """An `LRUCache` that threads may share. It holds about `limit_bytes`, by the sizes given to `put`."""

    def __init__(self, limit_bytes: int) -> None:
        self._items: LRUCache[K, tuple[V, int]] = LRUCache(limit_bytes, getsizeof=itemgetter(1))
        self._lock = Lock()

    def get(self, key: K) -> V | None:
        with self._lock:
            return self._items[key][0] if key in self._items else None

    def put(self, key: K, value: V, size_bytes: int = 256) -> None:
        """Set or replace a value. One that is larger than the whole cache is not kept."""
        with self._lock:
            self._items.pop(key, None)
            if size_bytes <= self._items.maxsize:
                self._items[key] = (value, size_bytes)

    def drop(self, key: K) -> None:
        with self._lock:
            self._items.pop(key, None)

    def clear(self) -> None:
        with self._lock:
            self._items.clear()
