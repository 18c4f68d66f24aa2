"""Every primitive, and the runtime that it calls, becomes aarch64 code on any host. `.ci/aarch64` runs such code."""

import ctypes
from functools import cache

import numpy as np
import pytest
import scipy.sparse

import tracegrad as tg
from tests.exporting.test_format import GONE_BY_THEN, MADE_BY_PASSES, SAMPLES, STORABLE, TIED_TO_A_PROCESS
from tests.test_foundations import call_host
from tracegrad import distributed as dist
from tracegrad.codegen_cpu import allocator, following, fourier, lists, pool, sorting, sparse, support
from tracegrad.codegen_cpu.entry import dispatch, results
from tracegrad.codegen_cpu.generate import generate
from tracegrad.codegen_cpu.lapack import driver, symbols, threads
from tracegrad.codegen_cpu.machine import NEON
from tracegrad.codegen_cpu.ranks import routines
from tracegrad.exporting.versions import VERSION
from tracegrad.loops.llvm import F32, F64, UNOPTIMIZED, Module
from tracegrad.trace import lift

# tests/exporting checks that these are all there are.
PRIMITIVES = {*STORABLE, *f"{MADE_BY_PASSES} {TIED_TO_A_PROCESS} {GONE_BY_THEN}".split()}
ONLY_ON_A_GPU = {"parallel_scan", "run_sums", "last_turns", "cudnn", "nccl_exchange", "nccl_start", "nccl_wait"}
NEVER_COMPILED = {"undefined", "missing_tangent"}  # they raise
ELF_MACHINE = (183).to_bytes(2, "little")


def sample():
    """An exported function with every primitive that a file may hold: it, its arguments, and its results on x86."""
    stored = tg.load(SAMPLES / f"version_{VERSION}.safetensors")
    arguments = stored["arguments"], np.ones((3, 2)), scipy.sparse.csr_array([[0.0, 1.0], [0.0, 0.0]])
    return tg.load_function(SAMPLES / f"version_{VERSION}.tg", mode="compile"), arguments, stored["results"]


def what_no_file_holds(x, image, filters):
    call_host(print, lift(x))
    from_c = tg.as_op(ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(abs), float)(x)
    sending = dist.send(x * x + from_c, 0, wait=False)
    return dist.recv(x, 0, tag=0), sending.wait(), np.tanh(x @ x), np.sort(x), tg.nn.conv(image, filters)


@cache
def lowered():
    function, arguments, _ = sample()
    arrays = np.ones((64, 64)), np.ones((2, 8, 9, 9)), np.ones((20, 8, 2, 2))
    return function.lower(*arguments, label="static"), tg.jit(what_no_file_holds, fastmath=True).lower(*arrays)


@cache
def programs():
    return [generate(each.optimized, NEON).module for each in lowered()]


def assert_compiles(module):
    assert {piece[18:20] for piece in NEON.object_code(module)} == {ELF_MACHINE}


def test_every_primitive():
    reached = {op.name for each in lowered() for op in each.graph.operations | each.optimized.operations}
    assert PRIMITIVES - reached == ONLY_ON_A_GPU | NEVER_COMPILED
    for module in programs():
        assert_compiles(module)


def routine(name):
    if name.startswith(symbols.DRIVER):
        return driver.generate(name, NEON)
    family = next((family for family in (sorting, sparse) if name in family.WRITERS), None)
    return family.generate(name, NEON) if family else support._write_product(name, NEON)


def test_the_runtime_that_they_call():
    scalar = Module(NEON.features, UNOPTIMIZED)
    for part in (pool, allocator, following, fourier, lists, routines, threads):
        part.define(scalar)
    modules = [scalar]
    for module in (waiting := [*programs(), scalar]):
        for name in module.imports:
            is_ours = name.startswith("tg_") and not name.startswith(symbols.ROUTINE)
            if is_ours and not any(other.defines(name) for other in modules):
                modules.append(routine(name))
                waiting.append(modules[-1])
    for start in ("tg_gemm_", "tg_contract_", "tg_sort_", "tg_quicksort_", "tg_csr_dot_", "tg_driver.svd"):
        assert any(name.startswith(start) for module in modules for name in module.definitions), start
    for module in modules:
        assert_compiles(module)


@pytest.mark.parametrize("part", [dispatch, results], ids=["entry", "pool of results"])
def test_the_way_from_python(part, monkeypatch):
    monkeypatch.setattr(part, "host", lambda: NEON)
    assert_compiles(part._write())


@pytest.mark.parametrize("kind", [F32.vector(4), F64], ids=["vector", "scalar"])
def test_a_clamp_lets_no_signalling_nan_through(kind):
    """fminnm and fmaxnm would, and then a sort would never end."""
    module = NEON.module()
    with module.function("clamp", kind, [kind], export=True) as fn:
        fn.ret(fn.maximum(fn.minimum(fn.args[0], float("inf")), 1))
    assembly = NEON.assembly(module)
    assert "fcm" in assembly and "fminnm" not in assembly and "fmaxnm" not in assembly


def test_this_processor_gives_the_results_that_x86_stored():
    function, arguments, stored = sample()
    for got, want in zip(tg.tree.leaves(function(*arguments, label="static")[0]), tg.tree.leaves(stored), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-9, atol=1e-11, strict=True)
