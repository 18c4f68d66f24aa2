"""Finds what each of NumPy's names stands for in `tracegrad.numpy`."""

from __future__ import annotations

import importlib
import inspect
import sys
from collections.abc import Callable
from functools import cache, partial
from types import ModuleType
from typing import Any

import numpy as np

from tracegrad.numpy.array_api import EXTENDED, STANDARD_NAMES
from tracegrad.numpy.calls import call
from tracegrad.numpy.classes import CLASSES
from tracegrad.numpy.grids import GRIDS  # it loads the constructors too
from tracegrad.numpy.vectorizing import vectorize

_SUBMODULES = ("fft", "linalg", "random")
_UFUNC_METHODS = ("accumulate", "at", "outer", "reduce", "reduceat")
_OWN = {**STANDARD_NAMES, **CLASSES, **GRIDS, "vectorize": vectorize}


class Function:
    # Passes for one of NumPy's functions or ufuncs: it has the same attributes, and is equal to it.

    # As a slot, `__call__` adds no Python frame of its own.
    __slots__ = ("__call__", "__weakref__", "_function", "_home")

    def __init__(self, function: Callable[..., Any], home: tuple[str, str]) -> None:
        self._function, self._home = function, home
        self.__call__ = EXTENDED.get(function) or partial(call, function)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._function, name)
        return partial(call, found) if name in _UFUNC_METHODS else found

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return np.ufunc if isinstance(self._function, np.ufunc) else Function

    @property
    def __doc__(self) -> str | None:  # type: ignore[override]
        return self._function.__doc__

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._function)

    def __dir__(self) -> list[str]:
        return dir(self._function)

    def __repr__(self) -> str:
        return repr(self._function)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._function

    def __hash__(self) -> int:
        return hash(self._function)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _imported, self._home


def _imported(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


@cache
def _original(module: str) -> ModuleType:
    return importlib.import_module(module.removeprefix("tracegrad."))


# By identity, so that NumPy's aliases, such as `abs` and `absolute`, stay one object.
_functions: dict[int, Function] = {}


def _counterpart(module: str, name: str) -> Any:
    original = _original(module)
    if original is np and name in _SUBMODULES:
        return importlib.import_module(f"{module}.{name}")
    if original is np and name in _OWN:
        return _OWN[name]
    if name == "__all__":
        return list(original.__all__)
    if name.startswith("__") and name != "__version__":
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    found = getattr(original, name)
    if not callable(found) or isinstance(found, type) or name == "test":
        return found
    return _functions.setdefault(id(found), Function(found, (module, name)))


def look_up(module: str, name: str) -> Any:
    """The attribute of one of our modules, which keeps it from then on."""
    return vars(sys.modules[module]).setdefault(name, _counterpart(module, name))


def module_hooks(module: str) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """The `__getattr__` and `__dir__` of a module that mirrors NumPy's of the same name."""
    return partial(look_up, module), lambda: sorted(_original(module).__all__)
