"""The native sorts, searches and compress, against NumPy."""

from functools import cache

import numpy as np
import pytest

import tracegrad as tg
from tests.graphs import RUNNABLE_MACHINES, built, normal
from tests.numpy.compare import DTYPES
from tracegrad import ops
from tracegrad.codegen_cpu import machine, sorting
from tracegrad.codegen_cpu.sorting.quicksort import WORTH_THREADS
from tracegrad.ir import Type, interpret
from tracegrad.ir.dtypes import INT64
from tracegrad.ops import Builder
from tracegrad.runtime.executable import compile_graph

NATIVE_DTYPES = ["int32", "int64", "float32", "float64"]
LENGTHS = [*range(70), 127, 128, 129, 1000, WORTH_THREADS + 77]


def with_any_shapes(function, *types, target=None):
    """Compiles `function` once. Its arguments are scalars, or matrices with one number of rows."""
    builder = Builder()
    rows = builder.input(Type(INT64)).value
    inputs = [
        builder.input(Type(np.dtype(dtype), (rows, builder.input(Type(INT64)).value) if is_matrix else ()))
        for dtype, is_matrix in types
    ]
    compiled = compile_graph(builder.finish(function(*inputs)), machine=target)

    def run(*arrays):
        words = [len(arrays[0]), *(word for x in arrays for word in ((x.shape[1], x) if np.ndim(x) else (x,)))]
        return compiled(list(map(np.asarray, words)))

    return run


@cache
def windows(dtype, target=None):
    def both(x, start, count):
        return [ops.ranked(op, x, start.value, count.value) for op in (ops.sort, ops.argsort)]

    return with_any_shapes(both, (dtype, True), (INT64, False), (INT64, False), target=target)


def searches(table, wanted):
    return [table.builder.apply(op, [table, wanted], {})[0] for op in (ops.search_left, ops.search_right)]


def awkward_rows(dtype, length, rng):
    """Any bits at all, few distinct values, extremes, runs, and clusters that differ only in their last bits."""
    dtype = np.dtype(dtype)
    unsigned = f"u{dtype.itemsize}"
    bits = rng.integers(0, 2 if dtype.kind == "b" else 256, length * dtype.itemsize, np.uint8).view(dtype)
    if dtype.kind in "iu":
        extremes = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1], dtype)
    else:
        extremes = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan, 1]).astype(dtype)
    few, ramp = rng.choice(bits[:3], length) if length else bits, np.arange(length)
    clusters = (few.view(unsigned) ^ rng.integers(0, 2 if dtype.kind == "b" else 100, length, unsigned)).view(dtype)
    runs = [x.astype(dtype) for x in (ramp, ramp[::-1], np.minimum(ramp, ramp[::-1]), ramp % 7, 0 * ramp)]
    return np.stack([bits, few, rng.choice(extremes, length), clusters, *runs])


def comparable(x):
    with np.errstate(invalid="ignore"):  # signalling NaN
        return x.astype(np.float32) if x.dtype.name == "bfloat16" else x


def assert_window(x, start, count, target=None):
    values, order = windows(x.dtype, target)(x, start, count)
    wanted = np.argsort(comparable(x), kind="stable")[:, start : start + count]
    np.testing.assert_array_equal(order, wanted, strict=True)
    assert values.dtype == x.dtype
    np.testing.assert_array_equal(comparable(values), np.take_along_axis(comparable(x), wanted, 1))


@pytest.mark.parametrize("target", RUNNABLE_MACHINES, ids=lambda target: target.cpu)
@pytest.mark.parametrize("dtype", NATIVE_DTYPES)
def test_whole_rows_and_windows_of_every_length(dtype, target):
    rng = np.random.default_rng(0)
    for length in LENGTHS:
        x, (start, stop) = awkward_rows(dtype, length, rng), sorted(rng.integers(0, length + 1, 2))
        for window in {(0, length), (start, stop - start), (length // 2, min(length, 1))}:
            assert_window(x, *window, target)


@pytest.mark.parametrize("dtype", [dtype for dtype in DTYPES if dtype.name not in NATIVE_DTYPES], ids=str)
def test_the_other_dtypes(dtype):
    x = awkward_rows(dtype, 300, np.random.default_rng(0))
    assert_window(x, 0, 300)
    assert_window(x, 280, 9)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_negative_zeros_come_first_in_both_modes(dtype):
    x = np.tile(np.array([0.0, -0.0, -np.nan, -1], dtype), 50)
    graph = built(lambda x: ops.ranked(ops.sort, x), x)
    for (result,) in (compile_graph(graph)([x]), interpret(graph, [x])):
        np.testing.assert_array_equal(np.signbit(result), np.arange(200) < 100)


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_any_number_of_threads(threads):
    with tg.config(threads=threads):
        assert_window(normal(1, 4 * WORTH_THREADS).round(3), 0, 4 * WORTH_THREADS)
        assert_window(normal(1, 4 * WORTH_THREADS), 5000, 20)
        assert_window(normal(2001, 9), 0, 9)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_searches(dtype):
    rng, search = np.random.default_rng(0), with_any_shapes(searches, (dtype, True), (dtype, True))
    for length, count in [(0, 3), (3, 0), (1, 1), (2, 8), (7, 9), (64, 17), (100, 700)]:
        unsorted, wanted = awkward_rows(dtype, length, rng), awkward_rows(dtype, count, rng)
        table = np.take_along_axis(unsorted, np.argsort(comparable(unsorted)), 1)
        for found, side in zip(search(table, wanted), ("left", "right"), strict=True):
            rows = zip(comparable(table), comparable(wanted), strict=True)
            np.testing.assert_array_equal(found, [np.searchsorted(*row, side) for row in rows])
        assert all(((found >= 0) & (found <= length)).all() for found in search(unsorted, wanted))


def positions(mask, count):
    vector = mask.reshape(mask.shape[1:])
    return mask.builder.apply(ops.nonzero, [vector, count], {"shape": (count.value,)})


@pytest.mark.parametrize("target", RUNNABLE_MACHINES, ids=lambda target: target.cpu)
def test_compress(target):
    rng, compress = np.random.default_rng(0), with_any_shapes(positions, (bool, True), (INT64, False), target=target)
    for length in LENGTHS:
        for density in (0, 0.003, 0.5, 1):
            mask = rng.random((1, length)) < density
            np.testing.assert_array_equal(compress(mask, mask.sum())[0], np.flatnonzero(mask))


def test_compress_keeps_to_a_count_that_the_mask_no_longer_has():
    mask, compress = np.arange(1000)[None] % 2 == 1, with_any_shapes(positions, (bool, True), (INT64, False))
    np.testing.assert_array_equal(compress(mask, 100)[0], np.arange(1, 200, 2))
    np.testing.assert_array_equal(compress(mask, 503)[0], [*range(1, 1000, 2), 0, 0, 0])


@pytest.mark.parametrize("target", [machine.AVX512, machine.NEON], ids=["avx512", "neon"])
@pytest.mark.parametrize("name", ["quicksort_f32", "sort_f64", "argsort_f32", "search_left_i64", "nonzero_bool"])
def test_other_instruction_sets_compile(name, target):
    assert f"tg_{name}:" in target.assembly(sorting.generate(f"tg_{name}", target))
