"""NumPy's functions, on traced values. Importing a family enters it in the tracer's tables."""

import importlib
import pkgutil

# ruff: noqa: F401
from tracegrad.numpy.rules import (
    attributes,
    elementwise,
    indexing,
    joining,
    operators,
    products,
    python_values,
    reductions,
    shapes,
    statistics,
)

# The families above serve most programs. These load when the tracer first misses one of their names.
LATER_FAMILIES = {
    "applying": "apply_along_axis apply_over_axes",
    "assignment": "at copyto fill fill_diagonal flat place put put_along_axis putmask setitem",
    "bits": "packbits unpackbits view",
    "calculus": "ediff1d gradient trapezoid unwrap",
    "choosing": "choose piecewise select",
    "closeness": "allclose array_equal array_equiv isclose",
    "convolution": "convolve correlate sliding_window_view",
    "covariance": "corrcoef cov",
    "diagonals": "diag diagflat diagonal trace tril triu",
    "editing": "delete insert",
    "einsum": "einsum einsum_path",
    "fourier": "fft fft2 fftn fftshift hfft ifft ifft2 ifftn ifftshift ihfft irfft irfft2 irfftn rfft rfft2 rfftn",
    "grids": "geomspace ix_ linspace logspace meshgrid ravel_multi_index unravel_index",
    "histograms": "bincount histogram histogram2d histogram_bin_edges histogramdd",
    "interpolation": "interp",
    "least_squares": "cond lstsq matrix_rank pinv",
    "nans": "nanargmax nanargmin nancumprod nancumsum nanmax nanmin nanprod nansum",
    "norms": "matrix_norm norm vector_norm",
    "padding": "pad",
    "polynomials": "poly polyadd polyder polydiv polyint polymul polysub polyval vander",
    "quantiles": "median nanmedian nanpercentile nanquantile percentile quantile",
    "repeating": "repeat roll rollaxis tile",
    "sets": "intersect1d isin setdiff1d setxor1d union1d unique",
    "solving": "cholesky det inv slogdet solve tensorinv tensorsolve",
    "sorting": "argpartition argsort digitize lexsort partition searchsorted sort",
    "spectra": "eig eigh eigvals eigvalsh qr svd svdvals",
    "ufunc_methods": "accumulate reduce reduceat",
    "vectors": "cross kron matrix_power multi_dot outer",
}


def load_family_of(name: str) -> None:
    for family, names in LATER_FAMILIES.items():
        if name in names.split():
            importlib.import_module(f"{__name__}.{family}")


def load_all() -> None:
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    importlib.import_module(f"{__name__}.scipy_special").register()
