"""NumPy's operations on device arrays. Inside a trace each is traced; outside, it is jitted on its own."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np

from tracegrad import tree
from tracegrad.cuda import writes
from tracegrad.cuda.array import DeviceArray, Member, download, empty, overlap, part_of
from tracegrad.cuda.devices import Device
from tracegrad.errors import UnsupportedError
from tracegrad.ir import Origin
from tracegrad.runtime.residence import home_of
from tracegrad.trace import Form, Tracer, active_trace, current_trace, describe, lift, user_errors, wrap
from tracegrad.trace.stack import innermost
from tracegrad.trace.tracer import operands
from tracegrad.transforms.jit import Jitted, jit
from tracegrad.transforms.jit.selection import Static

MOST_OPERATIONS = 256  # each keeps as many specialisations as any jitted function

Function = Callable[..., Any]
_ON_HOST = {np.asarray, bool, int, float, complex, operator.index, *map(Member, ("item", "tolist", "tobytes"))}
_ABOUT_TYPE = {np.shape, np.ndim, np.size, np.result_type, np.can_cast, np.iscomplexobj, np.isrealobj}
_RESHAPES = {np.reshape, np.ravel, np.squeeze, np.expand_dims, *map(Member, ("reshape", "ravel", "squeeze"))}
_POWERS = {np.power, np.float_power, operator.pow, operator.ipow}
_TAKE_NUMBERS = {np.where, np.clip, divmod, Member("clip"), Member("fill")}


def as_operand(array: DeviceArray) -> Any:
    if active_trace() is None:
        return array
    tracer = wrap(lift(array), describe(array)[1])
    if tracer.storage:
        tracer.storage.read_only = "a device array from outside the function"
    return tracer


def operate(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any], like: Any = None) -> Any:
    """`function(*args, **kwargs)`. It runs on the device of the array `like`, if there is none in the arguments."""
    if function in _ABOUT_TYPE:
        return function(*map(_blank, args), **{name: _blank(x) for name, x in kwargs.items()})
    if active_trace() is not None or type(args[0] if args else None) is not DeviceArray:
        # Any sequence may hold device arrays, and one that is left in would bring NumPy back here.
        args = tuple(list(x) if isinstance(x, Sequence) and type(x) not in (str, bytes, tuple) else x for x in args)
    args, kwargs = operands(args), {name: operands(x) for name, x in kwargs.items()}
    if active_trace() is not None:
        return function(*args, **kwargs)
    with user_errors():
        if function == Member("flat"):
            raise UnsupportedError("a DeviceArray has no .flat outside jit; use .reshape(-1), which shares its memory")
        if function in _ON_HOST:
            return function(download(args[0]), *args[1:], **kwargs)
        if function in (np.shares_memory, np.may_share_memory):
            return overlap(*args[:2])
        if function in _RESHAPES and (reshaped := _reshaped(function, *args, **kwargs)) is not None:
            return reshaped
        if function is round and len(args) == 1:
            return round(download(args[0]).item())
        if function is operator.getitem:
            return _get(*args)
        if function is operator.setitem:
            return _set(*args)
        return _run(function, args, kwargs, like)


def at_once(function: Function, *args: Any) -> Any:
    """Runs an operation even while a trace is open."""
    token = innermost.set(None)
    try:
        return operate(function, args, {})
    finally:
        innermost.reset(token)


def _blank(x: Any) -> Any:
    return np.broadcast_to(np.zeros((), x.dtype), x.shape) if type(x) is DeviceArray else x


def _reshaped(function: Function, x: Any = None, /, *args: Any, **kwargs: Any) -> DeviceArray | None:
    """The same memory, unless the call asks for an order or a copy."""
    if type(x) is not DeviceArray or x.is_scalar or {*kwargs} - {"shape", "axis"} or str in map(type, args):
        return None
    shape = function(np.empty(x.shape, []), *args, **kwargs).shape  # its elements have no bytes
    return DeviceArray(x.contents, x.dtype, shape, read_only=x.read_only)


# Indexing. Elements that lie in one piece need a copy and no kernel, so a loop over rows or batches compiles nothing.


def _piece(x: DeviceArray, index: tuple[Any, ...]) -> tuple[int, tuple[int, ...]] | None:
    """Where the piece starts, and its shape; for an index of integers, and then perhaps one slice with no step."""
    start, shape = 0, x.shape
    for position, item in enumerate(index):
        is_last = position == len(index) - 1
        if item is Ellipsis and is_last:
            break
        if shape and _is_integer(item) and -shape[0] <= item < shape[0]:
            start, shape = start + int(item) % shape[0] * math.prod(shape[1:]), shape[1:]
        elif shape and is_last and type(item) is slice and item.step is None:
            rows = range(shape[0])[item]
            start, shape = start + rows.start * math.prod(shape[1:]), (len(rows), *shape[1:])
        else:
            return None
    return start, shape


def _is_integer(item: Any) -> bool:
    return type(item) is int or isinstance(item, np.integer)


def _get(x: DeviceArray, index: Any) -> DeviceArray:
    items = index if type(index) is tuple else (index,)
    if (piece := _piece(x, items)) is None:
        part = _run(operator.getitem, (x, index), {})
        if part.contents.origin:
            writes.note_view(part, x, items)
        return part
    part = part_of(x, *piece)
    part.is_scalar = not part.shape and Ellipsis not in items
    if not part.is_scalar and not x.is_scalar:
        writes.note_view(part, x, items)
    return part


def _set(x: DeviceArray, index: Any, value: Any) -> None:
    writes.require_writable(x)
    if (piece := _piece(x, index if type(index) is tuple else (index,))) is None:
        _run(operator.setitem, (x, index, value), {})
        return
    start, shape = piece
    if home_of(value) is not x.contents.device or (value.dtype, value.shape) != (x.dtype, shape):
        value = _run(_filled, (empty(x.contents.device.stream, x.dtype, shape), value), {})
    writes.overwrite(x, value, start)


def _filled(like: Any, value: Any) -> Any:
    result = np.empty_like(like)
    result[...] = value
    return result


# Compiled operations


class _Operand:
    """Stands for the leaf at this position among the arguments."""

    def __init__(self, position: int) -> None:
        self.position = position


_operand = cache(_Operand)


def _run(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any], like: Any = None) -> Any:
    leaves, structure = tree.flatten((args, kwargs))
    marked, first = [], dict[int, int]()
    numbers = _numbers_that_vary(function, args)
    for position, leaf in enumerate(leaves):
        if type(leaf) in (DeviceArray, np.ndarray) and first.setdefault(id(leaf), position) != position:
            leaf = _operand(first[id(leaf)])  # as two arguments, neither could be written to
        elif isinstance(leaf, int | float | complex | np.generic) and id(leaf) not in numbers:
            leaf = Static(leaf)
        marked.append(leaf)
    args, kwargs = tree.unflatten(structure, marked)
    device = None if DeviceArray in map(type, leaves) else home_of(like)
    results, bases = _jitted(function, device)(*args, **kwargs)
    found, structure = tree.flatten(results)
    for result, base in zip(found, bases, strict=True):
        if base is not False and type(leaves[base.position]) is DeviceArray:
            writes.note_view(result, leaves[base.position])
    return tree.unflatten(structure, [leaves[x.position] if type(x) is _Operand else x for x in found])


def _numbers_that_vary(function: Function, args: tuple[Any, ...]) -> set[int]:
    """By identity, those that are values, which share a compilation. Others may be axes or shapes, and are fixed."""
    if function is operator.getitem or function is operator.setitem:
        values = [*(args[1] if type(args[1]) is tuple else args[1:2]), *args[2:]]
    elif function in _POWERS:
        is_quick = type(args[1]) is int or (type(args[1]) is float and args[1] == 0.5)  # multiplications, or a root
        values = [args[0]] if is_quick else [*args]
    else:
        is_elementwise = isinstance(function, np.ufunc) or getattr(function, "__module__", "") == "_operator"
        values = [*args] if is_elementwise or function in _TAKE_NUMBERS or function is _filled else []
    return {id(x) for x in values if isinstance(x, float | complex | np.number) or (type(x) is int and abs(x) < 2**63)}


@lru_cache(MOST_OPERATIONS)
def _jitted(function: Function, device: Device | None) -> Jitted:
    return jit(partial(_traced, function), device=None if device is None else str(device))


def _traced(function: Function, /, *args: Any, **kwargs: Any) -> tuple[Any, list[Any]]:
    """The results, and for each the operand that it is a view of, or False."""
    current_trace().origin = Origin("", 1)  # it serves every line that has this operation
    leaves, structure = tree.flatten((args, kwargs))
    args, kwargs = tree.unflatten(structure, [leaves[x.position] if type(x) is _Operand else x for x in leaves])
    arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, Tracer) and leaf.form is Form.ARRAY}
    results, structure = tree.flatten(function(*args, **kwargs))
    bases: list[Any] = []
    for place, result in enumerate(results):
        base = next((i for i, x in arrays.items() if _is_view(result, x)), None)
        if base is not None and result is arrays[base]:
            results[place], base = _operand(base), None
        bases.append(base is not None and _operand(base))
    return tree.unflatten(structure, results), bases


def _is_view(result: Any, array: Tracer) -> bool:
    if not isinstance(result, Tracer) or result.storage is None:
        return False
    twin = result.storage.twin  # as of a view with another dtype
    return result.storage is array.storage or bool(twin and twin.problem and twin.storage is array.storage)
