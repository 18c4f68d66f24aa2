"""Questions about an array's type, conversions and copies, and new arrays of a like type."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.ir.dtypes import canonical, is_complex
from tracegrad.numpy.rules.aliasing import view
from tracegrad.numpy.rules.operands import array, converted, is_weak, require_castable, some_axes
from tracegrad.numpy.rules.registry import implements, require_option
from tracegrad.numpy.rules.shapes import counts
from tracegrad.numpy.rules.sizes import product
from tracegrad.ops import Expr
from tracegrad.trace import PROPERTIES, Form, Tracer, current_trace, wrap
from tracegrad.trace.tracer import Size


@implements(np.shape)
def shape(a: Tracer) -> tuple[Any, ...]:
    return a.shape


@implements(np.ndim)
def ndim(a: Any) -> int:
    return array(a).ndim


@implements(np.size)
def size(a: Any, axis: Any = None) -> int | Size:
    x = array(a)
    count = product(x.shape[each] for each in some_axes(axis, x.ndim))
    return count if isinstance(count, int) else Size(current_trace(), count, Form.WEAK)


def _stand_in(x: Any) -> Any:
    """A real value that promotes as `x` does."""
    if not isinstance(x, Tracer):
        return x
    zero = np.zeros((), x.dtype)
    return zero.item() if is_weak(x) else zero


def _register_dtype_question(function: Callable[..., Any]) -> None:
    implements(function)(lambda *args: function(*map(_stand_in, args)))


for _function in (np.result_type, np.iscomplexobj, np.isrealobj):
    _register_dtype_question(_function)


@implements(np.can_cast)
def can_cast(from_: Any, to: Any, casting: Any = "safe") -> bool:
    return np.can_cast(_stand_in(from_), to, casting)


def in_order(result: Expr, order: str | None, like: Expr) -> Expr:
    """Notes how a new array lies in memory. That shows only in whether a reshape of it is a view."""
    require_option("order", order or "K", "K", "A", "C", "F")
    trace = current_trace()
    return result if result.ndim < 2 else trace.laid_out(result, order if order in ("C", "F") else (trace, like.value))


def _same_form(a: Any, result: Expr) -> Tracer:
    return wrap(result, Form.ARRAY if a.form is Form.ARRAY else Form.SCALAR)


@implements(np.astype, method="astype")
def astype(a: Tracer, dtype: Any, order: str = "K", casting: str = "unsafe", *, copy: bool = True) -> Tracer:
    dtype = canonical(dtype)
    require_castable(a.dtype, dtype, casting)
    if not copy and dtype == a.dtype and not is_weak(a):
        return a
    return _same_form(a, in_order(converted(array(a), dtype), order, array(a)))


@implements(np.copy, form=Form.ARRAY)
def copy(a: Any, order: str = "K") -> Expr:
    return in_order(array(a), order, array(a))


implements(method="copy")(lambda a, order="C": _same_form(a, copy(a, order)))


def _part(z: Tracer, take: Callable[[Expr], Expr]) -> Tracer:
    return view(z, take(array(z))) if z.form is Form.ARRAY else wrap(take(array(z)), z.form)


@implements(np.real)
def real(val: Any) -> Any:
    return _part(val, ops.real) if is_complex(val.dtype) else val


@implements(np.imag)
def imag(val: Any) -> Tracer:
    if is_complex(val.dtype):
        return _part(val, ops.imag)
    zeros = _same_form(val, array(val).full_like(0))
    if zeros.storage:
        zeros.storage.read_only = "the imaginary part of a real array"
    return zeros


def conjugate(a: Tracer) -> Tracer:
    return wrap(array(a).conj(), a.form) if is_complex(a.dtype) else a


implements(method="conj")(conjugate)
implements(method="conjugate")(conjugate)


PROPERTIES.update(
    size=size, itemsize=lambda a: a.dtype.itemsize, nbytes=lambda a: size(a) * a.dtype.itemsize, real=real, imag=imag
)


@implements(np.full_like, form=Form.ARRAY)
def full_like(a: Any, fill_value: Any, dtype: Any = None, order: str = "K", *, shape: Any = None) -> Expr:
    x = array(a)
    filling = converted(fill_value, x.dtype if dtype is None else canonical(dtype))
    return in_order(filling.broadcast_to(x.shape if shape is None else counts(shape)), order, x)


def _register_filled(function: Callable[..., Any], element: int) -> None:
    @implements(function, form=Form.ARRAY)
    def filled(a: Any, dtype: Any = None, order: str = "K", *, shape: Any = None) -> Expr:
        return full_like(a, element, dtype, order, shape=shape)


_register_filled(np.zeros_like, 0)
_register_filled(np.empty_like, 0)
_register_filled(np.ones_like, 1)
