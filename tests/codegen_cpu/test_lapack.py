"""The drivers: panels and tasks, SciPy's own threads, forks, and sizes that LAPACK cannot count."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.linalg

import tracegrad as tg
from tests.linalg.problems import assert_close, definite, general, regular
from tracegrad.codegen_cpu import support
from tracegrad.codegen_cpu.abi import Context, Status
from tracegrad.codegen_cpu.lapack import symbols
from tracegrad.codegen_cpu.machine import host


def everything(a, p, module=tg.linalg):
    return module.lu_factor(a), module.cholesky(p, lower=True), module.solve_triangular(p, p.T)


compiled = tg.jit(everything, dynamic=True)


@pytest.fixture
def blas_threads():
    """Gets the number of SciPy's threads, which is three for the test."""
    getter, setter = symbols.thread_controls()
    get, set = ctypes.CFUNCTYPE(ctypes.c_int)(getter), ctypes.CFUNCTYPE(None, ctypes.c_int)(setter)
    before = get()
    set(3)
    yield get
    set(before)


@pytest.mark.parametrize("dtype", "dF")
@pytest.mark.parametrize("shape", [(200, 200), (300, 170), (100, 330)])
def test_panels_agree_with_scipy_and_have_the_same_bits_on_any_threads(shape, dtype):
    args = general(*shape, dtype=dtype), definite(shape[1], shape[1], dtype=dtype)
    with tg.config(threads=1):
        alone = compiled(*args)
    assert_close(alone, everything(*args, scipy.linalg))
    with tg.config(threads=4):
        np.testing.assert_equal(compiled(*args), alone)


@pytest.mark.parametrize(("n", "dtype"), [(20, "D"), (70, "d"), (200, "D")])
def test_the_pullback_by_blocks_agrees_with_differences(n, dtype):
    def cost(p):
        return (np.linalg.cholesky(p) * weights).real.sum()

    weights, direction, p = *general(2, n, n, dtype=dtype, seed=1), definite(n, n, dtype=dtype)
    gradient = tg.jit(tg.grad(cost))(p)
    assert_close(gradient, tg.grad(cost)(p))
    slope = (cost(p + 1e-6 * direction) - cost(p - 1e-6 * direction)) / 2e-6
    assert_close(np.vdot(gradient, direction).real, slope, 1e-7)


def test_a_failure_in_a_later_panel():
    p = definite(200, 200)
    p[150, 150] = -1
    with pytest.raises(np.linalg.LinAlgError):
        compiled(p, p)


def test_a_large_stack_is_shared_out():
    a, b = regular(3000, 10, 10), general(3000, 10, 2)
    with tg.config(threads=4):
        assert_close(tg.jit(np.linalg.solve)(a, b), np.linalg.solve(a, b))


def test_concurrent_calls_neither_use_scipys_threads_nor_change_their_number(request):
    args = general(150, 150), definite(150, 150)
    want = compiled(*args)
    get = request.getfixturevalue("blas_threads")
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(lambda _: compiled(*args), range(24)):
            np.testing.assert_equal(result, want)
    assert get() == 3


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_child_forked_while_a_driver_runs_has_scipys_threads_back(blas_threads):
    args = general(150, 150), definite(150, 150)
    want, library = compiled(*args), support._blas_threads()
    ctypes.CFUNCTYPE(None)(library["tg_blas_enter"])()
    try:
        assert blas_threads() == 1
        if not (child := os.fork()):
            try:
                os._exit(not (np.array_equal(compiled(*args)[1], want[1]) and blas_threads() == 3))
            finally:
                os._exit(2)
    finally:
        ctypes.CFUNCTYPE(None)(library["tg_blas_leave"])()
    assert os.waitpid(child, 0)[1] == 0 and blas_threads() == 3


def test_a_size_beyond_int32_is_refused_before_lapack_sees_it():
    """No such array fits here, so a driver that copies nothing is told that it has one."""
    from tracegrad.codegen_cpu.lapack.driver import _WRITERS, driver

    driver("oversized")(lambda job, a, status: status.store(job.lapack("potrf", "U", a.rows, a, a.rows)))
    variant = symbols.Variant("oversized", [np.dtype("d")], [np.dtype("i")], {})
    try:
        address = support.address(variant.symbol, host())
    finally:
        del _WRITERS["oversized"]
    run = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p)(address)
    context, a, status = np.zeros(len(Context), np.int64), np.array([4.0]), np.ones(1, np.int32)
    for side, expected in [(2**32 + 1, Status.TOO_LARGE), (1, Status.OK)]:
        words = np.array([1, a.ctypes.data, side, 1, status.ctypes.data, 1, 1])
        assert run(context.ctypes.data, words.ctypes.data) == expected
        assert a[0] == (2 if expected == Status.OK else 4)
