"""The object that stands for a sparse matrix, how it meets SciPy's and `Entries`, and how trees take both apart."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, ClassVar

import numpy as np

from tracegrad import ops, tree
from tracegrad.cuda.array import DeviceArray
from tracegrad.errors import UnsupportedError
from tracegrad.ir.dtypes import INT64
from tracegrad.numpy.rules.operands import require_all
from tracegrad.ops import Expr
from tracegrad.sparse.entries import Entries, renamed
from tracegrad.sparse.host import Layout, from_scipy, to_scipy
from tracegrad.trace import Tracer, active_trace, lift, traceable, wrap
from tracegrad.trace.scipy_sparse import is_scipy_sparse
from tracegrad.trace.tracer import operands

_OTHER_PATTERN = "these sparse values must store the same entries; make one from the other with tg.sparse.with_data"
is_filled_in = ContextVar("filled in", default=False)  # for a regular gradient


class Pattern:
    """Where the entries are. Its arrays are canonical, and nobody can write to them."""

    # By the identity of their traced indices, so that a constructor knows them when it is given them back.
    known: ClassVar[weakref.WeakValueDictionary[int, Pattern]] = weakref.WeakValueDictionary()

    def __init__(self, layout: Layout, indices: Any, indptr: Any) -> None:
        self.layout, self.indices, self.indptr = layout, _read_only(indices), _read_only(indptr)
        if isinstance(indices, Tracer):
            self.known[id(self.indices)] = self

    def require_same(self, other: Pattern) -> bool:
        if self.layout != other.layout:
            return False
        for own, given in ((self.indptr, other.indptr), (self.indices, other.indices)):
            if own is given:
                continue
            if not isinstance(own, Tracer) and not isinstance(given, Tracer):
                if not np.array_equal(own, given):
                    raise ValueError(_OTHER_PATTERN)
            elif (a := lift(own)).value is not (b := lift(given)).value:
                sizes = [a.builder.size(x.shape[0]) for x in (a, b)]
                common = ops.check(sizes[0], ops.equal(*sizes), error=ValueError, message=_OTHER_PATTERN).value
                require_all(ops.equal(*(renamed(x, common).astype(INT64) for x in (a, b))), ValueError, _OTHER_PATTERN)
        return True


def _read_only(x: Any) -> Any:
    trace = active_trace()
    return trace.snapshot(x) if trace and isinstance(x, Tracer) else x


class Stored(tree.Sparse):
    """What `methods.Compressed` holds. The arrays are traced or on a GPU; in passing, any leaves of a tree."""

    subclass: type[Stored]

    def __init__(self, data: Any, pattern: Pattern) -> None:
        self._data, self._pattern = data, pattern

    def __init_subclass__(cls) -> None:
        Stored.subclass = cls


def is_sparse(x: Any) -> bool:
    return isinstance(x, Stored) or is_scipy_sparse(x)


def parts(x: Any) -> tuple[Layout, Any, Any, Any]:
    if isinstance(x, Stored):
        return x._pattern.layout, x._data, x._pattern.indices, x._pattern.indptr
    if (trace := active_trace()) and trace.path:
        trace.path.matrices.append(x)
    return from_scipy(x)


def pattern_of(x: Any) -> tuple[Any, Pattern]:
    if isinstance(x, Stored):
        return x._data, x._pattern
    layout, data, indices, indptr = parts(x)
    return data, Pattern(layout, indices, indptr)


def entries(x: Any) -> Entries:
    if not is_sparse(x):
        raise TypeError(f"expected a sparse array or matrix, not a {type(x).__name__}; use tg.sparse.csr_array(x)")
    layout, *arrays = parts(x)
    return Entries(layout, *map(lift, arrays))


def _inward(x: Any) -> Any:
    if type(x) in (list, tuple):
        return type(x)(map(_inward, x))
    return entries(x) if is_sparse(x) else operands(x)


def outward(x: Any) -> Any:
    if isinstance(x, Entries):
        return Stored.subclass(wrap(x.data), Pattern(x.layout, wrap(x.indices), wrap(x.indptr)))
    return wrap(x) if isinstance(x, Expr) else tuple(map(outward, x)) if type(x) is tuple else x


def on_entries(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a function of `Entries` one of sparse values, inside a trace or outside."""

    @functools.wraps(function)
    def on_values(*args: Any, **kwargs: Any) -> Any:
        return outward(function(*_inward(args), **{name: _inward(x) for name, x in kwargs.items()}))

    return traceable(on_values)


def require_own_pattern(what: str) -> None:
    if is_filled_in.get():
        raise UnsupportedError(
            f"{what} depends on which entries are stored, so it cannot be used under tg.sparse.regular_grad; "
            "use tg.grad, or compute it outside"
        )


# Trees


def _joined(data: Any, pattern: Pattern, shared: bool) -> Any:
    if isinstance(data, Tracer | np.ndarray | DeviceArray) and data.ndim != 1:
        raise UnsupportedError(
            "sparse values cannot be stacked, mapped over or looped over; do that with x.data, and use "
            "tg.sparse.with_data(x, data). Under vmap, give a sparse argument in_axes=None"
        )
    arrays = data, pattern.indices, pattern.indptr
    if not all(type(x) is np.ndarray for x in arrays):
        return Stored.subclass(data, pattern)
    if len(data) != len(pattern.indices):
        raise ValueError(f"data has {len(data)} elements, but the pattern has {len(pattern.indices)} entries")
    # SciPy changes patterns in place, so a new matrix gets its own.
    is_copied = shared and active_trace() is None
    return to_scipy(pattern.layout, data, *(x.copy() if is_copied else x for x in arrays[1:]))


def _split_whole(x: Any) -> tuple[list[Any], tuple[Any, ...]]:
    layout, *arrays = parts(x)
    return arrays, tuple(layout)


def _split_data(x: Any) -> tuple[list[Any], Pattern]:
    data, pattern = pattern_of(x)
    return [data], pattern


tree.register_sparse(
    _split_data,
    lambda pattern, leaves: _joined(leaves[0], pattern, shared=True),
    Pattern.require_same,
    _split_whole,
    lambda layout, leaves: _joined(leaves[0], Pattern(Layout(*layout), *leaves[1:]), shared=False),
)
