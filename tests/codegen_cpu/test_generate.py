import numpy as np
import pytest

import tracegrad as tg
from tests.graphs import RUNNABLE_MACHINES, assert_agree, assert_compiles, normal, traced
from tests.guard_pages import between_guard_pages
from tracegrad.codegen_cpu import machine
from tracegrad.codegen_cpu.generate import generate
from tracegrad.runtime.pipeline import optimize


def module_of(f, *arrays, target=machine.AVX2):
    return generate(optimize(traced(f, *arrays)), target).module


@pytest.mark.parametrize(
    ("target", "register"), [(machine.AVX2, "%ymm"), (machine.AVX512, "%zmm"), (machine.NEON, ".4s")]
)
def test_one_source_fills_each_machines_vectors(target, register):
    module = module_of(lambda x: np.exp(x).sum(), np.ones(100_000, "float32"), target=target)
    assert register in target.assembly(module)
    assert module.imports == ["tg_parallel"]


def test_no_fused_multiply_add_unless_asked_for():
    x, y = np.full(100, 0.1), np.full(100, 0.7)

    def f(a, b, c, d):
        return a * b - c * d

    assert not tg.jit(f)(x, y, x, y).any()
    assert "fmuladd" in tg.jit(f, fastmath=True).lower(x, y, x, y).llvm_ir()


def test_results_do_not_depend_on_the_number_of_threads():
    @tg.jit
    def f(x, i):
        return x.sum(), x.sum(0), np.exp(x).var(), (x @ x.T).sum(1), tg.grad(lambda v: (v[i] * x).sum())(x[0, :9])

    x, results = normal(700, 900, dtype="float32"), []
    for threads in (1, 2, 5):
        with tg.config(threads=threads):
            results.append(f(x, np.arange(x.size).reshape(x.shape) % 9))
    assert_agree(results[1], results[0])
    assert_agree(results[2], results[0])


@pytest.mark.parametrize("target", RUNNABLE_MACHINES, ids=lambda target: target.cpu)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("shape", [(5000,), (3_000_001,), (100_000, 13), (3, 400_000)])
def test_sums_are_as_accurate_as_pairwise_ones(target, dtype, shape):
    x, eps = np.full(shape, 0.3, dtype), np.finfo(dtype).eps
    graph = traced(lambda x, v: ((x * v).sum(), x.sum(-1)), x, x.reshape(-1)[: shape[-1]])
    whole, rows = assert_compiles(graph, [x, np.ones(shape[-1], dtype)], 20 * eps, target)
    assert abs(whole / (float(x.flat[0]) * x.size) - 1) < 4 * eps
    assert np.abs(rows / (float(x.flat[0]) * shape[-1]) - 1).max() < 4 * eps


@pytest.mark.parametrize("special", [[np.inf], [-np.inf], [np.nan], [np.inf, -np.inf], [1e308, 1e308]])
def test_long_reductions_keep_infinities_and_nans(special):
    x = np.zeros(200_000)
    x[[777, 150_001][: len(special)]] = special
    assert_compiles(traced(lambda x: (x.sum(), x.max(), x.min(), x.argmax()), x), [x])


def test_a_sum_of_negative_zeros_is_zero_as_in_numpy():
    for n in (1, 3, 100):
        assert np.signbit(tg.jit(np.sum)(-np.zeros(n))) == np.signbit(np.sum(-np.zeros(n)))


@pytest.mark.parametrize("target", RUNNABLE_MACHINES, ids=lambda target: target.cpu)
@pytest.mark.parametrize(("dtype", "n"), [("uint8", 7), ("int16", 37), ("float32", 3001), ("float64", 2048)])
def test_nothing_is_read_outside_an_array(target, dtype, n):
    def f(x):
        flat = x.reshape(-1)
        return x + 1, x.sum(1), flat[::-1] * 2, flat[2::3] * 2, np.pad(flat, 5), np.roll(x, 1, 0), np.cumsum(x, 0)

    x = (np.arange(3 * n) % 5).astype(dtype).reshape(n, 3)
    for at_end in (False, True):
        assert_compiles(traced(f, x), [between_guard_pages(x, at_end)], target=target)


def test_a_narrow_partial_vector_writes_nothing_past_its_end():
    def f(x):
        rows = (x % 7).astype(np.uint8)
        return np.concatenate([rows[::-1]] * 3 + [rows] * 3)[::-1], rows

    x = np.arange(17)
    assert_compiles(traced(f, x), [x])


def test_a_long_program_is_many_small_functions_that_repeat():
    def chain(steps):
        def f(x):
            for _ in range(steps):
                x = x + np.sin(x)
            return x

        return str(module_of(f, np.ones(4)))

    assert chain(2000).count("define ") <= chain(1000).count("define ") + 1


@pytest.mark.parametrize("shape", [(40,), (40, 3), (30_000, 2)])
def test_a_scatter_to_one_known_place_zeroes_the_others(shape):
    def f(x, w):
        return np.cos(tg.grad(lambda x: (x[np.full(shape, 2)] * w).sum())(x)), np.cumsum(x) + 1e9

    arrays = [normal(5), normal(*shape)]
    assert_compiles(traced(f, *arrays), arrays, 1e-9)


def test_only_streams_that_crowd_the_cache_are_prefetched():
    def blend(a, b):
        return 2 * a + b

    compiled, x = tg.jit(blend), np.arange(700_001.0)
    assert "llvm.prefetch" in compiled.lower(x, x[::-1].copy()).llvm_ir()
    assert "llvm.prefetch" not in compiled.lower(x[:100_000], x[:100_000]).llvm_ir()
    np.testing.assert_array_equal(compiled(x, x[::-1].copy()), x + 700_000)


@pytest.mark.parametrize(("size", "is_optimized"), [(4, False), (4000, True)])
def test_a_kernel_of_a_few_nanoseconds_is_not_optimised(size, is_optimized):
    text = str(tg.jit(lambda x: x * 2 + 1).lower(np.ones(size)).llvm_ir())
    headers = [line for line in text.splitlines() if line.startswith("define") and "@kernel" in line]
    assert {"optnone" not in header for header in headers} == {is_optimized}
