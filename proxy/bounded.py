"""Caches that share one bound in bytes."""

from collections import OrderedDict
from collections.abc import Hashable
from itertools import count
from threading import Lock
from typing import Any, Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")
_ITEM_BYTES = 400  # a short key, a small value and the dictionary's own share


class Memory:
    """The items of any number of caches. Beyond `limit_bytes`, the least recently used one goes.

    Threads may share it. Sizes are what the caches say, so the bound is approximate.
    """

    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes, self.used_bytes = limit_bytes, 0
        self._items: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._lock = Lock()

    def get(self, key: Hashable) -> Any:
        # Each of these steps is atomic, so a read needs no lock.
        if (item := self._items.get(key)) is None:
            return None
        try:
            self._items.move_to_end(key)
        except KeyError:
            return None
        return item[0]

    def put(self, key: Hashable, value: object, size_bytes: int) -> None:
        """Set or replace a value. One that is larger than the whole bound is not kept."""
        with self._lock:
            self.used_bytes -= self._items.pop(key, (None, 0))[1]
            if value is None or size_bytes > self.limit_bytes:
                return
            self._items[key] = (value, size_bytes)
            self.used_bytes += size_bytes
            while self.used_bytes > self.limit_bytes:
                self.used_bytes -= self._items.popitem(last=False)[1][1]


class Cache(Generic[K, V]):
    """One kind of item in a `Memory`."""

    _numbers = count()

    def __init__(self, memory: Memory) -> None:
        self._memory, self._number = memory, next(self._numbers)

    def get(self, key: K) -> V | None:
        value: V | None = self._memory.get((self._number, key))
        return value

    def put(self, key: K, value: V, size_bytes: int = 0) -> None:
        """Keep a value. `size_bytes` is what it holds beyond a few fields."""
        self._memory.put((self._number, key), value, _ITEM_BYTES + size_bytes)

    def drop(self, key: K) -> None:
        self._memory.put((self._number, key), None, 0)
