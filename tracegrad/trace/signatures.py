"""Looks at a user's callback when it is given, so that a wrong convention is refused at that line."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any


def signature_of(function: Any) -> inspect.Signature | None:
    try:
        return inspect.signature(function)
    except (TypeError, ValueError):
        return None


def unless_it_takes(function: Callable[..., Any], count: int) -> inspect.Signature | None:
    """Its signature, if that shows that it cannot take so many arguments by position."""
    if parameters := signature_of(function):
        by_position = [each for each in parameters.parameters.values() if each.kind is not each.KEYWORD_ONLY]
        try:
            parameters.replace(parameters=by_position).bind(*[None] * count)
        except TypeError:
            return parameters
    return None
