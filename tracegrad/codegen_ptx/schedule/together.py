"""Schedules several nests as one kernel, in which a group of threads takes a row through them all."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from tracegrad.codegen_ptx.frame import count, cut_into
from tracegrad.codegen_ptx.reductions import Fold, folds
from tracegrad.codegen_ptx.schedule.apart import alone, finishing
from tracegrad.codegen_ptx.schedule.sweeps import (
    BLOCK,
    FEWEST_TERMS,
    FULL_GPU,
    MOST_PARTS,
    ONE_THREAD,
    TRIPS,
    Schedule,
    Sweep,
    ceil,
    collect,
    group_for,
    width_for,
)
from tracegrad.codegen_ptx.threads import WARP
from tracegrad.loops import index as ix
from tracegrad.loops.index import Integer
from tracegrad.loops.nest import Nest, finest_cut
from tracegrad.loops.steps import Kernel

_MOST_UNROLLED = 8  # steps along a row, for each of which a thread keeps totals
_SHARED_BYTES = 40 << 10
_ONE_BLOCK = 1 << 13  # elements


def fused(kernel: Kernel) -> list[Schedule] | None:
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
    plan.group = max(map(group_for, plan.sweeps))
    if not isinstance(rows, int) and not all(isinstance(count(sweep.spread), int) for sweep in plan.sweeps):
        plan.group = 2 * WARP
    threads, work = ix.estimate(rows) * plan.group, sum(ix.estimate(nest.elements) for nest in kernel.nests)
    if not is_small and threads < FULL_GPU // 8 and work > threads * 4 * FEWEST_TERMS * len(kernel.nests):
        return None
    later = _cross_rows(plan, crossing)
    if later is None:
        return None
    _share_memory(plan, kernel)
    return [*(x for nest in before for x in alone(nest, set())), plan, *(x for n in later for x in finishing(n))]


def _rows(kernel: Kernel) -> Integer:
    """Work that is too small to cut up for a CPU's threads may still be too much for one block."""
    if kernel.rows != 1 or max(ix.estimate(nest.elements) for nest in kernel.nests) <= 4 * BLOCK:
        return kernel.rows
    written = {store.buffer for nest in kernel.nests for store in nest.stores}
    cuts = [nest.locality(b, index) for nest in kernel.nests for b, index in nest.accesses() if b in written]
    return reduce(ix.gcd, [*cuts, *(finest_cut(nest.loops()) for nest in kernel.nests)])


def _in_row(nest: Nest, plan: Schedule, local: list[Fold], across: list[Fold], is_small: bool) -> Sweep | None:
    """How a group runs the nest on its row, if it can. `local` folds keep to a row, and the others go `across` rows."""
    axes = cut_into(nest, plan.rows)
    if axes is None:
        return None
    inside = count(axes)
    is_short = isinstance(inside, int) and inside <= ONE_THREAD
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
    if sweep.serial and not is_small and sweep.serial[-1] is whole[-1] and ix.estimate(whole[-1].extent) > ONE_THREAD:
        return None  # each thread would read a long stretch of its own
    sweep.width = width_for(nest, spread, plan.registers, may_have_tail=False)
    sweep.atomic = [store for fold in (*local, *across) if fold.collides for store in fold.stores]
    collect(sweep, owned, sweep.by_group if is_one_total else sweep.by_thread, 1)
    return sweep


def _cross_rows(plan: Schedule, crossing: Sequence[tuple[Sweep, Fold]]) -> list[Nest] | None:
    """A fold across rows keeps its totals in registers, and leaves a partial result for each block or group."""
    if not crossing:
        return []
    groups, later = plan.threads // plan.group, []
    has_columns = any(fold.kept for _, fold in crossing)
    most = max(MOST_PARTS // groups, MOST_PARTS // 4) if has_columns else MOST_PARTS
    # A group takes several rows to leave fewer partial results, unless a row is itself the work of many steps.
    trips = TRIPS if has_columns and not any(sweep.serial for sweep in plan.sweeps) else 1
    plan.blocks = blocks = max(1, min(ceil(ix.estimate(plan.rows), groups * trips), most))
    for sweep, fold in crossing:
        if not fold.kept:
            later += collect(sweep, [fold], sweep.by_block, blocks)
            continue
        cut, *whole = sweep.spread
        elements = count(whole)
        is_row = cut.extent == 1 and not sweep.serial and fold.kept == tuple(axis.loops[0] for axis in whole)
        if not (is_row and isinstance(elements, int) and elements <= _MOST_UNROLLED * plan.group * sweep.width):
            return None
        later += collect(sweep, [fold], sweep.by_column, blocks * groups)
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
