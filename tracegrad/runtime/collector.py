"""Keeps Python's garbage collector from walking the whole heap again and again while a graph is being built."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_ALLOCATIONS_BETWEEN_COLLECTIONS = 50_000


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """Nearly all that a compilation allocates lives until its end. The collector stays on, for the user's code."""
    usual, *older = gc.get_threshold()
    if not 0 < usual < _ALLOCATIONS_BETWEEN_COLLECTIONS:
        yield
        return
    try:
        gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS, *older)
        yield
    finally:
        if gc.get_threshold()[0] == _ALLOCATIONS_BETWEEN_COLLECTIONS:  # else somebody has chosen anew
            try:
                if gc.isenabled() and gc.get_count()[0] > usual:
                    gc.collect(1)  # once, and not again as each generation ages
            finally:
                gc.set_threshold(usual, *gc.get_threshold()[1:])
