"""Sorts, searches, scans and ordered scatters on the GPU, against NumPy."""

import numpy as np
import pytest

import tracegrad as tg
from tests.gpu.compare import ARCHITECTURES, assert_assembles, assert_near, on_gpu
from tests.graphs import normal
from tests.numpy.compare import BFLOAT16, assert_same
from tracegrad import ops
from tracegrad.codegen_ptx.routines import ROUTINES
from tracegrad.trace import lift, wrap

pytestmark = [pytest.mark.usefixtures("gpu"), pytest.mark.filterwarnings("ignore:this computes float64")]


def awkward(shape, dtype):
    """With many ties, both zeros, both NaNs and the extremes."""
    rng, dtype = np.random.default_rng(shape), np.dtype(dtype)
    if dtype.kind == "f":
        special = [0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf, np.finfo(dtype).smallest_subnormal]
    else:
        special = [np.iinfo(dtype).min, np.iinfo(dtype).max, 0]
    ordinary = rng.integers(-300, 300, shape).astype(dtype)
    return np.where(rng.random(shape) < 0.2, rng.choice(np.array(special, dtype), shape), ordinary)


def both_sorts(x):
    return np.sort(x), np.argsort(x, kind="stable")


def assert_sorts(sorts, x):
    values, order = sorts(x)
    assert_near((values, order), both_sorts(x), tolerance=0)
    zeros = values == 0
    negative = (np.signbit(x) & (x <= 0)).sum(-1, keepdims=True)
    np.testing.assert_array_equal(np.signbit(values)[zeros], (np.arange(x.shape[-1]) < negative)[zeros])


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((300, 3), "f4"), ((2, 21, 100), "i8"), ((2, 2048), "i4"), ((2, 2049), "f8"), ((10300,), "f4"), ((4, 0), "f4")],
)
def test_sorts(shape, dtype):
    assert_sorts(on_gpu(both_sorts), awkward(shape, dtype))


def test_sorts_of_run_time_sizes():
    sorts = on_gpu(both_sorts, dynamic=True)
    for shape in [(3, 9), (0, 5), (5, 0), (5, 1), (40, 65), (2, 4097)]:
        assert_sorts(sorts, awkward(shape, "f4"))


@pytest.mark.parametrize("window", [slice(3), slice(-3, None), slice(2040, 4100)], ids=str)
def test_a_window_of_ranks(window):
    def ranks(x):
        return np.argsort(x, kind="stable")[:, window].reshape(-1)

    x = np.stack([awkward((6200,), "f4"), *(np.arange(6200, dtype="f4") * sign for sign in (1, -1))])
    assert_same(on_gpu(ranks)(x), ranks(x))


def test_a_sort_of_all_axes_of_run_time_sizes():
    x = awkward((7, 30), "i4")
    assert_same(on_gpu(lambda x: np.sort(x, None).reshape(x.shape), dynamic=True)(x), np.sort(x, None).reshape(7, 30))


def test_the_median_of_a_run_time_size():
    x = normal(5000)
    assert_same(on_gpu(lambda x: np.median(x[x > -1]))(x)[()], np.median(x[x > -1]))


@pytest.mark.parametrize("dtype", ["i4", "i8", "f4", "f8"])
def test_searches(dtype):
    def searches(table, wanted):
        return np.searchsorted(table, wanted), np.searchsorted(table, wanted, "right")

    table, wanted = np.sort(awkward((500,), dtype)), awkward((3, 100), dtype)
    assert_same(on_gpu(searches)(table, wanted), searches(table, wanted))


def test_searches_in_rows_of_any_length_and_order():
    search = on_gpu(tg.vmap(np.searchsorted), dynamic=True)
    for length, count in [(37, 100), (0, 4), (1, 4), (6, 0)]:
        tables, wanted = awkward((5, length), "f4"), awkward((5, count), "f4")
        assert_same(search(np.sort(tables), wanted), np.array(list(map(np.searchsorted, np.sort(tables), wanted))))
        assert np.isin(search(tables, wanted), range(length + 1)).all()


def test_nonzero():
    nonzero = on_gpu(np.flatnonzero, dynamic=True)
    for length, density in [(300, 0.5), (0, 1), (1, 1), (2048, 0), (2049, 1), (7000, 0.01)]:
        mask = np.random.default_rng(length).random(length) < density
        assert_same(nonzero(mask), np.flatnonzero(mask))


