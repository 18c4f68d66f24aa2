"""Users' own operations and rewrite rules. Each name loads on first use."""

import importlib
from typing import Any

# By module of this package.
_NAMES: dict[str, tuple[str, ...]] = {
    "rewrites": ("rewrite",),
}
_HOME = {name: module for module, names in _NAMES.items() for name in names}

__all__ = [*_HOME]


def __getattr__(name: str) -> Any:
    if name not in _HOME:
        raise AttributeError(f"module 'tracegrad.extend' has no attribute {name!r}")
    return globals().setdefault(name, getattr(importlib.import_module(f"tracegrad.extend.{_HOME[name]}"), name))


def __dir__() -> list[str]:
    return sorted(__all__)
