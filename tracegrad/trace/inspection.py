"""Lets a debugging block stand between a graph and whatever runs it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeAlias

from tracegrad.ir import Graph
from tracegrad.trace.stack import innermost


class Subject(NamedTuple):
    """A stabilised graph, with words for as many of its inputs as have any."""

    graph: Graph
    inputs: Sequence[str] = ()


# inspector(subject, arrays, run) gives the outputs. `run(arrays)` is the usual way to them, with every effect.
Inspector: TypeAlias = Callable[[Subject, list[Any], Callable[[list[Any]], Sequence[Any]]], Sequence[Any]]

inspector: ContextVar[Inspector | None] = ContextVar("inspector", default=None)


@contextmanager
def inspected_by(new: Inspector | None) -> Iterator[None]:
    # Native entries step aside once `innermost` has been set, even to None. So they need no test of their own for this.
    tokens = inspector.set(new), innermost.set(innermost.get())
    try:
        yield
    finally:
        innermost.reset(tokens[1])
        inspector.reset(tokens[0])
