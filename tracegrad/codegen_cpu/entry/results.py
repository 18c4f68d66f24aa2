"""The allocator of large results: aligned blocks that are kept when freed, so that the next call has no page faults.

NumPy calls an allocator with the GIL held, which is all the locking that the pool needs.
"""

from __future__ import annotations

import ctypes
from functools import cache

from tracegrad.codegen_cpu.abi import Words
from tracegrad.codegen_cpu.allocator import size_class
from tracegrad.codegen_cpu.entry import cpython
from tracegrad.codegen_cpu.entry.cpython import immortal
from tracegrad.codegen_cpu.entry.dispatch import load
from tracegrad.codegen_cpu.entry.steps import ALIGNMENT
from tracegrad.codegen_cpu.machine import host, lock
from tracegrad.loops.llvm import I32, I64, PTR, U64, UNOPTIMIZED, VOID, Function, Module, Reg

MOST_BLOCKS = 256
MOST_BYTES = 256 << 20
_LARGEST_BLOCK = 1 << 62
# A load waits for earlier stores to the same place in any page. NumPy's large arrays start just after a page does, so
# a result that started a little further on would stall the loop that writes it. Large ones start in mid-page.
_PAGE = 4096
_STAGGERED_FROM = 1 << 20
_NAME = "result pool"
_FUNCTIONS = ("take", "take_zeroed", "resize", "give_back")
_CAPSULE_NAME = immortal(b"mem_handler")


class Block(Words):
    """The words before a block's data."""

    START = -2
    BYTES = -1


class Kept(Words):
    COUNT = 0
    BYTES = 1
    BLOCKS = 2  # oldest first


class _Handler(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char * 127),
        ("version", ctypes.c_uint8),
        ("context", ctypes.c_void_p),
        ("functions", ctypes.c_void_p * len(_FUNCTIONS)),
    )


def prepare() -> None:
    """Starts on compiling it, beside a program that will need it."""
    host().begin_routine(_NAME, _write)


def is_loaded() -> bool:
    return bool(_allocator.cache_info().currsize)


def allocator() -> object:
    """The capsule to give to `PyDataMem_SetHandler`."""
    with lock:
        return _allocator()


@cache
def _allocator() -> object:
    # Fresh memory comes from NumPy's own allocator, which asks for huge pages.
    usual_capsule = cpython.word(cpython.address("PyDataMem_DefaultHandler"))
    usual = _Handler.from_address(cpython.capsule_pointer(usual_capsule, _CAPSULE_NAME))
    code = host().routine(_NAME, _write)
    library = load(code, list(_FUNCTIONS), {"numpy_malloc": usual.functions[0], "numpy_free": usual.functions[3]})
    handler = immortal(_Handler(b"tracegrad", 1, usual.context, tuple(library[name] for name in _FUNCTIONS)))
    parameters = (ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
    new_capsule = cpython.python_function("PyCapsule_New", ctypes.py_object, *parameters)
    return immortal(new_capsule(ctypes.addressof(handler), _CAPSULE_NAME, None))


def _kept_at(fn: Function, position: Reg | int) -> Reg:
    return Kept.BLOCKS.address(fn.symbol("kept")).offset(position, PTR)


def _padding(size: Reg) -> Reg:
    return size.fn.select(size >= _STAGGERED_FROM, size.fn.const(I64, _PAGE), 0) + 2 * ALIGNMENT


def _write() -> Module:
    module = Module(host().features, UNOPTIMIZED)
    module.zeroed_data("kept", 8 * (Kept.BLOCKS + MOST_BLOCKS + 1))

    with module.function("remove", PTR, (I64,)) as fn:
        (position,), kept = fn.args, fn.symbol("kept")
        block, count = fn.load(PTR, _kept_at(fn, position)), Kept.COUNT.load(kept) - 1
        fn.call("memmove", PTR, _kept_at(fn, position), _kept_at(fn, position + 1), (count - position) * 8)
        Kept.COUNT.store(kept, count)
        Kept.BYTES.store(kept, Kept.BYTES.load(kept) - Block.BYTES.load(block))
        fn.ret(block)

    with module.function("take", PTR, (PTR, I64), export=True) as fn:
        context, size = fn.args[0], size_class(fn.minimum(fn.args[1].to(U64), _LARGEST_BLOCK).to(I64))
        count = Kept.COUNT.load(fn.symbol("kept"))
        with fn.loop(1, count + 1) as age:  # the newest is the likeliest to be in a cache
            with fn.when(Block.BYTES.load(fn.load(PTR, _kept_at(fn, count - age))) == size):
                fn.ret(fn.call("remove", PTR, count - age))
        start = fn.call("numpy_malloc", PTR, context, size + _padding(size))
        with fn.when(start == 0):
            fn.ret(0)
        first = (start.to(I64) + 2 * ALIGNMENT) & -ALIGNMENT
        block = (first + fn.select(size >= _STAGGERED_FROM, (_PAGE // 2 - first) & (_PAGE - 1), 0)).to(PTR)
        Block.START.store(block, start)
        Block.BYTES.store(block, size)
        fn.ret(block)

    with module.function("discard", VOID, (PTR, PTR)) as fn:
        context, block = fn.args
        size = Block.BYTES.load(block)
        fn.call("numpy_free", VOID, context, Block.START.load(block, PTR), size + _padding(size))

    with module.function("give_back", VOID, (PTR, PTR), export=True) as fn:
        (context, block), kept = fn.args, fn.symbol("kept")
        with fn.when(block == 0):
            fn.ret()
        with fn.when(Block.BYTES.load(block) > MOST_BYTES):
            fn.call("discard", VOID, context, block)
            fn.ret()
        fn.store(block, _kept_at(fn, Kept.COUNT.load(kept)))
        Kept.COUNT.store(kept, Kept.COUNT.load(kept) + 1)
        Kept.BYTES.store(kept, Kept.BYTES.load(kept) + Block.BYTES.load(block))
        with fn.forever() as trimming:
            trimming.leave_if((Kept.COUNT.load(kept) <= MOST_BLOCKS) & (Kept.BYTES.load(kept) <= MOST_BYTES))
            fn.call("discard", VOID, context, fn.call("remove", PTR, fn.const(I64, 0)))

    with module.function("take_zeroed", PTR, (PTR, I64, I64), export=True) as fn:
        context, count, itemsize = fn.args
        block = fn.call("take", PTR, context, count * itemsize)
        with fn.when(block != 0):
            fn.call("memset", PTR, block, fn.const(I32, 0), count * itemsize)
        fn.ret(block)

    with module.function("resize", PTR, (PTR, PTR, I64), export=True) as fn:
        context, old, size = fn.args
        block = fn.call("take", PTR, context, size)
        with fn.when((block != 0) & (old != 0)):
            fn.call("memcpy", PTR, block, old, fn.minimum(size, Block.BYTES.load(old)))
            fn.call("discard", VOID, context, old)
        fn.ret(block)
    return module
