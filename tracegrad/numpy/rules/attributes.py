"""Questions about an array's type, conversions and copies, and new arrays of a like type."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tracegrad.errors import TracerError
from tracegrad.ir.dtypes import canonical, is_float
from tracegrad.numpy.rules.aliasing import view
from tracegrad.numpy.rules.operands import array, cast, is_weak, require_castable, some_axes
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


def _require_any_layout(order: str | None) -> None:
    """Layout changes no value, since the functions that could tell (`ravel(order="K")`) are refused."""
    require_option("order", order or "K", "K", "A", "C", "F")


def _same_form(a: Any, result: Expr) -> Tracer:
    return wrap(result, Form.ARRAY if a.form is Form.ARRAY else Form.SCALAR)


@implements(np.astype, method="astype")
def astype(a: Tracer, dtype: Any, order: str = "K", casting: str = "unsafe", *, copy: bool = True) -> Tracer:
    _require_any_layout(order)
    dtype = canonical(dtype)
    require_castable(a.dtype, dtype, casting)
    if not copy and dtype == a.dtype and not is_weak(a):
        return a
    return _same_form(a, array(a).astype(dtype))


@implements(np.copy, form=Form.ARRAY)
def copy(a: Any, order: str = "K") -> Expr:
    _require_any_layout(order)
    return array(a)


implements(method="copy")(lambda a, order="C": _same_form(a, copy(a, order)))


@implements(np.real)
def real(val: Any) -> Any:
    return val


@implements(np.imag)
def imag(val: Any) -> Tracer:
    return view(val, array(val).full_like(0))


implements(method="conj")(real)
implements(method="conjugate")(real)


def _known(a: Tracer) -> np.ndarray:
    if is_float(a.dtype):
        raise TracerError(f"{a} cannot become Python floats, which would lose its derivative; keep it as an array")
    return a.owner.known(a.value)


implements(method="item")(lambda a, *index: _known(a).item(*index))
implements(method="tolist")(lambda a: _known(a).tolist())

PROPERTIES.update(
    size=size, itemsize=lambda a: a.dtype.itemsize, nbytes=lambda a: size(a) * a.dtype.itemsize, real=real, imag=imag
)


@implements(np.full_like, form=Form.ARRAY)
def full_like(a: Any, fill_value: Any, dtype: Any = None, order: str = "K", *, shape: Any = None) -> Expr:
    _require_any_layout(order)
    x = array(a)
    filling = cast(fill_value, x.dtype if dtype is None else canonical(dtype))
    return filling.broadcast_to(x.shape if shape is None else counts(shape))


def _register_filled(function: Callable[..., Any], element: int) -> None:
    @implements(function, form=Form.ARRAY)
    def filled(a: Any, dtype: Any = None, order: str = "K", *, shape: Any = None) -> Expr:
        return full_like(a, element, dtype, order, shape=shape)


_register_filled(np.zeros_like, 0)
_register_filled(np.empty_like, 0)
_register_filled(np.ones_like, 1)
