"""Chooses the loops around a body: their order, and which are written out."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence

from tracegrad.loops import index as ix
from tracegrad.loops.costs import LIBRARY_WEIGHT
from tracegrad.loops.elements import At
from tracegrad.loops.index import Integer, Var
from tracegrad.loops.materialize import SHORT_AXIS
from tracegrad.loops.nest import Check, Nest, Statement, Store
from tracegrad.loops.scalars import Scalars
from tracegrad.ops.index_maps import replaced

Body = Callable[[At], list[Statement]]
# Inside a loop, an array of up to this many elements is so many scalars, and can stay in registers.
MOST_SCALARS = 16


def loops_over(shape: At, order: Iterable[int]) -> tuple[list[Var], At]:
    """A loop for each axis in `order` that needs one, and the position that they make."""
    variables: list[Var] = []
    at: list[Integer] = [0] * len(shape)
    for axis in order:
        if shape[axis] != 1:
            variables.append(Var(len(variables), shape[axis]))
            at[axis] = ix.of(variables[-1])
    return variables, tuple(at)


def make_nest(scalars: Scalars, shape: At, body: Body, repeated: bool, free_order: bool, sequential: bool) -> Nest:
    """`repeated`: it lies in a loop. `free_order`: axes may change places. `sequential`: its order shows."""
    order = [axis for axis, extent in enumerate(shape) if extent != 1]
    nest = _nest(shape, order, body)
    if repeated and order and _suits_scalars(nest):
        positions = itertools.product(*(range(ix.estimate(extent)) for extent in shape))
        return Nest((), _completed(scalars, _written_out(scalars, map(body, positions))))
    if free_order and (better := _memory_order(nest, order)) != order:
        order, nest = better, _nest(shape, better, body)
    # A short last axis would leave most of each vector empty, so it is written out and the one before vectorised.
    if not sequential and len(order) - 1 in nest.breaks:
        outer, inner = (ix.estimate(shape[axis]) for axis in order[-2:])
        if inner <= SHORT_AXIS < outer:
            last = order.pop()
            return _nest(
                shape, order, lambda at: _written_out(scalars, (body(replaced(at, last, k)) for k in range(inner)))
            )
    return nest


def _nest(shape: At, order: Sequence[int], body: Body) -> Nest:
    variables, at = loops_over(shape, order)
    return Nest(variables, body(at))


def _suits_scalars(nest: Nest) -> bool:
    has_routines = any(scalar.weight >= LIBRARY_WEIGHT for scalar in nest.scalars)
    return ix.estimate(nest.elements) <= (2 if has_routines else MOST_SCALARS)


def _written_out(scalars: Scalars, bodies: Iterable[list[Statement]]) -> list[Statement]:
    checks: list[Statement] = []
    stores: dict[Integer, Store] = {}
    for statement in itertools.chain.from_iterable(bodies):
        if isinstance(statement, Check):
            checks.append(statement)
        elif statement.combine and statement.offset in stores:
            earlier, value = stores[statement.offset], statement.value
            both = scalars.apply(statement.combine, value.dtype, earlier.value, value)
            stores[statement.offset] = earlier._replace(value=both)
        else:
            stores.pop(statement.offset, None)  # another index may turn out the same, so the order counts
            stores[statement.offset] = statement
    return [*checks, *stores.values()]


def _completed(scalars: Scalars, statements: list[Statement]) -> list[Statement]:
    """With no loops left, a reduction that has one store for each element is whole."""
    stores = [statement for statement in statements if isinstance(statement, Store)]
    buffer, combine = stores[0].buffer, stores[0].combine
    known = all(isinstance(store.offset, int) for store in stores)
    if not (combine and stores[0].fresh and known and len(stores) == buffer.size):
        return statements
    zero = scalars.literal(buffer.dtype, 0)
    values = (scalars.apply("add", buffer.dtype, zero, s.value) if combine == "add" else s.value for s in stores)
    return [Store(buffer, store.offset, value) for store, value in zip(stores, values, strict=True)]


def _memory_order(nest: Nest, order: list[int]) -> list[int]:
    """The axes in the order that the nest's largest operand lies in memory."""
    full = [load for load in nest.loads if len(load.variables) == len(order) and ix.is_affine(load.index)]
    if not full:
        return order
    index = max(full, key=lambda load: ix.estimate(load.buffer.bytes)).index
    steps = [abs(ix.estimate(ix.coefficient(index, var))) for var in nest.variables]
    if steps and steps[-1] <= SHORT_AXIS and nest.reads_windows():  # they have no one order, and this will vectorise
        return order
    return order if 0 in steps else [order[depth] for depth in sorted(range(len(order)), key=lambda d: -steps[d])]
