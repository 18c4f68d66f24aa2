"""Emits the statements of one iteration of a nest."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping

from tracegrad.codegen_ptx.lanes import Lanes
from tracegrad.codegen_ptx.threads import Threads
from tracegrad.ir.dtypes import BOOL
from tracegrad.loops import elementwise
from tracegrad.loops.llvm import I64, PTR, U8, U32, Function, Reg, Variable
from tracegrad.loops.nest import Check, Nest, Store
from tracegrad.ops.reduction import identity


def combiner(store: Store) -> Callable[[Reg, Reg], Reg]:
    name = store.combine
    assert name
    return lambda a, b: elementwise.apply(a.fn, name, store.buffer.dtype, [a, b])


def nothing_yet(fn: Function, store: Store, lanes: int = 1) -> Reg:
    assert store.combine
    dtype = store.buffer.dtype
    return elementwise.constant(fn, dtype, identity(store.combine, dtype)).splat(lanes)


def write_body(
    scope: Lanes, nest: Nest, totals: Mapping[Store, Variable] | None = None, atomic: Collection[Store] = ()
) -> None:
    """A combining store goes into its variable among the `totals`, or else into memory."""
    written = {store.buffer for store in nest.stores}
    # One buffer may lie in the memory of another, so what is read at a store's own index is read first.
    early = [load for load in nest.loads if load.guard is None and load.buffer not in written]
    for statement in nest.statements:
        if isinstance(statement, Check):
            _check(scope, statement)
            continue
        value = scope.value(statement.value)
        if totals and statement in totals:
            total = totals[statement]
            terms = value.splat(scope.width)
            while terms.ty.lanes > total.ty.lanes:
                half = terms.ty.lanes // 2
                terms = combiner(statement)(terms.shuffle(range(half)), terms.shuffle(range(half, 2 * half)))
            total.set(combiner(statement)(total.get(), terms))
        elif statement in atomic:
            for lane in range(scope.width):
                _combine_atomically(scope.fn, statement, scope.address(*statement[:2], lane), value.lane(lane))
        elif statement.combine:
            finish(scope, statement, value, overwrite=False)
        else:
            for load in early:
                if load.index == statement.offset:
                    scope.value(load)
            scope.store(statement.buffer, statement.offset, value)


def finish(scope: Lanes, store: Store, total: Reg, overwrite: bool) -> None:
    """For a place that no other thread touches."""
    buffer, offset = store.buffer, store.offset
    scope.store(buffer, offset, total if overwrite else combiner(store)(scope.load(buffer, offset), total))


def _check(scope: Lanes, check: Check) -> None:
    checks = scope.frame.context.checks
    if check.node not in checks:
        checks.append(check.node)
    value, ok = scope.value(check.value), scope.value(check.ok)
    for lane in range(max(value.ty.lanes, ok.ty.lanes)):
        with scope.fn.when(~ok.lane(lane), unlikely=True):
            scope.fn.fail(checks.index(check.node) + 1, value.lane(lane))


def _combine_atomically(fn: Threads, store: Store, address: Reg, value: Reg) -> None:
    if value.ty.bits >= 32:
        assert store.combine == "add"
        fn.atomic("add", address, value)
        return
    # The hardware has no smaller unit than a word, so the element is swapped in along with its neighbours.
    is_bool, place = store.buffer.dtype == BOOL, address.to(I64)
    element, word, shift = U8 if is_bool else value.ty, (place & -4).to(PTR), (place & 3).to(U32) * 8
    seen = fn.variable(U32, 0)
    with fn.forever() as trying:
        before = seen.get()
        old = (before >> shift).to(element)
        new = combiner(store)(old != 0 if is_bool else old, value).to(element)
        flipped = (old ^ new).to(element.of_kind("uint")).to(U32) << shift
        seen.set(fn.compare_and_swap(word, before, before ^ flipped))
        trying.leave_if(seen.get() == before)
