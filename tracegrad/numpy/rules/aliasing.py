"""Tracks which tracers would share memory in NumPy, so that `+=` is traced only where no other name could see it."""

from __future__ import annotations

import weakref
from typing import Any

from tracegrad.errors import UnsupportedError
from tracegrad.ops import Expr
from tracegrad.trace import Form, Tracer, current_trace, wrap


def view(source: Any, result: Expr, of_scalar: Form = Form.SCALAR) -> Tracer:
    """The tracer for a `result` that in NumPy may be a view of `source`. A NumPy scalar has no views."""
    if isinstance(source, Tracer) and source.form is not Form.ARRAY:
        return wrap(result, of_scalar if source.form is Form.SCALAR else Form.ARRAY)
    tracer = wrap(result, Form.ARRAY)
    if isinstance(source, Tracer):
        owner = tracer.base = source.base if isinstance(source.base, Tracer) else source
        owner.views.append(weakref.ref(tracer))
    else:
        tracer.base = "the caller's array"
    return tracer


def overwrite(target: Tracer, result: Expr) -> Tracer:
    """Makes `target` stand for `result` from now on."""
    target.views[:] = [reference for reference in target.views if reference() is not None]
    if target.owner is not current_trace() or target.base is not None or target.views:
        raise UnsupportedError(
            "an array cannot be changed in place if it is an argument, comes from an outer function, or shares "
            "memory with a view; write `x = x + y` in place of `x += y`"
        )
    target.value = wrap(result).value
    return target
