"""A backend for `scipy.fft`, which takes only the calls on traced arrays. Importing this registers it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import scipy.fft

from tracegrad.ir.dtypes import FLOAT32, FLOAT64
from tracegrad.numpy.rules.fourier import KINDS, given_lengths, over_axes
from tracegrad.numpy.rules.operands import array, holds, some_axes
from tracegrad.trace import Cell, Tracer, active_trace, wrap
from tracegrad.trace.tracer import apply_to_operands


def _along_any(
    kind: str,
    x: Any,
    s: Any = None,
    axes: Any = None,
    norm: Any = None,
    overwrite_x: bool = False,
    workers: Any = None,
    *,
    plan: Any = None,
) -> Tracer:
    if plan is not None:
        raise NotImplementedError("a transform of a traced array takes no plan")
    x, s = array(x), s if s is None or np.iterable(s) else [s]
    if x.dtype.kind != "c":
        x = x.astype(np.promote_types(x.dtype, FLOAT32) if x.dtype.kind == "f" else FLOAT64)
    axes = some_axes(range(-len(s), 0) if axes is None and s is not None else axes, x.ndim)
    return wrap(over_axes(kind, x, given_lengths(x, s, axes), axes, norm))


def _along_two(kind: str, x: Any, s: Any = None, axes: Any = (-2, -1), *args: Any, **kwargs: Any) -> Tracer:
    return _along_any(kind, x, s, axes, *args, **kwargs)


def _along_one(kind: str, x: Any, n: Any = None, axis: Any = -1, *args: Any, **kwargs: Any) -> Tracer:
    if type(n) is int and n < 1:
        raise ValueError(f"invalid number of data points ({n}) specified")
    return _along_any(kind, x, [n], [axis], *args, **kwargs)


_BY_ENDING: dict[str, Any] = {"": _along_one, "2": _along_two, "n": _along_any}
_RULES = {kind + ending: partial(rule, kind) for kind in KINDS for ending, rule in _BY_ENDING.items()}


class _Backend:
    __ua_domain__ = "numpy.scipy.fft"

    @staticmethod
    def __ua_function__(method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if active_trace() and method.__name__ in _RULES and holds(args[0] if args else kwargs["x"], Tracer | Cell):
            return apply_to_operands(_RULES[method.__name__], *args, **kwargs)
        return NotImplemented


scipy.fft.register_backend(_Backend)
