"""Composite functions against NumPy where they are most likely to differ: dtypes, short axes, NaN and mistakes."""

import itertools

import mpmath
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import tracegrad as tg
from tests.numpy.compare import assert_like_numpy, assert_same
from tests.numpy.test_run_time_sizes import with_run_time_rows
from tracegrad.loops.lower import lower

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")

NUMBERS = np.array([3, 0, 7, 7, 1, 12, 5])
VECTORS = [
    *(NUMBERS.astype(dtype) for dtype in ("?", "i1", "u1", "i8", "f2", "f4")),
    *(NUMBERS[:length] * -0.75 for length in (0, 1, 2, 3, 7)),
    np.array([1, np.nan, 4, -2, np.nan]),
    np.array([np.nan, np.nan]),
    np.array([2, 5, np.inf, 0, -1, 3]),
]
MATRICES = [
    *(np.resize(NUMBERS, (3, 4)).astype(dtype) for dtype in ("?", "i1", "f4")),
    *(np.resize(NUMBERS * 0.75 - 2, shape) for shape in [(), (1, 1), (0, 3), (3, 0), (4, 3), (2, 3, 2)]),
    np.array([[np.nan, 1, 5], [np.nan, np.nan, 2]]),
]
PAD_MODES = ("constant", "edge", "wrap", "reflect", "symmetric", "linear_ramp", "maximum", "minimum", "mean", "median")


def call(function, *args, **kwargs):
    """A case that passes the array first."""
    name = getattr(function, "__self__", function).__name__
    name = f"{name}.{function.__name__}" if name != function.__name__ and name.isidentifier() else function.__name__
    return pytest.param(lambda x: function(x, *args, **kwargs), id=f"{name} {args or ''} {kwargs or ''}".strip())


def case(name, function):
    return pytest.param(function, id=name)


