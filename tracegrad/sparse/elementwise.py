"""Operations element by element. Those that keep zeros give sparse results, and SciPy's rules decide the others."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.errors import UnsupportedError
from tracegrad.ir.dtypes import BOOL, FLOAT64, INT64
from tracegrad.numpy.rules.operands import array, operand, require_all
from tracegrad.ops import Expr
from tracegrad.sparse.construction import from_dense
from tracegrad.sparse.entries import Entries, by_numpy, index_dtype, merged, nonzero, renamed
from tracegrad.sparse.indexing import take

COMPARISONS = (np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal)


def _is_scalar(x: Any) -> bool:
    return not isinstance(x, Entries) and not array(x).ndim


def _dense(x: Any) -> Any:
    return x.dense() if isinstance(x, Entries) else x


def _at_zero(function: Callable[..., Any], *operands: Any) -> Any:
    with np.errstate(all="ignore"):
        return function(*(np.zeros((), x.data.dtype) if isinstance(x, Entries) else x for x in operands))


def unary(ufunc: Callable[..., Any], a: Entries) -> Entries:
    if (found := _at_zero(ufunc, a)) != 0:
        raise UnsupportedError(
            f"{ufunc.__name__} of 0 is {found}, so its result is not sparse; apply it to x.toarray(), or to the stored "
            f"entries alone with tg.sparse.structured(np.{ufunc.__name__}, x)"
        )
    return a.with_data(by_numpy(ufunc, a.data))


def at_entries(a: Entries, x: Any) -> Any:
    """The elements of a dense operand, which broadcasts to the shape of `a`, at the stored entries."""
    if _is_scalar(x):
        return operand(x)
    x = array(x)
    shape = (1, *x.shape) if x.ndim == 1 else x.shape
    axes = [axis for axis, (n, m) in enumerate(zip(shape, a.shape, strict=False)) if not x.builder.stretches(n, m)]
    wanted = tuple(a.shape[axis] if axis in axes else 1 for axis in range(2))
    if ops.common_shape(shape, wanted) is None:
        raise ValueError(f"cannot broadcast shape {x.shape} to the sparse operand's shape {a.shape}")
    x, coordinates = x.reshape(shape).fitted(wanted).reshape(a.shape[axis] for axis in axes), a.coordinates()
    return ops.gather(x, *(coordinates[axis] for axis in axes)) if axes else x


def _aligned(a: Entries, b: Entries) -> tuple[Entries, Expr, Expr | None]:
    """On the union of the patterns: `a`, the data of `b`, and where both have an entry, unless that is everywhere."""
    if a.shape != b.shape:
        raise ValueError(f"sparse operands must have one shape, but have {a.shape} and {b.shape}")
    if a.shares_pattern(b):
        return a, renamed(b.data, a.size), None
    rows, columns = (ops.join(pair, 0) for pair in zip(a.coordinates(), b.coordinates(), strict=True))
    union, slots = merged(a.layout, rows, columns, index_dtype(a, b))

    def placed(x: Entries, start: Any) -> Expr:
        zeros = x.data.builder.full((union.size,), 0, x.data.dtype)
        return ops.scatter(zeros, x.data, ops.slice_axis(slots, 0, start, x.size), unique=True)

    is_shared = ops.scatter_add(slots.full_like(1), slots, shape=(union.size,)) > 1
    return union.with_data(placed(a, 0)), placed(b, a.size), is_shared


def _on_union(ufunc: np.ufunc, a: Entries, b: Entries) -> Entries:
    a, other, _ = _aligned(a, b)
    return a.with_data(by_numpy(ufunc, a.data, other))


def _on_stored(ufunc: np.ufunc, a: Any, b: Any) -> Entries:
    if isinstance(a, Entries):
        return a.with_data(by_numpy(ufunc, a.data, at_entries(a, b)))
    return b.with_data(by_numpy(ufunc, at_entries(b, a), b.data))


def _by_way_of_dense(ufunc: np.ufunc, a: Any, b: Any) -> Entries:
    layout = (a if isinstance(a, Entries) else b).layout
    return from_dense(layout.format, layout.is_matrix, by_numpy(ufunc, _dense(a), _dense(b)))


def _stretched(a: Entries, other: Any) -> Entries:
    """`a`, repeated along its axes of length 1 as far as the other operand reaches."""
    for axis, size in zip((1, 0), reversed(other.shape), strict=False):
        if a.shape[axis] == 1 and isinstance(size, int) and size != 1:
            a = take(a, a.data.builder.full((size,), 0, INT64), axis)
    return a


def _multiply(ufunc: np.ufunc, a: Any, b: Any) -> Entries:
    a, b = (a, b) if isinstance(a, Entries) else (b, a)
    if not isinstance(b, Entries):
        return _on_stored(ufunc, _stretched(a, array(b)), b)
    a, other, is_shared = _aligned(_stretched(a, b), _stretched(b, a))
    product = a.with_data(by_numpy(ufunc, a.data, other))
    return product if is_shared is None else product.kept(is_shared | nonzero(product.data))  # inf * 0 is NaN


def _add(ufunc: np.ufunc, a: Any, b: Any) -> Any:
    if isinstance(a, Entries) and isinstance(b, Entries):
        return _on_union(ufunc, a, b)
    other = b if isinstance(a, Entries) else a
    if not _is_scalar(other):
        return by_numpy(ufunc, _dense(a), _dense(b))
    message = "adding a nonzero scalar to a sparse array is not supported; add it to x.toarray() or to x.data"
    if isinstance(other, int | float | np.number):
        if other != 0:
            raise NotImplementedError(message)
        return a if other is b else b if ufunc is np.add else unary(np.negative, b)  # in its own dtype, as in SciPy
    require_all(~nonzero(array(other)), NotImplementedError, message)
    return _on_stored(ufunc, a, b)


def _divide(ufunc: np.ufunc, a: Any, b: Any) -> Any:
    if isinstance(b, Entries):
        return by_numpy(ufunc, _dense(a), b.dense())
    if _is_scalar(b) and a.data.dtype.kind in "biu":
        a = a.with_data(a.data.astype(FLOAT64))
    return _on_stored(ufunc, _stretched(a, array(b)), b)


def _power(ufunc: np.ufunc, a: Any, b: Any) -> Entries:
    if not _is_scalar(b):
        raise UnsupportedError("the exponent of a sparse array must be a scalar; use x.toarray()")
    message = "the power 0 of a sparse array is all ones; use x.toarray()"
    if isinstance(b, int | float | np.number) and b == 0:
        raise NotImplementedError(message)
    require_all(nonzero(array(b)), NotImplementedError, message)
    return _on_stored(ufunc, a, b)


def _order(ufunc: np.ufunc, a: Any, b: Any) -> Any:
    """Comparisons, `maximum` and `minimum`. As in SciPy, the result is sparse unless an operand is a dense array."""
    if not all(isinstance(x, Entries) or _is_scalar(x) for x in (a, b)):
        return by_numpy(ufunc, _dense(a), _dense(b))
    if not all(isinstance(x, Entries | int | float | np.generic) for x in (a, b)):
        return _by_traced_scalar(ufunc, a, b)
    if _at_zero(ufunc, a, b) != 0:
        return _by_way_of_dense(ufunc, a, b)
    result = (_on_union if isinstance(a, Entries) and isinstance(b, Entries) else _on_stored)(ufunc, a, b)
    return result.kept(result.data) if ufunc in COMPARISONS else result


def _by_traced_scalar(ufunc: np.ufunc, a: Any, b: Any) -> Entries:
    """Whether zeros stay zeros is a question for the running program, so it must turn out that they do."""
    zeros = [x.data.builder.full((), 0, x.data.dtype) if isinstance(x, Entries) else x for x in (a, b)]
    message = f"{ufunc.__name__} with this traced scalar does not keep zeros, so it is not sparse; use x.toarray()"
    require_all(~nonzero(by_numpy(ufunc, *zeros)), ValueError, message)
    result = _on_stored(ufunc, a, b)
    return result.kept(result.data) if result.data.dtype == BOOL else result


BINARY: dict[Any, Callable[..., Any]] = {
    np.add: _add,
    np.subtract: _add,
    np.multiply: _multiply,
    np.divide: _divide,
    np.power: _power,
    **dict.fromkeys((np.maximum, np.minimum, *COMPARISONS), _order),
}


def binary(ufunc: np.ufunc, a: Any, b: Any) -> Any:
    if ufunc not in BINARY:
        raise UnsupportedError(f"{ufunc.__name__} takes no sparse operand; use x.toarray() or tg.sparse.structured")
    return BINARY[ufunc](ufunc, a, b)
