"""Schedules a nest as a kernel of its own. A row is whatever suits it, and many groups may share a long one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tracegrad.codegen_ptx.frame import Axis, count
from tracegrad.codegen_ptx.reductions import Fold, folds
from tracegrad.codegen_ptx.schedule.sweeps import (
    BLOCK,
    FEWEST_TERMS,
    FULL_GPU,
    MOST_PARTS,
    MOST_TERMS,
    ONE_THREAD,
    PART,
    TRIPS,
    Schedule,
    Sweep,
    ceil,
    collect,
    group_for,
    power_of_two,
    width_for,
)
from tracegrad.codegen_ptx.threads import WARP
from tracegrad.loops import index as ix
from tracegrad.loops.index import Integer
from tracegrad.loops.nest import Check, Loop, Nest, Store
from tracegrad.loops.scalars import Buffer

_MOST_PARTS_ALONE = 64  # partial results that one thread folds


def by_kind_of_fold(nest: Nest, registers: set[Buffer]) -> Iterator[tuple[Nest, set[Buffer]]]:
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
    sweep = Sweep(nest, spread, serial, width_for(nest, spread, registers, may_have_tail=True))
    sweep.atomic = [store for fold in found if fold.collides for store in fold.stores]
    plan = Schedule([sweep], registers, parts=None)
    parts = 1
    if by_rows:
        sweep.spread.insert(0, Axis(kept, 1, cut=True))
        plan.rows, plan.group = ix.product(loop.extent for loop in kept), group_for(sweep)
        if not isinstance(count(spread), int) and not isinstance(plan.rows, int):
            plan.group = WARP
        plan.parts = parts = _parts(plan.rows * plan.group, count(spread), plan.group * sweep.width) if may_cut else 1
    elif owned and may_cut and (parts := _chunks(count(spread), sweep.width, count(serial))) > 1:
        vectors = ceil(ix.estimate(count(spread)), sweep.width)
        plan.rows, plan.chunked, plan.group = parts, True, min(power_of_two(vectors), BLOCK)
        plan.parts = min(ceil(vectors, plan.group), max(FULL_GPU // (parts * plan.group), 1))
    later = collect(sweep, owned, sweep.by_group if by_rows else sweep.by_thread, parts)
    yield plan
    for rest in later:
        yield from finishing(rest)


def _slides(nest: Nest, kept: Sequence[Loop]) -> bool:
    """Whether many results come from windows that lie side by side. A thread for each then reads the better."""
    if not nest.loads or ix.estimate(ix.product(loop.extent for loop in kept)) < FULL_GPU // 8:
        return False
    stride = kept[-1].stride(max(nest.loads, key=lambda load: ix.estimate(load.buffer.bytes)).index)
    return stride in (1, 2) and ix.estimate(nest.loops()[-1].extent) < WARP <= 2 * ix.estimate(kept[-1].extent)


def finishing(nest: Nest) -> Iterator[Schedule]:
    """A thread that folded many partial results by itself would wait for memory as often, so those are cut again."""
    outer = (ix.estimate(var.extent) for var in nest.variables[:-1] if var.depth == PART)
    return alone(nest, set(), may_cut=next(outer, 1) > _MOST_PARTS_ALONE)


def _must_run_in_order(nest: Nest, found: Sequence[Fold]) -> bool:
    """A few updates that may collide go one by one, which needs no atomics and has one result."""
    may_collide = any(fold.collides for fold in found) or any(
        not (s.fresh or ix.is_affine(s.offset)) for s in nest.stores
    )
    return may_collide and isinstance(nest.elements, int) and nest.elements <= ONE_THREAD


def _parts(threads: Integer, terms: Integer, at_once: int) -> int:
    """How many groups share a row: enough to fill the GPU, and to keep each thread's sum short."""
    if not isinstance(threads, int):
        return 1
    trips = ceil(terms, at_once) if isinstance(terms, int) else MOST_TERMS * MOST_PARTS
    wanted = max(FULL_GPU // max(threads, 1), ceil(trips, MOST_TERMS) if isinstance(terms, int) else 1)
    return max(1, min(wanted, trips // TRIPS, MOST_PARTS))


def _chunks(results: Integer, width: int, terms: Integer) -> int:
    """How many threads share the terms of each result, where the results are too few to fill the GPU."""
    wanted = FULL_GPU // ceil(results, width) if isinstance(results, int) else FEWEST_TERMS
    return max(1, min(wanted, ix.estimate(terms) // FEWEST_TERMS, MOST_PARTS))
