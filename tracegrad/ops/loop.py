"""`scan`, the one loop. A `while` is a scan of the greatest possible length that stops early."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tracegrad.ir import Constant, Dim, Graph, Node, Type, Value, interpret
from tracegrad.ir.dtypes import BOOL, INT64
from tracegrad.ir.graph import FIRST_RESULT, replace_sizes
from tracegrad.ops import index_maps
from tracegrad.ops.builder import Builder, Copy
from tracegrad.ops.elementwise import add, convert, multiply, negative, select, subtract
from tracegrad.ops.expr import Expr
from tracegrad.ops.nested import (
    Control,
    Linearize,
    Linearized,
    Transpose,
    active_outputs,
    missing_sizes,
    outer_types,
    with_outputs,
)
from tracegrad.ops.primitive import Linear, require

T = TypeVar("T")
ENDLESS = 2**63 - 1


class Layout(NamedTuple):
    """The parameters of a scan, and how they divide its lists.

    operands, and the body's inputs:  carries, xs, consts (which include every run-time size that the body needs)
    the body's outputs:               carries, ys, and with `stops` a flag that ends the loop after this step
    results:                          with `stops` the number of steps that ran; then carries, ys

    Step `i` reads `xs[i]` and writes `ys[i]`. Under `reverse`, `i` counts down; such a scan never `stops`. With
    `truncate`, only that many of the last steps have derivatives.
    """

    graphs: tuple[Graph]
    carries: int
    xs: int
    shape: tuple[Dim]
    reverse: bool = False
    stops: bool = False
    truncate: int | None = None

    @property
    def body(self) -> Graph:
        return self.graphs[0]

    @property
    def length(self) -> Dim:
        return self.shape[0]

    def inputs(self, items: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
        """Carries, xs and consts."""
        first_const = self.carries + self.xs
        return list(items[: self.carries]), list(items[self.carries : first_const]), list(items[first_const:])

    def outputs(self, items: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
        """Of the body: carries, ys, and the stop flag if there is one."""
        end = len(items) - self.stops
        return list(items[: self.carries]), list(items[self.carries : end]), list(items[end:])

    def results(self, items: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
        """The count if there is one, carries, and ys."""
        first_y = self.stops + self.carries
        return list(items[: self.stops]), list(items[self.stops : first_y]), list(items[first_y:])


class Scanned(NamedTuple):
    steps: Dim
    carries: list[Expr]
    ys: list[Expr]


def run_scan(
    outer: Builder,
    step: Callable[[Builder, list[Expr], list[Expr], list[Expr]], Sequence[Expr]],
    carries: Sequence[Expr],
    xs: Sequence[Expr],
    consts: Sequence[Expr],
    length: Dim,
    **options: Any,
) -> Scanned:
    """Adds a scan whose body's outputs are `step(builder, carries, xs, consts)`. `options` are those of `Layout`."""
    rows = [Expr(outer, Value(Type(x.dtype, x.shape[1:]))) for x in xs]
    all_consts = [*consts, *missing_sizes(consts, [*carries, *rows])]
    builder = Builder(outer.origin)
    copy = Copy(builder)
    read, fixed = copy.operands(all_consts), list(builder.inputs)
    moving = [builder.input(copy.type(x.value)) for x in (*carries, *rows)]
    outputs = step(builder, moving[: len(carries)], moving[len(carries) :], read[: len(consts)])
    body = Graph([*(x.value for x in moving), *fixed], builder.nodes, [x.value for x in outputs]).pruned()
    layout = Layout((body,), len(carries), len(xs), (length,), **options)
    count, final, ys = layout.results(outer.apply(scan, [*carries, *xs, *all_consts], layout._asdict()))
    return Scanned(count[0].value if count else length, final, ys)


def _infer(*operands: Value, **params: Any) -> list[Type]:
    loop = Layout(**params)
    carries, xs, consts = loop.inputs(operands)
    fixed = Graph(loop.inputs(loop.body.inputs)[2], (), ())  # only these can be sizes
    require(not (loop.reverse and loop.stops), "a reverse scan cannot stop early")
    require(all(x.shape[:1] == loop.shape for x in xs), "xs differ from the loop in length")
    expected = [*(x.type for x in carries), *(Type(x.dtype, x.shape[1:]) for x in xs), *(x.type for x in consts)]
    require(outer_types(fixed, loop.body.inputs, consts) == expected, "wrong body inputs")
    final, ys, stop = loop.outputs(outer_types(fixed, loop.body.outputs, consts))
    require(final == [x.type for x in carries] and stop == [Type(BOOL)] * loop.stops, "wrong body outputs")
    steps = FIRST_RESULT if loop.stops else loop.length
    return [*[Type(INT64)] * loop.stops, *final, *(Type(y.dtype, (steps, *y.shape)) for y in ys)]


