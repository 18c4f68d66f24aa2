"""Solves, inverses, determinants, Cholesky and LU. Sides of up to six are written out, and others go to LAPACK."""

import numpy as np
import scipy.linalg

import tracegrad as tg
from tests.ops.table.entries import entry, real, reseed

reseed()
la = np.linalg


def regular(n):
    return real(n, n) / n + 2 * np.eye(n)


entry("solve and inv", lambda a, b: (la.solve(a, b), la.inv(a), la.slogdet(a)), regular(2)[::-1], real(2))
entry("det", lambda a, b: (la.det(a), la.det(b)), regular(2)[::-1], regular(7)[::-1] / 2)
entry("cholesky", lambda a, b: (la.cholesky(a), la.cholesky(b, upper=True)), regular(2), regular(9))
entry("lu", lambda a: tg.linalg.lu(a, True), real(7, 3), reference=lambda a: scipy.linalg.lu(a, True))
entry(
    "tensorsolve and tensorinv",
    lambda a, b: (la.tensorsolve(a.reshape(3, 3, 9), b), la.tensorinv(a.reshape(3, 3, 9))),
    *(regular(9)[::-1], real(3, 3)),
)
