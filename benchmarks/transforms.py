"""Time Fourier transforms, and gradients of log likelihoods: python transforms.py [workload ...]

The options and the method are those of run.py. SciPy's transforms are given every core.
"""

from __future__ import annotations

import sys
from functools import partial
from types import SimpleNamespace

import libraries
import numpy as np
import run
from libraries import LIBRARIES, Library
from workloads import f32, f64, workload


def scipy() -> Library:
    from scipy import fft

    threaded = {name: partial(getattr(fft, name), workers=-1) for name in ("fft", "rfft", "rfft2", "irfft2")}
    return Library(**{**vars(libraries.numpy()), "xp": SimpleNamespace(fft=SimpleNamespace(**threaded))})


LIBRARIES.update(scipy=scipy)
transform = workload("transforms", "scipy numpy jax torch")
likelihood = workload("transforms", "jax")


@transform
def fft_short(lib, d):
    """64 complex points."""
    return lib.xp.fft.fft, (d.normal(f64, d.size(64)) + 1j,)


@transform
def fft_long(lib, d):
    """One line of 2**20 real points."""
    return lib.xp.fft.rfft, (d.normal(f64, d.size(1 << 20)),)


@transform
def fft_frames(lib, d):
    """The power spectra of 4,096 windowed frames."""
    n = d.size(512)
    return (lambda x, window: abs(lib.xp.fft.rfft(x * window)) ** 2), (d.normal(f32, 4096, n), d.normal(f32, n))


@transform
def fft_filter(lib, d):
    """An image, filtered in the frequency domain."""
    fft, n = lib.xp.fft, d.size(512)
    return (lambda x, gain: fft.irfft2(fft.rfft2(x) * gain)), (d.normal(f32, 2 * n, 2 * n), d.normal(f32, 2 * n, n + 1))


def distributions(lib):
    if lib.xp is np:
        from tracegrad import stats
    else:
        from jax.scipy import stats
    return stats


@likelihood
def poisson_likelihood(lib, d):
    """Of 100,000 counts, with the gradient by their log rates."""
    poisson, n = distributions(lib).poisson, d.size(100_000)

    def log_likelihood(log_rates, counts):
        return poisson.logpmf(counts, lib.xp.exp(log_rates)).sum()

    return lib.value_and_grad(log_likelihood), (2 + d.normal(f64, n), d.rng.poisson(12, n))


@likelihood
def gamma_likelihood(lib, d):
    """Of 100,000 points, with the gradient by the shape and the scale."""
    gamma = distributions(lib).gamma
    log_likelihood = lib.value_and_grad(lambda theta, x: gamma.logpdf(x, theta[0], scale=theta[1]).sum())
    return log_likelihood, (np.array([3.0, 2]), d.rng.gamma(3, 2, d.size(100_000)))


if __name__ == "__main__":
    sys.exit(run.main(module="transforms", names=["transforms"]))
