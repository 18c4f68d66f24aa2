"""Holds SciPy's BLAS to one thread while any driver runs, and then gives it back the number that it had.

Its own threads would spin on the cores that our pool needs, and its results depend on how many there are.
"""

from __future__ import annotations

from tracegrad.codegen_cpu.abi import Words
from tracegrad.loops.llvm import I32, I64, PTR, VOID, Module, Reg

ENTER, LEAVE, AFTER_FORK, STATE = SYMBOLS = ("tg_blas_enter", "tg_blas_leave", "tg_blas_after_fork", "tg_blas")


class Blas(Words):
    GET = 0  # these two are written from Python, and stay null if the library has no such functions
    SET = 1
    LOCK = 2
    DRIVERS = 3  # that are running
    THREADS = 4  # to give back, or 0


def define(module: Module) -> None:
    module.zeroed_data(STATE, 8 * len(Blas))
    with module.function(ENTER, VOID, (), export=True) as fn, Blas.LOCK.held(state := fn.symbol(STATE)):
        Blas.DRIVERS.store(state, Blas.DRIVERS.load(state) + 1)
        with fn.when(Blas.GET.load(state) != 0):
            threads = fn.call(Blas.GET.load(state, PTR), I32)
            with fn.when(threads > 1):
                Blas.THREADS.store(state, threads.to(I64))
                fn.call(Blas.SET.load(state, PTR), VOID, fn.const(I32, 1))

    with module.function(LEAVE, VOID, (), export=True) as fn, Blas.LOCK.held(state := fn.symbol(STATE)):
        Blas.DRIVERS.store(state, Blas.DRIVERS.load(state) - 1)
        with fn.when(Blas.DRIVERS.load(state) == 0):
            _give_back(state)

    with module.function(AFTER_FORK, VOID, (), export=True) as fn:  # the threads that ran drivers are gone
        state = fn.symbol(STATE)
        Blas.LOCK.store(state, 0)
        Blas.DRIVERS.store(state, 0)
        _give_back(state)


def _give_back(state: Reg) -> None:
    fn, threads = state.fn, Blas.THREADS.load(state)
    with fn.when(threads != 0):
        with fn.when(fn.call(Blas.GET.load(state, PTR), I32) == 1):  # or else the user has set it meanwhile
            fn.call(Blas.SET.load(state, PTR), VOID, threads.to(I32))
        Blas.THREADS.store(state, 0)
