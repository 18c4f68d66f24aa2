"""Cuts a kernel into tasks for threads and tiles for the cache. The cuts depend on shapes alone, so results do too."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from tracegrad.loops import index as ix
from tracegrad.loops.costs import WORK_PER_NANOSECOND
from tracegrad.loops.index import Integer, Var
from tracegrad.loops.nest import Nest, Store
from tracegrad.loops.scalars import Buffer, Scalars
from tracegrad.loops.steps import Kernel
from tracegrad.ops.reduction import identity

_MOST_TASKS = 128
_WORK_PER_TASK = 2500 * WORK_PER_NANOSECOND
_TILE_BYTES = 32 << 10  # what one tile touches should stay in the first-level cache
_STACK_BYTES = 192 << 10
_BEYOND_CACHE = 1 << 20
CACHE_LINE = 64


@dataclass
class Schedule:
    """Each task runs `setup`, and then the kernel's nests on its rows, `tile` of them at a time.

    The kernel's private buffers hold one tile. Combining stores fold into what is in memory, except the `overwriting`.
    """

    kernel: Kernel
    task: Var
    grain: int = 1  # tasks start at multiples of this many rows
    tile: int | None = None
    setup: list[Nest] = field(default_factory=list)
    overwriting: set[Store] = field(default_factory=set)
    prefetched: dict[Nest, list[tuple[Buffer, Integer]]] = field(default_factory=dict)

    @property
    def tasks(self) -> int:
        return ix.estimate(self.task.extent)

    def row_size(self, buffer: Buffer) -> Integer:
        return buffer.size // self.kernel.rows


def schedule(kernel: Kernel) -> list[Schedule]:
    """The kernel, and after it one that combines the tasks' partial results, if there are any."""
    tile, grain, scratch = _tiling(kernel)
    tasks = _task_count(kernel, grain)
    plan = Schedule(Kernel([], kernel.rows, kernel.registers | scratch, kernel.registers), Var(-1, tasks), grain, tile)
    combining: list[Nest] = []
    for nest in kernel.nests:
        partials: dict[Store, Store] = {}
        for stores in _combining_stores(nest):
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
    _spread_prefetches(plan)
    return [plan, *(schedule(Kernel(combining)) if combining else ())]


def _combining_stores(nest: Nest) -> Iterable[list[Store]]:
    """By buffer. One has several when a short axis was written out."""
    groups: dict[Buffer, list[Store]] = {}
    for store in nest.stores:
        if store.combine:
            groups.setdefault(store.buffer, []).append(store)
    return groups.values()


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
    if kept and isinstance(size, int):
        span = size + -size % (CACHE_LINE // store.buffer.dtype.itemsize)  # so that threads share no line
    partials, start = Buffer(store.buffer.dtype, (plan.tasks, span)), ix.of(plan.task) * span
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
    for nest in kernel.nests if plan.tile else ():
        for buffer, index in nest.accesses():
            large = buffer not in kernel.private and ix.estimate(buffer.bytes) > _BEYOND_CACHE
            if large and buffer.size == nest.elements and ix.divides(kernel.rows, nest.locality(buffer, index)):
                first_touch.setdefault(buffer, nest)
    for buffer, first in first_touch.items():
        others = [nest for nest in kernel.nests if nest.elements == buffer.size and nest is not first]
        if others and plan.tile:
            nest = max(others, key=lambda nest: nest.weight / (1 + len(plan.prefetched.get(nest, ()))))
            plan.prefetched.setdefault(nest, []).append((buffer, nest.own_offset() + plan.tile * plan.row_size(buffer)))


def _power_of_two_below(n: int) -> int:
    return 1 << max(n, 1).bit_length() - 1


def _tiling(kernel: Kernel) -> tuple[int | None, int, set[Buffer]]:
    """The rows in a tile, the grain of tasks, and the private buffers whose tile fits on the stack."""
    row_bytes: dict[Buffer, Integer] = {}
    for nest in kernel.nests:
        for buffer, index in nest.accesses():
            if buffer not in kernel.registers and ix.divides(kernel.rows, nest.locality(buffer, index)):
                row_bytes[buffer] = buffer.bytes // kernel.rows
    total = max(1, sum(map(ix.estimate, row_bytes.values())))
    rows = ix.estimate(kernel.rows)
    # Small enough for the cache, and for there to be tiles to share out.
    tile = _power_of_two_below(min(_TILE_BYTES // total, max(rows // 16, min(rows // 2, 16))))
    scratch, room = set(), _STACK_BYTES
    for buffer, size in row_bytes.items():
        if buffer in kernel.private and isinstance(size, int) and size * tile <= room:
            scratch.add(buffer)
            room -= size * tile + CACHE_LINE
    fills = any(store.combine for nest in kernel.nests for store in nest.stores)
    return (tile if len(kernel.nests) > 1 or fills else None), min(tile, CACHE_LINE), scratch


def _task_count(kernel: Kernel, grain: int) -> int:
    grains = -(-ix.estimate(kernel.rows) // grain)
    tasks = min(_MOST_TASKS, grains, sum(ix.estimate(nest.work) for nest in kernel.nests) // _WORK_PER_TASK)
    for nest in kernel.nests:
        for stores in _combining_stores(nest):
            if _cross_rows(kernel, nest, stores):
                # Partial results are filled and then combined by one thread, so they must stay a small share.
                values = ix.estimate(nest.elements * len(stores)) // max(1, ix.estimate(stores[0].buffer.size))
                tasks = min(tasks, max(values // 48, min(values // 8, 4)))
    return max(1, tasks - tasks % 2)
