"""The functions of `tg.sparse`. Inside a trace they give traced values, and outside it SciPy's."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.numpy.calls import float_or
from tracegrad.numpy.rules.operands import array
from tracegrad.ops import Expr
from tracegrad.sparse import construction, elementwise, products
from tracegrad.sparse.entries import Entries, by_numpy, nonzero
from tracegrad.sparse.host import Layout
from tracegrad.sparse.indexing import elements
from tracegrad.sparse.values import Pattern, is_sparse, on_entries, require_own_pattern
from tracegrad.trace import lift


def issparse(x: Any) -> bool:
    """Whether `x` is a sparse array or matrix: SciPy's, a traced one, or one on a GPU."""
    return is_sparse(x)


def _require_sparse(x: Any) -> None:
    if not isinstance(x, Entries):
        raise TypeError(f"expected a sparse array or matrix, not a {type(x).__name__}; use tg.sparse.csr_array(x)")


def _with_data(x: Entries, data: Any) -> Entries:
    values = array(data)
    if ops.common_shape(values.shape, x.data.shape) is None:
        raise ValueError(f"data must be a vector with one element for each entry, {x.data.shape}, not {values.shape}")
    return x.with_data(values.fitted(x.data.shape))


@on_entries
def with_data(x: Any, data: Any) -> Any:
    """The pattern and class of `x`, with other stored values."""
    _require_sparse(x)
    require_own_pattern("with_data")
    return _with_data(x, data)


def _as_dtype(values: Any, dtype: Any) -> Expr:
    """A new array; None keeps the dtype."""
    return by_numpy(lambda x: x.astype(x.dtype if dtype is None else dtype), array(values))


def _from_arrays(format: str, is_matrix: bool, arrays: tuple[Any, ...], shape: Any, dtype: Any) -> Entries:
    if len(arrays) not in (2, 3):
        raise ValueError("a tuple must be (data, indices, indptr), (data, (row, col)) or a shape")
    if len(arrays) == 2 and not np.iterable(arrays[1]):
        return _from_arrays(format, is_matrix, (np.zeros(0), ([], [])), arrays, dtype)
    layout = Layout(format, is_matrix, construction.checked_shape(shape))
    data = arrays[0] if dtype is None else _as_dtype(arrays[0], dtype)  # before duplicates are summed
    if len(arrays) == 2:
        return construction.from_coordinates(layout, data, *arrays[1])
    _, indices, indptr = arrays
    known = Pattern.known.get(id(indices))
    if known and known.indptr is indptr and known.layout.stored_shape == layout.stored_shape:
        pattern = lift(indices)
        return _with_data(Entries(layout, pattern, pattern, lift(indptr)), data)
    return construction.from_compressed(layout, data, indices, indptr)


def _constructor(format: str, is_matrix: bool) -> Callable[..., Any]:
    def construct(arg1: Any, shape: Any = None, dtype: Any = None, copy: bool = False) -> Any:
        if isinstance(arg1, Entries):
            made = arg1.as_format(format)
        elif isinstance(arg1, tuple):
            made = _from_arrays(format, is_matrix, arg1, shape, dtype)
        else:
            dense = array(arg1) if dtype is None else _as_dtype(arg1, dtype)
            made = construction.from_dense(format, is_matrix, by_numpy(np.atleast_2d, dense) if is_matrix else dense)
        if shape is not None and construction.checked_shape(shape) != made.shape:
            raise ValueError(f"shape is {tuple(shape)}, but the array has shape {made.shape}")
        data = _as_dtype(made.data, dtype)
        return made._replace(layout=made.layout._replace(is_matrix=is_matrix), data=data)

    construct.__name__ = construct.__qualname__ = Layout(format, is_matrix, (0, 0)).name
    construct.__doc__ = (
        f"A {format.upper()} {'matrix' if is_matrix else 'array'}, from a sparse or dense one, a shape, "
        "`(data, (row, col))` or `(data, indices, indptr)`."
    )
    return on_entries(construct)


