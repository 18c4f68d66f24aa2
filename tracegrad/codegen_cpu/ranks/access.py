"""How the routines for messages reach the engine, a request and MPI."""

from __future__ import annotations

from contextlib import AbstractContextManager

from tracegrad.codegen_cpu.ranks import layout
from tracegrad.codegen_cpu.ranks.layout import Engine, Request
from tracegrad.loops.llvm import I32, I64, PTR, Function, Reg
from tracegrad.ops.communication import Kind

_STATUS_WORDS = 8  # more than any MPI_Status has


def engine_word(fn: Function, word: Engine) -> Reg:
    return word.load(fn.symbol(layout.ENGINE))


def call_mpi(fn: Function, routine: Engine, *arguments: Reg | Engine | int) -> None:
    """An int in a 64-bit register is its low half, so one signature serves every MPI. Errors end the job."""
    words = (
        engine_word(fn, x) if isinstance(x, Engine) else fn.const(I64, x) if isinstance(x, int) else x
        for x in arguments
    )
    fn.call(engine_word(fn, routine).to(PTR), I32, *words)


def mpi_type(fn: Function, code: Reg | int) -> Reg:
    return fn.load(I64, Engine.TYPES.address(fn.symbol(layout.ENGINE)).offset(code, I64))


def is_flagged(fn: Function, routine: Engine, *arguments: Reg | Engine | int) -> Reg:
    """Calls a routine whose last two parameters are a flag and a status, and gives the flag."""
    flag = fn.variable(I32, 0)
    call_mpi(fn, routine, *arguments, flag.address, fn.stack(I64, _STATUS_WORDS))
    return flag.get() != 0


def is_kind(request: Reg, *kinds: Kind) -> Reg:
    """Their numbers must be consecutive."""
    kind = Request.KIND.load(request)
    return (kind >= min(kinds)) & (kind <= max(kinds))


def enter(request: Reg, phase: int) -> None:
    Request.PHASE.store(request, phase)
    Request.POLLS.store(request, 0)


def bytes_of_block(words: Reg) -> Reg:
    return Request.COUNT.load(words) * Request.ITEM_BYTES.load(words)


def own_context(fn: Function) -> Reg:
    return Engine.CONTEXT.address(fn.symbol(layout.ENGINE))


def increment(fn: Function, counter: Engine, by: Reg | int = 1) -> Reg:
    counter.store(fn.symbol(layout.ENGINE), count := engine_word(fn, counter) + by)
    return count


def locked(fn: Function) -> AbstractContextManager[None]:
    return Engine.LOCK.held(fn.symbol(layout.ENGINE))
