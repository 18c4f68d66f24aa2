"""Steps that call special functions, factorisations, transforms, searches and random numbers.

Their operands are kept where the results are well conditioned. The edges have tests of their own.
"""

from tests.fuzz.scope import takes
from tests.fuzz.steps.elementwise import cast
from tests.fuzz.steps.reducing import widened

_ON_THE_LINE = "erf erfc erfcx ndtr log_ndtr expit log_expit i0 i1 i0e i1e"
_SPECIAL = [
    *(f"{name}(2 * X)" for name in _ON_THE_LINE.split()),
    *(f"{name}(2 + X)" for name in ("gamma", "rgamma", "gammaln", "digamma", "entr")),
    *(f"{name}(0.5 + 0.4 * X)" for name in ("erfinv", "erfcinv", "ndtri", "logit")),
    *["xlogy(X, 2 + X)", "betaln(2 + X, 3 - X)", "gammainc(np.full_like(X, 2.5), 2 + X)"],
]


def _finite(s, x):
    x = widened(s, x)
    return s.let(f"np.where(abs({x}) < 64, {x}, 0)") if "special" in s.draft.flavour.contents else x


@takes("f")
def special_function(s, x):
    return "tg.special." + s.pick(*_SPECIAL).replace("X", s.let(f"np.sin({_finite(s, x)})").name)


@takes("f")
def factorisation(s, x):
    """Of matrices near a diagonal one. Sides up to 6 are written out, and longer ones go to LAPACK."""
    x, n = _finite(s, x), s.pick(*(n for n in (1, 2, 3, 4, 6, 7, 9, 17, 40) if n * n <= s.room))
    batch = s.pick((), (), (s.length(min(s.room // n**2, 40)),))
    nudge = s.let(f"np.resize(np.sin({x}), {(*batch, n, n)}) / {4 * n}")
    a = s.let(f"{nudge} + np.eye({n}, dtype='{x.dtype}')")
    pivoted, positive = f"{a}[..., ::-1, :]", f"{a} @ {a}.swapaxes(-1, -2)"
    spread = f"{nudge} + np.diag(np.arange(1, {n + 1}, dtype='{x.dtype}'))"
    b = _finite(s, s.operand(s.pick([n], [n, s.length(n + 3)]), x.dtype))
    return "np.linalg." + s.pick(
        *[f"solve({pivoted}, {b})", f"inv({pivoted})", f"cholesky({positive})"] * 2,
        f"inv({a}) @ {b}",
        f"det({pivoted})",
        f"slogdet({pivoted})[1]",
        f"eigvalsh({spread})",
        f"svdvals({spread})",
    )


@takes("f")
def fourier_transform(s, x):
    x, axis = _finite(s, x), s.axis(x)
    n = s.pick(x.shape[axis], s.length(x.shape[axis] + 3))
    return s.pick(
        f"np.fft.irfft(np.fft.rfft({x}, axis={axis}) * (1 + 2j), {n}, {axis})",
        f"np.fft.fft({x}, {n}, {axis}, 'ortho').{s.pick('real', 'imag')}",
    )


@takes("f")
def waves(s, x):
    z = s.let(f"np.exp(1j * {_finite(s, x)})")
    return s.pick(f"({z} / (2 + {z})).imag", f"abs(2 + {z})", f"np.log(3 - {z}).real", f"np.sqrt(2 + {z}).imag")


@takes("fi")
def correlation(s, x):
    x = widened(s, x)
    taps = s.argument([s.length(min(x.size + 2, 100))], x.dtype, "normal" if s.draft.flavour.is_smooth else "whole")
    return f"np.{s.pick('convolve', 'correlate')}({x}.ravel(), {taps}, '{s.pick('full', 'same', 'valid')}')"


def few_ranks(s, x):
    x, axis, k = widened(s, x), s.axis(x), s.pick(1, 2, 5)
    window = ":, " * axis + s.pick(f":{k}", f"-{k}:", f"{k}:{k + 2}")
    return s.pick(f"np.sort({x}, {axis})[{window}]", f"np.argsort({x}, {axis}, kind='stable')[{window}]")


def searching(s, x):
    x = widened(s, x)
    table = s.argument([s.length(min(s.room, 200))], x.dtype)
    return s.pick(
        f"np.searchsorted(np.sort({table}), {x}, '{s.pick('left', 'right')}')",
        f"np.isin({x}, {table})",
        f"np.unique({x})[:3].sum()",
        f"np.flatnonzero({x} > 1)[-9:].sum()",
    )


def draws(s, x):
    number = s.pick(*s.counters, s.argument([], "int64", 1000))
    key = s.let(f"tg.random.fold_in(tg.random.key({s.rng.randrange(9)}), {number})")
    whole = s.let(
        s.pick(f"tg.random.bits({key}, {x.shape}, 'uint8') % 4", f"tg.random.integers({key}, {x.shape}, 0, 5)")
    )
    return s.pick(
        f"{x} * {cast(whole, x.dtype)}",
        f"np.where(tg.random.bernoulli({key}, 0.5, {x.shape}), {x}, 0)",
        f"tg.random.permutation({key}, {x}, {s.axis(x)})",
    )


@takes("f")
def noise(s, x):
    x, key = widened(s, x), f"tg.random.key({s.argument([], 'int64', 1000)})"
    return f"{x} + tg.random.{s.pick('uniform', 'normal', 'exponential')}({key}, {x.shape}, '{x.dtype}')"


EXACT = [correlation, few_ranks, searching, draws]
ROUNDED = [special_function, special_function, factorisation, factorisation, fourier_transform, waves, noise]
