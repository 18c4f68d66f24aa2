"""Lets a package offer names whose modules load on first use, so that a first call pays for what it calls."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Mapping
from typing import Any


def on_first_use(
    package: str, homes: Mapping[str, str]
) -> tuple[list[str], Callable[[str], Any], Callable[[], list[str]]]:
    """The package's `__all__`, `__getattr__` and `__dir__`. `homes` has the names of each module inside it.

    The names under "" are those of submodules. The package may add others to `__all__`.
    """
    home_of = {name: module for module, names in homes.items() for name in names.split()}
    public = sorted(home_of)

    def find(name: str) -> Any:
        if name not in home_of:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        module = importlib.import_module(f"{package}.{home_of[name] or name}")
        return vars(sys.modules[package]).setdefault(name, getattr(module, name) if home_of[name] else module)

    return public, find, lambda: sorted(public)
