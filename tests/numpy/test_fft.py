"""`numpy.fft` and `scipy.fft` on traced arrays. Derivatives, vmap and the GPU are also checked from the table."""

import itertools

import numpy as np
import pytest
import scipy.fft

import tracegrad as tg
import tracegrad.numpy as tnp

KINDS = ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft")
NORMS = (None, "ortho", "forward")
rng = np.random.default_rng(0)


def data(kind, *shape, dtype=np.float64):
    x = rng.normal(size=shape).astype(dtype)
    return x if kind in ("rfft", "ihfft") else x + 1j * rng.normal(size=shape).astype(dtype)


def assert_close(got, want, tolerance=1e-13):
    for ours, theirs in zip(tg.tree.leaves(got), tg.tree.leaves(want), strict=True):
        scale = np.abs(theirs).max(initial=1)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * scale, strict=True)


def check(function, *args, tolerance=1e-13, **options):
    for mode in ("interpret", "compile"):
        assert_close(tg.jit(function, mode=mode, **options)(*args), function(*args), tolerance)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-14), (np.float32, 1e-6)])
def test_lengths_axes_and_norms(kind, dtype, tolerance):
    cases = list(zip([None, 1, 2, 5, 6, 13, None, 4], itertools.cycle([0, 1, -1]), itertools.cycle(NORMS + NORMS[:1])))
    transform = getattr(np.fft, kind)
    check(lambda x: [transform(x, *case) for case in cases], data(kind, 5, 9, 4, dtype=dtype), tolerance=tolerance)


@pytest.mark.parametrize("kind", KINDS[:4])
def test_several_axes(kind):
    two, many = getattr(np.fft, f"{kind}2"), getattr(np.fft, f"{kind}n")

    def transforms(x):
        return two(x), two(x, (2, 7), norm="ortho"), many(x), many(x, (-1, 6), (2, 0), "forward"), many(x, axes=[1])

    check(transforms, data(kind, 3, 4, 5))


def test_repeated_axes_and_none():
    check(lambda x: (np.fft.fftn(x, axes=(0, 0)), np.fft.ifftn(x, axes=())), data("fft", 3, 2))
    with pytest.warns(DeprecationWarning, match="axes"):
        got = tg.jit(lambda x: np.fft.fftn(x, (3,)))(np.eye(2))
    assert_close(got, np.fft.fft(np.eye(2), 3))


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint64, np.float16, np.float32])
def test_dtypes(dtype):
    x = np.array([1, 0, 3, 2, 1]).astype(dtype)
    check(lambda x: [getattr(np.fft, kind)(x) for kind in KINDS], x, tolerance=1e-3 if dtype is np.float16 else 1e-6)


def test_empty_arrays():
    check(lambda x: [(f(x), f(x, 4, 0)) for f in (np.fft.fft, np.fft.rfft)] + [np.fft.irfft(x)], np.ones((0, 3)))
    assert_close(tg.jit(lambda x: np.fft.irfft(x, 4))(np.ones(0)), np.zeros(4))


def test_out():
    def into(x):
        spectrum, signal = tnp.zeros(3, complex), tnp.zeros(4)
        assert np.fft.rfft(x, out=spectrum) is spectrum
        np.fft.irfft(spectrum * 2, None, -1, None, signal)
        return spectrum, signal

    check(into, np.arange(4.0))


@pytest.mark.parametrize(
    ("function", "error"),
    [
        (lambda x: np.fft.fft(x, 0), ValueError),
        (lambda x: np.fft.fft(x, -1), ValueError),
        (lambda x: np.fft.fft(x[:0], axis=0), ValueError),
        (lambda x: np.fft.irfft(x[:, :1]), ValueError),
        (lambda x: np.fft.fft(x, 2.5), TypeError),
        (lambda x: np.fft.fft(x, axis=2), IndexError),
        (lambda x: np.fft.fft(x[0, 0]), IndexError),
        (lambda x: np.fft.fft2(x[0]), IndexError),
        (lambda x: np.fft.rfftn(x, axes=()), IndexError),
        (lambda x: np.fft.ifft(x, norm="unit"), ValueError),
        (lambda x: np.fft.rfft(x + 1j), TypeError),
        (lambda x: np.fft.fftn(x, (2,), (0, 1)), ValueError),
        (lambda x: np.fft.rfft(x, out=x + 1j), ValueError),
        (lambda x: np.fft.fft(x, out=x + 1), TypeError),
        (lambda x: tnp.fft.fftfreq(2.0), ValueError),
        (lambda x: tnp.fft.fftfreq(0), ZeroDivisionError),
        (lambda x: scipy.fft.fftn(x, axes=(0, 0)), ValueError),
        (lambda x: scipy.fft.fft(x, -1), ValueError),
    ],
)
def test_errors_are_the_librarys(function, error):
    for each in (function, tg.jit(function)):
        with pytest.raises(error):
            each(np.ones((2, 3)))


