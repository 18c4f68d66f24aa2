"""Matrices to solve with, and how results are compared."""

import numpy as np

import tracegrad as tg

SMALL, LARGE = 3, 10  # sides that are written out, and that go to LAPACK


def general(*shape, dtype=np.float64, seed=0):
    real, imag = np.random.default_rng(seed).normal(size=(2, *shape))
    return (real + 1j * imag if np.dtype(dtype).kind == "c" else real).astype(dtype)


def regular(*shape, dtype=np.float64, seed=0):
    """Well conditioned, and so are its triangles; but its largest elements are off the diagonal, so LU must pivot."""
    n = shape[-1]
    return (general(*shape, dtype=dtype, seed=seed) / n + np.eye(n) + 1.5 * np.roll(np.eye(n), 1, 0) * (n < 20)).astype(
        dtype
    )


def definite(*shape, dtype=np.float64):
    """Either triangle stands for a positive definite matrix, and the two differ."""
    return (general(*shape, dtype=dtype) / (2 * shape[-1] or 1) + 2 * np.eye(shape[-1])).astype(dtype)


def assert_close(got, want, tolerance=None):
    for ours, theirs in zip(tg.tree.leaves(got), tg.tree.leaves(want), strict=True):
        theirs = np.asarray(theirs)
        bound = tolerance or (500 * np.finfo(theirs.dtype).eps if theirs.dtype.kind in "fc" else 0)
        scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=bound * scale, strict=True)


def assert_like(ours, oracle, *args, **options):
    want = oracle(*args)
    for mode in ("interpret", "compile"):
        assert_close(tg.jit(ours, mode=mode, **options)(*args), want)


def primitives(f, *args, **options):
    """The names of the operations that would be compiled."""
    return [node.op.name for node in tg.jit(f, **options).lower(*args).optimized.all_nodes()]
