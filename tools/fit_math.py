"""Fits the polynomials of the vector math library and rewrites tracegrad/loops/math/coefficients.py.

Each fit minimises the largest error that the polynomial adds to the finished function, by Remez's exchange.
"""

import itertools
from pathlib import Path

import mpmath as mp
import numpy as np

mp.mp.dps = 80
TARGET = Path(__file__).parent.parent / "tracegrad/loops/math/coefficients.py"


def remez(target, weight, low, high, terms):
    """The coefficients, lowest first, that minimise max |weight * (polynomial - target)|, and that maximum."""
    size = 40 * terms
    low, high = mp.mpf(low), mp.mpf(high)
    grid = [low + (high - low) * mp.sin(mp.pi * (i + 0.5) / (2 * size)) ** 2 for i in range(size)]
    values, weights = [target(x) for x in grid], [abs(weight(x)) for x in grid]
    nodes = [round((i + 0.4) * size / (terms + 1)) for i in range(terms + 1)]
    for _ in range(40):
        system = [[grid[i] ** k for k in range(terms)] + [(-1) ** j / weights[i]] for j, i in enumerate(nodes)]
        *fit, level = mp.lu_solve(system, [values[i] for i in nodes])
        errors = [w * (mp.polyval(fit[::-1], x) - y) for x, y, w in zip(grid, values, weights, strict=True)]
        sizes = [abs(error) for error in errors]
        if max(sizes) < 1.01 * abs(level):
            return fit, max(sizes)
        runs = itertools.groupby(range(size), key=lambda i: errors[i] > 0)
        nodes = [max(run, key=sizes.__getitem__) for _, run in runs]
        while len(nodes) > terms + 1:
            nodes.pop(0 if sizes[nodes[0]] < sizes[nodes[-1]] else -1)
    raise ArithmeticError("the exchange did not converge")


def odd(function):
    """P, and its weight, in function(x) = x + x z P(z) with z = x x."""
    return lambda z: (function(mp.sqrt(z)) / mp.sqrt(z) - 1) / z, lambda z: z * mp.sqrt(z) / function(mp.sqrt(z))


def tangent(function):
    """P, and its weight, in function(x) = x + x x P(x)."""
    return lambda x: (function(x) - x) / x**2, lambda x: x**2 / function(x)


def erfc_excess(t):
    u = t + 0.5
    a = 3 * u / (1 - u)
    return ((1 + 2 * a) * mp.exp(a * a) * mp.erfc(a) - 1) / u


def digamma_cofactor(t):
    x = t + 1.5
    return x * mp.digamma(x) / (x - mp.findroot(mp.digamma, 1.46))


def bessel_near(order):
    def excess(z):
        x = mp.sqrt(z)
        return (mp.besseli(order, x) / (x / 2) ** order - 1) / z

    return excess, lambda z: z / (1 + z * excess(z))


def bessel_far(order):
    return relative(lambda u: mp.besseli(order, 1 / u) * mp.exp(-1 / u) / mp.sqrt(u))


def relative(function):
    return function, lambda x: 1 / function(x)


def stirling_error(z):
    x = 1 / mp.sqrt(z)
    return x * (mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2)


COS = (lambda z: (mp.cos(mp.sqrt(z)) - 1) / z, lambda z: z / mp.cos(mp.sqrt(z)))
COTH = (lambda z: (mp.sqrt(z) * mp.coth(mp.sqrt(z)) - 1) / z, lambda z: z)
ERF = (lambda a: -mp.log(mp.erfc(a)) / a - 1, lambda a: a * mp.erfc(a) / mp.erf(a))
ERFC = (erfc_excess, lambda t: t + 0.5)
LOG_RATIO = odd(lambda s: 2 * mp.atanh(s / 2))
LOG_TAIL = (lambda z: (LOG_RATIO[0](z) - mp.mpf(1) / 12) / z, lambda z: z * z)

