"""Lets long loops look for Ctrl-C. The pool does so between tasks, but nothing bounds how long one task is.

A function that polls has the context as its first argument, and its caller must pass its status on. Cutting a loop
into blocks changes neither the order of its steps nor any result.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from tracegrad.codegen_cpu.abi import Context, Status
from tracegrad.codegen_cpu.allocator import floor_log2
from tracegrad.loops.costs import WORK_PER_NANOSECOND
from tracegrad.loops.llvm import I64, PTR, Function, Reg

# Half a millisecond by the model, and up to a hundred times that where each element misses the cache.
WORK_BETWEEN_POLLS = 500_000 * WORK_PER_NANOSECOND
ELEMENTS_BETWEEN_POLLS = 1 << 18  # in routines that pass over an array; a multiple of any vector


def is_interrupted(context: Reg) -> Reg:
    fn, flag = context.fn, Context.INTERRUPT.load(context, PTR)
    # If nobody listens, the null pointer itself serves as a flag that is never set.
    return fn.atomic_load(I64, fn.select(flag == 0, Context.INTERRUPT.address(context), flag), "monotonic") != 0


def poll(fn: Function, stopped: int = Status.INTERRUPTED) -> None:
    with fn.when(is_interrupted(fn.args[0]), unlikely=True):
        fn.ret(stopped)


def is_long(work: object) -> bool:
    """Whether this much work may have polls in it. That of run-time sizes may be any amount."""
    return not isinstance(work, int) or work > WORK_BETWEEN_POLLS


def steps_between_polls(work_of_a_step: Reg | int) -> Reg | int:
    if isinstance(work_of_a_step, int):
        return max(WORK_BETWEEN_POLLS // max(work_of_a_step, 1), 1)
    fn = work_of_a_step.fn
    return (fn.const(I64, WORK_BETWEEN_POLLS // 2) >> floor_log2(work_of_a_step | 1)) + 1


@contextmanager
def blocks(
    fn: Function, start: Reg | int, stop: Reg | int, length: Reg | int, stopped: int = Status.INTERRUPTED
) -> Iterator[tuple[Reg, Reg]]:
    """A loop over the parts of a range, with a poll between each two. So a short range has none."""
    with fn.loop(start, stop, length, opaque=True) as first:
        end = fn.minimum(first + length, stop)
        yield first, end
        with fn.when(end < stop, unlikely=True):
            poll(fn, stopped)


@contextmanager
def loop(
    fn: Function, start: Reg | int, stop: Reg | int, step: int = 1, stopped: int = Status.INTERRUPTED
) -> Iterator[Reg]:
    """`fn.loop`, over the elements of an array."""
    with blocks(fn, start, stop, ELEMENTS_BETWEEN_POLLS, stopped) as block, fn.loop(*block, step, runs=True) as at:
        yield at
