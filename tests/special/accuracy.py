"""The stated accuracy of each special function. As a script, it measures the table in docs/special.md."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import mpmath as mp
import numpy as np

import tracegrad as tg


def uniform(low, high):
    return lambda rng, n, info: rng.uniform(low, high, n)


def powers(low=None, high=None, sign=1):
    """Powers of ten, by default from the smallest subnormal to the largest float."""

    def draw(rng, n, info):
        least, most = np.log10(float(info.smallest_subnormal)), np.log10(float(info.max)) - 1e-3
        return sign * 10 ** rng.uniform(least if low is None else low, most if high is None else high, n)

    return draw


def beside(*points, sides=(-1, 1)):
    return lambda rng, n, info: rng.choice(points, n) + rng.choice(sides, n) * 2 ** rng.uniform(1 - info.nmant, -2, n)


def by_width(single, double):
    return lambda rng, n, info: (single if info.bits == 32 else double)(rng, n, info)


def several(*draws):
    return lambda *how: np.array([draw(*how) for draw in draws])


def about_the_mean(shapes, deviations):
    def draw(rng, n, info):
        a = shapes(rng, n, info)
        return np.array([a, a * np.exp(rng.uniform(-deviations, deviations, n) / np.sqrt(a))])

    return draw


def normal_quantile(p):
    """Newton's method on the logarithm, which is concave."""
    if p > 0.5:
        return -normal_quantile(1 - p)
    if p > 0.01:
        return mp.sqrt(2) * mp.erfinv(2 * p - 1)
    x = -mp.sqrt(-2 * mp.log(p))
    for _ in range(8):
        x -= mp.log(mp.ncdf(x) / p) * mp.ncdf(x) / mp.npdf(x)
    return x


def erfcx(x):
    return mp.exp(x * x) * mp.erfc(x) if x < 1e6 else mp.hyperu(0.5, 0.5, x * x) / mp.sqrt(mp.pi)


def log_ndtr(x):
    return mp.log1p(-mp.ncdf(-x)) if x > 0 else mp.log(erfcx(-x / mp.sqrt(2)) / 2) - x * x / 2


def gammaln(x):
    return mp.re(mp.loggamma(x))


def betaln(a, b):
    with mp.extraprec(int(abs(mp.log(a / b, 2))) + 10):
        return +(mp.loggamma(a) + mp.loggamma(b) - mp.loggamma(a + b))


def polygamma(n, x):
    if x > 0:
        return mp.polygamma(int(n), x)
    return (-1) ** n * mp.polygamma(int(n), 1 - x) - mp.pi * mp.diff(lambda t: mp.cot(mp.pi * t), x, int(n))


def fraction(first, term):
    """1 / (first + a1 / (b1 + a2 / ...)), where term(k) is (ak, bk), by Lentz's method."""
    value, c, d = first, first, 0
    for k in range(1, 10**6):
        a, b = term(k)
        c, d = b + a / c, 1 / (b + a * d)
        value *= c * d
        if abs(c * d - 1) < 16 * mp.eps:
            return 1 / value
    raise ArithmeticError("the fraction did not converge")


def gamma_tails(a, x):
    kernel = mp.exp(a * mp.log(x) - x - mp.loggamma(a))
    if x < a + 2:
        with mp.extraprec(max(0, -mp.mag(a))):
            lower = mp.exp(a * mp.log(x) - x - mp.loggamma(a + 1)) * mp.hyp1f1(1, a + 1, x, maxterms=10**6)
            return lower, 1 - lower
    upper = kernel * fraction(x + 1 - a, lambda k: (k * (a - k), x + 1 - a + 2 * k))
    return 1 - upper, upper


def beta_tails(a, b, x):
    if x > (a + 1) / (a + b + 2):
        with mp.extraprec(max(0, -mp.mag(x))):
            return beta_tails(b, a, 1 - x)[::-1]

    def term(k):
        m = k // 2
        return (-(a + m) * (a + b + m) if k % 2 else m * (b - m)) * x / ((a + k - 1) * (a + k)), 1

    lower = mp.exp(a * mp.log(x) + b * mp.log1p(-x) - betaln(a, b)) / a * fraction(mp.mpf(1), term)
    return lower, 1 - lower


