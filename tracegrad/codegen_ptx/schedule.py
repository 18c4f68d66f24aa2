"""Shares a kernel's nests out among threads. The shares depend on shapes alone, so results do too.

A group of threads takes a row. It runs each nest on that row in turn, with a barrier between them, and what passes
between the nests stays in shared memory. Nests that cannot do well so become kernels of their own, for which a row is
whatever suits that nest, and a long row is shared among many groups.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce

from tracegrad.codegen_ptx.frame import Axis, count, cut_into
from tracegrad.codegen_ptx.lanes import is_aligned
from tracegrad.codegen_ptx.reductions import Fold, folds, through_partials
from tracegrad.codegen_ptx.threads import WARP
from tracegrad.loops import index as ix
from tracegrad.loops.index import Integer, Var
from tracegrad.loops.nest import Check, Loop, Nest, Store, finest_cut
from tracegrad.loops.scalars import Buffer
from tracegrad.loops.steps import Kernel

BLOCK = 256  # with more threads than this, a kernel could have too many registers to launch
MOST_UNROLLED = 8
_FULL_GPU = 1 << 18  # threads, on the largest
_SHARED_BYTES = 40 << 10
_ONE_BLOCK = 1 << 13  # elements
_ONE_THREAD = 32
_TRIPS = 4  # that a thread makes along a row, if there are threads enough
_FEWEST_TERMS, _MOST_TERMS = 16, 256  # that a thread adds up, where a sum can be cut
_MOST_PARTS, _MOST_PARTS_ALONE = 1024, 64
PART = -1  # the depth of the variable that counts partial results


@dataclass(eq=False)
class Sweep:
    """One nest, in one row. The threads share out the `spread` axes, and each runs through the `serial` ones.

    A combining store is listed by where its total is kept; one that is not listed folds straight into memory.
    """

    nest: Nest
    spread: list[Axis]
    serial: list[Axis] = field(default_factory=list)
    width: int = 1  # elements at once, along the last spread axis
    by_thread: list[Store] = field(default_factory=list)  # through the serial axes
    by_group: list[Store] = field(default_factory=list)  # through the whole row
    by_block: list[Store] = field(default_factory=list)  # through all the block's rows; one total
    by_column: list[Store] = field(default_factory=list)  # through all the group's rows; a total for each element
    atomic: list[Store] = field(default_factory=list)
    continued: set[Store] = field(default_factory=set)  # totals that join what is in memory

    @property
    def is_solo(self) -> bool:
        return count(self.spread) == 1


@dataclass(eq=False)
class Schedule:
    """Each of the `rows` is taken by `parts` groups; with None, the one row is taken by the whole grid.

    With `chunked`, the rows stand for no loop: row r takes iterations r, r + rows... of the serial axes.
    """

    sweeps: list[Sweep]
    registers: set[Buffer]
    rows: Integer = 1
    group: int = BLOCK
    parts: int | None = 1
    chunked: bool = False
    blocks: int | None = None  # where their number sizes the partial results
    shared: list[Buffer] = field(default_factory=list)

    @property
    def threads(self) -> int:
        wanted = self.rows * (self.parts or BLOCK) * self.group
        return min(BLOCK, max(WARP, _power_of_two(wanted))) if isinstance(wanted, int) else BLOCK


def _power_of_two(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def _ceil(a: int, b: int) -> int:
    return -(-a // b)


def schedule(kernel: Kernel) -> Iterator[Schedule]:
    """The launches that do a kernel's work, in order."""
    is_several = len(kernel.nests) > 1 or len({fold.kept for nest in kernel.nests for fold in folds(nest)}) > 1
    if is_several and (fused := _fused(kernel)):
        yield from fused
        return
    for nest in kernel.nests:
        for part, registers in _by_kind_of_fold(nest, kernel.registers):
            yield from alone(part, registers)


