"""Kernels whose tasks, tiles and scratch follow the sizes of each call, and the entry that runs them."""

import ctypes
import math
import resource
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tracegrad as tg
from tests.interrupts import ctrl_c_in_compiled_code
from tracegrad.codegen_cpu import support
from tracegrad.transforms.jit.cache import Cache


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def rows_and_columns(x, scale):
    weights = np.exp(x * scale)
    shares = weights / weights.sum(1, keepdims=True)
    return shares * scale, shares.sum(0), (shares**2).sum(), shares.max(1, initial=0)


# Around each width of a tail, beyond the stack's room for a row, and with more rows than tasks.
SHAPES = [(3, n) for n in range(35)] + [(0, 5), (1, 300_001), (5, 20_011), (40_003, 3), (1001, 517)]


@pytest.mark.parametrize("dynamic", [True, {"x": 0}])
def test_every_way_of_cutting_gives_numpys_values(dynamic):
    jitted = tg.jit(rows_and_columns, dynamic=dynamic)
    for shape in SHAPES if dynamic is True else [(rows, 37) for rows in (0, 1, 31, 33, 30_001)]:
        args = normal(*shape), normal(shape[1])
        for ours, theirs in zip(jitted(*args), rows_and_columns(*args), strict=True):
            assert_allclose(ours, theirs, rtol=1e-12, strict=True)
    assert jitted.cache_info().compiles == 1


def test_steps_inside_pads_and_on_their_edges():
    def f(x):
        return np.pad(x[1:, 9:], ((1, 0), (0, 9))) + np.pad(x[:-1, :-2] * 3, ((0, 1), (1, 1))), np.roll(x, -3, 1)

    jitted = tg.jit(f, dynamic=True)
    for width in range(9, 80):
        assert_array_equal(jitted(x := normal(4, width)), f(x))
    assert jitted.cache_info().compiles == 1


def test_bits_depend_neither_on_threads_nor_on_the_first_call():
    args, results = (normal(1001, 517), normal(517)), []
    for threads, first in [(1, (1, 1)), (2, (5000, 3)), (5, (2, 9000))]:
        jitted = tg.jit(rows_and_columns, dynamic=True)
        with tg.config(threads=threads):
            jitted(normal(*first), normal(first[1]))
            results.append([x.tobytes() for x in jitted(*args)])
    assert results[0] == results[1] == results[2]


@pytest.mark.parametrize("shape", [(1, 3_000_001), (200_003, 15), (3001, 1001)])
def test_sums_stay_accurate(shape):
    x = np.full(shape, 0.1, np.float32)
    total = tg.jit(lambda x, y: (x * y[:, None]).sum(), dynamic=True)(x, np.ones(len(x), np.float32))
    assert_allclose(total, x.size * float(np.float32(0.1)), rtol=5e-7)


def test_tasks_follow_the_size(monkeypatch):
    counts, real = [], support.address
    signature = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_int64] * 5)

    @signature
    def counting(context, kernel, arguments, tasks, nanoseconds):
        counts.append(tasks)
        return signature(real("tg_parallel", None))(context, kernel, arguments, tasks, nanoseconds)

    spy = ctypes.cast(counting, ctypes.c_void_p).value
    monkeypatch.setattr(support, "address", lambda name, machine: spy if name == "tg_parallel" else real(name, machine))
    jitted = tg.jit(lambda x: np.exp(x).sum(), dynamic=True)
    for size in (0, 100, 20_000, 1_000_000):
        assert jitted(np.zeros(size)) == size
    assert counts[:2] == [1, 1] and 1 < counts[2] < counts[3]


def test_the_native_entry_serves_new_sizes_and_every_path(monkeypatch):
    jitted = tg.jit(lambda x, y: (np.tanh(x + y), x[x > 0]), dynamic=True)
    jitted(normal(3), normal(3))
    jitted(normal(3), normal(1))
    monkeypatch.delattr(Cache, "_run")
    for x, y in [(normal(50_000), normal(50_000)), (normal(9), normal(1)), (normal(0), normal(0))]:
        smooth, chosen = jitted(x, y)
        assert_allclose(smooth, np.tanh(x + y))
        assert_array_equal(chosen, x[x > 0])
        assert all(result.flags.owndata and result.flags.writeable for result in (smooth, chosen))


def test_results_and_temporaries_of_similar_sizes_reuse_their_pages():
    jitted, x = tg.jit(lambda x: np.cumsum(np.cumsum(x)[::-1])[1:] * 2, dynamic=True), np.ones(5_000_000)
    with tg.config(threads=1):
        jitted(x)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        for size in range(len(x) - 5, len(x)):
            jitted(x[:size])
        assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before < 50


def test_concurrent_calls_share_no_memory():
    jitted = tg.jit(lambda x: np.cumsum(np.cumsum(x)[::-1]).sum(), dynamic=True)
    arrays = [np.arange(size) % 7 for size in range(20_000, 20_200)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(jitted, arrays)) == [np.cumsum(np.cumsum(x)[::-1]).sum() for x in arrays]


def test_a_call_that_is_long_for_its_sizes_lets_threads_run_and_can_be_interrupted():
    jitted = tg.jit(lambda x: np.sin(x[1:, None] * x).sum(), dynamic=True)
    assert_allclose(jitted(np.ones(3)), 6 * math.sin(1))
    with ctrl_c_in_compiled_code(), pytest.raises(KeyboardInterrupt):
        jitted(np.ones(60_000))