def about_the_beta_mean(rng, n, info):
    a, b = 10 ** rng.uniform(0, 5, (2, n))
    odds = a / b * np.exp(rng.uniform(-5, 5, n) * np.sqrt(1 / a + 1 / b))
    return np.array([a, b, np.minimum(odds / (1 + odds), 1 - info.eps)])


def by_shapes(value, a, b, x):
    return by_log(value) * (mp.sqrt(min(a, b)) + 1 / min(a, b))


def by_log(value, *_):
    return abs(value) * (1 + abs(mp.log(abs(value)))) if value else 0


def at_least_one(value, *_):
    return max(abs(value), 1)


@dataclass(frozen=True)
class Case:
    """`bound` is in units in the last place of `size(value, *arguments)`."""

    name: str
    exact: Callable
    draws: tuple
    bound: float
    domain: str = "all"
    size: Callable = lambda value, *_: abs(value)
    unit: str = ""

    def __str__(self):
        return f"{self.name}, {self.domain}"


WIDE, SMALL = powers(), powers(high=0)
BELL = (uniform(-6, 6), by_width(uniform(-15, 15), uniform(-39, 39)), powers(-9, 1, -1))
GAMMA = (uniform(-4, 4), uniform(0, 25), by_width(uniform(-42, 36), uniform(-183, 172)), SMALL, beside(-1, -2, -7))
POSITIVE = (uniform(0, 3), uniform(0, 12), powers(-3, 6), WIDE)
NEGATIVE = (uniform(-6, 0), powers(-9, 5, -1), beside(-1, -2, -3))
BESSEL = (uniform(-10, 10), uniform(0, 30), by_width(uniform(30, 93), uniform(30, 715)), SMALL)
PAIRS = (several(uniform(0, 12), uniform(0, 12)), several(powers(-3, 4), powers(-3, 4)))
TAILS = (
    several(uniform(0, 3), uniform(0, 3)),
    several(uniform(0, 25), uniform(0, 25)),
    several(powers(-12, 1), powers(-12, 2.8)),
    about_the_mean(powers(0, 6), 2),
    about_the_mean(powers(1, 6), 12),
)
BETA_TAILS = (
    several(uniform(0, 3), uniform(0, 3), uniform(0, 1)),
    several(uniform(0, 30), uniform(0, 30), uniform(0, 1)),
    several(powers(-4, 3), powers(-4, 3), powers(-9, 0)),
    several(powers(-4, 3), powers(-4, 3), beside(1, sides=[-1])),
    about_the_beta_mean,
)
BY_SHAPES = {"size": by_shapes, "unit": "`f (1 + abs(log f)) (sqrt(m) + 1 / m)`"}
BY_LOG, OR_ONE = {"size": by_log, "unit": "`f (1 + abs(log f))`"}, {"size": at_least_one, "unit": "`max(abs(f), 1)`"}


def orders(rng, n, info):
    return rng.choice([1, 1, 2, 3, 5, 12, 30], n)


def by_order(value, n, x):
    return (n + 1) * (abs(value) if x > 0 else max(abs(value), mp.factorial(n) * 2 ** (n + 1)))


