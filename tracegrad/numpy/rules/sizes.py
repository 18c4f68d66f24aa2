"""Dimensions that may be known only at run time: reading them from users, and arithmetic on them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tracegrad import ops
from tracegrad.ir import Dim, Shape, Value
from tracegrad.ir.dtypes import INT64, is_integer
from tracegrad.ir.graph import as_dim
from tracegrad.numpy.rules.operands import frozen, integer
from tracegrad.trace import Tracer, current_trace, lift
from tracegrad.trace import dependence as on
from tracegrad.trace.sizes import rederived
from tracegrad.trace.tracer import Size

_FAR = 2**62  # beyond every axis, and safe to add a size to


def plus(size: Dim, more: int) -> Dim:
    return current_trace().dim(lambda n: n + more, size) if more else size


def product(sizes: Iterable[Dim]) -> Dim:
    """A lone run-time size stays the same value, so that it needs no check when it meets itself again."""
    sizes = list(sizes)
    fixed = math.prod(size for size in sizes if isinstance(size, int))
    varying: list[Dim] = [size for size in sizes if isinstance(size, Value)]
    return ops.element_count(current_trace(), varying if fixed == 1 else [*varying, fixed]) if fixed else 0


def is_one(size: Dim) -> bool:
    """Where NumPy treats a length of 1 apart. For a run-time size, that is then a path of its own."""
    return current_trace().knowledge.has_value(size, 1)


def fixed_or_traced(number: Any, is_shape: bool = False) -> Dim:
    """An integer that a user gave, fixed wherever that costs no compilations.

    Under `jit`, only a shape that comes from integer arguments is worth a guard, for the faster code.
    """
    if not isinstance(number, Tracer) or number.ndim or not is_integer(number.dtype):
        return integer(number)
    trace, value = current_trace(), lift(number)
    may_be_fixed = ~on.MANY if not trace.path else on.NUMBER if is_shape and not trace.path.dynamic else 0
    if not isinstance(number, Size) and not trace.knowledge.dependence(value.value) & ~may_be_fixed:
        return integer(number)
    return as_dim(value.astype(INT64).value)


def given_shape(shape: Any) -> Shape:
    """From one integer or a sequence of them. Only the fixed ones may be negative."""
    message = "negative dimensions are not allowed: {}"

    def read(number: Any) -> Dim:
        dim = fixed_or_traced(number, is_shape=True)
        if isinstance(dim, int) or isinstance(number, Size):
            return dim
        return checked_size(dim, 0, message)

    return tuple(map(read, frozen(shape) if np.iterable(shape) else [shape]))


def checked_size(dim: Value, least: int, message: str) -> Dim:
    """Raises ValueError below `least`. In a body, the result may be used before that check, and is then at least 0."""
    trace = current_trace()
    size = trace.size(dim)
    checked = ops.check(size, size >= least, error=ValueError, message=message).value
    # The formula can leave the body, as the check cannot.
    return ops.span(trace, 0, rederived(trace, dim)) if _is_formula_in_body(dim) else checked


def _is_formula_in_body(dim: Value) -> bool:
    """Whether a loop's body or a branch computes it from sizes alone."""
    trace = current_trace()
    return trace.is_lazy and trace.knowledge.dependence(dim) == on.SIZE


class Window(NamedTuple):
    """The positions that a slice selects along one axis."""

    start: Dim
    step: int
    length: Dim


def window(size: Dim, item: slice) -> Window:
    """As `range(size)[item]`. The bounds may be traced."""
    first, last = (None if bound is None else fixed_or_traced(bound) for bound in (item.start, item.stop))
    step = 1 if item.step is None else integer(item.step)
    if isinstance(size, int) and not isinstance(first, Value) and not isinstance(last, Value):
        part = range(size)[first:last:step]
        return Window(part.start if part else 0, part.step if len(part) > 1 else 1, len(part))
    if step == 0:
        raise ValueError("slice step cannot be zero")
    if first is None and last is None and abs(step) == 1:
        return Window(0 if step > 0 else plus(size, -1), step, size)
    trace, step = current_trace(), max(min(step, _FAR), -_FAR)
    ahead, behind = first or 0, last or 0
    if step > 0 and isinstance(ahead, int) and isinstance(behind, int) and ahead >= 0 >= behind and last != 0:
        # One formula for all windows that leave out equally many. The start of an empty one does not matter.
        left_out = min(ahead - behind, _FAR)
        return Window(min(ahead, _FAR), step, _steps_in(ops.span(trace, left_out, size) if left_out else size, step))
    low, high = (0, size) if step > 0 else (-1, plus(size, -1))

    def clamped(bound: Dim | None, default: Dim) -> Dim:
        if bound is None:
            return default
        if isinstance(bound, Value) and _is_formula_in_body(bound):
            bound = rederived(trace, bound)
        position = max(min(bound, _FAR), -_FAR) if isinstance(bound, int) else bound
        return trace.dim(_clamp, position, size, low, high)

    start, stop = clamped(first, low if step > 0 else high), clamped(last, high if step > 0 else low)
    distance = ops.span(trace, start, stop) if step > 0 else ops.span(trace, stop, start)
    return Window(start, step, _steps_in(distance, abs(step)))


def _clamp(position: Any, size: Any, low: Any, high: Any) -> Any:
    if isinstance(position, int):
        return max(position + size, low) if position < 0 else min(position, high)
    return ops.select(position < 0, ops.maximum(position + size, low), ops.minimum(position, high))


def _steps_in(distance: Dim, step: int) -> Dim:
    if isinstance(distance, int) or step == 1:
        return -(-distance // step) if isinstance(distance, int) else distance
    return current_trace().dim(lambda n: ops.floor_divide(n + (step - 1), step), distance)


def uncancelled(first: Sequence[Dim], second: Sequence[Dim]) -> tuple[list[Dim], list[Dim]]:
    """The factors of two products, less the run-time sizes that both have."""
    left, right = list(first), []
    for size in second:
        if isinstance(size, Value) and size in left:
            left.remove(size)
        else:
            right.append(size)
    return left, right