def scanning(op, axis=0, reverse=False):
    return lambda *arrays: wrap(op(*map(lift, arrays), axis=axis, reverse=reverse))


@pytest.mark.parametrize(
    ("op", "shape", "axis", "reverse", "dtype"),
    [
        (ops.cumsum, (20, 33), 1, False, "f4"),
        (ops.cumsum, (2, 2600), 1, True, "i8"),
        (ops.cumsum, (2, 2100, 3), 1, False, "u1"),
        (ops.cumsum, (2, 1100, 9), 1, True, "f8"),
        (ops.cumprod, (2100,), 0, True, "f8"),
        (ops.cumprod, (70, 8), 0, False, "i2"),
        (ops.recurrence, (2, 2100), 1, True, "f4"),
        (ops.recurrence, (100, 10), 0, False, "f8"),
        (ops.recurrence, (100,), 0, False, "i4"),
    ],
    ids=lambda x: getattr(x, "name", str(x)),
)
def test_scans(op, shape, axis, reverse, dtype):
    rng, count = np.random.default_rng(shape), 1 + (op is ops.recurrence)
    if np.dtype(dtype).kind == "f":
        arrays = rng.choice([-1, 1], (count, *shape)) * rng.lognormal(0, 0.01, (count, *shape))
    else:
        arrays = 2 * rng.integers(-(2**40), 2**40, (count, *shape)) + 1  # odd, so that no product wraps to zero
    arrays = arrays.astype(dtype)
    with np.errstate(over="ignore"):
        want = op.evaluate(*arrays, axis=axis, reverse=reverse)
    assert_near(on_gpu(scanning(op, axis, reverse))(*arrays), want)


@pytest.mark.parametrize("axis", [0, 1])
def test_scans_of_run_time_sizes(axis):
    cumsum = on_gpu(lambda x: np.cumsum(x, axis), dynamic=True)
    for shape in [(5, 40), (0, 5), (5, 0), (1, 7), (7, 1), (2, 2600), (1100, 3)]:
        x = np.random.default_rng(shape).integers(-99, 99, shape)
        assert_same(cumsum(x), np.cumsum(x, axis))


def test_scans_of_booleans():
    def any_and_all(x):
        return np.cumsum(x, 1, bool), np.cumprod(~x, 1, bool)

    x = np.random.default_rng(0).random((4, 300)) < [[0], [0.01], [0.01], [1]]
    assert_same(on_gpu(any_and_all)(x), any_and_all(x))


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16])
def test_half_floats_are_summed_in_float32(dtype):
    assert_same(on_gpu(np.cumsum)(np.ones(5000, dtype)), np.arange(1, 5001).astype(dtype), exact=True)


