"""Chooses how a nest's innermost loop becomes vectors: how wide, and which accesses need a way of their own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tracegrad.codegen_cpu.machine import Machine
from tracegrad.ir.dtypes import is_float
from tracegrad.loops import index as ix
from tracegrad.loops.index import Integer, Var
from tracegrad.loops.nest import Loop, Nest, Store
from tracegrad.loops.scalars import Buffer, Load, Scalar, edge

WORTH_UNROLLING = 1 << 15  # elements; with fewer, a nest's code is kept short rather than fast
_WIDEST = 32


class Level(NamedTuple):
    """One emitted loop. It counts through `loops` as if they were one, and runs at most about `longest` times."""

    loops: Sequence[Loop]
    longest: int
    grain: int = 1  # if its extent is fixed: what the ends of spans are multiples of, other than the extent itself

    @property
    def variables(self) -> list[Var]:
        return [var for loop in self.loops for var in loop.variables]


def whole_levels(loops: Sequence[Loop]) -> list[Level]:
    return [Level([loop], ix.estimate(loop.extent)) for loop in loops]


def vector_widths(nest: Nest, inner: Level, machine: Machine, elements: int) -> tuple[int, int]:
    """The lanes of a step, and of one register."""
    variables = inner.variables
    if any(load.guard and not load.guard.variables.isdisjoint(variables) for load in nest.carried()):
        return 1, 1
    scattered = sum(bool(x.combine) and ix.stride(x.offset, variables[-1]) is None for x in nest.stores)
    if scattered and nest.weight <= 8 * (scattered + 1):
        return 1, 1  # their lanes would go one at a time anyway, by way of memory
    dtypes = {s.dtype for s in nest.scalars if not s.variables.isdisjoint(variables)}
    dtypes |= {store.buffer.dtype for store in nest.stores}
    sizes = [max(4, dtype.itemsize) for dtype in dtypes if is_float(dtype)] or [dtype.itemsize for dtype in dtypes]
    width = register = machine.vector_bytes // max(sizes)
    # Several vectors a step hide the latency of short bodies, of polynomials and of accumulators.
    regular = all(ix.stride(index, variables[-1]) in (0, 1) for index in nest.indices())
    if regular and elements >= WORTH_UNROLLING and inner.longest >= 8 * width:
        is_long = inner.longest >= WORTH_UNROLLING  # so that the larger code and tail cost next to nothing
        width *= 4 if nest.weight <= (48 if is_long else 8) else 2 if nest.weight <= 80 else 1
    return min(width, _WIDEST, 1 << (inner.longest - 1).bit_length()), register


def tile_width(nest: Nest, inner: Level, machine: Machine, register: int) -> int:
    """As many vectors of each total as there are registers for, if the loop has little left over."""
    room = machine.vector_registers * 3 // 4 // len({store.offset for store in nest.stores})
    widths = (register * count for count in (4, 2) if count <= room and register * count <= _WIDEST)
    fitting = (width for width in widths if inner.longest % width == 0 or inner.longest >= 2 * width)
    return min(next(fitting, register), 1 << (inner.longest - 1).bit_length())


def short_rows(nest: Nest, levels: Sequence[Level], register: int) -> list[Store]:
    """The stores that add into the same few places in each run of the vector loop, as the sums of columns do."""
    if len(levels) < 2 or nest.carried():
        return []
    around, (loop,) = levels[-2].variables, levels[-1].loops
    room = min(_WIDEST, register * (4 if nest.weight <= 48 else 2))
    stores = [x for x in nest.stores if x.combine and ix.variables(x.offset).isdisjoint(around)]
    return [x for x in stores if loop.stride(x.offset) == 1] if ix.estimate(loop.extent) <= room else []


def interleaved(nest: Nest, var: Var, register: int) -> dict[Buffer, list[Store]]:
    """The stores of a short last axis that was written out, where together they fill a run of memory."""
    found: dict[Buffer, list[Store]] = {}
    for store in nest.stores:
        found.setdefault(store.buffer, []).append(store)
    read = {load.buffer for load in nest.loads}
    return {
        buffer: stores
        for buffer, stores in found.items()
        if buffer not in read and 1 < len(stores) <= register and ix.stride(stores[0].offset, var) == len(stores)
        if all(not store.combine and store.offset == stores[0].offset + i for i, store in enumerate(stores))
    }


def run_time_edges(nest: Nest) -> dict[Scalar, Integer]:
    """The conditions `0 <= index` of a nest of run-time size, if they can all hold at once, as those of pads can."""
    if isinstance(nest.elements, int):
        return {}
    edges = {scalar: index for scalar in nest.scalars if (index := edge(scalar)) and ix.is_affine(index)}
    strides = {ix.coefficient(index, nest.variables[-1]) for index in edges.values()}
    exclude_each_other = any(-1 - index in edges.values() for index in edges.values())
    return edges if {0} != strides <= {-1, 0, 1} and not exclude_each_other else {}


def just_stored(nest: Nest, inner: Level) -> dict[Load, Store]:
    """The loads of what the step before stored, as in a running sum. They need not wait for memory."""
    var, stores = inner.variables[-1], nest.stores
    if len(inner.variables) > 1 or len(stores) > len({store.buffer for store in stores}):
        return {}
    return {
        load: store
        for load in nest.carried()
        for store in stores
        if load.guard and edge(load.guard) == ix.of(var) - 1 and load.buffer is store.buffer and not store.combine
        if ix.is_affine(store.offset) and load.index == store.offset - ix.coefficient(store.offset, var)
    }