OF_VECTORS = [
    *(call(np.pad, (2, 9), mode) for mode in PAD_MODES),
    *(case(f"odd {m}", lambda x, m=m: np.pad(x * 1, (8, 17), m, reflect_type="odd")) for m in ("reflect", "symmetric")),
    call(np.pad, 0, "edge"),
    call(np.pad, (3, 4), "linear_ramp", end_values=(5, 1)),
    call(np.pad, 1, "maximum", stat_length=0),
    call(np.pad, 1, "sideways"),
    call(np.pad, 1.5),
    *(call(f, [2, -1], mode) for f in (np.convolve, np.correlate) for mode in ("full", "same", "valid", "half")),
    *(case(f"convolve {mode} as taps", lambda x, m=mode: np.convolve([1, 2, 3, 4], x, m)) for mode in ("full", "same")),
    *(case(f"correlate {n} as taps", lambda x, n=n: np.correlate(NUMBERS[:n], x, "same")) for n in (2, 3, 4)),
    case("convolve with itself", lambda x: np.convolve(x, x)),
    *(call(sliding_window_view, width) for width in (0, 2, 3, -1)),
    call(np.gradient),
    call(np.gradient, 0.5, edge_order=2),
    call(np.gradient, 1, 2),
    case("gradient on an uneven grid", lambda x: np.gradient(x * 1, np.arange(7) ** 2, edge_order=2)),
    case("gradient on an even grid", lambda x: np.gradient(x * 1, np.arange(5) * 2)),
    call(np.trapezoid, dx=2),
    call(np.ediff1d, to_begin=[1.5]),
    call(np.ediff1d),
    call(np.unwrap),
    *(call(np.unwrap, period=period) for period in (4, 5)),
    call(np.unwrap, 5, period=3.0),
    *(call(np.insert, place, 2) for place in (0, -1, 3, [1], 9, [[0]])),
    *(call(np.insert, at, [4, 5, 6]) for at in (1, [1, 0, 1], [2, -1, 0], np.s_[:3])),
    *(call(np.delete, places) for places in (0, -3, [], [1, 1, -1], [9], np.s_[1::2], np.s_[::-3], NUMBERS > 4, 0.5)),
    *(call(np.repeat, counts) for counts in ([1, 0, 2], [2], [1, -1, 1], [])),
    *(call(np.resize, shape) for shape in (0, (), (2, 5), -1)),
    *(call(np.array_split, 3), call(np.split, 3), call(np.split, 1)),
    *(call(np.diagflat, k) for k in (0, 2, -1)),
    *(call(f, [1, 2]) for f in (np.polyadd, np.polysub, np.polymul, np.polydiv)),
    call(np.polyval, [1.0, 2.0]),
    case("polymul with leading zeros", lambda x: np.polymul(x[1:], x * 0)),
    case("polydiv by it", lambda x: np.polydiv([2, 0, 1, 4], x)),
    *(call(f, order) for f in (np.polyder, np.polyint) for order in (0, 2, -1)),
    call(np.polyint, 3, [1, 2]),
    *(call(np.vander), call(np.vander, 0), call(np.vander, 3, True)),
    *(call(f) for f in (np.angle, np.isreal, np.iscomplex, np.real_if_close, np.cov, np.corrcoef)),
    call(np.angle, deg=True),
    case("i0", lambda x: np.i0(x[:5])),
    call(np.cov, ddof=3),
    call(np.cov, ddof=0.5),
    *(call(np.cov, fweights=w) for w in (NUMBERS, -NUMBERS)),
    case("cov with fractions", lambda x: np.cov(x[:1], fweights=np.ones_like(x[:1], float) / 2)),
    call(np.cov, aweights=NUMBERS / 2),
    *(call(np.linspace, 9, num, endpoint, True) for num in (0, 1, 4) for endpoint in (True, False)),
    *(call(np.linspace, -9.5, 4, dtype=int, axis=-1), call(np.linspace, 1, -1)),
    *(call(np.logspace, 1, 3, base=2), call(np.geomspace, 2, 3), call(np.geomspace, -2, 1)),
    case("logspace with many bases", lambda x: np.logspace(0, x[:2], 3, base=x[:2])),
    *(call(np.choose, [1, 2.5, 3, 4], mode=mode) for mode in ("raise", "wrap", "clip")),
    *(call(np.unravel_index, (4, 4), "F"), call(np.unravel_index, (3, 4))),
    *(case(f"ravel {m}", lambda x, m=m: np.ravel_multi_index((x, 1), (9, 2), m)) for m in ("raise", "wrap", "clip")),
    *(case(f"view as {t}", lambda x, t=t: x.view(t)) for t in ("u1", "i2", "f4", "u8")),
    *(call(np.packbits), call(np.packbits, bitorder="little"), call(np.unpackbits)),
    *(call(np.unpackbits, count=count) for count in (0, 11, 70, -5, -70)),
    *(call(np.cross, other) for other in ([1, 2], [1, 2, 4], NUMBERS)),
    case("cross from a plane", lambda x: np.cross([1, -2], x)),
    *(call(np.array_equal, NUMBERS), call(np.array_equiv, [[3], [3]])),
    case(
        "array_equal with NaN", lambda x: (np.array_equal(x, x), np.array_equal(x, x, True), np.array_equal(x, x[1:]))
    ),
    case("piecewise", lambda x: np.piecewise(x, [x > 2, x > 5], [lambda v, n: v / n, 9], 2)),
    *(call(ufunc.reduceat, at) for ufunc in (np.add, np.minimum) for at in ([0], [], [2, 0, 0, 1], [-1])),
]
OF_MATRICES = [
    *(call(getattr(np, f"nan{name}"), -1) for name in ["cumsum", "cumprod"]),
    *(
        call(getattr(np, f"nan{name}"), axis, keepdims=axis is None)
        for name in ["sum", "prod", "max", "min", "argmax", "argmin", "mean", "var", "std"]
        for axis in (None, 0)
    ),
    *(
        call(np.nanvar, 1, ddof=1),
        call(np.nanmean, dtype=int),
        call(np.nanmax, 0, initial=2, where=[True, False, True]),
    ),
    *(call(np.clip, 1, high, dtype="f4") for high in (None, 2.5)),
    *(call(np.clip, 0.5, 2, dtype="i2", casting=casting) for casting in ("unsafe", "same_kind")),
    case("matmul casting", lambda x: np.matmul(x, np.swapaxes(x, -1, -2), dtype="i8", casting="unsafe")),
    *(call(np.std, ddof=20), call(np.std, dtype=np.float32)),
    *(call(f) for u in (np.subtract, np.fmin, np.hypot, np.equal, np.gcd) for f in (u.reduce, u.accumulate)),
    *(call(np.subtract.reduce, None), call(np.subtract.reduce, -1, initial=3, keepdims=True)),
    *(call(np.pad, ((1, 2), (0, 4)), mode) for mode in PAD_MODES),
    *(
        call(np.cov),
        call(np.cov, rowvar=False),
        call(np.corrcoef),
        case("cov in float32", lambda x: np.cov(np.append(x, 1), dtype="f4")),
    ),
    *(call(np.gradient), call(np.trapezoid, axis=0), call(np.unwrap, axis=0, period=2)),
    *(call(np.insert, 1, [7, 8, 9], 1), call(np.insert, [1], [[7], [8], [9]], 1), call(np.delete, -1, 1)),
    *(call(np.rollaxis, -1, start) for start in (0, 2, -3)),
    *(case(f"matrix_power {n}", lambda x, n=n: np.linalg.matrix_power(x[..., :3], n)) for n in (0, 1, 6)),
    case("multi_dot", lambda x: np.linalg.multi_dot([x, x.T, x])),
    *(call(np.diagonal, k) for k in (0, 2, -1, 9)),
    *(call(f, k) for f in (np.tril_indices_from, np.triu_indices_from) for k in (-1, 0, 2)),
    *(call(np.diag_indices_from), call(np.packbits, 0), call(np.i0), call(np.angle), call(np.isreal)),
    case("apply_along_axis", lambda x: np.apply_along_axis(lambda v: v[::-1][None], 0, x)),
    case("apply_along_axis to a number", lambda x: np.apply_along_axis(lambda v: v.sum(), -1, x)),
    case("apply_over_axes", lambda x: np.apply_over_axes(np.sum, x[None], (0, -1))),
    case("piecewise", lambda x: np.piecewise(x, [x > 2], [lambda v: v * v, 1])),
]