# Name: what P is, (P, weight), and for each float width the interval and the number of terms.
FITS = {
    "EXPM1": ("expm1(r) = r + r^2 P(r)", tangent(mp.expm1), {32: (-0.347, 0.347, 5), 64: (-0.347, 0.347, 10)}),
    "EXP2_ROUGH": (
        "2^r = 1 + r P(r), in float64 for a float32 result",
        (lambda r: mp.powm1(2, r) / r, lambda r: r / 2**r),
        {64: (-0.5, 0.51, 7)},
    ),
    "LOG2_ROUGH": (
        "log2((1 + s) / (1 - s)) = s P(s^2), in float64 for a float32 result",
        relative(lambda z: 2 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z) / mp.ln2),
        {64: (0, 0.04, 5)},
    ),
    "LOG1P": ("log1p(f) = f + f^2 P(f)", tangent(mp.log1p), {32: (-0.25, 0.5, 8)}),
    "LOG1P_TO_ONE": ("As LOG1P, for f from 0 to 1", tangent(mp.log1p), {32: (0, 1, 9)}),
    "LOG_RATIO": ("log((2 + s) / (2 - s)) = s + s^3 P(s^2)", LOG_RATIO, {64: (0, 0.16, 7)}),
    "LOG_RATIO_TAIL": ("log((2 + s) / (2 - s)) = s + s^3 / 12 + s^5 P(s^2)", LOG_TAIL, {64: (0, 0.16, 8)}),
    "SIN": ("sin(r) = r + r^3 P(r^2)", odd(mp.sin), {32: (0, 0.64, 3), 64: (0, 0.62, 6)}),
    "COS": ("cos(r) = 1 + r^2 P(r^2)", COS, {32: (0, 0.64, 4), 64: (0, 0.62, 7)}),
    "ARCSIN": ("arcsin(x) = x + x^3 P(x^2)", odd(mp.asin), {32: (0, 0.25, 5), 64: (0, 0.25, 12)}),
    "ARCTAN": ("arctan(x) = x + x^3 P(x^2)", odd(mp.atan), {32: (0, 1, 8), 64: (0, 1, 20)}),
    "SINH": ("sinh(x) = x + x^3 P(x^2)", odd(mp.sinh), {32: (0, 1, 3), 64: (0, 1, 7)}),
    "COTH": ("r coth(r) = 1 + r^2 P(r^2)", COTH, {32: (0, 0.0301, 2), 64: (0, 0.0301, 5)}),
    "ERF": ("-log(erfc(a)) = a + a P(a)", ERF, {32: (0, 4, 9), 64: (0, 6, 24)}),
    "ERFC": (
        "(1 + 2 a) exp(a^2) erfc(a) = 1 + u P(u - 1/2), where u = a / (a + 3)",
        ERFC,
        {32: (-0.5, 0.28, 10), 64: (-0.5, 0.404, 23)},
    ),
    "ERFCX": ("As ERFC, for every a >= 0", ERFC, {32: (-0.5, 0.5, 11), 64: (-0.5, 0.5, 25)}),
    "LOG_GAMMA": (
        "log(gamma(2 + t)) = t P(t)",
        relative(lambda t: mp.loggamma(2 + t) / t),
        {32: (-0.5, 0.5, 9), 64: (-0.5, 0.5, 18)},
    ),
    "RGAMMA": (
        "1 / gamma(2 + t) = 1 + t P(t)",
        (lambda t: (mp.rgamma(2 + t) - 1) / t, lambda t: t * mp.gamma(2 + t)),
        {32: (-0.5, 0.51, 7), 64: (-0.5, 0.51, 14)},
    ),
    "STIRLING": (
        "log(gamma(x)) = (x - 1/2) log(x) - x + log(2 pi) / 2 + P(1 / x^2) / x",
        (stirling_error, mp.sqrt),
        {32: (0, 0.024, 2), 64: (0, 0.024, 6)},
    ),
    "DIGAMMA": (
        "digamma(x) = (x - root) P(x - 3/2) / x",
        relative(digamma_cofactor),
        {32: (-0.5, 0.5, 8), 64: (-0.5, 0.5, 16)},
    ),
    "DIGAMMA_FAR": (
        "digamma(x) = log(x) - u / 2 - u^2 P(u), where u = 1 / x",
        (lambda u: (-mp.log(u) - u / 2 - mp.digamma(1 / u)) / u**2, lambda u: u * u / mp.digamma(1 / u)),
        {32: (0, 0.5, 5), 64: (0, 0.5, 15)},
    ),
    "I0": ("I0(x) = 1 + x^2 P(x^2)", bessel_near(0), {32: (0, 64, 9), 64: (0, 64, 15)}),
    "I1": ("I1(x) = x / 2 (1 + x^2 P(x^2))", bessel_near(1), {32: (0, 64, 9), 64: (0, 64, 14)}),
    "I0_FAR": ("I0(x) = exp(x) P(1 / x) / sqrt(x)", bessel_far(0), {32: (0, 0.125, 6), 64: (0, 0.125, 23)}),
    "I1_FAR": ("I1(x) = exp(x) P(1 / x) / sqrt(x)", bessel_far(1), {32: (0, 0.125, 6), 64: (0, 0.125, 23)}),
}


def two_over_pi():
    """Enough words for a 192-bit window at the largest float64."""
    with mp.workprec(1400):
        words = [f"0x{int(mp.ldexp(2 / mp.pi, 64 * i)) % 2**64:016X}" for i in range(20)]
    return ["", "# 2 / pi in base 2^64, from its integer part on", "TWO_OVER_PI = (", *rows(words, 4), ")"]


def rows(numbers, indent):
    return [" " * indent + ", ".join(numbers[i : i + 4]) + "," for i in range(0, len(numbers), 4)]


def main():
    lines = ['"""Minimax polynomials by float width, lowest degree first. Written by tools/fit_math.py."""', ""]
    lines.append("# fmt: off")
    for name, (meaning, functions, cases) in FITS.items():
        lines += ["", f"# {meaning}", f"{name} = {{"]
        for bits, (low, high, terms) in cases.items():
            fit, error = remez(*functions, low, high, terms)
            numbers = [str(np.dtype(f"float{bits}").type(float(c))) for c in fit]
            lines.append(f"    {bits}: (  # on [{low}, {high}], with an error of {float(error):.1e}")
            lines += rows(numbers, 8)
            lines.append("    ),")
        lines.append("}")
    TARGET.write_text("\n".join(lines + two_over_pi()) + "\n")


if __name__ == "__main__":
    main()
