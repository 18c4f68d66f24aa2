"""Convolution, calculus on samples, polynomials and special functions."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tests.ops.table.entries import entry, functions, ints, positive, real, reseed, together

reseed()

MODES = ("full", "same", "valid")
entry("convolve", lambda x, v: [np.convolve(x, v, mode) for mode in MODES], real(9), real(4))
entry("correlate", lambda x, v: [np.correlate(x, v, mode) for mode in MODES], real(4), real(7))
entry("long convolution", lambda x, v: np.convolve(x, v, "same"), real(70), real(37))
entry("sliding windows", lambda x: (sliding_window_view(x, 2, 0), sliding_window_view(x, (3, 2))), real(4, 3))

entry("gradient", lambda f, h: (np.gradient(f), np.gradient(f, h, axis=0, edge_order=2)), real(4, 3), positive(1)[0])
entry(
    "gradient on an uneven grid",
    lambda f, x: [np.gradient(f, x, edge_order=order) for order in (1, 2)],
    *(real(5), np.cumsum(positive(5))),
)
entry(
    "trapezoid",
    lambda y, x: (np.trapezoid(y), np.trapezoid(y, x, axis=0), np.trapezoid(y, y * y), np.trapezoid(x, dx=x[0])),
    *(real(4, 3), real(4)),
)
entry("ediff1d", lambda x: (np.ediff1d(x), np.ediff1d(x, x[0], [1.0, 2])), real(2, 3))
entry("unwrap", lambda p, t: (np.unwrap(p), np.unwrap(p, axis=0, period=t)), 4 * real(3, 4), positive(1)[0])

together("polynomial arithmetic", functions("polyadd polysub polymul"), real(4), real(2))
# The remainder's leading terms are rounding errors, and in single precision they are not trimmed.
entry("polydiv", lambda u, v: [(q, r[-2:]) for q, r in [np.polydiv(u, v)]], real(5), positive(3))
entry("polynomial calculus", lambda p, k: (np.polyder(p, 2), np.polyint(p), np.polyint(p, 2, k)), real(4), real(2))
entry("polyval of a high degree", np.polyval, real(40), real(3) / 3)
entry("poly", lambda x: np.poly(x.reshape(4)), real(4))  # NumPy itself iterates over it, so its size is fixed
entry("vander", lambda x: (np.vander(x), np.vander(x, 5, increasing=True)), np.array([0, 1.5, -0.7]))

entry("i0", lambda x: (np.i0(x[0]), np.i0(x[1]) / np.exp(abs(x[1]))), np.array([[0, 0.7, -2], [-12, 18, -30]]))
together("as complex numbers", functions("angle isreal iscomplex real_if_close"), real(4))
entry("common_type", lambda i: i.astype(np.common_type(i)), ints(2))
entry("cross of other axes", lambda a, b: np.cross(a, b, 0, 1, 0), real(3, 2), real(2, 3))
entry(
    "einsum by a path",
    lambda a: np.einsum("ij,jk,kl", a, a, a, optimize=np.einsum_path("ij,jk,kl", *[a.reshape(2, 2)] * 3)[0]),
    real(2, 2),
)
entry(
    "chains of products",
    lambda a, v: (np.linalg.multi_dot([v, a, a.T, a]), np.linalg.matrix_power(a, 5), np.linalg.outer(v, v)),
    *(real(3, 3) / 2, real(3)),
)
