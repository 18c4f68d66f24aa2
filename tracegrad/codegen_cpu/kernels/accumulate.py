"""Emits combining stores: in registers while the index stands still, and otherwise in memory."""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from contextlib import ExitStack

from tracegrad.codegen_cpu.kernels.lanes import Lanes
from tracegrad.codegen_cpu.kernels.vectorizing import Level
from tracegrad.ir.dtypes import is_float
from tracegrad.loops import elementwise
from tracegrad.loops import index as ix
from tracegrad.loops.addressing import memory_type
from tracegrad.loops.llvm import I64, Function, Reg
from tracegrad.loops.nest import Loop, Nest, Store
from tracegrad.loops.scalars import Apply
from tracegrad.ops.reduction import identity

# A float sum adds this many terms plainly in each lane, as NumPy's does, before it is folded with compensation.
RUN = 16


def _combine(store: Store, a: Reg, b: Reg) -> Reg:
    assert store.combine
    return elementwise.apply(a.fn, store.combine, store.buffer.dtype, [a, b])


def _take_in(scope: Lanes, store: Store, total: Reg) -> Reg:
    value = store.value
    is_product = isinstance(value, Apply) and value.name == "multiply" and is_float(value.dtype)
    if store.combine == "add" and is_product and not scope.has(value):
        return scope.fn.intrinsic("fmuladd", *map(scope.value, value.operands), total)
    return _combine(store, total, scope.value(value))


