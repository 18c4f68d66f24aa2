"""The runtime library that compiled programs call. Each part is loaded once a process, on first use.

Parts come from the disk cache if they can, so a generator is imported only where it is needed.
"""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial

from tracegrad import configuration, ops
from tracegrad.codegen_cpu import allocator, pool
from tracegrad.codegen_cpu.abi import FOLLOWING, GEMM_HELPERS, SET_UP, contraction_routine, edge_routine, gemm_routine
from tracegrad.codegen_cpu.machine import Library, Machine, ObjectCode, host, lock
from tracegrad.ir import Node
from tracegrad.ir.dtypes import accumulator
from tracegrad.loops.llvm import UNOPTIMIZED, Module
from tracegrad.passes.simplify.decompose import needs_gemm

_CORE_SYMBOLS = ("tg_parallel", "tg_allocate", "tg_free", "tg_release", pool.STATE)


def address(name: str, machine: Machine) -> int:
    """The address of a runtime symbol, valid until the process ends."""
    with lock:
        if name in _CORE_SYMBOLS:
            return _core()[name]
        load = next((load for start, load in _PARTS.items() if name.startswith(start)), _on_arrays)
        return load(name, machine)[name]


def imports(module: Module | ObjectCode, machine: Machine) -> dict[str, int]:
    """The addresses of the runtime symbols that `module` uses."""
    return {name: address(name, machine) for name in module.imports if name.startswith("tg_")}


def loaders(module: Module, machine: Machine) -> list[Callable[[], object]]:
    """For the parts beyond the core that `module` uses, so that they can be loaded while it is being compiled."""
    names = (name for name in module.imports if name.startswith("tg_") and name not in _CORE_SYMBOLS)
    return [partial(address, name, machine) for name in names]


def prepare_for(nodes: Iterable[Node], machine: Machine) -> None:
    """Starts on the routines for the products among them, which take LLVM longer than most programs do."""
    for node in nodes:
        if node.op is ops.dot and needs_gemm(*node.inputs):
            item_bytes = accumulator(node.outputs[0].dtype).itemsize
            begin_product(gemm_routine(item_bytes, is_plain=True), machine)
            if any(operand.node and operand.node.op is ops.transpose for operand in node.inputs):
                begin_product(gemm_routine(item_bytes, is_plain=False), machine)
        elif node.op is ops.contract:
            for name in _contraction_routines(node, machine):
                begin_product(name, machine)


def begin_product(name: str, machine: Machine) -> None:
    machine.begin_routine(name, partial(_write_product, name, machine))


def _contraction_routines(node: Node, machine: Machine) -> list[str]:
    """Each of Winograd's routines calls parts of those before it."""
    item_bytes, columns, roles = node.outputs[0].dtype.itemsize, node.inputs[1].shape[-1], [None, "output", "filters"]
    assert isinstance(columns, int)
    names = [contraction_routine(item_bytes, role) for role in roles[: roles.index(node.params.get("winograd")) + 1]]
    return [*names, *filter(None, [edge_routine(item_bytes, columns, machine)])]


def _load(code: ObjectCode, exports: Iterable[str], machine: Machine, more: Mapping[str, int] = {}) -> Library:
    found = {name: address(name, machine) for name in code.imports if name.startswith("tg_") and name not in more}
    library = Library(code.pieces, exports, {**found, **more})
    # Workers and daemon threads may still be running this code while the interpreter clears its modules.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))
    return library


def _load_scalar(name: str, exports: Iterable[str], *definitions: Callable[[Module], None], attributes: str) -> Library:
    """A part that has no vector code, and so serves programs for every instruction set."""

    def write() -> Module:
        module = Module(host().features, attributes)
        for define in definitions:
            define(module)
        return module

    return _load(host().routine(name, write), exports, host())


@cache
def _core() -> Library:
    # Optimising would double the time to compile this code, and save a few nanoseconds a task.
    library = _load_scalar("thread pool", _CORE_SYMBOLS, pool.define, allocator.define, attributes=UNOPTIMIZED)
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
    def define(module: Module) -> None:
        from tracegrad.codegen_cpu import following

        following.define(module)

    return _load_scalar("followers", FOLLOWING, define, attributes=UNOPTIMIZED)


@cache
def _lists() -> Library:
    from tracegrad.codegen_cpu import lists

    return _load_scalar("lists", lists.WRITERS, lists.define, attributes="")


