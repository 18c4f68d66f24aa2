"""Gives results the memory that NumPy would: that of the array they are a view of, or that of an `out` argument."""

from __future__ import annotations

from typing import Any

import numpy as np

from tracegrad.errors import TracerError
from tracegrad.numpy.rules.operands import converted
from tracegrad.numpy.rules.strides import reshapes_in_place
from tracegrad.ops import Expr
from tracegrad.trace import Form, Tracer, current_trace, lift, wrap
from tracegrad.trace.layout import UNCERTAIN
from tracegrad.trace.storage import Twin, View, extended


def view(source: Any, result: Expr, of_scalar: Form = Form.SCALAR, read_only: str = "") -> Tracer:
    """The tracer for `result`, which index maps have made from `source`. A NumPy scalar has no views.

    `read_only` says what it is, if NumPy would not let it be written to.
    """
    is_scalar = isinstance(source, Tracer) and source.form is not Form.ARRAY
    tracer = wrap(result, of_scalar if is_scalar and source.form is Form.SCALAR else Form.ARRAY)
    if isinstance(source, Tracer) and source.storage:
        trace = current_trace()
        tracer.storage, tracer.basis = source.storage, trace.holding(source.storage)[1]
        tracer.route = extended(source.route, trace, lift(source).value, result.value)
        if read_only:
            tracer.route = View(tracer.route, trace, None)
            tracer.route.read_only = read_only
    elif tracer.storage:
        is_shared = isinstance(source, np.ndarray | Tracer) and not is_scalar
        tracer.storage.read_only = read_only or "a view of an array from outside the function" * is_shared
    return tracer


def view_or_copy(source: Any, result: Expr, dense: bool, copy: bool | None = None) -> Tracer:
    """For a reshape, which is a view if strides can describe it. With `dense`, only if they leave no gaps."""
    tracer, trace = view(source, result), current_trace()
    storage, is_always_a_view = tracer.storage, not dense and sum(size != 1 for size in lift(source).shape) <= 1
    if is_always_a_view or not (isinstance(source, Tracer) and storage and storage is source.storage):
        return tracer
    in_place = reshapes_in_place(tracer, dense)
    if in_place:
        tracer.route = View(tracer.route, trace, None)
        tracer.route.is_reshaped = True
        return tracer
    if copy is False and in_place is False:
        raise ValueError("this reshape needs a copy, but was given copy=False")
    copied = wrap(trace.laid_out(result, "C"), Form.ARRAY)
    assert copied.storage
    copied.storage.twin = Twin(storage, tracer.basis, UNCERTAIN if in_place is None else "")
    return copied


_OF_ANOTHER_DTYPE = "an array and its view of another dtype cannot be written to; copy one"


def reinterpretation(source: Tracer, result: Expr, problem: str = _OF_ANOTHER_DTYPE) -> Tracer:
    """For a view that index maps cannot describe, which is right until either is written to."""
    tracer = wrap(result, Form.ARRAY if source.form is Form.ARRAY else Form.SCALAR)
    if source.storage and tracer.storage:
        tracer.storage.twin = Twin(source.storage, current_trace().holding(source.storage)[1], problem)
    return tracer


def writable(target: Any) -> Tracer:
    if isinstance(target, np.ndarray):
        raise TracerError(
            "a traced value cannot be written into a plain NumPy array; make the array inside the function, with "
            "`import tracegrad.numpy as np` or np.zeros_like(x), or pass it as an argument"
        )
    if not isinstance(target, Tracer) or target.form is not Form.ARRAY:
        name = target.form.value if isinstance(target, Tracer) else type(target).__name__
        raise TypeError(f"only an array can be written to, not a {name}")
    return target


def overwrite(target: Any, result: Expr, casting: Any = "same_kind") -> Tracer:
    """Stores a function's `result` in the array given for it. The result may be broadcast."""
    shape = lift(writable(target)).shape
    if not np.can_cast(result.dtype, target.dtype, casting):
        raise TypeError(f"cannot cast a result from {result.dtype} to {target.dtype} by the rule {casting!r}")
    try:
        stretched = converted(result, target.dtype).broadcast_to(shape)
    except ValueError:
        raise ValueError(f"a result of shape {result.shape} cannot be stored in an array of shape {shape}") from None
    current_trace().store(target, stretched)
    return target
