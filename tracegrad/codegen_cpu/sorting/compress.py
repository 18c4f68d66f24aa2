"""Writes `ops.nonzero`, which looks up the true lanes of eight booleans at a time."""

from __future__ import annotations

from tracegrad.codegen_cpu import polling
from tracegrad.codegen_cpu.abi import Status, Words
from tracegrad.codegen_cpu.sorting.vectors import count_true, true_lanes_first
from tracegrad.loops.llvm import I32, I64, PTR, U8, Module, Reg

LANES = 8
BLOCK = 64  # booleans, which are skipped together if all are false


class Arguments(Words):
    MASK = 0
    LENGTH = 2
    COUNT = 3  # points at the number
    RESULT = 4


def define(module: Module, name: str) -> None:
    """`count` is trusted over the mask, which another thread may have changed since it was counted."""
    with module.function(name, I32, (PTR, PTR), export=True) as fn:
        _, arguments = fn.args
        mask, result = Arguments.MASK.load(arguments, PTR), Arguments.RESULT.load(arguments, PTR)
        length, count = Arguments.LENGTH.load(arguments), fn.load(I64, Arguments.COUNT.load(arguments, PTR))
        found, whole = fn.variable(I64, 0), length & -BLOCK

        def by_vectors(start: Reg) -> None:
            for at in (start + offset for offset in range(0, BLOCK, LANES)):
                holds = fn.load(U8.vector(LANES), mask.offset(at)) != 0
                fn.store(true_lanes_first(holds).to(I64) + at, result.offset(found.get(), I64))
                found.set(found.get() + count_true(holds))

        def one_by_one(start: Reg, stop: Reg) -> None:
            with fn.loop(start, stop) as at:
                with fn.when(found.get() < count):
                    fn.store(at, result.offset(found.get(), I64))
                    found.set(found.get() + (fn.load(U8, mask.offset(at)) != 0).to(I64))

        with polling.loop(fn, 0, whole, BLOCK) as start:
            with fn.when((fn.load(U8.vector(BLOCK), mask.offset(start)) != 0).any()):
                has_room = found.get() + BLOCK <= count
                fn.choose(has_room, lambda: by_vectors(start), lambda: one_by_one(start, start + BLOCK))
        one_by_one(whole, length)
        with fn.loop(found.get(), count) as missing:
            fn.store(fn.const(I64, 0), result.offset(missing, I64))
        fn.ret(Status.OK)
