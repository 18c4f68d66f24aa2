"""Writes `tg_allocate`, `tg_free` and `tg_release`: memory that lasts at most as long as one call.

A call's blocks form a doubly linked list. Its head is the context's ALLOCATIONS word, whose lowest bit is a lock.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from tracegrad.codegen_cpu.abi import Context, Words
from tracegrad.loops.llvm import I32, I64, PTR, U64, VOID, Function, Module, Reg, Variable

ALIGNMENT = 64  # also the room for a block's header
LARGEST_BLOCK = 1 << 46


class Header(Words):
    NEXT = 0
    PREVIOUS = 1


def define(module: Module) -> None:
    with module.function("tg_allocate", PTR, (PTR, I64), export=True) as fn:
        context, size = fn.args
        with fn.when(size.to(U64) > LARGEST_BLOCK):
            fn.ret(0)
        result = fn.variable(PTR)
        with fn.when(fn.call("posix_memalign", I32, result.address, fn.const(I64, ALIGNMENT), size + ALIGNMENT) != 0):
            fn.ret(0)
        block = result.get()
        with _locked_list(fn, context) as head:
            Header.NEXT.store(block, head.get())
            Header.PREVIOUS.store(block, 0)
            with fn.when(head.get() != 0):
                Header.PREVIOUS.store(head.get(), block)
            head.set(block)
        fn.ret(block.offset(ALIGNMENT))

    with module.function("tg_free", VOID, (PTR, PTR), export=True) as fn:
        context, memory = fn.args
        with fn.when(memory != 0):
            block = memory.offset(-ALIGNMENT)
            with _locked_list(fn, context) as head:
                after, before = Header.NEXT.load(block, PTR), Header.PREVIOUS.load(block, PTR)
                fn.choose(before == 0, lambda: head.set(after), lambda: Header.NEXT.store(before, after))
                with fn.when(after != 0):
                    Header.PREVIOUS.store(after, before)
            fn.call("free", VOID, block)

    with module.function("tg_release", VOID, (PTR,), export=True) as fn:
        first = Context.ALLOCATIONS.address(fn.args[0])  # every task has ended, so there is no need to lock
        with fn.forever() as freeing:
            block = fn.load(PTR, first)
            freeing.leave_if(block == 0)
            fn.store(Header.NEXT.load(block, PTR), first)
            fn.call("free", VOID, block)


@contextmanager
def _locked_list(fn: Function, context: Reg) -> Iterator[Variable]:
    word = Context.ALLOCATIONS.address(context)
    with fn.forever() as locking:
        unlocked = fn.atomic_load(I64, word, "monotonic") & ~1
        locking.leave_if(fn.compare_exchange(word, unlocked, unlocked | 1))
        fn.call("sched_yield", I32)
    head = fn.variable(PTR, unlocked.to(PTR))
    yield head
    fn.atomic_store(head.get().to(I64), word)