def _evaluate(*arrays: np.ndarray, **params: Any) -> list[np.ndarray]:
    loop = Layout(**params)
    carries, xs, consts = loop.inputs(arrays)
    positions, steps = range(params["shape"][0]), []
    for i in reversed(positions) if loop.reverse else positions:
        carries, y, stop = loop.outputs(interpret(loop.body, [*carries, *(x[i, ...] for x in xs), *consts]))
        steps.append(y)
        if any(stop):
            break
    sizes, ys = dict(zip(loop.body.inputs, arrays, strict=True)), []
    for position, value in enumerate(loop.outputs(loop.body.outputs)[1]):
        ys.append(np.empty((len(steps), *replace_sizes(value.shape, sizes)), value.dtype))
        for i, y in enumerate(steps[::-1] if loop.reverse else steps):
            ys[-1][i, ...] = y[position]
    return [*[np.array(len(steps), INT64)] * loop.stops, *carries, *ys]


_CHEAP = (index_maps.broadcast, index_maps.transpose, index_maps.reshape, add, subtract, multiply, negative, convert)


def _fixed_inputs(loop: Layout, body: Graph) -> set[Value]:
    """The consts, and the carries that never change."""
    carries, _, consts = loop.inputs(body.inputs)
    return {*consts, *(value for value, output in zip(carries, body.outputs, strict=False) if value is output)}


def _not_worth_stacking(loop: Layout, body: Graph) -> set[Node]:
    """Invariant nodes, ragged ones, and cheap ones whose operands take no more memory than their result."""
    invariant, consts = _fixed_inputs(loop, body), {*loop.inputs(body.inputs)[2]}
    at_hand, nodes = invariant | {*loop.inputs(body.inputs)[1]}, set()
    for node in body.nodes:
        operands = {value for value in node.uses if not isinstance(value, Constant)}
        to_save = operands - at_hand
        if operands <= invariant and not node.effect:
            invariant.update(node.outputs)
        elif node.op is index_maps.slice and not to_save:
            pass
        elif node.op not in _CHEAP or sum(x.dtype.itemsize for x in to_save) > node.outputs[0].dtype.itemsize:
            is_ragged = any(size not in consts for value in node.outputs for size in value.type.sizes)
            nodes.update([node] if is_ragged else [])
            continue
        nodes.add(node)
        if not to_save:
            at_hand.update(node.outputs)
    return nodes


def _active_inputs(loop: Layout, tangents: Sequence[Expr | None]) -> tuple[list[bool], list[bool]]:
    """Which of the body's inputs and outputs have tangents. A carry has one if any step can give it one."""
    active = [t is not None for t in tangents]
    while True:
        moving = active_outputs(loop.body, active)
        carries = list(map(operator.or_, active[: loop.carries], moving))
        if carries == active[: loop.carries]:
            return active, [*carries, *moving[loop.carries :]]
        active[: loop.carries] = carries


def _jvp(
    linearize: Linearize, tangents: Sequence[Expr | None], *operands: Expr, **params: Any
) -> tuple[list[Expr], list[Expr | None]]:
    """One scan gives the results and stacks the residuals; a second, linear one runs over the steps that were taken."""
    loop, outer = Layout(**params), operands[0].builder
    active, moving = _active_inputs(loop, tangents)
    part = linearize(loop.body, active).keeping(moving)
    part = part.recomputing(_not_worth_stacking(loop, part.primal).__contains__)
    operand_of = dict(zip(part.primal.inputs, operands, strict=True))
    fixed = _fixed_inputs(loop, part.primal)
    given = fixed | {*loop.inputs(part.primal.inputs)[1]}
    stacked = [value for value in part.saved if value not in given]

    carries, ys, stop = loop.outputs(part.results)
    body = Graph(part.primal.inputs, part.primal.nodes, [*carries, *ys, *stacked, *stop])
    results = outer.apply(scan, operands, {**params, "graphs": (body,)})
    count = len(results) - len(stacked)
    operand_of.update(zip(stacked, results[count:], strict=True))

    steps = results[0].value if loop.stops else loop.length
    directions = [
        x.full_like(0) if on and t is None else t for x, t, on in zip(operands, tangents, active, strict=True)
    ]
    residuals = [(value, operand_of[value], value in fixed) for value in part.saved]
    derived = iter(_linear_scan(outer, loop, part, residuals, directions, steps))
    wanted = [False] * loop.stops + moving[: len(moving) - loop.stops]
    return results[:count], [next(derived) if on else None for on in wanted]


