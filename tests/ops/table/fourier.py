"""Fourier transforms. Complex results are taken apart, since only floats are differentiated here."""

import numpy as np

from tests.ops.table.entries import entry, functions, real, reseed

reseed()


def parts(results):
    return [part for z in results for part in (z.real, z.imag)]


def of_signals(x):
    return parts([np.fft.rfft(x), np.fft.ihfft(x, axis=0), np.fft.rfft2(x, (2, 5)), np.fft.rfftn(x, norm="ortho")])


def of_spectra(x, y):
    z = np.fft.fftshift(x) + 1j * np.fft.ifftshift(y, 0)
    there_and_back = np.fft.ifftn(np.fft.fft(z) * np.fft.fft2(z) + np.fft.ifft2(z)), np.fft.fftn(np.fft.ifft(z, 4))
    return parts(there_and_back), [f(z) for f in functions("irfft hfft irfftn", np.fft)], np.fft.irfft2(z, (3, 5))


entry("Fourier transforms of signals", of_signals, real(3, 4))
entry("Fourier transforms of spectra", of_spectra, real(2, 3), real(2, 3))
