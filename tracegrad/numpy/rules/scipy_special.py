"""The ufuncs of `scipy.special`. They are known by name, so that SciPy is imported only by those who use it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from tracegrad import ops
from tracegrad.errors import UnsupportedError
from tracegrad.ir.dtypes import FLOAT32, FLOAT64, is_float
from tracegrad.numpy.rules import ufuncs
from tracegrad.numpy.rules.operands import cast, operand, promotable
from tracegrad.ops import Expr, special
from tracegrad.ops.special.defining import scipy_special

_SAME_NAME = """
    beta betainc betaincc betaln chdtrc digamma entr erf erfc erfcinv erfcx erfinv gamma gammainc gammaincc gammaln
    gammasgn i0 i0e i1 i1e log_expit log_ndtr logit ndtr ndtri rel_entr rgamma xlog1py xlogy
"""
_FORMULAS: dict[str, Callable[..., Expr]] = {
    **{name: getattr(special, name) for name in _SAME_NAME.split()},
    "expit": ops.sigmoid,
    "expm1": ops.expm1,
    "log1p": ops.log1p,
}


def _on_reals(name: str) -> Callable[..., Expr]:
    def loop(*xs: Expr) -> Expr:
        if not is_float(xs[0].dtype):
            raise UnsupportedError(f"scipy.special.{name} is traced for real arguments only, not for {xs[0].dtype}")
        shape = xs[0].builder.broadcast_shapes(*(x.shape for x in xs))
        return _FORMULAS[name](*(x.broadcast_to(shape) for x in xs))

    return loop


def register() -> None:
    """Enters the ufuncs in the tracer's tables, if they exist by now."""
    module = sys.modules.get("scipy.special")
    for name in _FORMULAS:
        ufunc = getattr(module, name, None)
        # With SCIPY_ARRAY_API=1 some are wrapped.
        ufunc = getattr(ufunc, "__wrapped__", ufunc)
        if ufunc is not None and ufunc not in ufuncs.FOREIGN_LOOPS:
            ufuncs.FOREIGN_LOOPS[ufunc] = _on_reals(name)
            ufuncs.register(ufunc)


def apply(name: str, *values: Any) -> Expr:
    """As SciPy's ufunc of that name, but a Python number never widens float32.

    SciPy's choice for small or mixed dtypes follows no one rule, so there it is asked.
    """
    operands = [operand(x) for x in values]
    names = {getattr(each, "__name__", str(each)) for each in map(promotable, operands)}
    if names <= {"float64", "int64", "float", "int"} or names <= {"float32", "float", "int"}:
        dtype = FLOAT32 if "float32" in names else FLOAT64
        return _on_reals(name)(*(cast(x, dtype) for x in operands))
    ufunc = getattr(scipy_special(), name)
    register()
    return ufuncs.apply(getattr(ufunc, "__wrapped__", ufunc), *values)
