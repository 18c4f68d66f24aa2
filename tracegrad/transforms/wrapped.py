"""Looks through partials, methods and decorators, for the function behind a gradient or a gradient behind them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from tracegrad.pickling import TiedToGlobals, Wrapper, travels_by_value
from tracegrad.trace import is_value, split
from tracegrad.transforms.differentiate import _positions
from tracegrad.transforms.jit.watch import Walk


def differentiated_positions(f: Any, count: int) -> list[int] | None:
    """Which of `count` positional arguments `f` takes a gradient by; None unless it is, or wraps, a `grad`."""
    bound = 0
    while f is not None:
        if isinstance(f, Wrapper) and (argnums := vars(f).get("_argnums")) is not None:
            numbers = argnums if isinstance(argnums, Sequence) else [argnums]
            return [position - bound for position in _positions(numbers, count + bound) if position >= bound]
        bound += 1 if isinstance(f, MethodType) else len(f.args) if type(f) is partial else 0
        f = _wrapped_by(f)
    return None


def require_copied_together(f: Any, wrt: Any) -> None:
    """A function that is not copied goes on reading the originals, and its gradient by the copies would be zero."""
    while not isinstance(f, FunctionType) and (inner := _wrapped_by(f)):
        f = inner
    if isinstance(f, FunctionType) and not travels_by_value(f):
        found = set(map(id, Walk([f]).found))
        if any(id(variable) in found for variable in split(wrt, is_value)[0]):
            raise TiedToGlobals(
                f"the gradient of {f.__name__} cannot be pickled, since the function would not read the copies of the "
                "variables in wrt; decorate the function with it, make it a method of their owner, or use tg.export"
            )


def _wrapped_by(f: Any) -> Any:
    return getattr(f, "__func__", None) or getattr(f, "__wrapped__", None) or getattr(f, "func", None)