def test_run_time_sizes_compile_once():
    def transforms(x):
        n = x.shape[1]
        filtered = np.fft.irfft(np.fft.rfft(x) * tnp.fft.rfftfreq(n, 0.5), n) + x
        shifts = np.fft.fftshift(x), np.fft.ifftshift(x, 1), tnp.fft.fftfreq(n)
        return filtered, np.fft.fft2(x, norm="ortho"), np.fft.ifft(x, 6), np.fft.hfft(x), shifts

    def loss(x):
        return sum((abs(y) ** 2).sum() for y in tg.tree.leaves(transforms(x)))

    values, gradient = tg.jit(transforms, dynamic=True), tg.jit(tg.grad(loss), dynamic=True)
    for shape in [(5, 8), (6, 5), (7, 11)]:
        x = rng.normal(size=shape)
        assert_close(values(x), transforms(x))
        assert_close(gradient(x), tg.grad(loss)(x))
    assert values.cache_info().compiles == gradient.cache_info().compiles == 1


@pytest.mark.parametrize("mode", ["interpret", "compile"])
def test_lengths_that_depend_on_data(mode):
    function = tg.jit(lambda x: np.fft.irfft(np.fft.rfft(x[x > 0])), mode=mode)
    x = np.array([1.0, -2, 3, 4, 5, -6])
    assert_close(function(x), x[x > 0])
    for few, points in [(-abs(x), 0), (x - 4.5, 0)]:
        with pytest.raises(ValueError, match=rf"data points \({points}\)"):
            function(few)


def test_frequencies_and_shifts():
    check(lambda d: [f(n, d) for f in (np.fft.fftfreq, tnp.fft.fftfreq, tnp.fft.rfftfreq) for n in (1, 4, 5)], 0.1)
    assert_close(tg.grad(lambda d: tnp.fft.rfftfreq(4, d).sum())(0.5), np.float64(-3))
    check(lambda: tnp.fft.fftfreq(5, d=0.3, dtype=np.float32, device="cpu"))
    x = np.arange(20).reshape(1, 4, 5)
    check(lambda x: [f(x, axes) for f in (np.fft.fftshift, np.fft.ifftshift) for axes in (None, -1, (1, 2, 2))], x)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("n", [1, 2, 5, 6])
def test_gradients_are_those_of_the_matrix(kind, n):
    """A transform is linear over the reals, so NumPy's results for unit vectors give its Jacobian."""
    x, transform = data(kind, 4), lambda x: getattr(np.fft, kind)(x, n, norm="ortho")
    weights = data("fft", len(transform(x)))

    def loss(x):
        return (transform(x) * weights).real.sum()

    units = (1, 1j) if x.dtype.kind == "c" else (1,)
    assert_close(tg.grad(loss)(x), sum(unit * np.array([loss(unit * row) for row in np.eye(4)]) for unit in units))


def test_transforms_are_pure():
    def loop(x, kernel):
        np.fft.ifft(x)
        return tg.fori_loop(0, 3, lambda _, x: np.fft.irfft(np.fft.rfft(x) * np.fft.rfft(kernel) + np.fft.rfft(x)), x)

    x, kernel = rng.normal(size=(2, 8))
    graph = tg.jit(loop).lower(x, kernel).optimized
    (body,) = (node.params["graphs"][0] for node in graph.nodes if node.op.name == "scan")
    assert [[n.op.name for n in g.nodes if "fft" in n.op.name] for g in (graph, body)] == [["rfft"], ["rfft", "irfft"]]
    assert_close(tg.jit(loop)(x, kernel), np.fft.irfft(np.fft.rfft(x) * (np.fft.rfft(kernel) + 1) ** 3))


@pytest.mark.parametrize("kind", KINDS)
def test_scipy(kind):
    one, two, many = (getattr(scipy.fft, kind + ending) for ending in ("", "2", "n"))

    def transforms(x):
        return one(x, 7, 0, workers=2), two(x, norm="ortho"), many(x), many(x, 3), many(x=x, s=(2, -1), axes=(2, 0))

    check(transforms, data(kind, 3, 4, 5))
    half = np.ones((2, 2, 3), np.float16)
    assert_close(tg.jit(one, mode="interpret")(half), one(half), 1e-6)
