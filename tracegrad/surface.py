"""Marks the public members of a class that also has members for the rest of tracegrad to use."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def offers(names: str) -> Callable[[Any], list[str]]:
    """A `__dir__`, so that completion and the API reference have these names and no others."""
    return lambda self: names.split()