class Accumulator:
    """A partial result in each lane, which `flush` reduces to one."""

    def __init__(self, fn: Function, store: Store, width: int, terms_per_lane: int) -> None:
        assert store.combine
        self.fn, self.store, dtype = fn, store, store.buffer.dtype
        self._identity = elementwise.constant(fn, dtype, identity(store.combine, dtype)).splat(width)
        self._recent = fn.variable(self._identity.ty)
        self.compensated = store.combine == "add" and is_float(dtype) and terms_per_lane > 2 * RUN
        self._total = fn.variable(self._identity.ty) if self.compensated else None

    def reset(self) -> None:
        for variable in (self._recent, self._total):
            if variable:
                variable.set(self._identity)

    def add(self, scope: Lanes) -> None:
        """A scope that is narrower than this adds to the first lanes."""
        whole, width, lanes = self._recent.get(), scope.width, self._identity.ty.lanes
        before = whole if width == lanes else whole.shuffle(range(width))
        after = _take_in(scope, self.store, before)
        after = after if scope.mask is None else self.fn.select(scope.mask, after, before)
        if width < lanes:
            widened = after.shuffle([lane % width for lane in range(lanes)])
            after = whole.shuffle([lanes + lane if lane < width else lane for lane in range(lanes)], widened)
        self._recent.set(after)

    def fold(self) -> None:
        """Kahan's step: the run goes into the total, and what that rounded away starts the next run."""
        if self._total:
            recent, before = self._recent.get(), self._total.get()
            after = before + recent
            self._total.set(after)
            finite = self.fn.intrinsic("fabs", after) < math.inf
            self._recent.set(self.fn.select(finite, recent - (after - before), 0))

    def flush(self, scope: Lanes, overwrite: bool) -> None:
        result = self._recent.get() + self._total.get() if self._total else self._recent.get()
        while (half := result.ty.lanes // 2) > 0:
            result = _combine(self.store, result.shuffle(range(half)), result.shuffle(range(half, 2 * half)))
        buffer, offset = self.store.buffer, self.store.offset
        scope.store(buffer, offset, result if overwrite else _combine(self.store, scope.load(buffer, offset), result))


class ShortRow(Accumulator):
    """The totals of a row that fits one step, each in its own lane, while outer loops add row after row."""

    def __init__(self, fn: Function, store: Store, width: int, loop: Loop) -> None:
        super().__init__(fn, store, width, terms_per_lane=0)
        self._loop = loop

    def add(self, scope: Lanes) -> None:
        self._recent.set(_take_in(scope, self.store, self._recent.get()))

    def flush(self, scope: Lanes, overwrite: bool) -> None:
        (buffer, offset, *_), totals, length = self.store, self._recent.get(), ix.estimate(self._loop.extent)
        scope.frame.variables.update(dict.fromkeys(self._loop.variables, 0))
        lanes = scope.vector(self._loop, totals.ty.lanes, length if length < totals.ty.lanes else None, None)
        lanes.store(buffer, offset, _combine(self.store, lanes.load(buffer, offset), totals))


class Accumulators:
    """All those of a nest. Each starts before the level at its depth, and is flushed after it."""

    def __init__(
        self,
        fn: Function,
        nest: Nest,
        levels: Sequence[Level],
        width: int,
        short_rows: Container[Store],
        overwriting: Container[Store],
    ) -> None:
        self._overwriting, self._innermost = overwriting, len(levels) - 1
        self.by_store: dict[Store, Accumulator] = {}
        self._by_depth: list[list[Accumulator]] = [[] for _ in range(len(levels) + 1)]
        for store in nest.stores:
            moves = [depth for depth, level in enumerate(levels) if ix.variables(store.offset) & {*level.variables}]
            depth = max(moves[:-1] if store in short_rows else moves, default=-1) + 1
            if store in short_rows:
                self.by_store[store] = ShortRow(fn, store, width, levels[-1].loops[0])
            elif store.combine and depth < len(levels):
                terms = ix.product(loop.extent for level in levels[depth:] for loop in level.loops)
                self.by_store[store] = Accumulator(fn, store, width, ix.estimate(terms) // width)
            else:
                continue
            self._by_depth[depth].append(self.by_store[store])
        self.compensated = [total for total in self.by_store.values() if total.compensated]

    def reset(self, depth: int) -> None:
        for accumulator in self._by_depth[depth]:
            accumulator.reset()

    def flush(self, depth: int, scope: Lanes) -> None:
        for accumulator in self._by_depth[depth]:
            accumulator.flush(scope, accumulator.store in self._overwriting)

    def fold(self) -> None:
        for accumulator in self.compensated:
            accumulator.fold()

    def end_row(self) -> None:
        """Folds those that go on into the next run of the vector loop."""
        flushed_next = self._by_depth[self._innermost] if self._innermost > 0 else []
        for accumulator in self.compensated:
            if accumulator not in flushed_next:
                accumulator.fold()


def total_in_lanes(scope: Lanes, stores: Sequence[Store], terms: Sequence[Loop]) -> None:
    """Runs the loops over the terms for one vector of results, and stores their totals."""
    fn, frame, (buffer, _, _, combine, _) = scope.fn, scope.frame, stores[0]
    assert combine
    start = elementwise.constant(fn, buffer.dtype, identity(combine, buffer.dtype)).splat(scope.width)
    totals = {offset: fn.variable(start.ty, start) for offset in dict.fromkeys(store.offset for store in stores)}
    with ExitStack() as loops:
        for loop in terms:
            frame.variables[loop.variables[-1]] = loops.enter_context(fn.loop(0, frame.integer(loop.extent)))
        inner = scope.inner()
        for store in stores:
            totals[store.offset].set(_take_in(inner, store, totals[store.offset].get()))
    for offset, total in totals.items():
        scope.store(buffer, offset, total.get())


def combine_in_memory(scope: Lanes, store: Store) -> None:
    if scope.stride(store.offset) is not None:
        scope.store(store.buffer, store.offset, _take_in(scope, store, scope.load(store.buffer, store.offset)))
        return
    # Lanes may collide, so they go one at a time, in order.
    fn, element = scope.fn, memory_type(store.buffer.dtype)
    offsets, values = fn.stack(I64, scope.width), fn.stack(element, scope.width)
    fn.store(scope.each(store.offset).splat(scope.width), offsets)
    value = scope.value(store.value)
    fn.store(value.to(element).splat(scope.width), values)
    with fn.loop(0, scope.width if scope.active is None else scope.active, runs=True) as lane:
        address = scope.frame.addresses[store.buffer].offset(fn.load(I64, offsets.offset(lane, I64)), element)
        old, new = (fn.load(element, place) for place in (address, values.offset(lane, element)))
        if value.ty.kind == "bool":
            old, new = old != 0, new != 0
        fn.store(_combine(store, old, new).to(element), address)
