"""The arguments of random programs."""

import math

import ml_dtypes
import numpy as np


def array(dtype, shape, contents, seed):
    """`contents` is "whole", "normal", "special", or the length of an axis to index."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if isinstance(contents, int):
        return np.asarray(rng.integers(-contents * (dtype.kind == "i"), contents, shape)).astype(dtype)
    if dtype.kind == "c":
        real, imag = (array("float64", shape, contents.replace("special", "normal"), [seed, i]) for i in range(2))
        return np.asarray(real + 1j * imag).astype(dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    is_integer = dtype.kind in "iu"
    is_whole = is_integer or contents == "whole" or (contents == "special" and seed % 2)
    values = np.asarray(rng.integers(-3, 4, shape) if is_whole else rng.normal(size=shape))
    values = np.asarray(abs(values) if dtype.kind == "u" else values).astype(dtype)
    if contents == "special" or (is_integer and contents == "normal"):
        # Few enough that most sums of rows have none.
        count = math.ceil(math.sqrt(values.size) / 4)
        values.reshape(-1)[rng.integers(values.size or 1, size=count)] = rng.choice(_special(dtype), count)
    return values


def awkward(x, way):
    """The same values, laid out in one of the ways that compiled code cannot read as they are."""
    match way % 5:
        case 0:
            laid = np.empty(x.shape, x.dtype, order="F")
        case 1:
            laid = np.empty([2 * n for n in x.shape], x.dtype)[..., *[slice(None, None, -2)] * x.ndim]
        case 2:
            laid = np.empty(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
        case 3 if x.dtype.kind != "V":  # bfloat16 has one byte order
            laid = np.empty(x.shape, x.dtype.newbyteorder())
        case _:
            laid = np.empty_like(x)
    laid[...] = x
    laid.flags.writeable = way % 2 == 0
    return laid


def _special(dtype):
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return np.array([limits.min, limits.min + 1, limits.max, limits.max - 1, limits.max // 2 + 1, 0], dtype)
    limits = ml_dtypes.finfo(dtype)
    sizes = np.array([0, np.inf, np.nan, limits.max, limits.tiny, limits.smallest_subnormal, 20, 100, 740], dtype)
    return np.concatenate([sizes, -sizes])
