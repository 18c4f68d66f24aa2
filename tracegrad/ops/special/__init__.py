"""Special functions, by family. Each derivative is written in functions that do not cancel in the tails."""

from tracegrad.ops.special.bessel import i0, i0e, i1, i1e
from tracegrad.ops.special.beta import beta, betaln
from tracegrad.ops.special.entropy import entr, log_expit, logit, rel_entr, xlog1py, xlogy
from tracegrad.ops.special.gamma import digamma, gamma, gammaln, gammasgn, polygamma, rgamma
from tracegrad.ops.special.gaussian import erf, erfc, erfcinv, erfcx, erfinv, log_erfc, log_ndtr, ndtr, ndtri
from tracegrad.ops.special.incomplete import chdtrc, gammainc, gammaincc

__all__ = [
    "beta", "betaln", "chdtrc", "digamma", "entr", "erf", "erfc", "erfcinv", "erfcx", "erfinv", "gamma", "gammainc",
    "gammaincc", "gammaln", "gammasgn", "i0", "i0e", "i1", "i1e", "log_erfc", "log_expit", "log_ndtr", "logit", "ndtr",
    "ndtri", "polygamma", "rel_entr", "rgamma", "xlog1py", "xlogy",
]  # fmt: skip
