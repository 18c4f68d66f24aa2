"""A whole graph as one native function: what it is made of, and what its caller must know."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

import numpy as np

from tracegrad.codegen_cpu.machine import ObjectCode
from tracegrad.ir import Node, Origin, Type
from tracegrad.ir.graph import Params
from tracegrad.loops.llvm import Module

ENTRY_SYMBOL = "program"
FORECAST_SYMBOL = "forecast"

Code = TypeVar("Code", Module, ObjectCode)


class Checking(Protocol):
    """What is needed of an `ops.check` node to raise its error."""

    @property
    def params(self) -> Params: ...
    @property
    def origin(self) -> Origin: ...


@dataclass(frozen=True)
class Program(Generic[Code]):
    """`module` exports `ENTRY_SYMBOL`, with the convention in `abi`. Every output is fresh memory, written whole.

    A run-time size in an input's type is an input before it. The arguments of host function `i` are, for each
    operand of `host_calls[i]`, its address and then its dimensions; and then the address of each result.
    """

    module: Code
    inputs: list[Type]
    constants: list[np.ndarray]
    outputs: list[Type]
    arena_bytes: int
    nanoseconds: int  # an estimate, for one thread
    checks: Sequence[Checking]  # by the number that a failure records
    host_calls: list[Node]
    # (input, output) pairs whose slots may hold the same array. If they do, a failed call leaves it unchanged.
    overwritable: list[tuple[int, int]] = field(default_factory=list)
    # If `module` exports `FORECAST_SYMBOL`: the outputs whose dimensions that gives, for the caller to allocate.
    foreseen: list[int] | None = None
    nanoseconds_to_miss: int = 0  # until the last guard has run
