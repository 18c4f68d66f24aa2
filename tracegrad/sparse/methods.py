"""SciPy's operators and methods, for a sparse matrix that is traced or lies on a GPU."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial, partialmethod
from typing import Any

import numpy as np

from tracegrad.errors import TracerError, UnsupportedError
from tracegrad.numpy.rules.operands import array
from tracegrad.sparse import construction, elementwise, indexing, products, reductions
from tracegrad.sparse.entries import Entries, by_numpy, nonzero
from tracegrad.sparse.functions import find, with_data
from tracegrad.sparse.host import to_scipy
from tracegrad.sparse.values import Stored, on_entries, parts, pattern_of, require_own_pattern
from tracegrad.trace import Form, Tracer, active_trace, lift, wrap
from tracegrad.trace.scipy_sparse import declined

_KEEP_ZEROS = (
    "arcsin arcsinh arctan arctanh ceil deg2rad expm1 floor log1p rad2deg rint sign sin sinh sqrt tan tanh trunc"
)


def _star(a: Any, b: Any) -> Any:
    """The left operand's class decides what `*` means, if it is sparse."""
    is_matrix = (a if isinstance(a, Entries) else b).layout.is_matrix
    has_scalar = any(not isinstance(x, Entries) and not array(x).ndim for x in (a, b))
    return products.matmul(a, b) if is_matrix and not has_scalar else elementwise.binary(np.multiply, a, b)


