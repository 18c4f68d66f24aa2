"""Derivatives keep their relative accuracy in the tails and at removable singularities, by mpmath's differences."""

import itertools

import mpmath as mp
import numpy as np
import pytest
import scipy.special

import tracegrad as tg
from tests.special import accuracy
from tests.special.accuracy import beta_tails, gamma_tails
from tracegrad import special

EXACT = {case.name: case.exact for case in accuracy.CASES} | {"betaln": accuracy.betaln}
POINTS = {
    "erfc": [-3, 0.5, 20],
    "erfcx": [-20, -1, 0, 1.7, 2.8, 2.9, 30, 1e4],
    "ndtr": [-30, 0.5, 8],
    "log_ndtr": [-1e6, -1e3, -40, -4.1, -3.9, 0, 3, 30, 40],
    "erfinv": [1e-9, 0.5, 1 - 1e-9],
    "erfcinv": [1e-9, 1.5],
    "ndtri": [1e-9, 0.3],
    "gamma": [-3.3, 1e-5, 5, 100],
    "rgamma": [-20, -3, -1.5, 0, 0.3, 7],
    "gammaln": [-7.3, 1e-9, 1, 2, 1e12],
    "logit": [1e-9, 0.3, 1 - 1e-9],
    "expit": [-40, 1, 40],
    "log_expit": [-40, 1, 40],
    "i0": [-3, 0, 1e-9, 500],
    "i1": [-3, 0, 1e-9, 0.99, 1.01, 500],
    "i0e": [-30, 1e-9, 2, 23, 25, 1e8],
    "i1e": [-30, 1e-9, 2, 23, 25, 1e8],
    "betaln": [(0.3, 2), (1e12, 0.5), (3, 1e9), (40, 25), (1e8, 1e9), (-2.5, 0.3)],
    "gammainc": [(0.3, 0.2), (0.5, 3), (1, 1), (3, 1e-9), (25, 20), (1e4, 9e3), (1e5, 1e5 + 100)],
    "gammaincc": [(0.01, 1e-4), (0.01, 2), (3, 300), (1e4, 1.1e4)],
    "betainc": [(0.3, 0.2, 0.4), (0.3, 0.2, 0.9), (2, 5, 1e-9), (40, 3, 0.97), (500, 900, 0.3)],
    "betaincc": [(3, 50, 0.9)],
    "xlogy": [(0, 0.5), (2, 3)],
    "xlog1py": [(0, 0.5), (2, 1e-9)],
    "rel_entr": [(0.3, 0.4), (1e-9, 5)],
}


def derivative(function, axes):
    """Elementwise, by the arguments at `axes` in turn."""
    for axis in axes:
        function = tg.grad(lambda *xs, inner=function: inner(*xs).sum(), axis)
    return function


def exact_derivative(function, point, axes):
    with mp.workprec(130):
        orders = [axes.count(axis) for axis in range(len(point))]
        return float(mp.chop(mp.diff(function, tuple(map(mp.mpf, point)), orders), 1e-320))


def check(function, exact, points, order, rtol=1e-11):
    operands = np.array(points, float).reshape(len(points), -1)
    arity = operands.shape[1]
    every = [axes for n in range(order) for axes in itertools.combinations_with_replacement(range(arity), n + 1)]

    def derivatives(*xs):
        return [derivative(function, axes)(*xs) for axes in every]

    expected = np.array([[exact_derivative(exact, point, axes) for point in operands.tolist()] for axes in every])
    for mode in ("compile", "interpret"):
        got = np.array(tg.jit(derivatives, mode=mode)(*operands.T))
        # Differences leave a residue where the derivative is exactly 0.
        np.testing.assert_allclose(got, np.where((got == 0) & (abs(expected) < 1e-33), 0, expected), rtol, err_msg=mode)


@pytest.mark.parametrize("name", POINTS)
def test_against_mpmath(name):
    order = 2 if isinstance(POINTS[name][0], tuple) else 3
    check(getattr(special, name), EXACT[name], POINTS[name], order, 1e-9 if name in ("i0e", "i1e") else 1e-11)


