"""A table of bounded weight that forgets what has not been used for longest."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

_ALL: list[Memo] = []


class Memo:
    """Entries move to the recent generation when used. Once that is full, the older one is dropped whole.

    There is no lock: a race between threads can only lose an entry, or a little of the count.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity, self._weight = capacity, 0
        self._recent: dict[Hashable, tuple[Any, int]] = {}
        self._older: dict[Hashable, tuple[Any, int]] = {}
        _ALL.append(self)

    def get(self, key: Hashable) -> Any:
        """None if there is no such entry."""
        entry = self._recent.get(key)
        if entry is None and (entry := self._older.pop(key, None)):
            self.put(key, *entry)
        return entry and entry[0]

    def put(self, key: Hashable, value: Any, weight: int) -> None:
        if weight > self._capacity:
            return
        if self._weight + weight > self._capacity:
            self._older, self._recent, self._weight = self._recent, {}, 0
        self._recent[key] = value, weight
        self._weight += weight

    def clear(self) -> None:
        self._older, self._recent, self._weight = {}, {}, 0


def forget_all() -> None:
    for memo in _ALL:
        memo.clear()
