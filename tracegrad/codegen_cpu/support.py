"""The runtime library that compiled programs call. Each part is compiled and loaded once a process, on first use."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable, Iterable, Mapping
from functools import cache

from tracegrad import configuration
from tracegrad.codegen_cpu import allocator, contraction, following, fourier, gemm, lists, pool, sorting, sparse
from tracegrad.codegen_cpu.gemm import workspace
from tracegrad.codegen_cpu.machine import Library, Machine, host, lock
from tracegrad.loops.llvm import F32, F64, UNOPTIMIZED, Module

_CORE_SYMBOLS = ("tg_parallel", "tg_allocate", "tg_free", "tg_release", pool.STATE)
_GEMM_ELEMENTS = {"tg_gemm_f32": F32, "tg_gemm_f64": F64}


def address(name: str, machine: Machine) -> int:
    """The address of a runtime symbol, valid until the process ends."""
    with lock:
        if name in _CORE_SYMBOLS:
            return _core()[name]
        if name in _GEMM_ELEMENTS:
            return _gemm(name, machine)[name]
        if name in contraction.ELEMENTS:
            return _contraction(name, machine)[name]
        if name.startswith("tg_winograd_"):
            return _winograd(name, machine)[name]
        if name in following.SYMBOLS:
            return _following()[name]
        if name in lists.WRITERS:
            return _lists()[name]
        if name in sorting.WRITERS:
            return _routine(sorting.generate, name, machine)[name]
        if name in sparse.WRITERS:
            return _routine(sparse.generate, name, machine)[name]
        if name == fourier.ROUTINE:
            return _fourier()[name]
        if name.startswith("tg_driver."):
            return _driver(name, machine)[name]
    raise KeyError(f"the runtime library has no symbol {name!r}")


def imports(module: Module, machine: Machine) -> dict[str, int]:
    """The addresses of the runtime symbols that `module` uses."""
    return {name: address(name, machine) for name in module.imports if name.startswith("tg_")}


def _load_for_good(code: bytes, exports: Iterable[str], imported: Mapping[str, int] | None = None) -> Library:
    library = Library(code, exports, imported)
    # Workers and daemon threads may still be running this code while the interpreter clears its modules.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))
    return library


@cache
def _core() -> Library:
    # Optimising would double the time to compile this code, and save a few nanoseconds a task.
    module = Module(host().features, UNOPTIMIZED)
    pool.define(module)
    allocator.define(module)
    library = _load_for_good(host().object_code(module), _CORE_SYMBOLS)
    state = (ctypes.c_int64 * (pool.STATE_BYTES // 8)).from_address(library[pool.STATE])

    def follow_config() -> None:
        state[pool.Pool.THREADS] = configuration.config.threads

    def forget_workers() -> None:
        ctypes.memset(state, 0, pool.STATE_BYTES)
        follow_config()

    configuration.listeners.append(follow_config)
    os.register_at_fork(after_in_child=forget_workers)
    follow_config()
    return library


@cache
def _following() -> Library:
    module = Module(host().features, UNOPTIMIZED)
    following.define(module)
    return _load_for_good(host().object_code(module), following.SYMBOLS, imports(module, host()))


@cache
def _lists() -> Library:
    module = Module(host().features)
    lists.define(module)
    return _load_for_good(host().object_code(module), lists.WRITERS, imports(module, host()))


@cache
def _fourier() -> Library:
    module = Module(host().features, UNOPTIMIZED)
    fourier.define(module)
    library = _load_for_good(host().object_code(module), (fourier.ROUTINE, fourier.LOOPS), imports(module, host()))
    fourier.fill_loops(library[fourier.LOOPS])
    return library


@cache
def _contraction(name: str, machine: Machine) -> Library:
    module = contraction.generate(name, machine)
    return _load_for_good(machine.object_code(module), (name, *contraction.SHARED), imports(module, machine))


@cache
def _winograd(name: str, machine: Machine) -> Library:
    from tracegrad.codegen_cpu import winograd

    module, direct = winograd.generate(name, machine), _contraction(f"tg_contract_{name[-3:]}", machine)
    shared = {symbol: direct[symbol] for symbol in contraction.SHARED}
    return _load_for_good(machine.object_code(module), [name], imports(module, machine) | shared)


@cache
def _routine(generate: Callable[[str, Machine], Module], name: str, machine: Machine) -> Library:
    module = generate(name, machine)
    return _load_for_good(machine.object_code(module), [name], imports(module, machine))


@cache
def _gemm(name: str, machine: Machine) -> Library:
    module = gemm.generate(name, _GEMM_ELEMENTS[name], machine)
    library = _load_for_good(machine.object_code(module), (name, workspace.SET_UP), imports(module, machine))
    if error := ctypes.PYFUNCTYPE(ctypes.c_int32)(library[workspace.SET_UP])():
        raise OSError(error, f"cannot make thread-local storage for {name}: {os.strerror(error)}")
    return library


@cache
def _driver(name: str, machine: Machine) -> Library:
    from tracegrad.codegen_cpu.lapack import driver, symbols, threads

    def find(symbol: str) -> int:
        if symbol.startswith(symbols.ROUTINE):
            return symbols.routine_address(symbol)
        return _blas_threads()[symbol] if symbol in threads.SYMBOLS else address(symbol, machine)

    module = driver.generate(name, machine)
    imported = {symbol: find(symbol) for symbol in module.imports if symbol.startswith("tg_")}
    return _load_for_good(machine.object_code(module), [name], imported)


@cache
def _blas_threads() -> Library:
    from tracegrad.codegen_cpu.lapack import symbols, threads

    module = Module(host().features, UNOPTIMIZED)
    threads.define(module)
    library = _load_for_good(host().object_code(module), threads.SYMBOLS)
    state = (ctypes.c_int64 * len(threads.Blas)).from_address(library[threads.STATE])
    state[threads.Blas.GET], state[threads.Blas.SET] = symbols.thread_controls() or (0, 0)
    os.register_at_fork(after_in_child=ctypes.PYFUNCTYPE(None)(library[threads.AFTER_FORK]))
    return library
