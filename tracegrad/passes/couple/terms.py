"""The terms by which `f(diag(values) + coupling)` differs from `diag(f(values))`, to the second order.

A coupling joins only equal values, so these are terms of Taylor's series.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from enum import Enum
from itertools import product
from typing import NamedTuple

import numpy as np

from tracegrad import ops
from tracegrad.ir import Constant, Dim, Graph, Node, Value
from tracegrad.ir.dtypes import is_complex
from tracegrad.ops import Builder, Expr, Linearized
from tracegrad.ops.vanishing import dot_of_zeros

# The label of the axis that runs over the spectrum. An axis of the stack of matrices is labelled with its number.
SPECTRUM = -1
Differentiate = Callable[[Graph], Linearized]  # by the first input


class Role(Enum):
    VALUES = "an elementwise function of the values"
    VECTORS = "linear in the vectors"
    PRODUCT = "the elementwise product of two such arrays, its `parts`"
    DIAGONAL = "a diagonal matrix of a function of the values, its one part"


class Factors(NamedTuple):
    values: Value
    coupling: Value
    outside: tuple[Value, ...]
    is_orthonormal: bool


class Track(NamedTuple):
    """How an array follows from a factorisation. Its axis `SPECTRUM` has what the `picks` leave of that, in turn."""

    role: Role
    factors: Factors
    labels: tuple[int | None, ...]
    picks: tuple[tuple[Dim, int, Dim] | Value, ...]  # each a start, a step and a count, or a vector of indices
    transposed: bool = False  # these two say in which form the coupling acts on vectors
    conjugated: bool = False
    parts: tuple[Value, ...] = ()
    # For a matrix that is not square. The same array with the coupling outside the vectors' span in their place; and
    # its derivative by the values, which meets that array of the other vectors when the two are multiplied.
    spill: Value | None = None
    slope: Value | None = None

    @property
    def axis(self) -> int:
        return self.labels.index(SPECTRUM)

    def pairs_with(self, other: Track) -> bool:
        return (self.factors, self.picks) == (other.factors, other.picks)

    def is_whole(self, axes: Collection[int]) -> bool:
        """Whether a total over `axes` takes a function of all the values."""
        return self.role is Role.VALUES and self.axis in axes and self.picks == ((0, 1, self.factors.values.shape[-1]),)

    def picked(self, x: Expr, *axes: int) -> Expr:
        for pick, axis in product(self.picks, [x.ndim + axis for axis in axes]):
            if isinstance(pick, Value):
                x = ops.gather(x.move_axis(axis, 0), Expr(x.builder, pick)).move_axis(0, axis)
            else:
                x = ops.slice_axis(x, axis, pick[0], pick[2], pick[1])
        return x

    def arranged(self) -> tuple[list[int], list[int]]:
        """The axes of the stack in their own order, and those that are no part of the factorisation."""
        stack = [self.labels.index(label) for label in sorted(set(self.labels) - {None, SPECTRUM})]  # type: ignore[type-var]
        return stack, [axis for axis, label in enumerate(self.labels) if label is None]


def formula(result: Value, values: Value, tracked: Collection[Value]) -> tuple[Graph, list[Value]]:
    """The graph from `values`, and the other operands that it is held to, to `result`; and those operands."""
    nodes: dict[Node, None] = {}
    others: dict[Value, None] = dict.fromkeys(values.type.sizes)
    pending = [result]
    while pending:
        value = pending[-1]
        node = value.node if value in tracked and value is not values else None
        if node and (new := [x for x in node.uses if x in tracked and x is not values and x.node not in nodes]):
            pending += new
            continue
        pending.pop()
        if node:
            nodes[node] = None
            others.update(dict.fromkeys(y for x in node.uses if x not in tracked for y in (*x.type.sizes, x)))
    held = [value for value in others if not isinstance(value, Constant)]
    return Graph([values, *held], nodes, [result]), [values, *held]


def derivative(graph: Graph, differentiate: Differentiate) -> Graph:
    """Of an elementwise function of the first input."""
    part, builder = differentiate(graph), Builder()
    inputs = builder.inputs_like(graph.inputs)
    residuals = builder.inline(part.primal, inputs)[1:]
    return builder.finish(builder.inline(part.linear, [*residuals, inputs[0].full_like(1)]))


def finite_slopes(slope: Expr, curvature: Expr) -> tuple[Expr, Expr]:
    """An infinity would turn the zero that it multiplies into NaN. The diagonal has it anyway, where it matters."""
    has_slope, has_curvature = (abs(x) < np.inf for x in (slope, curvature))
    fixed = ops.stop_gradient(ops.select(has_slope, slope, 0))
    slope = ops.select(has_slope & has_curvature, slope, fixed)
    return slope, ops.stop_gradient(ops.select(has_curvature, curvature, 0))


def _like(x: Expr, other: Expr) -> Expr:
    return (x if is_complex(other.dtype) else x.real).astype(other.dtype)


def _coupled(x: Expr, track: Track, is_zero: bool = False) -> Expr:
    """`x @ coupling`, along the axis of the spectrum."""
    coupling = track.picked(Expr(x.builder, track.factors.coupling), -2, -1)
    coupling = ops.swap_last(coupling) if track.transposed else coupling
    coupling = coupling.conj() if track.conjugated else coupling
    stack, free = track.arranged()
    order = [*stack, *free, track.axis]
    turned, batch, count = x.transpose(order), [x.shape[axis] for axis in stack], x.shape[track.axis]
    rows = turned.reshape((*batch, ops.element_count(x.builder, [x.shape[axis] for axis in free]), count))
    product = dot_of_zeros(rows, _like(coupling.reshape((*batch, count, count)), x), is_zero, True)
    return product.reshape(turned.shape).transpose(np.argsort(order).tolist())


def of_scaling(x: Expr, track: Track, slope: Expr, curvature: Expr) -> Expr:
    """For `x * f(values)`. The derivatives of `f` have the shape of `x`."""
    once = _coupled(x, track)
    return (_coupled(x * slope, track) + once * slope + _coupled(once, track, is_zero=True) * curvature) / 2


def of_total(track: Track, curvature: Expr) -> Expr:
    """For each term of `sum(f(values))`."""
    builder, (_, coupling, outside, is_orthonormal) = curvature.builder, track.factors
    parts = [track.picked(Expr(builder, coupling), -2, -1), *(track.picked(Expr(builder, x), -1) for x in outside)]
    squares = [(x * (x.conj() if is_orthonormal else ops.swap_last(x))).sum([x.ndim - 2]) for x in parts]
    stack, free = track.arranged()
    order = [*stack, track.axis]
    spread = sum(squares[1:], squares[0]).reshape(curvature.shape[axis] for axis in order)
    spread = spread.transpose(np.argsort(order).tolist()).expand(curvature.shape, free)
    return curvature * _like(spread, curvature) / 2
