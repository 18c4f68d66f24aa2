"""Complex numbers between real arguments and real results. See also test_complex_sweep.py."""

import numpy as np

from tests.ops.table.entries import entry, real, reseed

reseed()


def _parts(x, y):
    z = x + 1j * y
    z.imag *= z.real
    w = (z.conj() / (z + 3)).view(z.real.dtype)[:, ::-1].copy().view(z.dtype)
    return w.real, w.imag, abs(z @ w.T), np.angle(z), np.sort_complex(z).imag, w


entry("complex parts", _parts, real(2, 3), real(2, 3))
