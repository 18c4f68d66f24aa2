"""The modified Bessel functions of orders 0 and 1, plain and times exp(-|x|)."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from tracegrad.ops.elementwise import Elementwise, select, sign
from tracegrad.ops.expr import Expr
from tracegrad.ops.special.defining import by_width, polynomial, scipy_special, special
from tracegrad.ops.transcendental import exp, sqrt


def _unscaled(name: str) -> Callable[[np.ndarray], np.ndarray]:
    """SciPy's own overflow as soon as exp does."""

    def evaluate(x: np.ndarray) -> np.ndarray:
        half = np.exp(abs(x) / 2)
        return getattr(scipy_special(), name)(x) * half * half

    return evaluate


def _over_x(value: Expr, x: Expr, scaled: bool) -> Expr:
    """`value / x`, where `value` is i1(x) or i1e(x). Near 0 the quotient's derivatives would cancel."""
    is_small = abs(x) < 1
    near = select(is_small, x, 0)
    coefficients = [0.5 / 4**k / math.factorial(k) / math.factorial(k + 1) for k in range(by_width(x, 7, 11))]
    series = polynomial(near * near, coefficients)
    value = select(abs(value) < math.inf, value, 0)  # so that a slope that overflows is not inf - inf
    return select(is_small, series * exp(-abs(near)) if scaled else series, value / select(is_small, 1, x))


def _scaled_slope(near: Expr, x: Expr, order: int) -> Expr:
    """`near` is a difference whose terms approach each other. Far out, the asymptotic series is differentiated."""
    start, terms = by_width(x, (11, 12), (24, 23))
    is_far = abs(x) > start
    size = select(is_far, abs(x), start)
    coefficient, coefficients = 1 / math.sqrt(2 * math.pi), []
    for k in range(terms):
        coefficients.append(-(k + 0.5) * coefficient)
        coefficient *= ((2 * k + 1) ** 2 - 4 * order**2) / (8 * (k + 1))
    far = polynomial(1 / size, coefficients) / size / sqrt(size)
    return select(is_far, far if order else far * sign(x), near)


i0: Elementwise = special("i0", lambda out, x: i1(x), evaluate=_unscaled("i0e"))
i1: Elementwise = special("i1", lambda out, x: i0(x) - _over_x(out, x, False), evaluate=_unscaled("i1e"))
i0e: Elementwise = special("i0e", lambda out, x: _scaled_slope(i1e(x) - sign(x) * out, x, 0))
i1e: Elementwise = special("i1e", lambda out, x: _scaled_slope(i0e(x) - sign(x) * out - _over_x(out, x, True), x, 1))