CASES = [
    Case("erf", mp.erf, (*BELL, SMALL), 4),
    Case("erfc", mp.erfc, BELL, 4),
    Case("erfcx", erfcx, (*BELL, WIDE), 4),
    Case("ndtr", mp.ncdf, BELL, 5),
    Case("log_ndtr", log_ndtr, (*BELL, powers(0, 18, -1)), 6),
    Case("erfinv", mp.erfinv, (uniform(-1, 1), SMALL, beside(1, sides=[-1])), 8),
    Case("erfcinv", lambda y: -normal_quantile(y / 2) / mp.sqrt(2), (uniform(0, 2), SMALL, beside(1)), 8),
    Case("ndtri", normal_quantile, (uniform(0, 1), SMALL, beside(0.5), beside(1, sides=[-1])), 8),
    Case("gamma", mp.gamma, GAMMA, 8),
    Case("rgamma", mp.rgamma, GAMMA, 8),
    Case("gammaln", gammaln, (*POSITIVE, beside(1, 2)), 8, "x > 0"),
    Case("gammaln", gammaln, NEGATIVE, 8, "x < 0", lambda f, x: max(abs(f), 4), "`max(abs(f), 4)`"),
    Case("digamma", mp.digamma, (*POSITIVE, beside(1.4616321449683623)), 5, "x > 0"),
    Case("digamma", mp.digamma, NEGATIVE, 6, "x < 0", lambda f, x: abs(f) + mp.log(2 - x), "`abs(f) + log(2 - x)`"),
    Case(
        "polygamma",
        polygamma,
        tuple(several(orders, x) for x in (*POSITIVE, uniform(-9, 0))),
        3,
        "all",
        by_order,
        "`(n + 1) f`",
    ),
    Case("betaln", betaln, (*PAIRS, several(powers(-3, 2), powers(2, 30))), 40, "a, b > 0", **OR_ONE),
    Case("beta", mp.beta, PAIRS, 40, "a, b > 0", **BY_LOG),
    Case("gammainc", lambda a, x: gamma_tails(a, x)[0], TAILS, 20, **BY_LOG),
    Case("gammaincc", lambda a, x: gamma_tails(a, x)[1], TAILS, 20, **BY_LOG),
    Case("betainc", lambda *xs: beta_tails(*xs)[0], BETA_TAILS, 20, **BY_SHAPES),
    Case("betaincc", lambda *xs: beta_tails(*xs)[1], BETA_TAILS, 20, **BY_SHAPES),
    Case("expit", lambda x: 1 / (1 + mp.exp(-x)), BELL, 4),
    Case("log_expit", lambda x: -mp.log1p(mp.exp(-x)), BELL, 4),
    Case("logit", lambda p: mp.log(p / (1 - p)), (uniform(0, 1), SMALL, beside(0.5), beside(1, sides=[-1])), 4),
    Case("xlogy", lambda x, y: x * mp.log(y), PAIRS, 4),
    Case("xlog1py", lambda x, y: x * mp.log1p(y), PAIRS, 5),
    Case("entr", lambda x: -x * mp.log(x), (*POSITIVE[:3], beside(1)), 4),
    Case("rel_entr", lambda x, y: x * mp.log(x / y), (*PAIRS, about_the_mean(powers(0, 12), 1)), 5),
    Case("i0", lambda x: mp.besseli(0, x), BESSEL, 8),
    Case("i1", lambda x: mp.besseli(1, x), BESSEL, 8),
    Case("i0e", lambda x: mp.besseli(0, x) * mp.exp(-abs(x)), (*BESSEL, WIDE), 8),
    Case("i1e", lambda x: mp.besseli(1, x) * mp.exp(-abs(x)), (*BESSEL, WIDE), 8),
]


@cache
def sample(case, dtype, count):
    """Arguments, and for each the true value and the unit of its error."""
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    operands = np.concatenate([np.atleast_2d(draw(rng, count // len(case.draws), info)) for draw in case.draws], 1)
    operands = operands.astype(dtype)
    operands = operands[:, (operands[-1] > 0) | (operands[-1] != np.rint(operands[-1]))]  # not at poles
    truths = []
    with mp.workprec(120):
        for point in operands.T.tolist():
            value = case.exact(*map(mp.mpf, point))
            size = max(case.size(value, *map(mp.mpf, point)), float(info.tiny))
            truths.append((value, mp.ldexp(1, mp.frexp(size)[1] - 1 - int(info.nmant))))
    return list(operands), truths


def errors(got, truths):
    largest = float(np.finfo(got.dtype).max)

    def error(found, value, unit):
        if not np.isfinite(found):
            return 0 if abs(value) > largest and found * value > 0 else np.inf
        return float(abs(value - found) / unit)

    return np.array([error(found, *truth) for found, truth in zip(got.tolist(), truths, strict=True)])


def row(case, measured):
    return f"| `{case.name}` | {case.domain} | {case.unit or '`f`'} | {case.bound} | {measured}"


def main(count, names):
    for case in CASES:
        if case.name in names or not names:
            worst = []
            for dtype in (np.float32, np.float64):
                operands, truths = sample(case, dtype, count)
                worst.append(errors(tg.jit(getattr(tg.special, case.name))(*operands), truths).max())
            print(row(case, f"{worst[0]:.1f} | {worst[1]:.1f} |"), flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
