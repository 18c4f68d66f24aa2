"""Shortens the turns that threads take with the GIL, while a thread that compiles is alive.

It needs the GIL for microseconds between two pieces, but would wait 5 ms for it: as long as a piece takes.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_SHORT = 1e-4  # seconds
_replaced: dict[float, float] = {}  # the usual interval, by the short one as Python has rounded it


@contextmanager
def short_turns() -> Iterator[None]:
    usual = sys.getswitchinterval()
    if usual <= 2 * _SHORT:
        yield
        return
    sys.setswitchinterval(_SHORT)
    _replaced[sys.getswitchinterval()] = usual
    try:
        yield
    finally:
        _restore()


def _restore() -> None:
    """Unless somebody has chosen anew."""
    if usual := _replaced.pop(sys.getswitchinterval(), None):  # before another thread can shorten it again
        sys.setswitchinterval(usual)


os.register_at_fork(after_in_child=_restore)
