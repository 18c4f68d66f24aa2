"""Tracks which tracers would share memory in NumPy, so that `+=` is traced only where no other name could see it."""

from __future__ import annotations

import weakref
from typing import Any

from tracegrad.errors import UnsupportedError
from tracegrad.ops import Expr
from tracegrad.trace import Form, Tracer, current_trace, wrap


def view(source: Any, result: Expr) -> Tracer:
    """The tracer for a `result` that in NumPy may be a view of `source`."""
    if not isinstance(source, Tracer):
        tracer = wrap(result, Form.ARRAY)
        tracer.base = "the caller's array"
    elif source.form is Form.ARRAY:
        tracer = wrap(result, Form.ARRAY)
        owner = source.base if isinstance(source.base, Tracer) else source
        tracer.base = owner
        owner.views.append(weakref.ref(tracer))
    else:
        tracer = wrap(result, Form.SCALAR if source.form is Form.SCALAR else Form.ARRAY)
    return tracer


def overwrite(target: Tracer, result: Expr) -> Tracer:
    """Makes `target` stand for `result` from now on."""
    target.views[:] = [reference for reference in target.views if reference() is not None]
    if target.trace is not current_trace() or target.base is not None or target.views:
        raise UnsupportedError(
            "an array cannot be changed in place if it is an argument, comes from an outer function, or shares "
            "memory with a view; write `x = x + y` in place of `x += y`"
        )
    target.value = wrap(result).value
    return target
