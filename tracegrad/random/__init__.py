"""Random numbers from a counter-based generator: functions of an explicit key, and `RandomStreams`, which has state."""

from tracegrad.pickling import name_publicly
from tracegrad.random.continuous import exponential, gumbel, normal, uniform
from tracegrad.random.counts import binomial, multinomial, poisson
from tracegrad.random.derived import chisquare, dirichlet, laplace, logistic, lognormal, standard_t
from tracegrad.random.discrete import bernoulli, categorical, integers
from tracegrad.random.gammas import beta, gamma
from tracegrad.random.keys import bits, fold_in, key, split
from tracegrad.random.shuffles import choice, permutation, shuffle_row_elements
from tracegrad.random.streams import RandomStreams

__all__ = [
    "RandomStreams",
    "bernoulli",
    "beta",
    "binomial",
    "bits",
    "categorical",
    "chisquare",
    "choice",
    "dirichlet",
    "exponential",
    "fold_in",
    "gamma",
    "gumbel",
    "integers",
    "key",
    "laplace",
    "logistic",
    "lognormal",
    "multinomial",
    "normal",
    "permutation",
    "poisson",
    "shuffle_row_elements",
    "split",
    "standard_t",
    "uniform",
]
__dir__ = __all__.copy
name_publicly(globals())
