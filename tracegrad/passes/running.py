"""Runs a pass under its name, unless the options of this compilation leave it out."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeAlias, TypeVar

from tracegrad.ir import Graph, Op, Origin
from tracegrad.stages import stage

T = TypeVar("T")
Transform: TypeAlias = Callable[[Graph], Graph]


class CompileOptions(NamedTuple):
    """All that steers a compilation besides the graph and the target. Names are sorted, for a stable repr."""

    fastmath: bool = False
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    poison: bool = False  # fills memory with NaN before it is written, for `mode="debug"`


DEFAULTS = CompileOptions()

options_in_force: ContextVar[CompileOptions] = ContextVar("options_in_force", default=DEFAULTS)
# Asked whether a rewrite rule may be tried on an operation.
rule_gate: ContextVar[Callable[[Any, Op, Origin], bool] | None] = ContextVar("rule_gate", default=None)
# Runs each pass in place of `run_pass`, given its name, its function and the graph.
supervisor: ContextVar[Callable[[str, Transform, Graph], Graph] | None] = ContextVar("supervisor", default=None)


@contextmanager
def holding(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def rule_name(rule: Any) -> str:
    return getattr(rule, "func", rule).__name__


@contextmanager
def compiling_with(options: CompileOptions) -> Iterator[None]:
    gate = (lambda rule, *_: rule_name(rule) not in options.exclude) if options.exclude else None
    with holding(options_in_force, options), holding(rule_gate, gate):
        yield


def is_excluded(name: str) -> bool:
    return name in options_in_force.get().exclude


def run_pass(name: str, transform: Transform, graph: Graph) -> Graph:
    if is_excluded(name):
        return graph
    with stage(name):
        supervise = supervisor.get()
        return supervise(name, transform, graph) if supervise else transform(graph)
