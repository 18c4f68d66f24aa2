"""The calling convention of compiled code.

    i32 program(ptr context, ptr slots, ptr arena)     one call runs everything
    i32 kernel(ptr context, ptr arguments, i64 task)   one task of one kernel

Both return a `Status`. `slots` points at each input, constant and output, in that order, all C-contiguous. The slot of
an output with a run-time size points at words that the program fills: the data's address, then each dimension.
`arguments` is a kernel's own array of words. The arena is 64-byte aligned and belongs to one call at a time.

A program whose inputs give run-time sizes also has this, to be called first:

    i64 forecast(ptr slots)
        Fills in the dimensions of the outputs that the caller then allocates, and estimates one thread's nanoseconds.

The runtime library supplies these by name, so object code holds no process address:

    i32 tg_parallel(ptr context, ptr kernel, ptr arguments, i64 tasks, i64 nanoseconds)
        Runs each task once and returns the first status that is not OK. `nanoseconds` estimates one thread's time.
    ptr tg_allocate(ptr context, i64 bytes)    64-byte aligned, or null; freed at the latest when the call ends
    void tg_free(ptr context, ptr memory)
    void tg_release(ptr context)               frees what is still allocated; the caller of `program` calls it
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

from tracegrad.codegen_cpu.machine import Machine
from tracegrad.loops.llvm import I32, I64, PTR, Function, Reg, Ty

KERNEL_PARAMETERS = (PTR, PTR, I64)
EPILOGUE_PARAMETERS = (PTR, PTR, I64, I64, I64, I64)  # see `gemm.problem`
PROGRAM_PARAMETERS = (PTR, PTR, PTR)
FOLLOWING = ("tg_follow_block", "tg_follow_rest")  # see `following`
GEMM_HELPERS = "helpers"  # see `gemm.helpers`
SET_UP = "set_up"  # i32 (), which whoever loads a GEMM routine calls once


def gemm_routine(item_bytes: int, is_plain: bool) -> str:
    """The symbol of the runtime's routine for a matrix product."""
    return f"tg_gemm_{'plain_' if is_plain else ''}f{8 * item_bytes}"


def contraction_routine(item_bytes: int, winograd: str | None) -> str:
    return f"tg_{f'winograd_{winograd}' if winograd else 'contract'}_f{8 * item_bytes}"


def edge_routine(item_bytes: int, columns: int, machine: Machine) -> str | None:
    """The symbol of the kernel for what is left of a contraction's columns after its whole panels, if any are."""
    lanes = machine.vector_bytes // item_bytes
    rest = columns % (machine.panel_vectors * lanes)
    return f"tg_edge_{-(-rest // lanes)}_{'ragged' if rest % lanes else 'whole'}_f{8 * item_bytes}" if rest else None


class Status(IntEnum):
    OK = 0
    CHECK_FAILED = 1
    OUT_OF_MEMORY = 2
    INTERRUPTED = 3
    HOST_ERROR = 4
    TOO_LARGE = 5  # for LAPACK


class Words(IntEnum):
    """The layout of a native record of 64-bit words."""

    @classmethod
    def new(cls, fn: Function, **values: Reg | int) -> Reg:
        """A record on the stack, from its words' names in lower case. Those that are left out are zero."""
        record = fn.stack(I64, len(cls), align=None)
        for word in cls:
            word.store(record, values.pop(word.name.lower(), 0))
        assert not values
        return record

    def address(self, record: Reg) -> Reg:
        return record.offset(self.value, I64)

    def load(self, record: Reg, target: Ty = I64) -> Reg:
        return record.fn.load(target, self.address(record))

    def store(self, record: Reg, value: Reg | int) -> None:
        record.fn.store(value if isinstance(value, Reg) else record.fn.const(I64, value), self.address(record))

    @contextmanager
    def held(self, record: Reg) -> Iterator[None]:
        """For a word that is a lock, and zero while it is free."""
        fn, lock = record.fn, self.address(record)
        with fn.forever() as locking:
            locking.leave_if(fn.compare_exchange(lock, fn.const(I64, 0), 1))
            fn.call("sched_yield", I32)
        yield
        fn.atomic_store(fn.const(I64, 0), lock)


class Context(Words):
    """The 64-bit words of the per-call context. The caller zeroes them, then sets the pointers."""

    FAILED_CHECK = 0  # one more than the number of the check that failed first
    FAILED_VALUE = 1  # the value that it refused
    INTERRUPT = 2  # points at a word that stops the call, between tasks or blocks, once it is not zero
    HOST_FUNCTIONS = 3  # points at a table of `i32 (ptr context, ptr arguments)`
    ALLOCATIONS = 4  # belongs to the allocator
