"""The native sparse routines, at sizes that are cut into tasks."""

import numpy as np
import pytest
import scipy.sparse as sp

import tracegrad as tg
from tests.sparse.matrices import close, normal, with_indices
from tracegrad.codegen_cpu import machine, sparse
from tracegrad.sparse.host import is_canonical


def lopsided(rows, columns, count, dtype=np.float64):
    """With a few long rows and columns, and many empty ones."""
    rng = np.random.default_rng(0)
    i, j = ((size * rng.random(count) ** 3).astype(np.int32) for size in (rows, columns))
    return sp.csr_array((rng.standard_normal(count).astype(dtype), (i, j)), shape=(rows, columns))


@tg.jit(dynamic={"x": 1, "y": 1})
def products(a, x, y):
    return a @ x, a.T @ y, tg.sparse.sampled_dot(a, y, x.T).data


@pytest.mark.parametrize(("dtype", "index", "tolerance"), [("f8", "i4", 1e-11), ("f4", "i8", 1e-3)])
@pytest.mark.parametrize(("rows", "columns"), [(3000, 200), (300, 5000)])
def test_every_width_has_the_same_bits_on_any_number_of_threads(rows, columns, dtype, index, tolerance):
    a = with_indices(lopsided(rows, columns, 150_000, dtype), index)
    i, j = a.tocoo().coords
    for width in (1, 2, 8, 19, 255):
        x, y = normal(columns, width).astype(dtype), normal(rows, width, seed=1).astype(dtype)
        with tg.config(threads=1):
            alone = products(a, x, y)
        for found, expected in zip(alone, (a @ x, a.T @ y, (y @ x.T)[i, j]), strict=True):
            close(found, expected, tolerance)
        for threads in (2, 5):
            with tg.config(threads=threads):
                assert [z.tobytes() for z in products(a, x, y)] == [z.tobytes() for z in alone]


@pytest.mark.parametrize("index", ["i4", "i8"])
def test_the_inspection_finds_one_fault_anywhere(index):
    a = with_indices(lopsided(3000, 5000, 200_000), index)
    assert is_canonical(a)
    half, starts = a.nnz // 3, set(a.indptr.tolist())
    for entry in [*range(40), *range(half - 20, half + 40), *range(a.nnz - 40, a.nnz)]:
        kept = a.indices[entry]
        for wrong in (-1, 5000, np.iinfo(index).min, *([] if entry in starts else [a.indices[entry - 1]])):
            a.indices[entry] = wrong
            assert not is_canonical(a)
        a.indices[entry] = kept


@pytest.mark.parametrize("target", [machine.SSE4, machine.AVX2, machine.AVX512, machine.NEON], ids=lambda x: x.cpu)
def test_other_processors_get_code(target):
    for name in ("tg_inspect_i32", "tg_csr_dot_f32_i32", "tg_csc_dot_f64_i64", "tg_sampled_dot_i64_i32"):
        assert name in target.assembly(sparse.generate(name, target))
