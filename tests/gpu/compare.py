"""Runs a function on the GPU and compares it with the CPU."""

import numpy as np

import tracegrad as tg
from tests.gpu.ptxas import assemble

ARCHITECTURES = ("sm_75", "sm_80", "sm_90")


def on_gpu(function, **options):
    """Takes and gives NumPy's arrays."""
    jitted = tg.jit(function, device="cuda", **options)

    def fetch(x):
        return np.asarray(x) if isinstance(x, tg.DeviceArray) else x

    return lambda *args: tg.tree.map(fetch, jitted(*args))


def assert_near(got, want, tolerance=None):
    """Sums are grouped differently, so the error is measured against each array's largest element."""
    for ours, theirs in zip(tg.tree.leaves(got), tg.tree.leaves(want), strict=True):
        ours, theirs = np.asarray(ours), np.asarray(theirs)
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        if ours.dtype.kind == "c":
            ours, theirs = (np.stack([z.real, z.imag]) for z in (ours, theirs))
        usual = {"float64": 1e-12, "float32": 5e-6, "float16": 2e-3, "bfloat16": 2e-2}.get(ours.dtype.name)
        if usual is None or tolerance == 0:
            np.testing.assert_array_equal(ours, theirs)
            continue
        ours, theirs = ours.astype(float), theirs.astype(float)
        scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=1)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=(tolerance or usual) * scale)


def assert_assembles(function, *args, arch="sm_90", **options):
    return assemble(tg.jit(function, **options).lower(*args).ptx(arch=arch), arch)


def assert_like_cpu(function, *args, tolerance=None, **options):
    assert_near(on_gpu(function, **options)(*args), tg.jit(function, mode="interpret")(*args), tolerance)
