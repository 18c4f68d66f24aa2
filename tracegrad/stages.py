"""The named stages of a compilation, for whatever wants to time them or show them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from typing import ParamSpec, TypeAlias, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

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


class stage(ExitStack):
    """A `with` block or a decorator. That of `contextlib` would add a frame, which errors would take for the user's."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name

    def __enter__(self) -> stage:
        for observer in _observers.get():
            self.enter_context(observer(self._name))
        return self

    def __call__(self, function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def staged(*args: P.args, **kwargs: P.kwargs) -> T:
            with stage(self._name):
                return function(*args, **kwargs)

        return staged
