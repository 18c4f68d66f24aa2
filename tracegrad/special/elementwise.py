"""The functions that are ufuncs in SciPy."""

from __future__ import annotations

from typing import Any

from tracegrad.numpy.rules.scipy_special import apply
from tracegrad.trace import Tracer, traceable, wrap


@traceable
def erf(x: Any) -> Tracer:
    """The error function."""
    return wrap(apply("erf", x))


@traceable
def erfc(x: Any) -> Tracer:
    """`1 - erf(x)`."""
    return wrap(apply("erfc", x))


@traceable
def erfcx(x: Any) -> Tracer:
    """`exp(x**2) * erfc(x)`."""
    return wrap(apply("erfcx", x))


@traceable
def erfinv(y: Any) -> Tracer:
    """The inverse of `erf`."""
    return wrap(apply("erfinv", y))


@traceable
def erfcinv(y: Any) -> Tracer:
    """The inverse of `erfc`."""
    return wrap(apply("erfcinv", y))


@traceable
def ndtr(x: Any) -> Tracer:
    """The standard normal distribution function."""
    return wrap(apply("ndtr", x))


@traceable
def log_ndtr(x: Any) -> Tracer:
    """`log(ndtr(x))`."""
    return wrap(apply("log_ndtr", x))


@traceable
def ndtri(p: Any) -> Tracer:
    """The inverse of `ndtr`."""
    return wrap(apply("ndtri", p))


@traceable
def gamma(x: Any) -> Tracer:
    """The gamma function."""
    return wrap(apply("gamma", x))


@traceable
def gammaln(x: Any) -> Tracer:
    """`log(abs(gamma(x)))`."""
    return wrap(apply("gammaln", x))


@traceable
def gammasgn(x: Any) -> Tracer:
    """The sign of `gamma(x)`."""
    return wrap(apply("gammasgn", x))


@traceable
def rgamma(x: Any) -> Tracer:
    """`1 / gamma(x)`."""
    return wrap(apply("rgamma", x))


@traceable
def digamma(x: Any) -> Tracer:
    """The derivative of `gammaln`."""
    return wrap(apply("digamma", x))


@traceable
def beta(a: Any, b: Any) -> Tracer:
    """`gamma(a) * gamma(b) / gamma(a + b)`."""
    return wrap(apply("beta", a, b))


@traceable
def betaln(a: Any, b: Any) -> Tracer:
    """`log(abs(beta(a, b)))`."""
    return wrap(apply("betaln", a, b))


@traceable
def gammainc(a: Any, x: Any) -> Tracer:
    """The mass below `x` of the gamma distribution with shape `a`."""
    return wrap(apply("gammainc", a, x))


@traceable
def gammaincc(a: Any, x: Any) -> Tracer:
    """`1 - gammainc(a, x)`."""
    return wrap(apply("gammaincc", a, x))


@traceable
def betainc(a: Any, b: Any, x: Any) -> Tracer:
    """The mass below `x` of the beta distribution."""
    return wrap(apply("betainc", a, b, x))


@traceable
def betaincc(a: Any, b: Any, x: Any) -> Tracer:
    """`1 - betainc(a, b, x)`."""
    return wrap(apply("betaincc", a, b, x))


@traceable
def chdtrc(v: Any, x: Any) -> Tracer:
    """The mass above `x` of the chi-squared distribution with `v` degrees of freedom."""
    return wrap(apply("chdtrc", v, x))


@traceable
def expit(x: Any) -> Tracer:
    """`1 / (1 + exp(-x))`."""
    return wrap(apply("expit", x))


@traceable
def log_expit(x: Any) -> Tracer:
    """`log(expit(x))`."""
    return wrap(apply("log_expit", x))


@traceable
def logit(p: Any) -> Tracer:
    """`log(p / (1 - p))`."""
    return wrap(apply("logit", p))


@traceable
def xlogy(x: Any, y: Any) -> Tracer:
    """`x * log(y)`, and 0 where `x` is 0."""
    return wrap(apply("xlogy", x, y))


@traceable
def xlog1py(x: Any, y: Any) -> Tracer:
    """`x * log1p(y)`, and 0 where `x` is 0."""
    return wrap(apply("xlog1py", x, y))


@traceable
def entr(x: Any) -> Tracer:
    """`-x * log(x)`; 0 at 0, and `-inf` below."""
    return wrap(apply("entr", x))


@traceable
def rel_entr(x: Any, y: Any) -> Tracer:
    """`x * log(x / y)`; 0 where `x` is 0 and `y` is not negative, and otherwise `inf` unless both are positive."""
    return wrap(apply("rel_entr", x, y))


@traceable
def i0(x: Any) -> Tracer:
    """The modified Bessel function of order 0."""
    return wrap(apply("i0", x))


@traceable
def i0e(x: Any) -> Tracer:
    """`exp(-abs(x)) * i0(x)`."""
    return wrap(apply("i0e", x))


@traceable
def i1(x: Any) -> Tracer:
    """The modified Bessel function of order 1."""
    return wrap(apply("i1", x))


@traceable
def i1e(x: Any) -> Tracer:
    """`exp(-abs(x)) * i1(x)`."""
    return wrap(apply("i1e", x))


@traceable
def chi2sf(x: Any, k: Any) -> Tracer:
    """Theano's name for `chdtrc(k, x)`."""
    return wrap(apply("chdtrc", k, x))


psi = digamma
