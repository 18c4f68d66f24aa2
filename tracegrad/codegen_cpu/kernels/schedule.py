"""Cuts a kernel into tasks for threads and tiles for the cache. The cuts depend on shapes alone, so results do too."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tracegrad.codegen_cpu.kernels.cuts import CACHE_LINE, MOST_TASKS, Demand
from tracegrad.codegen_cpu.kernels.register_tiles import register_tile
from tracegrad.ir.dtypes import INT64
from tracegrad.loops import index as ix
from tracegrad.loops.index import Integer, Var
from tracegrad.loops.nest import Nest, Store
from tracegrad.loops.scalars import Buffer, Scalars
from tracegrad.loops.steps import Kernel
from tracegrad.ops.reduction import identity

_STACK_BYTES = 192 << 10
_BEYOND_CACHE = 1 << 20
_CROWDS_LAST_CACHE = 16 << 20
_STREAM_LEAD = 2 << 10  # bytes
_SHORT_PARTIAL = 64  # elements, for which the arena has room for the most tasks


@dataclass
class Schedule:
    """Each task runs `setup`, and then the kernel's nests on its rows, `tile` of them at a time.

    The kernel's private buffers hold one tile. Combining stores fold into what is in memory, except the `overwriting`.
    """

    kernel: Kernel
    demand: Demand
    task: Var
    grain: Integer  # tasks start at multiples of this many rows
    tile: Integer | None
    cuts: list[Buffer]  # where the program must store `demand.cuts`, unless they are fixed
    setup: list[Nest] = field(default_factory=list)
    overwriting: set[Store] = field(default_factory=set)
    inside: dict[Nest, int] = field(default_factory=dict)  # the nests that are register tiles: see `RegisterTile`
    prefetched: dict[Nest, list[tuple[Buffer, Integer]]] = field(default_factory=dict)

    @property
    def tasks(self) -> Integer:
        return self.task.extent

    @property
    def most_tasks(self) -> int:
        return self.tasks if isinstance(self.tasks, int) else MOST_TASKS

    @property
    def largest_tile(self) -> int:
        return self.demand.largest_tile if isinstance(self.tile, ix.Index) else self.tile or 1

    def row_size(self, buffer: Buffer) -> Integer:
        return buffer.size // self.kernel.rows


def schedule(kernel: Kernel) -> list[Schedule]:
    """The kernel, and after it one that combines the tasks' partial results, if there are any."""
    plan = _cut(kernel)
    combining: list[Nest] = []
    for nest in kernel.nests:
        if tile := register_tile(nest, kernel.rows):
            plan.kernel.nests.append(tile.nest)
            plan.overwriting.update(tile.nest.stores)
            plan.inside[tile.nest] = tile.inside
            continue
        partials: dict[Store, Store] = {}
        for stores in nest.combining_stores():
            if _cross_rows(kernel, nest, stores):
                regular = all(ix.is_affine(store.offset) for store in stores)
                pairs = [_through_partials(plan, nest, store, regular) for store in stores]
                partials.update(zip(stores, (redirected for redirected, _ in pairs), strict=True))
                combining.append(Nest(pairs[0][1].variables, [s for _, part in pairs for s in part.statements]))
            elif not stores[0].fresh:
                continue
            elif _complete_each_element(nest, stores):
                plan.overwriting.update(stores)
            else:
                plan.kernel.nests.append(_fill(stores[0], 0, stores[0].buffer.size))
        plan.kernel.nests.append(nest.redirected(partials))
    if plan.tile:
        _spread_prefetches(plan)
    else:
        _prefetch_streams(plan)
    return [plan, *(schedule(Kernel(combining)) if combining else ())]


def _cross_rows(kernel: Kernel, nest: Nest, stores: list[Store]) -> bool:
    return not all(ix.divides(kernel.rows, nest.locality(store.buffer, store.offset)) for store in stores)


def _kept(nest: Nest, store: Store) -> tuple[Var, ...]:
    return tuple(var for var in nest.variables if var in ix.variables(store.offset))


def _complete_each_element(nest: Nest, stores: list[Store]) -> bool:
    """Whether every element is reached, and by the innermost loops alone, so that it is whole when they end."""
    kept = _kept(nest, stores[0])
    reached = len(stores) * ix.product(var.extent for var in kept)
    regular = all(ix.is_affine(store.offset) for store in stores)
    return regular and reached == stores[0].buffer.size and kept == nest.variables[: len(kept)] != nest.variables


def _fill(store: Store, start: Integer, count: Integer) -> Nest:
    assert store.combine
    var, dtype = Var(0, count), store.buffer.dtype
    return Nest(
        [var], [Store(store.buffer, start + ix.of(var), Scalars().literal(dtype, identity(store.combine, dtype)))]
    )