@pytest.mark.parametrize(
    ("function", "arrays"),
    [pytest.param(*each.values, VECTORS, id=each.id) for each in OF_VECTORS]
    + [pytest.param(*each.values, MATRICES, id=f"{each.id} of matrices") for each in OF_MATRICES],
)
def test_like_numpy(function, arrays):
    for x in arrays:
        assert_like_numpy(function, x)


@pytest.mark.parametrize("mode", ["full", "same", "valid"])
def test_one_compiled_correlation_serves_all_lengths(mode):
    """With an infinity in each vector, which must reach only the sums that it is a term of."""
    both = with_run_time_rows(lambda a, v: (np.convolve(a, v, mode), np.correlate(a, v, mode)), "compile")
    for m, n in itertools.product((2, 5, 20, 33), repeat=2):
        a, v = np.arange(1.0, m + 1), np.arange(2.0, n + 2)
        a[0] = v[0] = np.inf
        assert_same(both(a, v), (np.convolve(a, v, mode), np.correlate(a, v, mode)))


def test_a_long_convolution_keeps_infinity_to_its_own_terms():
    x, taps = np.arange(1.0, 90), np.arange(1.0, 30)
    taps[-1] = np.inf
    for arguments in ((x, taps), (taps, x)):
        assert_like_numpy(np.convolve, *arguments, jit=tg.jit)


def test_convolution_and_its_gradient_never_store_the_windows():
    """They would take 80 GB."""
    x, taps = np.ones(10**6), np.ones(10**4)
    graph = tg.jit(tg.grad(lambda x, taps: np.sum(np.convolve(x, taps) ** 2), (0, 1))).lower(x, taps).optimized
    stored = {store.buffer for kernel in lower(graph).steps for nest in kernel.nests for store in nest.stores}
    assert max(buffer.size for buffer in stored) < 2 * len(x)


def test_long_division_compiles_for_a_run_time_size():
    """Its loop updates the remainder in place."""
    divide = with_run_time_rows(lambda u: np.polydiv(u, [1, 2]), "compile")
    assert_same(divide(NUMBERS), np.polydiv(NUMBERS, [1, 2]))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.pad(x, (1, 2), "reflect"),
        lambda x: np.repeat(x, x.astype(int) % 3),
        lambda x: np.array_split(x, 3),
        lambda x: (np.diag(np.diag(x, 1)), np.polyval(x, 0.5), np.maximum.accumulate(x)),
        lambda x: (np.gradient(x), np.trapezoid(x), np.cov(x, x * x), np.array_equal(x, x[::-1])),
        lambda x: (np.insert(x, 2, 0), np.delete(x, [0, -1]), np.packbits(x > 2), np.resize(x, 9)),
    ],
)
def test_dynamic_sizes_compile_once(function):
    jitted = tg.jit(function, dynamic=True)
    for length in (4, 7, 13):
        assert_same(jitted(np.arange(length) * 1.5), function(np.arange(length) * 1.5))
    assert jitted.cache_info().compiles == 1


def test_i0_is_accurate():
    x = np.linspace(0, 700, 301) ** 2 / 700
    np.testing.assert_allclose(tg.jit(np.i0)(x), [float(mpmath.besseli(0, each)) for each in x], rtol=2e-15)


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: np.piecewise(x, [x > 0], [lambda v: v - v.mean()]), tg.UnsupportedError, "elementwise"),
        (lambda x: np.pad(x > 0, 1, "reflect", reflect_type="odd"), tg.UnsupportedError, "booleans"),
        (lambda x: sliding_window_view(x, 2, writeable=True), tg.UnsupportedError, "writeable"),
        (lambda x: np.polyadd(x, np.poly1d([1, 2])), tg.UnsupportedError, "coeffs"),
        (lambda x: np.repeat(x, x.astype(int) - 1), ValueError, "negative"),
        (lambda x: np.repeat(x, np.full_like(x, 2**62, int)), ValueError, "too big"),
        (lambda x: np.nanargmax(x * np.nan), ValueError, "only NaN"),
        (lambda x: np.add.reduceat(x, x.astype(int) + 1), IndexError, "index 4"),
        (lambda x: np.pad(x[: (x < 0).sum()], 1, "wrap"), ValueError, "empty axis"),
    ],
)
def test_errors_from_compiled_code(function, error, message):
    with pytest.raises(error, match=message):
        tg.jit(function)(np.arange(4.0))


def test_arguments_in_unusual_forms():
    def f(x, count):
        missing = {"keepdims": np._NoValue, "initial": np._NoValue}
        return np.max(x, 0, **missing), np.tensordot(x, x, count), np.broadcast_to(array=x, shape=(2, 2, 3))

    x = np.arange(6.0).reshape(2, 3)
    for found, expected in zip(tg.jit(f, mode="interpret")(x, 2), f(x, 2), strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)
