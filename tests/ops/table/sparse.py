"""The sparse products, by way of a fixed pattern."""

import numpy as np
import scipy.sparse

import tracegrad as tg
from tests.ops.table.entries import entry, real, reseed

reseed()

MASK = np.array([[1, 0, 1, 1], [0, 0, 0, 0], [0, 1, 1, 0]], bool)
PATTERN = scipy.sparse.csr_array(MASK)


def products(data, x, y):
    a = tg.sparse.with_data(PATTERN, data)
    return a @ x, a.T @ y, tg.sparse.sampled_dot(a, y, x.T).data


def dense_products(data, x, y):
    a = np.zeros(MASK.shape, data.dtype)
    a[MASK] = data
    return a @ x, a.T @ y, (y @ x.T)[MASK]


entry("sparse products", products, real(5), real(4, 2), real(3, 2), reference=dense_products)
