"""Writes `tg_allocate`, `tg_free` and `tg_release`: memory that lasts at most as long as one call.

A call's blocks form a doubly linked list. Its head is the context's ALLOCATIONS word, whose lowest bit is a lock.
Large blocks are kept when freed, so that the next call has no page faults. No lock guards them, for a fork's sake.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from tracegrad.codegen_cpu.abi import Context, Words
from tracegrad.loops.llvm import BOOL, I32, I64, PTR, U64, VOID, Function, Module, Reg, Variable

ALIGNMENT = 64  # also the room for a block's header
LARGEST_BLOCK = 1 << 46
_KEPT_OCTAVES = range(15, 27)  # of the sizes of blocks that are kept
_CLASS_BITS = 3  # an octave has eight size classes
_KEPT_PER_CLASS = 16
_PLACES = (len(_KEPT_OCTAVES) << _CLASS_BITS) * _KEPT_PER_CLASS
_MOST_KEPT_BYTES = 256 << 20


class Header(Words):
    NEXT = 0
    PREVIOUS = 1
    BYTES = 2


def floor_log2(n: Reg) -> Reg:
    return 63 - n.fn.call("llvm.ctlz.i64", I64, n, n.fn.const(BOOL, False))


def size_class(size: Reg) -> Reg:
    """Rounded up a little, so that calls with nearly the same sizes can use each other's blocks."""
    unit = size.fn.const(I64, 1) << (floor_log2(size | ALIGNMENT) - _CLASS_BITS)
    return (size + unit - 1) & -unit


def define(module: Module) -> None:
    _define_keeping(module)
    with module.function("tg_allocate", PTR, (PTR, I64), export=True) as fn:
        context, size = fn.args
        with fn.when(size.to(U64) > LARGEST_BLOCK):
            fn.ret(0)
        block = fn.call("take_block", PTR, size_class(size))
        with fn.when(block == 0):
            fn.ret(0)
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
            fn.call("keep_block", VOID, block)

    with module.function("tg_release", VOID, (PTR,), export=True) as fn:
        first = Context.ALLOCATIONS.address(fn.args[0])  # every task has ended, so there is no need to lock
        with fn.forever() as freeing:
            block = fn.load(PTR, first)
            freeing.leave_if(block == 0)
            fn.store(Header.NEXT.load(block, PTR), first)
            fn.call("keep_block", VOID, block)


def _define_keeping(module: Module) -> None:
    module.zeroed_data("kept_blocks", 8 * _PLACES)
    module.zeroed_data("kept_bytes", 8)

    with module.function("take_block", PTR, (I64,)) as fn:
        (size,) = fn.args
        with _places_for(size) as place, _taken_from(place) as block:
            fn.ret(block)
        result = fn.variable(PTR)
        with fn.when(fn.call("posix_memalign", I32, result.address, fn.const(I64, ALIGNMENT), size + ALIGNMENT) != 0):
            fn.ret(0)
        Header.BYTES.store(result.get(), size)
        fn.ret(result.get())

    with module.function("keep_block", VOID, (PTR,)) as fn:
        (block,), total = fn.args, fn.symbol("kept_bytes")
        size = Header.BYTES.load(block)
        with _places_for(size) as place:
            with fn.when(fn.atomic_load(I64, total) + size > _MOST_KEPT_BYTES), fn.loop(0, _PLACES) as number:
                with _taken_from(fn.symbol("kept_blocks").offset(number, I64)) as older:
                    fn.call("free", VOID, older)
            with fn.when(fn.compare_exchange(place, 0, block.to(I64))):
                fn.atomic_update("add", total, size)
                fn.ret()
        fn.call("free", VOID, block)


@contextmanager
def _places_for(size: Reg) -> Iterator[Reg]:
    """A loop over the words that may hold a block of this class."""
    fn, octave = size.fn, floor_log2(size | 1)
    with fn.when((octave >= _KEPT_OCTAVES.start) & (octave < _KEPT_OCTAVES.stop)):
        number = ((octave - _KEPT_OCTAVES.start - 1) << _CLASS_BITS) + (size >> (octave - _CLASS_BITS))
        with fn.loop(0, _KEPT_PER_CLASS) as way:
            yield fn.symbol("kept_blocks").offset(number * _KEPT_PER_CLASS + way, I64)


@contextmanager
def _taken_from(place: Reg) -> Iterator[Reg]:
    fn = place.fn
    block = fn.atomic_update("xchg", place, fn.const(I64, 0)).to(PTR)
    with fn.when(block != 0):
        fn.atomic_update("sub", fn.symbol("kept_bytes"), Header.BYTES.load(block))
        yield block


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