def _through_partials(plan: Schedule, nest: Nest, store: Store, regular: bool) -> tuple[Store, Nest]:
    """The store into a contiguous result of each task's own, and the nest that folds those into the real one."""
    if regular:
        kept, offset = _kept(nest, store), store.offset
        own = local = ix.ravel([ix.of(var) for var in kept], [var.extent for var in kept])
    else:
        kept, own = (Var(0, store.buffer.size),), store.offset
        offset = local = ix.of(kept[0])
    size = span = ix.product(var.extent for var in kept)
    if kept:
        line = CACHE_LINE // store.buffer.dtype.itemsize
        span = size + (-size % line if isinstance(size, int) else line)  # so that threads share no line
    count = plan.most_tasks if ix.estimate(span) <= _SHORT_PARTIAL else plan.tasks
    partials, start = Buffer(store.buffer.dtype, (count, span)), ix.of(plan.task) * span
    redirected = store._replace(buffer=partials, offset=start + own, fresh=True)
    if kept:
        plan.setup.append(_fill(redirected, start, size))
    else:
        plan.overwriting.add(redirected)
    value = Scalars().load(partials, start + local)
    return redirected, Nest([plan.task, *kept], [store._replace(offset=offset, value=value)])


def _spread_prefetches(plan: Schedule) -> None:
    """A tile's first touch of memory stalls, and then the bus idles. So later nests fetch the next tile's rows."""
    kernel = plan.kernel
    first_touch: dict[Buffer, Nest] = {}
    for nest in kernel.nests:
        for buffer, index in nest.accesses():
            large = buffer not in kernel.private and ix.estimate(buffer.bytes) > _BEYOND_CACHE
            if large and buffer.size == nest.elements and ix.divides(kernel.rows, nest.locality(buffer, index)):
                first_touch.setdefault(buffer, nest)
    for buffer, first in first_touch.items():
        others = [nest for nest in kernel.nests if nest.elements == buffer.size and nest is not first]
        if (others := [nest for nest in others if nest not in plan.inside]) and plan.tile:
            nest = max(others, key=lambda nest: nest.weight / (1 + len(plan.prefetched.get(nest, ()))))
            plan.prefetched.setdefault(nest, []).append((buffer, nest.own_offset() + plan.tile * plan.row_size(buffer)))


def _prefetch_streams(plan: Schedule) -> None:
    """The processor's own prefetcher keeps up with its caches, but not with arrays that are partly in main memory."""
    for nest in plan.kernel.nests:
        if ix.estimate(nest.work) < _CROWDS_LAST_CACHE or nest.carried():  # work is at least the bytes moved
            continue
        own = nest.own_offset()
        streams = dict.fromkeys(x for x, index in nest.accesses() if index == own and x not in plan.kernel.registers)
        if sum(ix.estimate(x.bytes) for x in streams) >= _CROWDS_LAST_CACHE:
            plan.prefetched[nest] = [(x, own + _STREAM_LEAD // x.dtype.itemsize) for x in streams]


def _cut(kernel: Kernel) -> Schedule:
    """A schedule with no nests yet. Its private buffers are those whose tile can be a task's own scratch."""
    row_bytes: dict[Buffer, Integer] = {}
    folds: list[tuple[Integer, Integer]] = []
    for nest in kernel.nests:
        for buffer, index in nest.accesses():
            if buffer not in kernel.registers and ix.divides(kernel.rows, nest.locality(buffer, index)):
                row_bytes[buffer] = buffer.bytes // kernel.rows
        crossing = (stores for stores in nest.combining_stores() if _cross_rows(kernel, nest, stores))
        folds += [(nest.elements * len(stores), stores[0].buffer.size) for stores in crossing]
    demand = Demand(kernel.rows, sum(row_bytes.values()), sum(nest.work for nest in kernel.nests), folds)
    cuts = [] if demand.is_fixed else [Buffer(INT64, ()) for _ in range(3)]
    numbers: Sequence[Any] = [ix.of(ix.Size(buffer)) for buffer in cuts] or demand.cuts(ix.estimate)
    tasks, grain, tile = numbers
    is_tiled = len(kernel.nests) > 1 or any(store.combine for nest in kernel.nests for store in nest.stores)
    empty = Kernel([], kernel.rows, set(kernel.registers), kernel.registers)
    plan, room = Schedule(empty, demand, Var(-1, tasks), grain, tile if is_tiled else None, cuts), _STACK_BYTES
    for buffer, size in row_bytes.items():
        on_stack = size * plan.largest_tile if isinstance(size, int) else 0
        if buffer in kernel.private and on_stack <= room:
            empty.private.add(buffer)
            room -= on_stack + CACHE_LINE
    return plan
