"""a * b + c with one rounding, which NumPy does not have."""

from fractions import Fraction

import numpy as np
from ml_dtypes import bfloat16


def fma(a, b, c):
    if a.itemsize == 8:
        return _fma64(a, b, c)
    product, addend = a.astype(np.float64) * b.astype(np.float64), c.astype(np.float64)  # both exact
    total = product + addend
    result = narrow(total, a.dtype)
    if np.count_nonzero(np.logical_and(result != total, total.view(np.int64) << 36 == 0)):  # perhaps a false tie
        return narrow(_round_to_odd(*_two_sum(product, addend)), a.dtype)
    return result


def narrow(x, dtype):
    """Rounds once. Left to itself, ml_dtypes goes from float64 to bfloat16 by way of float32."""
    if dtype.type is bfloat16 and x.itemsize == 8:
        single = x.astype(np.float32)
        x = _round_to_odd(single, x - single)
    return x.astype(dtype)


def _two_sum(a, b):
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def _round_to_odd(value, error):
    """Of the two floats around value + error, the one whose last bit is set: it rounds on as the exact sum would."""
    bits, inexact = value.view(f"i{value.itemsize}"), (np.abs(error) > 0) & np.isfinite(value)
    return ((bits - (inexact & (np.signbit(error) != np.signbit(value)))) | inexact).view(value.dtype)


def _halves(x):
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high


def _fma64(a, b, c):
    """Dekker's exact product, and Boldo and Melquiond's sum of three."""
    product, (a1, a2), (b1, b2) = a * b, _halves(a), _halves(b)
    high, low = _two_sum(c, product)
    result = high + _round_to_odd(*_two_sum(low, ((a1 * b1 - product) + a1 * b2 + a2 * b1) + a2 * b2))
    if (doubtful := ~np.isfinite(result) | (np.abs(product) < 2.0**-900)).any():
        a, b, c = (np.broadcast_to(x, result.shape)[doubtful] for x in (a, b, c))
        finite = np.isfinite(a) & np.isfinite(b)
        patch = np.where(finite & np.isinf(c), c, a * b + c)
        hard = finite & np.isfinite(c) & (a != 0) & (b != 0) & ~(np.abs(a * b) < np.abs(c) * 2.0**-60)
        patch[hard] = [_exactly(*three) for three in zip(a[hard], b[hard], c[hard], strict=True)]
        result[doubtful] = patch
    return result


def _exactly(a, b, c):
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    try:
        return float(exact)
    except OverflowError:
        return np.inf if exact > 0 else -np.inf
