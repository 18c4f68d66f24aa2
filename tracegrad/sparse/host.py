"""SciPy's objects on their way in and out. What enters is checked every time, whatever its flags say."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from tracegrad.ops.sparse import INDEX_DTYPES


class Layout(NamedTuple):
    """All that is fixed about a sparse value."""

    format: str
    is_matrix: bool  # as `csr_matrix` is, and `csr_array` is not
    shape: tuple[int, int]

    @property
    def stored_shape(self) -> tuple[int, int]:
        """The lengths of the compressed axis and of the other."""
        return self.shape if self.format == "csr" else (self.shape[1], self.shape[0])

    @property
    def name(self) -> str:
        return f"{self.format}_{'matrix' if self.is_matrix else 'array'}"

    def __repr__(self) -> str:
        return f"{self.name}{list(self.shape)}"


def to_scipy(layout: Layout, data: np.ndarray, indices: np.ndarray, indptr: np.ndarray) -> Any:
    import scipy.sparse

    return getattr(scipy.sparse, layout.name)((data, indices, indptr), shape=layout.shape)


def _is_matrix(x: Any) -> bool:
    import scipy.sparse

    return isinstance(x, scipy.sparse.spmatrix)


@cache
def _inspector(dtype: np.dtype[Any]) -> Callable[..., int]:
    from tracegrad.codegen_cpu import machine, support

    signature = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.py_object] * 2, *[ctypes.c_int64] * 3)
    return signature(support.address(f"tg_inspect_i{8 * dtype.itemsize}", machine.host()))


def _is_plain(x: Any, dtype: Any) -> bool:
    return type(x) is np.ndarray and x.ndim == 1 and x.dtype == dtype and x.flags.c_contiguous and x.flags.aligned


def _are_canonical(data: Any, indices: Any, indptr: Any, rows: int, columns: int) -> bool:
    dtype = getattr(indices, "dtype", "")
    if not (dtype in INDEX_DTYPES and _is_plain(indices, dtype) and _is_plain(indptr, dtype)):
        return False
    count = len(indices)
    if type(data) is not np.ndarray or data.shape != (count,) or len(indptr) != rows + 1:
        return False
    if indptr.item(0) != 0 or indptr.item(rows) != count:
        return False
    if not count:
        return not indptr.any()
    return bool(_inspector(dtype)(indices, indptr, count, rows, columns))


def is_canonical(matrix: Any) -> bool:
    """Whether its own three arrays can be used as they are."""
    if matrix.format not in ("csr", "csc") or matrix.ndim != 2:
        return False
    shape = matrix.shape if matrix.format == "csr" else matrix.shape[::-1]
    return _are_canonical(matrix.data, matrix.indices, matrix.indptr, *shape)


def from_scipy(matrix: Any) -> tuple[Layout, np.ndarray, np.ndarray, np.ndarray]:
    """The layout, data, indices and pointers, in canonical form. They are the matrix's own if it has that form."""
    if len(shape := matrix.shape) != 2:
        raise TypeError(f"a sparse array must have two axes, but has shape {shape}; reshape it, as in x.reshape(1, -1)")
    if matrix.format not in ("csr", "csc"):
        triplets = matrix.tocoo()
        # The constructor checks the coordinates, which `tocsr` trusts.
        matrix = type(triplets)((triplets.data, triplets.coords), shape=shape).tocsr()
        matrix.data.flags.writeable = False
    layout = Layout(matrix.format, _is_matrix(matrix), (int(shape[0]), int(shape[1])))
    arrays = matrix.data, matrix.indices, matrix.indptr
    data, indices, indptr = arrays if _are_canonical(*arrays, *layout.stored_shape) else _repaired(layout, *arrays)
    return layout, data, indices, indptr


def _repaired(layout: Layout, *arrays: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    data, indices, indptr = map(np.asarray, arrays)
    if problem := corruption(data, indices, indptr, *layout.stored_shape):
        raise ValueError(f"this {layout.name} of shape {layout.shape} is corrupt: {problem}")
    count, dtype = indptr[-1], np.int32 if indices.dtype == indptr.dtype == np.int32 else np.int64
    copy = to_scipy(
        layout._replace(is_matrix=False), data[:count].copy(), indices[:count].astype(dtype), indptr.astype(dtype)
    )
    copy.sum_duplicates()
    copy.data.flags.writeable = False  # a write would not reach the caller
    return copy.data, copy.indices, copy.indptr


def corruption(data: np.ndarray, indices: np.ndarray, indptr: np.ndarray, rows: int, columns: int) -> str | None:
    if indices.dtype.kind not in "iu" or indptr.dtype.kind not in "iu":
        return f"indices and indptr must be integers, but are {indices.dtype} and {indptr.dtype}"
    if data.ndim != 1 or data.shape != indices.shape:
        return f"data and indices must be vectors of one length, but have shapes {data.shape} and {indices.shape}"
    if indptr.shape != (rows + 1,):
        return f"indptr must have shape ({rows + 1},), but has shape {indptr.shape}"
    if indptr[0] != 0 or indptr[-1] > len(data):
        return f"indptr must run from 0 to at most {len(data)}, but runs from {indptr[0]} to {indptr[-1]}"
    if (falls := np.flatnonzero(indptr[1:] < indptr[:-1])).size:
        return f"indptr falls from {indptr[falls[0]]} to {indptr[falls[0] + 1]} at position {falls[0] + 1}"
    used = indices[: indptr[-1]]
    if (outside := used[(used < 0) | (used >= columns)]).size:
        return f"index {outside[0]} is out of bounds for size {columns}"
    return None
