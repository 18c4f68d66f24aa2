"""Emits the statements of a nest, for one step of its vector loop."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from tracegrad.codegen_cpu.abi import Context, Status
from tracegrad.codegen_cpu.kernels.accumulate import Accumulator, combine_in_memory
from tracegrad.codegen_cpu.kernels.lanes import Lanes
from tracegrad.loops.index import Integer
from tracegrad.loops.llvm import I64, Reg, ty
from tracegrad.loops.nest import Check, Nest, Store
from tracegrad.loops.scalars import Buffer, Load


class Body:
    """`interleaved` is from `vectorizing.interleaved`."""

    def __init__(
        self, nest: Nest, accumulators: Mapping[Store, Accumulator], interleaved: Mapping[Buffer, list[Store]]
    ) -> None:
        self._nest, self._accumulators, self._interleaved = nest, accumulators, interleaved
        self.diverted: dict[Store, Callable[[Reg], None]] = {}  # what takes a store's value in place of memory
        # One buffer may lie in the memory of another, so what is read at a store's own index is read first.
        self._loads_at: dict[Integer, list[Load]] = {}
        written = {store.buffer for store in nest.stores}
        for load in nest.loads:
            if load.guard is None and load.buffer not in written:
                self._loads_at.setdefault(load.index, []).append(load)

    def write(self, scope: Lanes) -> None:
        for statement in self._nest.statements:
            if isinstance(statement, Check):
                _check(scope, statement)
            elif statement in self._accumulators:
                self._accumulators[statement].add(scope)
            elif statement.combine:
                combine_in_memory(scope, statement)
            else:
                value = scope.value(statement.value)
                for load in self._loads_at.get(statement.offset, ()):
                    scope.value(load)
                self._store(scope, statement, value)

    def _store(self, scope: Lanes, store: Store, value: Reg) -> None:
        together = self._interleaved.get(store.buffer)
        if store in self.diverted:
            self.diverted[store](value)
        elif not together or isinstance(scope.active, Reg) or scope.stride(store.offset) != len(together):
            scope.store(store.buffer, store.offset, value)
        elif store is together[-1]:
            scope.store_interleaved(store.buffer, together[0].offset, [x.value for x in together])


def _check(scope: Lanes, check: Check) -> None:
    fn, context, checks = scope.fn, scope.frame.context, scope.frame.checks
    if check.node not in checks:
        checks.append(check.node)
    value, refused = scope.value(check.value), ~scope.value(check.ok).splat(scope.width)
    if scope.mask is not None:
        refused = refused & scope.mask
    with fn.when(refused.any(), unlikely=True):
        number = fn.const(I64, checks.index(check.node) + 1)
        with fn.when(fn.compare_exchange(Context.FAILED_CHECK.address(context), 0, number)):
            bits = refused.view(ty("uint", scope.width, 1)).to(I64)
            first = fn.intrinsic("ctpop", (bits - 1) & ~bits)
            fn.store(value.lane(first).to(I64), Context.FAILED_VALUE.address(context))
        fn.ret(Status.CHECK_FAILED)
