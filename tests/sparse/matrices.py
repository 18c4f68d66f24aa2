"""Sparse matrices for the tests, and their comparison with dense oracles."""

import numpy as np
import scipy.sparse as sp

KINDS = [sp.csr_array, sp.csc_array, sp.csr_matrix, sp.csc_matrix]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def holey(*shape, seed=0, density=0.4):
    """A dense array with many zeros."""
    return normal(*shape, seed=seed) * (np.random.default_rng(seed + 100).random(shape) < density)


def with_indices(matrix, dtype):
    matrix.indices, matrix.indptr = matrix.indices.astype(dtype), matrix.indptr.astype(dtype)
    return matrix


def scrambled(matrix):
    """The same matrix with every entry in two parts, and its indices in descending order."""
    data, indices = [], []
    for start, stop in zip(matrix.indptr[:-1], matrix.indptr[1:], strict=True):
        values, places = matrix.data[start:stop][::-1], matrix.indices[start:stop][::-1]
        data += [*(values + 1), *-np.ones_like(values)]
        indices += [*places, *places]
    arrays = np.array(data, matrix.dtype), np.array(indices, matrix.indices.dtype), 2 * matrix.indptr
    return type(matrix)(arrays, shape=matrix.shape)


def dense(x):
    if not sp.issparse(x):
        return np.asarray(x)
    if x.format in ("csr", "csc"):
        x.copy().check_format(full_check=True)
    return x.toarray()


def close(found, expected, tolerance=1e-12):
    np.testing.assert_allclose(dense(found), dense(expected), rtol=tolerance, atol=tolerance, strict=True)


def same_as_scipy(found, expected):
    """In values, dtype, and whether it is sparse; a sparse one is canonical, and an array or a matrix as SciPy's is."""
    close(found, expected)
    assert sp.issparse(found) == sp.issparse(expected)
    if sp.issparse(found):
        assert found.has_canonical_format
        assert isinstance(found, sp.spmatrix) == isinstance(expected, sp.spmatrix)
