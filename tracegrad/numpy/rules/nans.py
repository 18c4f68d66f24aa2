"""The sums, products and extrema that skip NaN. An element that is skipped has derivative 0."""

from __future__ import annotations

from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.ir.dtypes import is_inexact
from tracegrad.numpy.rules.formulas import isnan
from tracegrad.numpy.rules.operands import array, require_all
from tracegrad.numpy.rules.reductions import accumulate, position_of, reduce
from tracegrad.numpy.rules.registry import implements
from tracegrad.numpy.rules.shapes import flat, with_rank
from tracegrad.ops import Expr


def _filled(a: Any, filler: float) -> Expr:
    x = array(a)
    return ops.select(ops.isnan(x), filler, x) if is_inexact(x.dtype) else x


def _register_arithmetic(ufunc: np.ufunc, name: str) -> None:
    @implements(getattr(np, f"nan{name}"), accumulates=True)
    def total(
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        out: None = None,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> Expr:
        return reduce(ufunc, _filled(a, ufunc.identity), axis, dtype, keepdims, initial, where)

    @implements(getattr(np, f"nancum{name}"), accumulates=True)
    def running(a: Any, axis: int | None = None, dtype: Any = None, out: None = None) -> Expr:
        x = _filled(a, ufunc.identity)
        return accumulate(ufunc, flat(x) if axis is None else with_rank(x, 1), axis or 0, dtype)


def _register_extremum(ufunc: np.ufunc, name: str, worst: float) -> None:
    @implements(getattr(np, f"nan{name}"))
    def extremum(
        a: Any, axis: Any = None, out: None = None, keepdims: bool = False, initial: Any = None, where: Any = True
    ) -> Expr:
        return reduce(ufunc, a, axis, None, keepdims, initial, where)

    @implements(getattr(np, f"nanarg{name}"))
    def first_position(a: Any, axis: int | None = None, out: None = None, *, keepdims: bool = False) -> Expr:
        x = array(a)
        first = position_of(ufunc, _filled(x, worst), axis, keepdims)
        require_all(reduce(np.logical_or, ~isnan(x), axis), ValueError, f"nanarg{name} met a slice of only NaN")
        return first


_register_arithmetic(np.add, "sum")
_register_arithmetic(np.multiply, "prod")
_register_extremum(np.fmax, "max", -np.inf)
_register_extremum(np.fmin, "min", np.inf)
