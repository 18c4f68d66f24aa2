"""Shares the steps of a loop among threads, where no step depends on another or has enough work to share itself."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence

from tracegrad.codegen_cpu.abi import KERNEL_PARAMETERS, PROGRAM_PARAMETERS, Context, Status
from tracegrad.codegen_cpu.steps.writer import WORK_PER_STEP, Writer
from tracegrad.loops import index as ix
from tracegrad.loops.costs import WORK_PER_NANOSECOND
from tracegrad.loops.index import Integer
from tracegrad.loops.llvm import I32, I64, PTR, U8, VOID, Function, Reg
from tracegrad.loops.scalars import Buffer
from tracegrad.loops.steps import Branch, Kernel, Product, Repeat, Step, all_steps, buffers

_TYPICAL_COUNT = 64  # of the steps or elements that only the loop itself finds out
_LEAST_WORK = 20_000 * WORK_PER_NANOSECOND  # of the loop; and the most of one kernel in it
_MOST_BYTES = 16 << 20  # of which each thread has its own
_ON_STACK = 64 << 10
_MOST_TASKS = 256

# Writes some of a loop's steps into a function with a program's parameters, whose slots are these buffers.
WriteSteps = Callable[[Function, list[Buffer], Reg, Reg], Writer]


def _typical(count: Integer, outside: Container[Buffer]) -> int:
    def factor(atom: ix.Atom) -> int:
        return ix.estimate(ix.of(atom)) if isinstance(atom, ix.Size) and atom.buffer in outside else _TYPICAL_COUNT

    return sum(c * ix.estimate(ix.product(map(factor, monomial))) for monomial, c in ix.terms(count).items())


def _work(steps: Sequence[Step], outside: Container[Buffer]) -> int:
    total = 0
    for step in steps:
        if isinstance(step, Repeat):
            length = _typical(step.length, outside)
            total += (min(length, _TYPICAL_COUNT) if step.stop else length) * _work_of_a_step(step, outside)
        elif isinstance(step, Branch):
            total += max(_work(block, outside) for block in step.blocks)
        elif isinstance(step, Product):
            total += _typical(step.result.bytes * step.depth, outside)
        elif isinstance(step, Kernel):
            total += sum(_typical(nest.work, outside) for nest in step.nests)
    return total


def _work_of_a_step(loop: Repeat, outside: Container[Buffer]) -> int:
    return WORK_PER_STEP + _work(loop.body, outside)


def suits_threads(loop: Repeat, outside: Container[Buffer]) -> bool:
    """`outside` has the buffers that are in memory before the loop."""
    if loop.carries or loop.stop or _work([loop], outside) < _LEAST_WORK or ix.estimate(loop.length) < 2:
        return False
    inner = list(all_steps(loop.body))
    leaves = [step for step in inner if not isinstance(step, Branch | Repeat)]
    if not all(type(step) in (Kernel, Product) and _work([step], outside) <= _LEAST_WORK for step in leaves):
        return False
    own = {buffer for step in inner for buffer in buffers(step) if buffer not in outside}
    return sum(_typical(buffer.bytes, outside) for buffer in own) <= _MOST_BYTES


def write_spread(writer: Writer, loop: Repeat, write_steps: WriteSteps) -> Integer:
    """Gives the work of the whole loop."""
    fn, memory = writer.fn, writer.memory
    shared = list(dict.fromkeys(x for step in all_steps([loop]) for x in buffers(step) if x in memory))
    steps = Function(fn.module, I32, (*PROGRAM_PARAMETERS, I64, I64))
    inner = write_steps(steps, shared, *steps.args[-2:])
    task = Function(fn.module, I32, KERNEL_PARAMETERS)
    _write_task(task, fn.module.add_unique("steps", steps), inner.memory.arena.size)
    kernel = fn.symbol(fn.module.add_unique("share", task))

    length = fn.coerce(memory.integer(loop.length), I64)
    tasks, status = fn.minimum(length, _MOST_TASKS), fn.variable(I32)
    record = writer.record([length, tasks, *map(memory.address, shared)])
    time = fn.coerce(memory.measure(loop.length * _work_of_a_step(loop, memory)), I64) // WORK_PER_NANOSECOND
    status.set(fn.call("tg_parallel", I32, writer.context, kernel, record, tasks, time))
    with fn.when(Context.FAILED_CHECK.load(writer.context) != 0, unlikely=True):
        # Once more, in order, so that the error is that of the first step to have one.
        Context.FAILED_CHECK.store(writer.context, 0)
        status.set(fn.call("tg_parallel", I32, writer.context, kernel, record, tasks, fn.const(I64, 0)))
    writer.return_on_failure(status.get())
    return inner.work


def _write_task(fn: Function, steps: str, arena_bytes: int) -> None:
    context, record, task = fn.args
    length, tasks = (fn.load(I64, record.offset(i, I64)) for i in range(2))
    start, stop = (edge * (length // tasks) + fn.minimum(edge, length % tasks) for edge in (task, task + 1))
    if arena_bytes <= _ON_STACK:
        arena = fn.stack(U8, max(arena_bytes, 1))
    else:
        arena = fn.call("tg_allocate", PTR, context, fn.const(I64, arena_bytes))
        with fn.when(arena == 0, unlikely=True):
            fn.ret(Status.OUT_OF_MEMORY)
    status = fn.call(steps, I32, context, record.offset(2, I64), arena, start, stop)
    if arena_bytes > _ON_STACK:
        fn.call("tg_free", VOID, context, arena)
    fn.ret(status)
