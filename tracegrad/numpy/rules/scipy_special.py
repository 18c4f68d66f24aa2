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
    beta betaln chdtrc digamma entr erf erfc erfcinv erfcx erfinv gamma gammainc gammaincc gammaln gammasgn i0 i0e i1
    i1e log_expit log_ndtr logit ndtr ndtri rel_entr rgamma xlog1py xlogy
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
        if ufunc is not None and ufunc not in ufuncs.LOOPS:
            ufuncs.LOOPS[ufunc] = _on_reals(name)
            ufuncs.register(ufunc)


def apply(name: str, *values: Any) -> Expr:
    """As SciPy's ufunc of that name. Its choice of dtype follows no one rule, so in unusual cases it is asked."""
    operands = [operand(x) for x in values]
    strong = {each for each in map(promotable, operands) if not isinstance(each, type)} or {FLOAT64}
    if strong in ({FLOAT32}, {FLOAT64}) and complex not in map(promotable, operands):
        (dtype,) = strong
        return _on_reals(name)(*(cast(x, dtype) for x in operands))
    ufunc = getattr(scipy_special(), name)
    register()
    return ufuncs.apply(getattr(ufunc, "__wrapped__", ufunc), *values)
