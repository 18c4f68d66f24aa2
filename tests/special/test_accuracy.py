"""Compiled special functions keep the bounds of docs/special.md, and have SciPy's values at the edges."""

from pathlib import Path

import mpmath as mp
import numpy as np
import pytest
import scipy.special

import tracegrad as tg
from tests.loops.kernels import FLOATS, RUNNABLE, Kernels, special_values
from tests.special.accuracy import CASES, errors, gamma_tails, row, sample
from tracegrad import ops

COUNT = 60
each_dtype = pytest.mark.parametrize("dtype", FLOATS, ids=str)
UFUNCS = [name for name in tg.special.__all__ if isinstance(getattr(scipy.special, name, None), np.ufunc)]


def assert_within_bounds(dtype, results):
    for case, got in results:
        assert got.dtype == dtype
        assert errors(got, sample(case, dtype, COUNT)[1][: len(got)]).max() <= case.bound, str(case)


def run_all(dtype, **options):
    def run(operands):
        return [getattr(tg.special, case.name)(*xs) for case, xs in zip(CASES, operands, strict=True)]

    results = tg.jit(run, **options)([sample(case, dtype, COUNT)[0] for case in CASES])
    return zip(CASES, map(np.asarray, results), strict=True)


@each_dtype
def test_bounds(dtype):
    assert_within_bounds(dtype, run_all(dtype))


@each_dtype
@pytest.mark.usefixtures("gpu")
@pytest.mark.filterwarnings("ignore:this computes float64")
def test_bounds_on_the_gpu(dtype):
    assert_within_bounds(dtype, run_all(dtype, device="cuda"))


@each_dtype
@pytest.mark.parametrize("machine", sorted(RUNNABLE.keys() - {"host"}))
def test_bounds_on_other_instruction_sets(dtype, machine):
    kernels = Kernels(RUNNABLE[machine])
    cases = [case for case in CASES if case.name in ops.PRIMITIVES and not ops.PRIMITIVES[case.name].decompose]
    compiled = {case: kernels.ufunc(case.name, dtype, len(sample(case, dtype, COUNT)[0])) for case in cases}
    assert_within_bounds(dtype, [(case, kernel(*sample(case, dtype, COUNT)[0])) for case, kernel in compiled.items()])


def test_the_manual_states_these_bounds():
    page = (Path(__file__).parents[2] / "docs" / "special.md").read_text()
    assert [str(case) for case in CASES if row(case, "") not in page] == []


def edge_operands(name, dtype):
    arity = getattr(scipy.special, name).nin
    if arity == 1:
        values = special_values(dtype)
        # SciPy's float64 overflows on the way to a finite result at the smallest subnormal.
        return [values[abs(values) != 5e-324] if name in ("gammaln", "erfcinv") else values]
    values = np.array([0, 0.25, 1, 2, 3.5, np.inf, np.nan, -0.5, -1, -4], dtype)
    grids = [grid.ravel() for grid in np.meshgrid(*[values] * arity)]
    if name in ("beta", "betaln"):
        # SciPy has no one rule for an infinity or a NaN beside a pole or another infinity.
        usual = (np.isfinite(grids[0]) & np.isfinite(grids[1])) | (grids[0] == 2) | (grids[1] == 2)
        return [grid[usual] for grid in grids]
    return grids


@each_dtype
@pytest.mark.parametrize("mode", ["compile", "interpret"])
def test_poles_zeros_infinities_and_nan(dtype, mode):
    operands = {name: edge_operands(name, dtype) for name in UFUNCS}
    run = tg.jit(lambda given: {name: getattr(tg.special, name)(*xs) for name, xs in given.items()}, mode=mode)
    info = np.finfo(dtype)
    for name, got in run(operands).items():
        expected = getattr(scipy.special, name)(*operands[name])
        expected[np.isinf(expected) & (name == "beta")] = np.inf  # a pole has no sign
        np.testing.assert_allclose(
            got, expected, 200 * info.eps, 30 * info.eps * (name == "betaln") + info.tiny, err_msg=name
        )


@pytest.mark.parametrize("case", [case for case in CASES if case.name in ("digamma", "polygamma", "betaln")], ids=str)
def test_numpys_side_where_it_is_not_scipys(case):
    assert_within_bounds(FLOATS[1], [(case, getattr(tg.special, case.name)(*sample(case, FLOATS[1], COUNT)[0]))])


def test_numpys_side_of_a_large_shape():
    point = 9.879e5, 9.813e5
    with mp.workprec(100):
        expected = float(gamma_tails(*map(mp.mpf, point))[0])
    np.testing.assert_allclose(tg.special.gammainc(*point), expected, rtol=1e-13)


@pytest.mark.parametrize("mode", ["compile", "interpret"])
def test_huge_arguments_take_no_longer(mode):
    def run(a, x):
        return tg.special.gammainc(a, a), tg.special.polygamma(1, x)

    half, slope = tg.jit(run, mode=mode)(np.array([1e32, 1e100, 1e308]), np.array([-1e15 + 0.5]))
    np.testing.assert_allclose(half, 0.5, rtol=1e-13)
    np.testing.assert_allclose(slope, np.pi**2, rtol=1e-14)