def starting_with(rows, dtype):
    """Each row goes on with its last element."""
    return np.array([row + row[-1:] * (300 - len(row)) for row in rows], dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_regrouping_keeps_zeros_infinities_and_nans(dtype):
    huge, tiny = 2.0 ** (np.finfo(dtype).maxexp - 2), float(np.finfo(dtype).smallest_subnormal)
    rows = [
        [-0.0],
        [3, 0, -huge],
        [np.inf, -1 / huge],
        [tiny, huge, huge, 1],
        [huge, 1 / huge, 1 / huge, huge, 1],
        [huge, -1 / huge] * 150,
        [2, np.inf, 1, 0, 1],
        [1, np.inf, 2, -np.inf, 1],
        [1] * 40 + [np.nan, 1],
        [2, 0.5, 2],
    ]
    factors = starting_with(rows, dtype)
    terms = np.where(np.arange(300) == 0, factors, dtype(0))
    factors_after_first = np.where(np.arange(300) == 0, dtype(np.nan), factors)
    finite = np.isfinite(factors[:, 1:]).all(1)
    with np.errstate(all="ignore"):
        products, sums = np.cumprod(factors, 1), np.cumsum(factors, 1)
    assert_same(on_gpu(lambda x: np.cumprod(x, 1))(factors), products, exact=True)
    got = on_gpu(lambda x: np.cumsum(x, 1))(factors)
    assert_same((got, np.signbit(got[0])), (sums, np.signbit(sums[0])))
    got = on_gpu(scanning(ops.recurrence, 1))(factors_after_first[finite], terms[finite])
    np.testing.assert_array_equal(got, products[finite])


def assigned(base, rows, columns, updates):
    base = base.copy()
    base[rows, columns] = updates
    return base


def added(base, rows, columns, updates):
    base = base.copy()
    np.add.at(base, (rows, columns), updates)
    return base


def scatter_operands(whole, turns, dtype="f4"):
    """Most updates go to one place."""
    rng = np.random.default_rng(turns)
    indices = (rng.integers(0, n, turns) * (rng.random(turns) < 0.4) for n in whole[:2])
    return normal(*whole, dtype=dtype), *indices, normal(turns, *whole[2:], dtype=dtype)


@pytest.mark.parametrize(("whole", "turns"), [((9, 50), 2500), ((4, 5, 12), 150)])
def test_the_last_write_stays(whole, turns):
    operands = scatter_operands(whole, turns)
    assert_same(on_gpu(assigned)(*operands), assigned(*operands), exact=True)


def test_scatters_of_run_time_sizes():
    with tg.config(deterministic=True):
        both = on_gpu(lambda *operands: (assigned(*operands), added(*operands)), dynamic=True)
        for whole, turns in [((3, 7, 5), 90), ((6, 2, 3), 0), ((6, 2, 0), 9), ((6, 2, 3), 1)]:
            operands = scatter_operands(whole, turns)
            assert_near(both(*operands), (assigned(*operands), added(*operands)))


def test_routines_do_nothing_after_a_failed_check():
    with pytest.raises(IndexError):
        on_gpu(lambda x, i: np.cumsum(np.sort(x[i])))(normal(50), np.arange(3000))


@pytest.mark.parametrize(
    ("whole", "turns", "dtype"), [((9, 50), 2500, "f4"), ((4, 5, 12), 150, "f8"), ((4, 5, 2), 60, "f2")]
)
def test_deterministic_sums_use_no_atomics(whole, turns, dtype):
    base, *indices, updates = scatter_operands(whole, turns, dtype)
    want = added(base.astype(float), *indices, updates.astype(float)).astype(dtype)
    assert "atom.global.add" in tg.jit(added).lower(normal(*whole), *indices, updates.astype(float)).ptx()
    with tg.config(deterministic=True):
        assert "atom.global.add" not in tg.jit(added).lower(base, *indices, updates).ptx()
        assert_near(on_gpu(added)(base, *indices, updates), want)


def test_the_deterministic_gradient_of_an_embedding():
    table, tokens = normal(30, 16), np.random.default_rng(0).integers(0, 25, (4, 50))
    want = 2 * table * np.bincount(tokens.ravel(), minlength=30)[:, None]
    with tg.config(deterministic=True):
        assert_near(on_gpu(tg.grad(lambda table, tokens: (table[tokens] ** 2).sum()))(table, tokens), want)


def test_a_permutation_is_that_of_the_cpu():
    key = tg.random.key(0)
    assert_same(on_gpu(lambda key: tg.random.permutation(key, 300))(key), tg.random.permutation(key, 300))


def test_every_external_primitive_has_a_routine_unless_a_library_or_the_host_runs_it():
    external = {op for op in ops.PRIMITIVES.values() if isinstance(op, ops.External)}
    elsewhere = ops.Delegated | ops.OnMatrices | ops.Fourier | ops.communication.Native
    external = {op for op in external if not isinstance(op, elsewhere)}
    assert {op for op in external if op.evaluate.__module__ != ops.lists.__name__} == set(ROUTINES)


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_the_widest_kernels_assemble_with_no_spills(arch):
    def everything(x, places):
        written = x.copy()
        written[places] = x
        scans = np.cumsum(x), np.cumprod(x.reshape(-1, 10), 0), scanning(ops.recurrence)(x, x)
        return both_sorts(x), np.searchsorted(x, x), np.nonzero(places), scans, written, np.bincount(places, x)

    with tg.config(deterministic=True):
        kernels = assert_assembles(everything, np.zeros(5000), np.zeros(5000, int), arch=arch)
    stems = {name.rstrip("0123456789") for name in kernels}
    assert stems >= {"sort_tiles", "sort_split", "sort_merge", "search", "scan", "scan_totals", "last_turns"}
    assert not any(usage.spills or usage.stack_bytes for usage in kernels.values())
