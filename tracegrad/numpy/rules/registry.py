"""Enters implementations in the tracer's tables. They take NumPy's arguments, and give `Expr`s or finished results."""

from __future__ import annotations

from collections.abc import Callable
from inspect import CO_VARARGS, CO_VARKEYWORDS
from typing import Any, TypeVar

import numpy as np

from tracegrad import ops
from tracegrad.errors import UnsupportedError
from tracegrad.numpy.rules.aliasing import overwrite, writable
from tracegrad.numpy.rules.operands import array
from tracegrad.numpy.rules.recipes import by_types
from tracegrad.ops import Expr
from tracegrad.trace import FUNCTIONS, METHODS, Form, Tracer, lift, wrap

Function = TypeVar("Function", bound=Callable[..., Any])


def traced(result: Any, form: Form | None = None) -> Any:
    """`result` with a tracer for each `Expr`."""
    if isinstance(result, Expr):
        return wrap(result, form)
    return tuple(traced(part, form) for part in result) if type(result) is tuple else result


def _into(out: Any, result: Any) -> Tracer:
    (target,) = out if isinstance(out, tuple) else (out,)
    shape, new = lift(writable(target)).shape, result if isinstance(result, Expr) else lift(result)
    if ops.common_shape(shape, new.shape) is None:
        raise ValueError(f"a result of shape {new.shape} cannot be stored in an `out` of shape {shape}")
    return overwrite(target, new.fitted(shape))


def _widened(operand: Any, out: Any) -> Any:
    """A reduction that is given no dtype accumulates in one that holds `out` too."""
    target = writable(out[0] if isinstance(out, tuple) else out)
    x = array(operand)
    return wrap(x.astype(np.promote_types(x.dtype, target.dtype)))


def _entry(name: str, implementation: Callable[..., Any], form: Form | None, accumulates: bool) -> Callable[..., Any]:
    code = implementation.__code__
    keywords = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    # An implementation lists `out` only to keep the parameters after it in NumPy's positions.
    out_position = keywords.index("out") if "out" in keywords else None

    def entry(*args: Any, **kwargs: Any) -> Any:
        if kwargs:  # wrappers pass NumPy's marker for a missing argument on
            kwargs = {keyword: x for keyword, x in kwargs.items() if x is not np._NoValue}
        out = kwargs.pop("out", None)
        if out_position is not None and len(args) > out_position and not code.co_flags & CO_VARARGS:
            out, args = args[out_position], (*args[:out_position], None, *args[out_position + 1 :])
        for keyword in kwargs:
            if keyword not in keywords and not code.co_flags & CO_VARKEYWORDS:
                raise UnsupportedError(f"{name} cannot be traced with the keyword {keyword!r}")
        if out is not None and accumulates:
            given = dict(zip(keywords, args, strict=False)) | kwargs
            if given.get("dtype") is None:
                kwargs.pop(keywords[0], None)
                args = (_widened(given[keywords[0]], out), *args[1:])
        result = implementation(*args, **kwargs)
        return traced(result, form) if out is None else _into(out, result)

    return entry


def implements(
    *functions: Any, method: str = "", form: Form | None = None, typed: int = 0, accumulates: bool = False
) -> Callable[[Function], Function]:
    """Registers NumPy's `functions` and an ndarray's `method`. A result of no axes has `form`, or is a NumPy scalar.

    A rule that suits `recipes.by_types` may give its number of array arguments as `typed`, to be traced sooner.
    One that `accumulates` has a `dtype`, whose default depends on `out`.
    """

    def register(implementation: Function) -> Function:
        def entry(name: str) -> Callable[..., Any]:
            plain = _entry(name, implementation, form, accumulates)
            return by_types(plain, typed) if typed else plain

        for function in functions:
            name = f"{function[0].__name__}.{function[1]}" if isinstance(function, tuple) else function.__name__
            FUNCTIONS[function] = entry(name)
        if method:
            METHODS[method] = entry(method)
        return implementation

    return register


def require_option(name: str, given: Any, *supported: Any) -> None:
    if given not in supported:
        raise UnsupportedError(f"{name}={given!r} cannot be traced; use {' or '.join(map(repr, supported))}")