@cache
def _ranks() -> Library:
    from tracegrad.codegen_cpu.ranks import layout, routines

    return _load_scalar("messages between ranks", layout.SYMBOLS, routines.define, attributes=UNOPTIMIZED)


@cache
def _fourier() -> Library:
    from tracegrad.codegen_cpu import fourier

    library = _load_scalar("FFT", (fourier.ROUTINE, fourier.LOOPS), fourier.define, attributes=UNOPTIMIZED)
    fourier.fill_loops(library[fourier.LOOPS])
    return library


def _write_product(name: str, machine: Machine) -> Module:
    if name.startswith("tg_gemm_"):
        from tracegrad.codegen_cpu import gemm

        return gemm.generate(name, machine)
    if name.startswith("tg_winograd_"):
        from tracegrad.codegen_cpu import winograd

        return winograd.generate(name, machine)
    from tracegrad.codegen_cpu import contraction

    return (contraction.generate_edge if name.startswith("tg_edge_") else contraction.generate)(name, machine)


def _product(name: str, machine: Machine) -> ObjectCode:
    return machine.routine(name, partial(_write_product, name, machine))


@cache
def _contraction(name: str, machine: Machine) -> Library:
    from tracegrad.codegen_cpu import contraction

    return _load(_product(name, machine), (name, *contraction.SHARED), machine)


@cache
def _edge(name: str, machine: Machine) -> Library:
    return _load(_product(name, machine), [name], machine)


@cache
def _winograd(name: str, machine: Machine) -> Library:
    from tracegrad.codegen_cpu import contraction, winograd

    direct = _contraction(f"tg_contract_{name[-3:]}", machine)
    shared, output = {symbol: direct[symbol] for symbol in contraction.SHARED}, name.replace("filters", "output")
    if name == output:
        return _load(_product(name, machine), (name, *winograd.SHARED), machine, shared)
    shared |= {symbol: _winograd(output, machine)[symbol] for symbol in winograd.SHARED}
    return _load(_product(name, machine), [name], machine, shared)


@cache
def _on_arrays(name: str, machine: Machine) -> Library:
    from tracegrad.codegen_cpu import sorting, sparse

    for family in (sorting, sparse):
        if name in family.WRITERS:
            return _load(machine.routine(name, partial(family.generate, name, machine)), [name], machine)
    raise KeyError(f"the runtime library has no symbol {name!r}")


@cache
def _gemm(name: str, machine: Machine) -> Library:
    if "_plain_" in name:
        library = _load(_product(name, machine), (name, SET_UP, GEMM_HELPERS), machine)
    else:
        core = _gemm(name.replace("gemm", "gemm_plain"), machine)
        library = _load(_product(name, machine), (name, SET_UP), machine, {GEMM_HELPERS: core[GEMM_HELPERS]})
    if error := ctypes.PYFUNCTYPE(ctypes.c_int32)(library[SET_UP])():
        raise OSError(error, f"cannot make thread-local storage for {name}: {os.strerror(error)}")
    return library


@cache
def _driver(name: str, machine: Machine) -> Library:
    from tracegrad.codegen_cpu.lapack import driver, symbols, threads

    code = machine.routine(name, partial(driver.generate, name, machine))
    routines = {x: symbols.routine_address(x) for x in code.imports if x.startswith(symbols.ROUTINE)}
    controls = {x: _blas_threads()[x] for x in code.imports if x in threads.SYMBOLS}
    return _load(code, [name], machine, routines | controls)


@cache
def _blas_threads() -> Library:
    from tracegrad.codegen_cpu.lapack import symbols, threads

    library = _load_scalar("BLAS threads", threads.SYMBOLS, threads.define, attributes=UNOPTIMIZED)
    state = (ctypes.c_int64 * len(threads.Blas)).from_address(library[threads.STATE])
    state[threads.Blas.GET], state[threads.Blas.SET] = symbols.thread_controls() or (0, 0)
    os.register_at_fork(after_in_child=ctypes.PYFUNCTYPE(None)(library[threads.AFTER_FORK]))
    return library


# By how a symbol's name starts.
_PARTS: dict[str, Callable[[str, Machine], Library]] = {
    "tg_gemm_": _gemm,
    "tg_contract_": _contraction,
    "tg_edge_": _edge,
    "tg_winograd_": _winograd,
    "tg_driver.": _driver,
    "tg_follow": lambda *_: _following(),
    "tg_list_": lambda *_: _lists(),
    "tg_ranks_": lambda *_: _ranks(),
    "tg_fourier": lambda *_: _fourier(),
}