def _linear_scan(
    outer: Builder,
    loop: Layout,
    part: Linearized,
    residuals: Sequence[tuple[Value, Expr, bool]],
    tangents: Sequence[Expr | None],
    steps: Dim,
) -> list[Expr]:
    """Each residual comes with its array outside the loop, and whether that is one value for all steps."""
    t_carries, t_xs, t_consts = ([t for t in group if t is not None] for group in loop.inputs(tangents))
    varying = {value: x for value, x, is_fixed in residuals if not is_fixed}
    fixed = {value: x for value, x, is_fixed in residuals if is_fixed}
    start: Dim = 0
    length = steps
    if loop.truncate is not None:
        skipped = index_maps.span(outer, loop.truncate, steps)
        start, length = 0 if loop.reverse else skipped, outer.dim(operator.sub, steps, skipped)
        t_carries = [select(outer.size(steps) > loop.truncate, 0, t) for t in t_carries]

    def step(builder: Builder, carries: list[Expr], xs: list[Expr], consts: list[Expr]) -> list[Expr]:
        known = dict(zip([*varying, *fixed], [*xs[: len(varying)], *consts[: len(fixed)]], strict=True))
        saved = [known[value] for value in part.saved]
        return builder.inline(part.linear, [*saved, *carries, *xs[len(varying) :], *consts[len(fixed) :]])

    xs = [x if x.shape[0] == length else index_maps.slice_axis(x, 0, start, length) for x in (*varying.values(), *t_xs)]
    _, carries, ys = run_scan(outer, step, t_carries, xs, [*fixed.values(), *t_consts], length, reverse=loop.reverse)
    return [*carries, *(y if length == steps else index_maps.pad_axis(y, 0, start, steps) for y in ys)]


def _transpose(
    transpose: Transpose, cotangents: Sequence[Expr | None], *operands: Expr | Linear, **params: Any
) -> list[Expr | None]:
    """Runs the other way. xs and ys change places, and the cotangents of consts add up in new carries."""
    loop = Layout(**params)
    outer = next(ct for ct in cotangents if ct is not None).builder
    carries, xs, consts = loop.inputs(operands)
    _, ct_carries, ct_ys = loop.results(cotangents)
    linear = [True] * loop.carries + [isinstance(x, Linear) for x in (*xs, *consts)]
    backward = transpose(with_outputs(loop.body, [True] * loop.carries + [ct is not None for ct in ct_ys]), linear)
    known_xs, known_consts = ([x for x in group if isinstance(x, Expr)] for group in (xs, consts))
    summed = [x for x in consts if isinstance(x, Linear)]

    def step(builder: Builder, state: list[Expr], rows: list[Expr], fixed: list[Expr]) -> list[Expr]:
        known, totals = len(known_xs), state[loop.carries :]
        results = builder.inline(backward, [*rows[:known], *fixed, *state[: loop.carries], *rows[known:]])
        shares = results[len(results) - len(totals) :]
        return [
            *results[: loop.carries],
            *map(add, totals, shares),
            *results[loop.carries : len(results) - len(totals)],
        ]

    starts = zip([*carries, *summed], [*ct_carries, *[None] * len(summed)], strict=True)
    state = [outer.full(x.shape, 0, x.dtype) if ct is None else ct for x, ct in starts]
    rows = [*known_xs, *(ct for ct in ct_ys if ct is not None)]
    _, final, ys = run_scan(outer, step, state, rows, known_consts, loop.length, reverse=not loop.reverse)
    derived = iter([*final[: loop.carries], *ys, *final[loop.carries :]])
    return [next(derived) if is_linear else None for is_linear in linear]


scan: Control = Control("scan", _infer, _evaluate, jvp=_jvp, transpose=_transpose)
