"""Derivatives of a real loss, against differences of a plain function."""

import numpy as np

import tracegrad as tg


def matrix(*shape, dtype=float, seed=0):
    rng = np.random.default_rng([seed, *shape])
    return (rng.normal(size=shape) + (1j * rng.normal(size=shape) if np.dtype(dtype).kind == "c" else 0)).astype(dtype)


def with_spectrum(values, shape=None, dtype=float):
    """Hermitian with these eigenvalues; or, of this `shape`, with these singular values."""
    m, n = shape or (len(values), len(values))
    u = np.linalg.qr(matrix(m, len(values), dtype=dtype))[0]
    v = np.linalg.qr(matrix(n, len(values), dtype=dtype, seed=1))[0] if shape else u
    return u * values @ v.conj().T


def loss_of(f):
    """Sees every element of the results, and is not linear in them."""

    def loss(x):
        results = tg.tree.leaves(f(x))
        parts = [np.real(y * matrix(*np.shape(y), dtype=complex, seed=2)) for y in results if y.dtype.kind in "fc"]
        return sum(np.sum(y + y * y / 4) for y in parts)

    return loss


def assert_smooth(f, x, reference=None, along=None, order=2, step=1e-3, tolerance=1e-6):
    """Both modes, and with `order` 2 both modes on the gradient, along a random direction or the curve `along(t)`."""
    loss, plain = loss_of(f), loss_of(reference or f)
    direction = matrix(*x.shape, dtype=x.dtype, seed=3)
    curve = along or (lambda t: x + t * direction)
    samples = np.array([plain(curve(k * step)) for k in range(-2, 3)])
    wanted = samples @ [1, -8, 0, 8, -1] / (12 * step), samples @ [-1, 16, -30, 16, -1] / (12 * step**2)

    def on_curve(t):
        return loss(curve(t))

    def forward(g):
        return lambda t: tg.jvp(g, (t,), (1.0,))[1]

    found = [(tg.grad(on_curve), 0), (forward(on_curve), 0)]
    if order == 2:
        found += [(tg.grad(tg.grad(on_curve)), 1), (forward(tg.grad(on_curve)), 1)]
    for derivative, which in found:
        np.testing.assert_allclose(derivative(0.0), wanted[which], rtol=tolerance, atol=tolerance)
