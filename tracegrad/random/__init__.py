"""Random numbers from a counter-based generator: functions of an explicit key, and `RandomStreams`, which has state."""

# ruff: noqa: F401
from tracegrad.random.continuous import exponential, gumbel, normal, uniform
from tracegrad.random.counts import binomial, multinomial, poisson
from tracegrad.random.derived import chisquare, dirichlet, laplace, logistic, lognormal, standard_t
from tracegrad.random.discrete import bernoulli, categorical, integers
from tracegrad.random.gammas import beta, gamma
from tracegrad.random.keys import bits, fold_in, key, split
from tracegrad.random.shuffles import choice, permutation, shuffle_row_elements
from tracegrad.random.streams import RandomStreams
