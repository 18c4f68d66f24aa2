"""Whether arrays are equal, or nearly so."""

from __future__ import annotations

from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.numpy.rules import formulas
from tracegrad.numpy.rules.lengths import as_value, shorter
from tracegrad.numpy.rules.operands import array, common_dtype, is_weak, operand
from tracegrad.numpy.rules.reductions import reduce
from tracegrad.numpy.rules.registry import implements
from tracegrad.numpy.rules.ufuncs import apply
from tracegrad.ops import Expr
from tracegrad.trace import Form


@implements(np.isclose)
def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Expr:
    a, b = operand(a), operand(b)
    if is_weak(b):
        # The tolerance is worked out in Python's floats, and only then rounded to the dtype of `a`.
        b = b * 1.0
        tolerance = atol + rtol * abs(b)
    else:
        b = b.astype(common_dtype(b.dtype, float))
        tolerance = apply(np.add, atol, apply(np.multiply, rtol, abs(b)))
    near = apply(np.less_equal, abs(apply(np.subtract, a, b)), tolerance) & apply(np.isfinite, b)
    close = near | apply(np.equal, a, b)
    return close | (apply(np.isnan, a) & apply(np.isnan, b)) if equal_nan else close


@implements(np.allclose, form=Form.WEAK)
def allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Expr:
    return reduce(np.logical_and, isclose(a, b, rtol, atol, equal_nan), None)


@implements(np.array_equal, form=Form.WEAK)
def array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> Expr | bool:
    a, b = array(a1), array(a2)
    if ops.common_shape(a.shape, b.shape) is None:
        return False
    # Run-time sizes may differ, so only the part that both have is read.
    shared, zeros, ones = tuple(map(shorter, a.shape, b.shape)), (0,) * a.ndim, (1,) * a.ndim
    x, y = (
        each if each.shape == shared else ops.slice(each, starts=zeros, steps=ones, shape=shared) for each in (a, b)
    )
    same = apply(np.equal, x, y)
    result = reduce(np.logical_and, same | (formulas.isnan(x) & formulas.isnan(y)) if equal_nan else same, None)
    for m, n in zip(a.shape, b.shape, strict=True):
        if m != n:
            result &= ops.equal(as_value(m), as_value(n))
    return result


@implements(np.array_equiv, form=Form.WEAK)
def array_equiv(a1: Any, a2: Any) -> Expr | bool:
    a, b = array(a1), array(a2)
    try:
        shape = a.builder.broadcast_shapes(a.shape, b.shape)
        a, b = a.broadcast_to(shape), b.broadcast_to(shape)
    except ValueError:
        return False
    return reduce(np.logical_and, apply(np.equal, a, b), None)
