"""Eigenvalues, singular values, QR and what is built on them."""

import numpy as np
import scipy.linalg
from numpy import linalg as la

import tracegrad as tg
from tests.ops.table.entries import entry, real, reseed

reseed()


def with_exponential(a):
    w, v = la.eigh(a)
    return w, v, v * np.exp(w) @ v.T, la.eigvalsh(a, "U")


def spelled_otherwise(a):
    w, v = la.eigh(a)
    return w[0] * np.outer(v[:, 0], v[:, 0]), tg.checkpoint(lambda w, v: v * w @ v.T)(w, v)


def in_parts(a):
    return [part for x in (*la.eig(a), la.eigvals(a), np.poly(a)) for part in (x.real, x.imag)]


entry("eigh", with_exponential, real(3, 3))
entry("eigh with no coupling", spelled_otherwise, real(2, 2))
entry("eig", in_parts, np.array([[0.3, -2.0], [1.1, 0.7]]))
entry("svd", lambda a: (*la.svd(a), la.svdvals(a), la.matrix_rank(a), la.cond(a)), real(3, 2))
entry("qr", lambda a: (*la.qr(a, "complete"), la.qr(a.T, "r")), real(3, 2))
entry("least squares", lambda a, b: (la.pinv(a), la.lstsq(a, b)[0]), real(4, 2), real(4))
entry(
    "polyfit and roots",
    lambda x, y: (np.polyfit(x, y, 1), np.sum(np.roots(x).real ** 2)),
    *(np.array([1.0, 0.5, 2]), real(3)),
)
entry(
    "expm and sqrtm",
    lambda a: (tg.linalg.expm(4 * a), tg.linalg.sqrtm(a @ a.T + np.eye(2))),
    np.array([[-0.9, 1.3], [-0.8, 0.2]]),
    reference=lambda a: (scipy.linalg.expm(4 * a), scipy.linalg.sqrtm(a @ a.T + np.eye(2))),
)
