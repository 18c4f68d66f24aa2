"""Looks at Python objects for the walk: which attributes they have, and whose code they are."""

from __future__ import annotations

import builtins
import dataclasses
import importlib.util
import os
import re
import sys
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from types import MappingProxyType, ModuleType
from typing import Any

from tracegrad import tree
from tracegrad.runtime.watches import ATTRIBUTE

# pytest rewrites an `assert` into calls of its own, which lead to the whole of its session.
_LIBRARIES = ("tracegrad", "numpy", "scipy", "ml_dtypes", "pytest", "_pytest")
_STANDARD_LIBRARY = (os.path.dirname(os.__file__) + os.sep, "<frozen ")
_FROZEN_DICT = getattr(builtins, "frozendict", dict)  # since Python 3.15
CONTAINERS = (tuple, list, dict, _FROZEN_DICT, set, frozenset, deque, bytearray, MappingProxyType)


def dictionary(value: Any) -> dict[str, Any]:
    attributes = ATTRIBUTE(value, "__dict__")
    return attributes if isinstance(attributes, dict) else {}


def classes(value: Any) -> Sequence[type]:
    return (value if issubclass(type(value), type) else type(value)).__mro__


def user_classes(value: Any) -> list[type]:
    return [owner for owner in classes(value) if not is_library(owner)]


def attribute_names(value: Any) -> list[str]:
    names = [*dictionary(value), *(name for owner in user_classes(value) for name in list(vars(owner)))]
    return [name for name in dict.fromkeys(names) if isinstance(name, str)]


def has_fallback(value: Any) -> bool:
    return hasattr(type(value), "__getattr__") or "__getattr__" in dictionary(value)


def is_read_whole(value: Any) -> bool:
    """Whether code that the walk does not read may go through all its attributes: a tree's node or a collection."""
    kind = type(value)
    if issubclass(kind, (type, ModuleType, *CONTAINERS)):
        return False
    if dataclasses.is_dataclass(kind) or issubclass(kind, Mapping | Sequence):
        return True
    return any("__getattr__" in vars(owner) for owner in user_classes(value)) or bool(tree.flatten(value)[1].kind)


def imported(name: str, level: int, package: str | None) -> list[ModuleType]:
    """The modules that an import statement inside a function gives, as far as they are loaded."""
    with suppress(ImportError, TypeError):
        full_name = importlib.util.resolve_name("." * level + name, package)
        return [sys.modules[part] for part in (full_name, full_name.partition(".")[0]) if part in sys.modules]
    return []


def is_library(value: Any) -> bool:
    """Whether this is a module or class of tracegrad, NumPy, SciPy or Python, whose attributes are taken as fixed."""
    if issubclass(type(value), type):
        module = sys.modules.get(value.__module__)
        # A class that the user makes at run time may name the library that made it as its module.
        is_made_by_call = value.__module__ in ("abc", "types") and not hasattr(module, value.__name__)
        return is_library(module) and not is_made_by_call
    if not issubclass(type(value), ModuleType):
        return False
    name, file = value.__name__, vars(value).get("__file__")
    return is_library_file(file) if file else name in sys.builtin_module_names and name != "__main__"


@cache
def is_library_file(file: str) -> bool:
    folders = (os.path.dirname(sys.modules[name].__file__ or "") + os.sep for name in _LIBRARIES if name in sys.modules)
    return file.startswith(tuple(folders)) or (file.startswith(_STANDARD_LIBRARY) and "-packages" not in file)


@cache
def installed_package(file: str) -> str | None:
    """The package that a file belongs to, if it is one that pip or the system has installed."""
    match = re.search(r"(?:site|dist)-packages[/\\](\w+)", file)
    return match[1] if match else None
