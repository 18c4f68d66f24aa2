"""The named stages of a compilation, for whatever wants to time them or show them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from typing import TypeAlias

# Gives a context that surrounds the stage of that name. Stages nest.
Observer: TypeAlias = Callable[[str], AbstractContextManager[object]]

_observers: ContextVar[tuple[Observer, ...]] = ContextVar("observers", default=())


@contextmanager
def observed_by(observer: Observer) -> Iterator[None]:
    token = _observers.set((*_observers.get(), observer))
    try:
        yield
    finally:
        _observers.reset(token)


@contextmanager
def stage(name: str) -> Iterator[None]:
    with ExitStack() as stack:
        for observer in _observers.get():
            stack.enter_context(observer(name))
        yield
