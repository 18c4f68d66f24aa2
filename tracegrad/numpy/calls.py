"""What a call of a NumPy function becomes inside a trace, whatever it is given.

It is traced if there is a rule for it, and an array to apply that to. Otherwise NumPy computes it, provided that it
depends on no traced argument, and the arrays that come back are made traced ones.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np

from tracegrad.configuration import config
from tracegrad.cuda.array import DeviceArray
from tracegrad.errors import UnsupportedError
from tracegrad.ir.dtypes import DType, canonical
from tracegrad.numpy.rules.aliasing import reinterpretation, view
from tracegrad.numpy.rules.attributes import in_order
from tracegrad.numpy.rules.operands import array
from tracegrad.trace import (
    FUNCTIONS,
    Cell,
    Form,
    Tracer,
    active_trace,
    as_array,
    current_trace,
    lift,
    wrap,
)
from tracegrad.trace.dependence import CAPTURED
from tracegrad.trace.tracer import _dispatch, find_rule, operands

Implementation = TypeVar("Implementation", bound=Callable[..., Any])

# Used inside a trace even if no argument is traced. One that raises `UnsupportedError` leaves the call to NumPy.
REPLACEMENTS: dict[Callable[..., Any], Callable[..., Any]] = {}
SEQUENCES = (list, tuple, deque)
# Their answer for a tracer's contents would not be their answer for the tracer.
_ABOUT_MEMORY = (np.shares_memory, np.may_share_memory)


def replaces(*functions: Callable[..., Any]) -> Callable[[Implementation], Implementation]:
    def register(implementation: Implementation) -> Implementation:
        REPLACEMENTS.update(dict.fromkeys(functions, implementation))
        return implementation

    return register


def float_or(dtype: Any) -> DType:
    return canonical(config.default_float if dtype is None else dtype)


def leaves(x: Any) -> Iterator[Any]:
    """What is in nested sequences, slices and keyword arguments."""
    if isinstance(x, SEQUENCES):
        for item in x:
            yield from leaves(item)
    elif isinstance(x, dict | slice):
        yield from leaves(list(x.values()) if isinstance(x, dict) else (x.start, x.stop, x.step))
    else:
        yield x


def tracers_in(x: Any) -> list[Tracer]:
    return [leaf for leaf in leaves(x) if isinstance(leaf, Tracer)]


def _mapped(change: Callable[[Any], Any], x: Any) -> Any:
    if isinstance(x, SEQUENCES):
        return getattr(x, "_make", type(x))(_mapped(change, item) for item in x)
    if type(x) is slice:
        return slice(*_mapped(change, (x.start, x.stop, x.step)))
    return {name: _mapped(change, item) for name, item in x.items()} if type(x) is dict else change(x)


def is_numeric(x: Any) -> bool:
    """Whether `x` is a plain array that could be a traced one."""
    with suppress(UnsupportedError):
        return type(x) is np.ndarray and canonical(x.dtype) is not None
    return False


def _is_constant(tracer: Tracer) -> bool:
    """Whether it depends on no argument. It may on plain arrays: then asking for its contents guards them."""
    return not current_trace().knowledge.dependence(lift(tracer).value) & ~CAPTURED


def can_fold(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether NumPy may compute this call once, while tracing."""
    given = list(leaves((args, kwargs)))
    if function in _ABOUT_MEMORY or any(isinstance(leaf, Cell) for leaf in given):
        return False
    return all(map(_is_constant, tracers_in(given)))


def captured(plain: np.ndarray) -> Tracer:
    """A read-only traced array, which follows the contents of `plain` from call to call."""
    return view(plain, lift(plain), read_only="a view of a plain NumPy array")


def fresh(plain: np.ndarray) -> Tracer:
    """A new traced array that starts with these contents."""
    contents = current_trace().constant(np.array(as_array(plain), order="C"))
    return wrap(in_order(contents, "C" if plain.flags.c_contiguous else "F", contents), Form.ARRAY)


def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if active_trace() is None:
        return function(*args, **kwargs)
    if any(isinstance(leaf, Cell | DeviceArray) for leaf in leaves((args, kwargs))):
        args, kwargs = _mapped(operands, (args, kwargs))
    try:
        if function in REPLACEMENTS:
            return REPLACEMENTS[function](*args, **kwargs)
        return unreplaced(function, args, kwargs)
    except UnsupportedError:
        if not can_fold(function, args, kwargs):
            raise
    return by_numpy(function, args, kwargs)


def unreplaced(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if tracers_in((args, kwargs)):
        if has_rule(function):
            return by_rule(function, args, kwargs)
    elif any(map(is_numeric, leaves((args, kwargs)))) and has_rule(function):
        # Traced, so that it follows the arrays. What a rule refuses, such as a write to one of them, is NumPy's to do.
        with suppress(TypeError, ValueError):
            return by_rule(function, *_mapped(lambda x: captured(x) if is_numeric(x) else x, (args, kwargs)))
    return by_numpy(function, args, kwargs)


def _ufunc(function: Callable[..., Any]) -> np.ufunc | None:
    """Of a ufunc or one of its methods."""
    owner = getattr(function, "__self__", function)
    return owner if isinstance(owner, np.ufunc) else None


def has_rule(function: Callable[..., Any]) -> bool:
    ufunc = _ufunc(function)
    key = (ufunc, function.__name__) if ufunc and ufunc is not function else function
    return key in FUNCTIONS or find_rule(key, FUNCTIONS)


def by_rule(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Also where NumPy would not dispatch, as for traced values in a list."""
    if _ufunc(function) is None:
        return _dispatch(function, args, kwargs)
    # NumPy puts a ufunc's arguments in order before it dispatches, so this goes through it.
    if not any(isinstance(x, Tracer) for x in args):
        args = tuple(wrap(array(x)) if tracers_in(x) else x for x in args)
    return function(*args, **kwargs)


def by_numpy(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """If all tracers are constants, NumPy is given their contents, and what it writes to those is written back."""
    lent: list[tuple[Tracer, np.ndarray, bytes]] = []

    def contents(x: Any) -> Any:
        if not isinstance(x, Tracer):
            return x
        plain = np.array(current_trace().knowledge.ask(lift(x), "an array"))
        lent.append((x, plain, plain.tobytes()))
        return plain if x.form is Form.ARRAY else plain[()] if x.form is Form.SCALAR else plain.item()

    if tracers_in((args, kwargs)) and can_fold(function, args, kwargs):
        args, kwargs = _mapped(contents, (args, kwargs))
    result = function(*args, **kwargs)
    for tracer, plain, before in lent:
        if plain.tobytes() != before:
            tracer[...] = fresh(plain)
    if not any(map(is_numeric, leaves(result))):
        return result
    given = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, np.ndarray)]
    lenders = {id(plain): tracer for tracer, plain, _ in lent}
    return _mapped(lambda x: _adopted(x, given, lenders) if is_numeric(x) else x, result)


def _adopted(result: np.ndarray, given: list[np.ndarray], lenders: dict[int, Tracer]) -> Tracer:
    """`lenders` has the tracers that some of the `given` arrays were made from."""
    if id(result) in lenders:
        return lenders[id(result)]
    owner: Any = result
    while isinstance(owner, np.ndarray):
        owner = owner.base
    viewed = [x for x in given if result is x or np.may_share_memory(result, x)]
    if viewed and id(viewed[0]) in lenders:
        problem = "an array and a view of it that cannot be traced are not to be written to; copy one"
        return reinterpretation(lenders[id(viewed[0])], lift(fresh(result)), problem)
    return captured(result) if viewed or owner is not None else fresh(result)
