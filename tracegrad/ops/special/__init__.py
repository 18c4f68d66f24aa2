"""Special functions, by family. Each derivative is written in functions that do not cancel in the tails."""

# ruff: noqa: F401
from tracegrad.ops.special.bessel import i0, i0e, i1, i1e
from tracegrad.ops.special.beta import beta, betaln
from tracegrad.ops.special.entropy import entr, log_expit, logit, rel_entr, xlog1py, xlogy
from tracegrad.ops.special.gamma import digamma, gamma, gammaln, gammasgn, polygamma, rgamma
from tracegrad.ops.special.gaussian import erf, erfc, erfcinv, erfcx, erfinv, log_erfc, log_ndtr, ndtr, ndtri
from tracegrad.ops.special.incomplete_beta import betainc, betaincc
from tracegrad.ops.special.incomplete_gamma import chdtrc, gammainc, gammaincc