@pytest.mark.parametrize("name", ["log_ndtr", "erfcx", "i0e", "i1", "betaln", "gammainc", "betainc"])
@np.errstate(over="ignore")
def test_slopes_in_float32(name):
    operands = np.array(POINTS[name], np.float32).reshape(len(POINTS[name]), -1)
    operands = operands[operands[:, 0] != -20]  # erfcx overflows
    for axis in range(operands.shape[1]):
        slope = tg.jit(derivative(getattr(special, name), [axis]))(*operands.T)
        expected = [exact_derivative(EXACT[name], point, [axis]) for point in operands.tolist()]
        np.testing.assert_allclose(slope, np.float32(expected), 1e-4, 1e-38, strict=True)


def test_third_derivative_by_the_shape():
    for function, exact, point in [
        (special.gammainc, gamma_tails, (2.5, 4)),
        (special.betainc, beta_tails, (2, 3, 0.3)),
    ]:
        expected = exact_derivative(lambda *xs, exact=exact: exact(*xs)[0], point, [0] * 3)
        np.testing.assert_allclose(derivative(function, [0] * 3)(*np.float64(point)), expected, rtol=1e-11)


@pytest.mark.parametrize(
    ("function", "point", "slopes"),
    [
        (special.xlogy, (0, 0), (0, 0)),
        (special.xlog1py, (0, -1), (0, 0)),
        (special.entr, (0,), (0,)),
        (special.rel_entr, (0, 0), (0, 0)),
        (special.gammainc, (1, 0), (0, 1)),
        (special.gammainc, (3, 0), (0, 0)),
        (special.gammainc, (30, np.inf), (0, 0)),
        (special.betainc, (1, 3, 0), (0, 0, 3)),
        (special.betainc, (2, 3, 1), (0, 0, 0)),
        (special.log_ndtr, (np.inf,), (0,)),
        (special.erfcx, (np.inf,), (0,)),
        (special.i0e, (np.inf,), (0,)),
    ],
)
def test_ends_of_the_domain(function, point, slopes):
    gradient = tg.grad(lambda xs: function(*xs))
    for run in (gradient, tg.jit(gradient)):
        np.testing.assert_allclose(run(list(np.float64(point))), slopes, rtol=1e-14)
    assert np.isfinite(tg.hessian(lambda xs: function(*xs))(np.float64(point))).all()


@pytest.mark.parametrize(
    ("formula", "exact", "points"),
    [
        (lambda x: np.log(scipy.special.ndtr(x)), accuracy.log_ndtr, [-1e3, 0, 9]),
        (lambda x: np.log(1 - scipy.special.ndtr(x)), lambda x: accuracy.log_ndtr(-x), [-9, 1e3]),
        (lambda x: np.log(1 - scipy.special.erf(x)), lambda x: mp.log(mp.erfc(x)), [-3, 1e-20, 0.6, 100]),
        (lambda x: 1 + scipy.special.erf(x), lambda x: mp.erfc(-x), [-20, 1]),
        (lambda x: np.log(scipy.special.gamma(x)), accuracy.gammaln, [-1.5, 1 + 1e-9, 1e4]),
        (lambda x: np.log(abs(scipy.special.gamma(x))), accuracy.gammaln, [-200.5, -0.5, 1e4]),
        (lambda x: 1 - scipy.special.gammainc(3.0, x), lambda x: gamma_tails(mp.mpf(3), x)[1], [1, 200]),
    ],
)
def test_unstable_spellings(formula, exact, points):
    with mp.workprec(200):
        np.testing.assert_allclose(
            tg.jit(formula)(np.float64(points)), [float(exact(mp.mpf(x))) for x in points], 1e-13
        )
    check(formula, exact, points, 2)


def test_slopes_outside_the_domain_are_nan():
    assert np.isnan([tg.grad(special.gammainc, (0, 1))(*point) for point in ((-1.0, 1.0), (1.0, -1.0))]).all()


def test_the_logarithm_of_a_negative_gamma_is_still_nan():
    assert np.isnan(tg.jit(lambda x: np.log(special.gamma(x)))(np.array([-0.5, -1, -0.0]))).all()


@pytest.mark.parametrize("function", [special.erf, special.erfc, special.ndtr])
def test_an_infinite_bound_adds_nothing_to_higher_derivatives(function):
    """As the outer cut points of an ordered probit model are."""
    bounds = np.array([-np.inf, -1e200, 1e200, np.inf])
    curvature = tg.grad(tg.grad(lambda mean: function(bounds - mean).sum()))
    assert curvature(0.3) == tg.jit(curvature)(0.3) == tg.grad(curvature)(0.3) == 0
