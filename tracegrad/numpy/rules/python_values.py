"""Where Python needs the real value of a traced one: `if`, `range`, `int`, `.item()` and the like."""

from __future__ import annotations

import cmath
import math
import operator
import traceback
from collections.abc import Callable
from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.errors import TracerError
from tracegrad.ir.dtypes import BOOL, FLOAT64, INT64, is_inexact, is_integer
from tracegrad.numpy.rules.operands import truth
from tracegrad.numpy.rules.registry import implements
from tracegrad.ops import Expr
from tracegrad.trace import Form, Tracer, active_trace, current_trace, dependence, lift
from tracegrad.trace.guards import DATA_SIZE, DYNAMIC_SIZE
from tracegrad.trace.tracer import Size

_IN_PLACE_OF_SCIPY = {
    "fft": "of its transforms, only the Fourier ones are traced",
    "signal": "use np.convolve, tg.nn.conv or np.fft, or tg.scan for a recursive filter",
    "special": "see tg.special for the functions that are traced",
    "stats": "use the distributions of tg.stats",
}
_USE_NAMESPACE = "`import tracegrad.numpy as np`"


def _ask(x: Expr, question: str) -> np.ndarray:
    return current_trace().knowledge.ask(x, question)


def _depends(x: Expr, bits: int) -> bool:
    return bool(current_trace().knowledge.dependence(x.value) & bits)


def _only_element(a: Tracer) -> Expr:
    if a.ndim:
        raise TypeError(f"only an array with no axes can become a Python number, not {a!r}")
    return lift(a)


@implements(bool)
def _bool(a: Tracer) -> bool:
    x = lift(a)
    if any(isinstance(dim, int) and dim != 1 for dim in x.shape):
        raise ValueError(f"the truth value of an array of shape {x.shape} is ambiguous; use .any() or .all()")
    return bool(_ask(truth(x.fitted((1,) * x.ndim).reshape(())), "a condition"))


@implements(operator.index)
def _index(a: Tracer) -> int:
    if a.ndim or not is_integer(a.dtype):
        raise TypeError(f"only an integer scalar can be an index or a size, not {a!r}")
    x = lift(a)
    if _depends(x, dependence.SIZE) and not _depends(x, ~dependence.SIZE):
        return int(_ask(x, DYNAMIC_SIZE))
    return int(_ask(x, DATA_SIZE if isinstance(a, Size) else "an integer"))


def _register_rounding(function: Callable[[Any], int], rounded: Callable[[Expr], Expr]) -> None:
    @implements(function)
    def to_integer(a: Tracer) -> int:
        x = _only_element(a)
        if not is_inexact(x.dtype):
            return _index(a) if is_integer(x.dtype) else int(_bool(a))
        whole = rounded(x.astype(FLOAT64))
        fits = abs(whole) < 2.0**63
        # One guard, on the integer. The least of them stands for what does not fit, which is asked for as it is.
        answer = int(_ask(ops.select(fits, whole, -(2.0**63)).astype(INT64), "an integer"))
        return answer if answer != -(2**63) else function(float(_ask(whole, "a number")))


_register_rounding(int, ops.trunc)
_register_rounding(math.trunc, ops.trunc)
_register_rounding(math.floor, ops.floor)
_register_rounding(math.ceil, ops.ceil)


def _without_derivative(a: Tracer, x: Expr) -> np.ndarray:
    if _depends(x, dependence.DERIVATIVE):
        raise TracerError(
            f"{a!r} cannot become a Python float, which would lose its derivative; use NumPy's functions in place of "
            f"`math` and `float`, and {_USE_NAMESPACE} to put it in a new array"
        )
    return _ask(x, "a number")


@implements(float)
def _float(a: Tracer) -> float:
    return float(_without_derivative(a, _only_element(a)))


@implements(method="item")
def item(a: Tracer, *index: Any) -> Any:
    if index:
        place = index[0] if len(index) == 1 else index
        a = a[place] if isinstance(place, tuple) else a.flat[place]
    x = lift(a)
    if any(isinstance(dim, int) and dim != 1 for dim in x.shape):
        raise ValueError("can only convert an array of size 1 to a Python scalar")
    return _without_derivative(a, x.fitted((1,) * x.ndim).reshape(())).item()


@implements(method="tolist")
def tolist(a: Tracer) -> Any:
    return _without_derivative(a, lift(a)).tolist()


def _is_open(a: Tracer) -> bool:
    trace = active_trace()
    return trace is not None and a.owner in trace.lineage()


@implements(hash)
def _hash(a: Tracer) -> int:
    """A number is looked up in a dict or a set by its value. But a float that varies is a key of `known_grads`."""
    if is_integer(a.dtype) or a.dtype == BOOL:
        return hash(int(a))
    is_constant = is_inexact(a.dtype) and _is_open(a) and not _depends(lift(a), ~0)
    return hash(number) if is_constant and not cmath.isnan(number := complex(a)) else object.__hash__(a)


@implements(format)
def _format(a: Tracer, spec: str | None) -> str:
    """With None, for `str`. It shows the type alone where the value would cost a guard, or may never be computed."""
    if not _is_open(a):
        return repr(a)
    trace, x = current_trace(), lift(a)
    if _depends(x, ~0 if trace.path or trace.is_lazy else dependence.MANY):
        return repr(a)
    known = _ask(x, "a number")
    shown = known if a.form is Form.ARRAY else known[()] if a.form is Form.SCALAR else known.item()
    return str(shown) if spec is None else format(shown, spec)


def _advice_for_scipy(a: Tracer) -> str | None:
    """For the outermost function on the stack that SciPy writes in Python, if its module has a counterpart here."""
    for frame, _ in reversed(list(traceback.walk_stack(None))):
        package, module, *_ = f"{frame.f_globals.get('__name__')}.".split(".")
        if package == "scipy" and module in _IN_PLACE_OF_SCIPY:
            name = frame.f_code.co_name
            if module == "special" and name in ("log_softmax", "logsumexp", "multigammaln", "polygamma", "softmax"):
                return f"scipy.special.{name} needs plain NumPy arrays, not {a!r}; use tg.special.{name}"
            return f"this part of scipy.{module} needs plain NumPy arrays, not {a!r}; {_IN_PLACE_OF_SCIPY[module]}"
    return None


@implements(np.ndarray)
def _as_ndarray(a: Tracer, dtype: Any, copy: bool | None) -> np.ndarray:
    """NumPy asks for this where it does not dispatch. Under `jit`, a guard on a whole argument would always fail."""
    x = lift(a)
    changes = x.ndim and current_trace().path and _depends(x, ~dependence.CAPTURED)
    if changes or _depends(x, dependence.DERIVATIVE | dependence.MANY):
        if advice := _advice_for_scipy(a):
            raise TracerError(advice)
        raise TracerError(
            f"{a!r} cannot become a plain NumPy array; with {_USE_NAMESPACE}, np.array and np.asarray take traced "
            "values, np.zeros and the like can be assigned them, and np.asarray(table)[i] takes a traced index; "
            "in place of scipy.linalg, use tg.linalg"
        )
    result = np.array(_ask(x, "an array"), dtype)
    result.flags.writeable = bool(copy)  # a write would not reach the traced array
    return result
