"""Places temporaries in one arena. A buffer's memory is reused as soon as its last reader has run."""

from __future__ import annotations

import bisect

ALIGNMENT = 64
_PAGE = 4096


class Arena:
    """Hands out offsets while a program is laid out. `size` is the most that was ever in use."""

    def __init__(self) -> None:
        self.size = 0
        self._holes: list[tuple[int, int]] = []  # (offset, length), by offset, never adjacent
        self._lengths: dict[int, int] = {}

    @property
    def in_use(self) -> int:
        return sum(self._lengths.values())

    def allocate(self, size: int) -> int:
        length = max(1, -(-size // ALIGNMENT)) * ALIGNMENT
        if length % _PAGE == 0:
            length += 5 * ALIGNMENT  # arrays a whole number of pages apart would fight over the same cache sets
        fitting = [hole for hole in self._holes if hole[1] >= length]
        if fitting:
            offset, room = min(fitting, key=lambda hole: hole[1])
            position = self._holes.index((offset, room))
            self._holes[position : position + 1] = [(offset + length, room - length)] if room > length else []
        else:
            at_end = self._holes and sum(self._holes[-1]) == self.size
            offset = self._holes.pop()[0] if at_end else self.size
            self.size = offset + length
        self._lengths[offset] = length
        return offset

    def release(self, offset: int) -> None:
        start, end = offset, offset + self._lengths.pop(offset)
        position = bisect.bisect(self._holes, (start, 0))
        if position < len(self._holes) and self._holes[position][0] == end:
            end += self._holes.pop(position)[1]
        if position and sum(self._holes[position - 1]) == start:
            position -= 1
            start = self._holes.pop(position)[0]
        self._holes.insert(position, (start, end - start))
