"""A few densities, for what all of them share."""

from functools import partial

import numpy as np
import scipy.stats

import tracegrad as tg
from tests.ops.table.entries import between, entry, positive, real, reseed

reseed()


def of_numbers(stats, x, a, p):
    return stats.gamma.logpdf(6 * x, 8 * a, scale=p), stats.norm.logcdf(x, a)


def of_vectors(stats, x, mean, root):
    return stats.multivariate_t.logpdf(x, mean, root @ root.T + np.diag(mean * mean + 1), 3)


for name, function, args in [
    ("densities of numbers", of_numbers, (positive(2, 3), positive(3), between(0.2, 0.8))),
    ("densities of vectors", of_vectors, (real(4, 3), real(3), real(3, 3))),
]:
    entry(name, partial(function, tg.stats), *args, reference=partial(function, scipy.stats))