csr_array, csc_array = _constructor("csr", False), _constructor("csc", False)
csr_matrix, csc_matrix = _constructor("csr", True), _constructor("csc", True)


@on_entries
def diags_array(
    diagonals: Any, /, *, offsets: Any = 0, shape: Any = None, format: Any = None, dtype: Any = None
) -> Any:
    """A matrix with these diagonals, each a vector or a scalar. Zeros among them are stored."""
    if not np.iterable(offsets):
        diagonals, offsets = [diagonals], [offsets]
    places = [*map(operator.index, offsets)]
    made = construction.from_diagonals(construction.checked_format(format or "csr"), [*diagonals], places, shape)
    return made.with_data(_as_dtype(made.data, dtype))


def eye_array(m: int, n: int | None = None, *, k: int = 0, dtype: Any = None, format: Any = None) -> Any:
    """A sparse array of `m` rows and `n` columns, with ones on diagonal `k`."""
    return diags_array(1, offsets=k, shape=(m, m if n is None else n), format=format, dtype=float_or(dtype))


def _stacked(blocks: Sequence[Any], axis: int, format: Any, dtype: Any) -> Entries:
    made = construction.stack(list(blocks), axis, format)
    return made.with_data(_as_dtype(made.data, dtype))


@on_entries
def hstack(blocks: Sequence[Any], format: Any = None, dtype: Any = None) -> Any:
    """Joins sparse blocks side by side. Some of them may be dense."""
    return _stacked(blocks, 1, format, dtype)


@on_entries
def vstack(blocks: Sequence[Any], format: Any = None, dtype: Any = None) -> Any:
    """Joins sparse blocks one below another. Some of them may be dense."""
    return _stacked(blocks, 0, format, dtype)


def _triangle(x: Any, is_kept: Callable[..., Any], k: Any, format: Any) -> Entries:
    _require_sparse(x)
    rows, columns = x.coordinates()
    kept = x.kept(by_numpy(is_kept, columns - rows, k))
    return kept.as_format(construction.checked_format(format or x.layout.format))


@on_entries
def tril(A: Any, k: Any = 0, format: Any = None) -> Any:
    """The entries of a sparse array that lie on or below diagonal `k`."""
    return _triangle(A, np.less_equal, k, format)


@on_entries
def triu(A: Any, k: Any = 0, format: Any = None) -> Any:
    """The entries of a sparse array that lie on or above diagonal `k`."""
    return _triangle(A, np.greater_equal, k, format)


@on_entries
def find(A: Any) -> Any:
    """The rows, columns and values of the entries that are not zero, row by row."""
    _require_sparse(A)
    kept = A.kept(nonzero(A.data)).as_format("csr")
    return *kept.coordinates(), kept.data


@on_entries
def sampled_dot(pattern: Any, a: Any, b: Any) -> Any:
    """The elements of the dense product `a @ b` where `pattern` stores entries, at the cost of those alone."""
    _require_sparse(pattern)
    require_own_pattern("sampled_dot")
    return pattern.with_data(products.sampled(pattern, array(a), array(b)))


@on_entries
def structured(function: Callable[..., Any], x: Any, *others: Any) -> Any:
    """Applies an elementwise `function` to the stored entries of `x` alone; its other zeros stay zeros.

    Each of the `others` is read at those entries: a scalar, a dense array that broadcasts, or a sparse one.
    """
    _require_sparse(x)
    require_own_pattern("structured")

    def read(other: Any) -> Any:
        if not isinstance(other, Entries):
            return elementwise.at_entries(x, other)
        if other.shape != x.shape:
            raise ValueError(f"sparse operands must have one shape, but have {x.shape} and {other.shape}")
        return other.data.fitted(x.data.shape) if x.shares_pattern(other) else elements(other, *x.coordinates())

    return _with_data(x, by_numpy(function, x.data, *map(read, others)))