def _power(a: Any, exponent: Any) -> Entries:
    if not (isinstance(a, Entries) and a.layout.is_matrix):
        return elementwise.binary(np.power, a, exponent)
    if a.shape[0] != a.shape[1] or (count := operator.index(exponent)) < 0:
        raise ValueError(f"a matrix power needs a square shape and an exponent from 0, not {a.shape} and {exponent}")
    if count == 0:
        ones = a.data.builder.full((), 1, a.data.dtype)
        return construction.from_diagonals(a.layout.format, [ones], [0], a.shape)._replace(layout=a.layout)
    if count == 1:
        return a
    half = _power(products.matmul(a, a), count // 2)
    return products.matmul(half, a) if count % 2 else half


_BINARY: dict[Any, Callable[..., Any]] = {np.matmul: products.matmul, np.multiply: _star, np.power: _power}


@on_entries
def _apply(ufunc: np.ufunc, *operands: Any) -> Any:
    if len(operands) == 1:
        return elementwise.unary(ufunc, *operands)
    return _BINARY.get(ufunc, partial(elementwise.binary, ufunc))(*operands)


def _method(ufunc: np.ufunc) -> Callable[..., Any]:
    return lambda *operands: _apply(ufunc, *operands)


def _operators(ufunc: np.ufunc) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _method(ufunc), lambda self, other: _apply(ufunc, other, self)


def _no_out(out: Any) -> None:
    if out is not None:
        raise UnsupportedError("operations on a traced sparse array take no `out`; assign the result")


class Compressed(Stored):
    """A CSR or CSC array or matrix inside a traced function, or on a GPU. Its format is always canonical."""

    ndim, has_canonical_format, has_sorted_indices = 2, True, True
    __pandas_priority__ = 10_000

    shape = property(lambda self: self._pattern.layout.shape)
    format = property(lambda self: self._pattern.layout.format)
    dtype = property(lambda self: self._data.dtype)
    T = property(lambda self: self.transpose())
    real = property(on_entries(lambda a: a.with_data(by_numpy(np.real, a.data))))
    imag = property(on_entries(lambda a: a.with_data(by_numpy(np.imag, a.data))))

    @property
    def data(self) -> Any:
        """The stored values, in the order of storage."""
        require_own_pattern("data")
        if isinstance(self._data, np.ndarray) and active_trace():
            return wrap(lift(self._data))
        return self._data

    @data.setter
    def data(self, new: Any) -> None:
        if new is not self._data:  # as it is after `x.data *= 2`
            self._data = with_data(self, new)._data

    def _index_array(self, x: Any) -> Any:
        require_own_pattern("the pattern")
        return x if isinstance(x, Tracer) else x.copy()

    indices = property(lambda self: self._index_array(self._pattern.indices))
    indptr = property(lambda self: self._index_array(self._pattern.indptr))
    nnz = size = property(lambda self: self.data.shape[0])

    def __repr__(self) -> str:
        return f"Compressed({self._pattern.layout}, data={self._data!r})"

    def to_scipy(self) -> Any:
        """SciPy's object for a matrix that lies on a GPU, which is copied back."""
        layout, *arrays = parts(self)
        return to_scipy(layout, *map(np.array, arrays))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if (refusal := declined(True)) is not None:
            return refusal
        raise TracerError("a sparse array cannot stand in for a dense one here; use its operators, or x.toarray()")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if method != "__call__" or kwargs or ufunc.nout > 1:
            raise UnsupportedError(f"this use of {ufunc.__name__} takes no sparse operand; use x.toarray() or x.data")
        return _apply(ufunc, *inputs)

    def __array_function__(self, function: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = function.__name__
        if name in ("shape", "ndim", "real", "imag"):
            return getattr(self, name)
        if (
            name in ("sum", "mean", "max", "min", "transpose", "reshape", "nonzero", "count_nonzero")
            and args[0] is self
        ):
            return getattr(self, name)(*args[1:], **kwargs)
        raise UnsupportedError(f"np.{name} takes no sparse operand; use its operators, tg.sparse, or x.toarray()")

    def __bool__(self) -> bool:
        raise ValueError("the truth value of a sparse array is ambiguous; use x.count_nonzero()")

    def __iter__(self) -> Any:
        raise TypeError("a traced sparse array cannot be iterated over; index it")

    def __setitem__(self, index: Any, value: Any) -> None:
        raise UnsupportedError("a traced sparse array takes no assignment; change x.data, or add another sparse array")

    __getitem__ = on_entries(indexing.getitem)
    __add__, __radd__ = _operators(np.add)
    __sub__, __rsub__ = _operators(np.subtract)
    __mul__, __rmul__ = _operators(np.multiply)
    __truediv__, __rtruediv__ = _operators(np.divide)
    __matmul__, __rmatmul__ = _operators(np.matmul)
    __pow__, __neg__, __abs__, conj = map(_method, (np.power, np.negative, np.absolute, np.conjugate))
    __lt__, __le__, __gt__, __ge__, __eq__, __ne__ = map(_method, elementwise.COMPARISONS)
    __hash__ = None  # type: ignore[assignment]
    maximum, minimum, conjugate = map(_method, (np.maximum, np.minimum, np.conjugate))

    def multiply(self, other: Any) -> Any:
        """The elementwise product, for the matrix classes too."""
        return on_entries(elementwise.binary)(np.multiply, self, other)

    def diagonal(self, k: int = 0) -> Any:
        """Diagonal `k`, as a dense vector."""
        return on_entries(indexing.diagonal)(self, k)

    def trace(self, offset: int = 0) -> Any:
        """The sum of diagonal `offset`."""
        return on_entries(lambda a: by_numpy(np.sum, indexing.diagonal(a, offset)))(self)

    def count_nonzero(self, axis: Any = None) -> Any:
        """How many elements are not zero, in all or along `axis`."""
        return on_entries(lambda a: reductions.stored_counts(a.kept(nonzero(a.data)), axis))(self)

    def _scale_in_place(self, augmented: Callable[..., Any], other: Any) -> Any:
        if isinstance(other, Stored) or np.ndim(other) or not isinstance(self._data, Tracer):
            return NotImplemented
        augmented(self._data, other)
        return self

    __imul__, __itruediv__ = (
        partialmethod(_scale_in_place, operator.imul),
        partialmethod(_scale_in_place, operator.itruediv),
    )

    def dot(self, other: Any) -> Any:
        """The matrix product with `other`, or the multiple by a scalar."""
        is_scalar = other.form is not Form.ARRAY if isinstance(other, Tracer) else np.isscalar(other)
        return self * other if is_scalar else self @ other

    def power(self, n: Any, dtype: Any = None) -> Any:
        """Each stored entry to the power `n`."""
        return on_entries(elementwise.binary)(np.power, self if dtype is None else self.astype(dtype), n)

    def sum(self, axis: Any = None, dtype: Any = None, out: Any = None) -> Any:
        """The sum of all elements, or the dense sums along `axis`."""
        _no_out(out)
        return on_entries(reductions.total)(self, axis, dtype)

    def mean(self, axis: Any = None, dtype: Any = None, out: Any = None) -> Any:
        """The mean of all elements, or the dense means along `axis`. Zeros count."""
        _no_out(out)
        return on_entries(reductions.mean)(self, axis, dtype)

    def max(self, axis: Any = None) -> Any:
        """The greatest element, or the dense maxima along `axis`. Zeros count."""
        return on_entries(reductions.extreme)(True, self, axis)

    def min(self, axis: Any = None) -> Any:
        """The least element, or the dense minima along `axis`. Zeros count."""
        return on_entries(reductions.extreme)(False, self, axis)

    def getnnz(self, axis: Any = None) -> Any:
        """How many entries are stored, in all or along `axis`."""
        require_own_pattern("getnnz")
        return self.nnz if axis is None else on_entries(reductions.stored_counts)(self, axis)

    def nonzero(self) -> Any:
        """The rows and the columns of the elements that are not zero, row by row."""
        return find(self)[:2]

    def toarray(self, order: Any = None, out: Any = None) -> Any:
        """The dense array."""
        _no_out(out)
        return on_entries(Entries.dense)(self)

    todense = toarray

    def astype(self, dtype: Any, casting: Any = "unsafe", copy: bool = True) -> Any:
        """The same pattern, with data of another dtype."""
        if not copy and np.dtype(dtype) == self.dtype:
            return self
        return on_entries(lambda a: a.with_data(by_numpy(lambda x: x.astype(dtype, casting=casting), a.data)))(self)

    def copy(self) -> Any:
        """The same matrix, with data of its own."""
        return on_entries(lambda a: a.with_data(by_numpy(np.copy, a.data)))(self)

    sorted_indices = __copy__ = copy

    def transpose(self, axes: Any = None, copy: bool = False) -> Any:
        """The transpose, in the other format and at no cost."""
        if axes not in (None, (1, 0)):
            raise ValueError(f"a sparse array can only swap its two axes, not take the order {axes}")
        turned = on_entries(lambda a: a.T)(self)
        if not copy and isinstance(self._data, Tracer):
            turned._data = self._data  # so that a write to the data of one reaches the other
        return turned

    def reshape(self, *shape: Any, order: str = "C", copy: bool = False) -> Any:
        """The same elements in another shape of two axes."""
        return on_entries(construction.reshaped)(self, shape[0] if len(shape) == 1 else shape, order)

    def asformat(self, format: Any, copy: bool = False) -> Any:
        """The same matrix in the format "csr" or "csc"."""
        if (format := construction.checked_format(format or self.format)) == self.format:
            return self.copy() if copy else self
        return on_entries(Entries.as_format)(self, format)

    def tocsr(self, copy: bool = False) -> Any:
        """The same matrix, compressed by rows."""
        return self.asformat("csr", copy)

    def tocsc(self, copy: bool = False) -> Any:
        """The same matrix, compressed by columns."""
        return self.asformat("csc", copy)

    def tocoo(self, copy: bool = False) -> Any:
        """Raises, since only CSR and CSC are traced; use `tg.sparse.find`."""
        raise UnsupportedError("a traced sparse array is CSR or CSC; tg.sparse.find(x) gives its triplets")

    def eliminate_zeros(self) -> None:
        """Drops the stored zeros from this object. The caller's matrix stays as it is, so return this one."""
        self._data, self._pattern = pattern_of(on_entries(lambda a: a.kept(nonzero(a.data)))(self))

    def setdiag(self, values: Any, k: int = 0) -> None:
        """Sets diagonal `k` of this object. The caller's matrix stays as it is, so return this one."""
        self._data, self._pattern = pattern_of(on_entries(construction.with_diagonal)(self, values, k))

    def sum_duplicates(self) -> None:
        """Does nothing: there are no duplicates, and the indices are sorted."""

    sort_indices = prune = sum_duplicates


for _name in _KEEP_ZEROS.split():
    setattr(Compressed, _name, _method(getattr(np, _name)))