def _width(nest: Nest, spread: Sequence[Axis], registers: set[Buffer], may_have_tail: bool) -> int:
    """Enough elements for 16 bytes, if most of the traffic is then aligned."""
    if not spread or not spread[-1].loops or nest.carried():
        return 1
    axis, loop = spread[-1], spread[-1].loops[-1]
    moving = [(b, index) for b, index in nest.accesses() if b not in registers and loop.stride(index) != 0]
    width = min(16 // max((buffer.dtype.itemsize for buffer, _ in moving), default=4), 8)
    has_one_start = len(spread) == 1 and len(axis.loops) == 1 and not axis.cut
    while width > 1 and not (may_have_tail and has_one_start):
        if ix.divides(width, axis.extent) and ix.divides(width, loop.extent):
            break
        width //= 2
    aligned = sum(is_aligned(index, loop, width) for _, index in moving)
    return width if 2 * aligned > len(moving) and ix.estimate(count(spread)) >= 2 * width else 1


def _group_for(sweep: Sweep) -> int:
    if not isinstance(elements := count(sweep.spread), int):
        return BLOCK
    vectors = _ceil(elements, sweep.width)
    return _power_of_two(vectors) if vectors <= WARP else min(max(_power_of_two(_ceil(vectors, _TRIPS)), WARP), BLOCK)


# One nest


def _by_kind_of_fold(nest: Nest, registers: set[Buffer]) -> Iterator[tuple[Nest, set[Buffer]]]:
    """A nest that folds along different axes runs once for each. Only the last run stores the rest."""
    kinds: dict[tuple[Loop, ...], list[Store]] = {}
    for fold in folds(nest):
        if not fold.collides:
            kinds.setdefault(fold.kept, []).extend(fold.stores)
    early = list(kinds.values())[:-1]
    plain = {store.buffer for store in nest.stores if not store.combine}
    for stores in early:
        statements = (s for s in nest.statements if isinstance(s, Check) or not s.combine or s in stores)
        yield Nest(nest.variables, statements, nest.breaks), plain
    done = [store for stores in early for store in stores]
    yield Nest(nest.variables, (s for s in nest.statements if s not in done), nest.breaks) if done else nest, registers


def alone(nest: Nest, registers: set[Buffer], may_cut: bool = True) -> Iterator[Schedule]:
    """For a nest whose folds that do not collide all keep the same loops."""
    found, loops = folds(nest), nest.loops()
    for fold in found:
        if fold.needs_filling:
            yield from alone(fold.filling(), set())
    owned = [fold for fold in found if not fold.collides]
    if _must_run_in_order(nest, found):
        sweep = Sweep(nest, [], [*map(Axis.of, loops)])
        yield from (plan for fold in owned if fold.is_whole for plan in alone(fold.filling(), set()))
        yield Schedule([sweep], registers, group=1)
        return
    scanned = frozenset().union(*(load.guard.variables for load in nest.carried() if load.guard))
    kept = owned[0].kept if owned else tuple(loop for loop in loops if scanned.isdisjoint(loop.variables))
    others = [Axis.of(loop) for loop in loops if loop not in kept]
    by_rows = bool(owned and others and loops[-1] not in kept) and not _slides(nest, kept)
    spread, serial = (others, []) if by_rows else ([*map(Axis.of, kept)], others)
    sweep = Sweep(nest, spread, serial, _width(nest, spread, registers, may_have_tail=True))
    sweep.atomic = [store for fold in found if fold.collides for store in fold.stores]
    plan = Schedule([sweep], registers, parts=None)
    parts = 1
    if by_rows:
        sweep.spread.insert(0, Axis(kept, 1, cut=True))
        plan.rows, plan.group = ix.product(loop.extent for loop in kept), _group_for(sweep)
        if not isinstance(count(spread), int) and not isinstance(plan.rows, int):
            plan.group = WARP
        plan.parts = parts = _parts(plan.rows * plan.group, count(spread), plan.group * sweep.width) if may_cut else 1
    elif owned and may_cut and (parts := _chunks(count(spread), sweep.width, count(serial))) > 1:
        vectors = _ceil(ix.estimate(count(spread)), sweep.width)
        plan.rows, plan.chunked, plan.group = parts, True, min(_power_of_two(vectors), BLOCK)
        plan.parts = min(_ceil(vectors, plan.group), max(_FULL_GPU // (parts * plan.group), 1))
    later = _collect(sweep, owned, sweep.by_group if by_rows else sweep.by_thread, parts)
    yield plan
    for rest in later:
        yield from _finishing(rest)


def _slides(nest: Nest, kept: Sequence[Loop]) -> bool:
    """Whether many results come from windows that lie side by side. A thread for each then reads the better."""
    if not nest.loads or ix.estimate(ix.product(loop.extent for loop in kept)) < _FULL_GPU // 8:
        return False
    stride = kept[-1].stride(max(nest.loads, key=lambda load: ix.estimate(load.buffer.bytes)).index)
    return stride in (1, 2) and ix.estimate(nest.loops()[-1].extent) < WARP <= 2 * ix.estimate(kept[-1].extent)


def _finishing(nest: Nest) -> Iterator[Schedule]:
    """A thread that folded many partial results by itself would wait for memory as often, so those are cut again."""
    outer = (ix.estimate(var.extent) for var in nest.variables[:-1] if var.depth == PART)
    return alone(nest, set(), may_cut=next(outer, 1) > _MOST_PARTS_ALONE)


def _must_run_in_order(nest: Nest, found: Sequence[Fold]) -> bool:
    """A few updates that may collide go one by one, which needs no atomics and has one result."""
    may_collide = any(fold.collides for fold in found) or any(
        not (s.fresh or ix.is_affine(s.offset)) for s in nest.stores
    )
    return may_collide and isinstance(nest.elements, int) and nest.elements <= _ONE_THREAD


def _parts(threads: Integer, terms: Integer, at_once: int) -> int:
    """How many groups share a row: enough to fill the GPU, and to keep each thread's sum short."""
    if not isinstance(threads, int):
        return 1
    trips = _ceil(terms, at_once) if isinstance(terms, int) else _MOST_TERMS * _MOST_PARTS
    wanted = max(_FULL_GPU // max(threads, 1), _ceil(trips, _MOST_TERMS) if isinstance(terms, int) else 1)
    return max(1, min(wanted, trips // _TRIPS, _MOST_PARTS))


def _chunks(results: Integer, width: int, terms: Integer) -> int:
    wanted = _FULL_GPU // _ceil(results, width) if isinstance(results, int) else _FEWEST_TERMS
    return max(1, min(wanted, ix.estimate(terms) // _FEWEST_TERMS, _MOST_PARTS))


def _collect(sweep: Sweep, owned: Sequence[Fold], listing: list[Store], parts: int) -> list[Nest]:
    """Lists the folds' stores. In several parts they go to partial results, and this gives the nests that follow."""
    later = []
    for fold in owned:
        if parts == 1:
            listing += fold.stores
            sweep.continued.update(() if fold.is_whole else fold.stores)
        else:
            redirected, rest = through_partials(fold, Var(PART, parts))
            sweep.nest = sweep.nest.redirected(redirected)
            listing += redirected.values()
            later.append(rest)
    return later


# Several nests


def _rows(kernel: Kernel) -> Integer:
    """Work that is too small to cut up for a CPU's threads may still be too much for one block."""
    if kernel.rows != 1 or max(ix.estimate(nest.elements) for nest in kernel.nests) <= 4 * BLOCK:
        return kernel.rows
    written = {store.buffer for nest in kernel.nests for store in nest.stores}
    cuts = [nest.locality(b, index) for nest in kernel.nests for b, index in nest.accesses() if b in written]
    return reduce(ix.gcd, [*cuts, *(finest_cut(nest.loops()) for nest in kernel.nests)])


def _fused(kernel: Kernel) -> list[Schedule] | None:
    """None if the nests are better off apart."""
    rows, largest = _rows(kernel), max(ix.estimate(nest.elements) for nest in kernel.nests)
    is_small = largest <= _ONE_BLOCK
    plan, before, crossing = Schedule([], kernel.registers, rows), [], []
    for nest in kernel.nests:
        local = [fold for fold in folds(nest) if fold.is_local(nest, rows)]
        across = [fold for fold in folds(nest) if fold not in local]
        sweep = _in_row(nest, plan, local, across, is_small)
        if sweep is None:
            return None
        for fold in local:
            if fold.needs_filling or (fold.is_whole and fold.stores[0] not in (*sweep.by_thread, *sweep.by_group)):
                plan.sweeps.append(_in_row(fold.filling(), plan, [], [], True) or sweep)
        plan.sweeps.append(sweep)
        before += [fold.filling() for fold in across if fold.needs_filling]
        crossing += [(sweep, fold) for fold in across if not fold.collides]
    plan.group = max(map(_group_for, plan.sweeps))
    if not isinstance(rows, int) and not all(isinstance(count(sweep.spread), int) for sweep in plan.sweeps):
        plan.group = 2 * WARP
    threads, work = ix.estimate(rows) * plan.group, sum(ix.estimate(nest.elements) for nest in kernel.nests)
    if not is_small and threads < _FULL_GPU // 8 and work > threads * 4 * _FEWEST_TERMS * len(kernel.nests):
        return None
    later = _cross_rows(plan, crossing)
    if later is None:
        return None
    _share_memory(plan, kernel)
    return [*(x for nest in before for x in alone(nest, set())), plan, *(x for n in later for x in _finishing(n))]


def _in_row(nest: Nest, plan: Schedule, local: list[Fold], across: list[Fold], is_small: bool) -> Sweep | None:
    axes = cut_into(nest, plan.rows)
    if axes is None:
        return None
    inside = count(axes)
    is_short = isinstance(inside, int) and inside <= _ONE_THREAD
    is_irregular = any(not (store.fresh or ix.is_affine(store.offset)) for store in nest.stores)
    owned = [fold for fold in local if not fold.collides]
    kinds = {fold.kept for fold in owned}
    if nest.carried() or len(kinds) > 1 or (is_short and (is_irregular or len(owned) < len(local))):
        if not is_short or any(fold.kept and not fold.collides for fold in across):
            return None
        return Sweep(nest, [], axes, atomic=[store for fold in across if fold.collides for store in fold.stores])
    cut, *whole = axes
    kept = [axis for axis in whole if axis.loops[0] in owned[0].kept] if owned else whole
    is_one_total = bool(owned) and cut.extent == 1 and not kept
    spread = axes if is_one_total else [cut, *kept]
    sweep = Sweep(nest, spread, [axis for axis in whole if axis not in spread])
    if sweep.serial and not is_small and sweep.serial[-1] is whole[-1] and ix.estimate(whole[-1].extent) > _ONE_THREAD:
        return None  # each thread would read a long stretch of its own
    sweep.width = _width(nest, spread, plan.registers, may_have_tail=False)
    sweep.atomic = [store for fold in (*local, *across) if fold.collides for store in fold.stores]
    _collect(sweep, owned, sweep.by_group if is_one_total else sweep.by_thread, 1)
    return sweep


def _cross_rows(plan: Schedule, crossing: Sequence[tuple[Sweep, Fold]]) -> list[Nest] | None:
    """A fold across rows keeps its totals in registers, and leaves a partial result for each block or group."""
    if not crossing:
        return []
    groups, later = plan.threads // plan.group, []
    has_columns = any(fold.kept for _, fold in crossing)
    most = max(_MOST_PARTS // groups, _MOST_PARTS // 4) if has_columns else _MOST_PARTS
    # A group takes several rows to leave fewer partial results, unless a row is itself the work of many steps.
    trips = _TRIPS if has_columns and not any(sweep.serial for sweep in plan.sweeps) else 1
    plan.blocks = blocks = max(1, min(_ceil(ix.estimate(plan.rows), groups * trips), most))
    for sweep, fold in crossing:
        if not fold.kept:
            later += _collect(sweep, [fold], sweep.by_block, blocks)
            continue
        cut, *whole = sweep.spread
        elements = count(whole)
        is_row = cut.extent == 1 and not sweep.serial and fold.kept == tuple(axis.loops[0] for axis in whole)
        if not (is_row and isinstance(elements, int) and elements <= MOST_UNROLLED * plan.group * sweep.width):
            return None
        later += _collect(sweep, [fold], sweep.by_column, blocks * groups)
    return later


def _share_memory(plan: Schedule, kernel: Kernel) -> None:
    """The smallest of the buffers that live only in the kernel go there. Atomics are for global memory."""
    room, groups = _SHARED_BYTES, plan.threads // plan.group
    excluded = kernel.registers | {store.buffer for sweep in plan.sweeps for store in sweep.atomic}
    written = dict.fromkeys(store.buffer for nest in kernel.nests for store in nest.stores)
    private = [buffer for buffer in written if buffer in kernel.private and buffer not in excluded]
    for buffer in sorted(private, key=lambda buffer: ix.estimate(buffer.bytes)):
        size = ix.exact_quotient(buffer.bytes, plan.rows)
        if isinstance(size, int) and size * groups <= room:
            plan.shared.append(buffer)
            room -= size * groups + 16
