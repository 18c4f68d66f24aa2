"""Names whose modules load on first use, and attributes computed then, so that a first call pays for what it calls."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any, Generic, TypeVar

T = TypeVar("T")


def on_first_use(
    package: str, homes: Mapping[str, str]
) -> tuple[list[str], Callable[[str], Any], Callable[[], list[str]]]:
    """The package's `__all__`, `__getattr__` and `__dir__`. `homes` has the names of each module inside it.

    The names under "" are those of submodules. Type checkers should not see the result, or they would accept any name.
    """
    home_of = {name: module for module, names in homes.items() for name in names.split()}
    public = sorted(home_of)

    def find(name: str) -> Any:
        if name not in home_of:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        module = importlib.import_module(f"{package}.{home_of[name] or name}")
        found = getattr(module, name) if home_of[name] else module
        if isinstance(found, FunctionType):
            found.__module__ = package  # pickles name it so, and its home may move
        return vars(sys.modules[package]).setdefault(name, found)

    return public, find, lambda: sorted(public)


class computed_once(Generic[T]):
    """As `cached_property`, which before Python 3.12 holds a lock that a fork could leave locked."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        return vars(instance).setdefault(self._compute.__name__, self._compute(instance))
