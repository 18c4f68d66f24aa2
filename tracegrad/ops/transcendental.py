"""Powers, exponentials, logarithms, and the circular and hyperbolic functions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from tracegrad.ir.dtypes import accumulator, is_complex, is_inexact
from tracegrad.ops.elementwise import ALL_NUMBERS, FLOATS, INEXACT, Elementwise, elementwise, equal, select
from tracegrad.ops.expr import Expr


def _with_slope(
    name: str, slope: Callable[[Expr, Expr], Expr], kinds: Sequence[str] = INEXACT, **rules: object
) -> Elementwise:
    """A function of one number whose derivative is `slope(x, out)`."""
    return elementwise(name, kinds, lambda t, out, x: t * slope(x, out), **rules)  # type: ignore[arg-type]


def _with_inverse_slope(
    name: str, inverse: Callable[[Expr, Expr], Expr], kinds: Sequence[str] = INEXACT
) -> Elementwise:
    return elementwise(name, kinds, lambda t, out, x: t / inverse(x, out))


def _nonzero(x: Expr) -> Expr:
    return select(equal(x, 0), 1, x)


def _on_side(root: Expr, x: Expr, rough: Callable[[Expr], Expr], out: Expr) -> Expr:
    """`root`, which equals `rough(out)` but is more accurate. On a cut it may have the sign of the other side."""
    if not is_complex(x.dtype):
        return root
    return select(equal(x.imag, 0) & ((root * rough(out).conj()).real < 0), -root, root)


sqrt = _with_inverse_slope("sqrt", lambda x, out: out + out)
cbrt = _with_inverse_slope("cbrt", lambda x, out: 3 * (out * out), FLOATS)
hypot = elementwise(
    "hypot", FLOATS, lambda t, out, x, y: t * (x / _nonzero(out)), lambda t, out, x, y: t * (y / _nonzero(out))
)

exp = _with_slope("exp", lambda x, out: out)
exp2 = _with_slope("exp2", lambda x, out: out * math.log(2))
expm1 = _with_slope("expm1", lambda x, out: exp(x))
log = _with_inverse_slope("log", lambda x, out: x)
log2 = _with_inverse_slope("log2", lambda x, out: x * math.log(2))
log10 = _with_inverse_slope("log10", lambda x, out: x * math.log(10))
log1p = _with_inverse_slope("log1p", lambda x, out: 1 + x)


def _power_by_base(t: Expr, out: Expr, x: Expr, y: Expr) -> Expr:
    # x**0 is flat even at 0, where the formula would give 0 * inf.
    return t * (y * power(x, select(equal(y, 0) & equal(x, 0), 1, y - 1)))


# With integers the exponent must not be negative.
power: Elementwise = elementwise(
    "power", ALL_NUMBERS, _power_by_base, lambda t, out, x, y: t * (out * log(_nonzero(x)))
)


def _integer_power_slope(t: Expr, out: Expr, x: Expr, exponent: int) -> Expr | None:
    if exponent in (0, 1):
        return t if exponent else None
    return t * (exponent * (x if exponent == 2 else integer_power(x, exponent=exponent - 1)))


def _square_and_multiply(x: Expr, exponent: int) -> Expr:
    if exponent == 0:
        return x.full_like(1)
    if exponent < -1 and is_complex(x.dtype):
        return 1 / _square_and_multiply(x, -exponent)
    if exponent < -1:
        # Inverting last would lose subnormal results; inverting first would multiply the rounding error.
        return power(x.astype(accumulator(x.dtype)), exponent).astype(x.dtype)
    if exponent == -1:
        return 1 / x
    base = result = x.astype(accumulator(x.dtype))
    for bit in bin(exponent)[3:]:
        result = result * result * base if bit == "1" else result * result
    return result.astype(x.dtype)


integer_power: Elementwise = elementwise(
    "integer_power",
    ALL_NUMBERS,
    _integer_power_slope,
    evaluate=lambda x, exponent: x**exponent if is_inexact(x.dtype) else np.power(x, exponent),
    decompose=_square_and_multiply,
)

sin: Elementwise = _with_slope("sin", lambda x, out: cos(x))
cos: Elementwise = _with_slope("cos", lambda x, out: -sin(x))
tan = _with_slope("tan", lambda x, out: 1 + out * out)
arcsin = _with_inverse_slope("arcsin", lambda x, out: _on_side(sqrt((1 - x) * (1 + x)), x, cos, out))
arccos = _with_inverse_slope("arccos", lambda x, out: -_on_side(sqrt((1 - x) * (1 + x)), x, sin, out))
arctan = _with_inverse_slope("arctan", lambda x, out: 1 + x * x)
arctan2 = elementwise(
    "arctan2",
    FLOATS,
    lambda t, out, y, x: t * (x / hypot(x, y) / hypot(x, y)),
    lambda t, out, y, x: t * (-y / hypot(x, y) / hypot(x, y)),
)

sinh: Elementwise = _with_slope("sinh", lambda x, out: cosh(x))
cosh: Elementwise = _with_slope("cosh", lambda x, out: sinh(x))
tanh: Elementwise = _with_slope("tanh", lambda x, out: sech_squared(x))
arcsinh = _with_inverse_slope("arcsinh", lambda x, out: cosh(out) if is_complex(x.dtype) else hypot(x, 1))
arccosh = _with_inverse_slope("arccosh", lambda x, out: _on_side(sqrt(x - 1) * sqrt(x + 1), x, sinh, out))
arctanh = _with_inverse_slope("arctanh", lambda x, out: (1 - x) * (1 + x))


def _sech_squared_by_exp(x: Expr) -> Expr:
    decay = exp(-2 * (select(x.real < 0, -x, x) if is_complex(x.dtype) else abs(x.astype(accumulator(x.dtype)))))
    return (4 * decay / ((1 + decay) * (1 + decay))).astype(x.dtype)


def _evaluate_sech_squared(x: np.ndarray) -> np.ndarray:
    cosh = np.cosh(x)
    return np.where(np.isinf(cosh), 0, (1 / cosh) ** 2) if is_complex(x.dtype) else (1 / cosh) ** 2


# The slope of tanh. Written as 1 - tanh**2 it would be all rounding error once tanh saturates.
sech_squared: Elementwise = _with_slope(
    "sech_squared",
    lambda x, out: -2 * tanh(x) * out,
    evaluate=_evaluate_sech_squared,
    decompose=_sech_squared_by_exp,
)
