"""`scan`, `while_loop` and `fori_loop`, which trace their body once however many steps it runs."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tracegrad import ops, tree
from tracegrad.errors import TracerError
from tracegrad.ir import Dim, Type, Value
from tracegrad.ir.dtypes import INT64, is_integer
from tracegrad.ir.graph import as_dim
from tracegrad.ops import Builder, Expr
from tracegrad.ops.loop import ENDLESS, run_scan
from tracegrad.trace import (
    Form,
    Recording,
    Skeleton,
    Storage,
    Tracer,
    Varying,
    assign,
    current_trace,
    describe,
    lift,
    traceable,
    user_errors,
    wrap,
)
from tracegrad.trace.knowledge import MANY_VALUES
from tracegrad.transforms.bodies import (
    adopted,
    adopts,
    as_rows,
    hole_paths,
    need_boxes,
    record_body,
    reordered,
    truth,
    type_name,
    values_of,
)

Step = Callable[[Any, Any], tuple[Any, Any]]


@traceable
def scan(
    f: Step,
    init: Any,
    xs: Any = None,
    length: Any = None,
    *,
    reverse: bool = False,
    until: Callable[[Any], Any] | None = None,
    truncate_gradient: int | None = None,
    checkpoint: bool | int = False,
) -> tuple[Any, Any]:
    """Runs `carry, y = f(carry, x)` for each `x` along the first axis of `xs`; gives the last carry and stacked `y`.

    All three may be trees. The carry keeps its shapes and dtypes from step to step.

    length: the number of steps, which may be traced. With `xs`, only that many of their first rows are used
    reverse: goes from the last row to the first; `ys[i]` still belongs to `xs[i]`
    until: `until(carry)` ends the loop after the step that makes it true. Only the steps that ran are returned
    truncate_gradient: derivatives flow through this many of the last steps only
    checkpoint: reverse mode saves the carry only once in this many steps, and runs those between again. True takes the
        square root of the length, which needs the least memory
    """
    with user_errors():
        if truncate_gradient is not None and operator.index(truncate_gradient) < 0:
            raise ValueError(f"truncate_gradient must be None or a number of steps, not {truncate_gradient}")
        leaves, rows = values_of(tree.map(as_rows, xs))
        if any(tree.sparse_parts(rows.structure)):
            raise TypeError("scan cannot loop over a sparse array; loop over row numbers, and take x[rows] in the step")
        arrays = [lift(leaf) for leaf in leaves]
        steps = _length(arrays, hole_paths(rows), length)
        arrays = [x if x.shape[0] == steps else ops.slice_axis(x, 0, 0, steps) for x in arrays]
        flipped = reverse and until is not None
        if flipped:
            arrays = [_flip(x) for x in arrays]
        options: dict[str, Any] = {"reverse": bool(reverse) and not flipped, "truncate": truncate_gradient}
        if checkpoint is not False and checkpoint is not None:
            from tracegrad.transforms.checkpoint import segment_length

            options["segment"] = segment_length(checkpoint, steps, until is None and truncate_gradient is None)
        carry, ys = _loop(f, until, init, arrays, rows, steps, **options)
        return carry, tree.map(lambda y: wrap(_flip(lift(y))) if isinstance(y, Tracer) else y, ys) if flipped else ys


@traceable
def while_loop(cond: Callable[[Any], Any], body: Callable[[Any], Any], init: Any) -> Any:
    """`while cond(state): state = body(state)`, from `init`. It differentiates in both modes, with no step limit."""
    with user_errors():
        leaves, skeleton = values_of(init)
        start = skeleton.fill(wrap(lift(leaf), describe(leaf)[1]) for leaf in leaves)
        begins = truth(cond(start), "the loop's condition")
        limit = ops.select(begins, ENDLESS, begins.builder.size(0))

        def is_over(state: Any) -> Tracer:
            return wrap(~truth(cond(state), "the loop's condition"))

        return _loop(lambda state, _: (body(state), None), is_over, start, [], values_of(None)[1], limit.value)[0]


@traceable
def fori_loop(low: Any, high: Any, body: Callable[[Any, Any], Any], init: Any) -> Any:
    """`for i in range(low, high): state = body(i, state)`, from `init`. The bounds may be traced."""
    with user_errors():
        first, last = _integer(low, "low"), _integer(high, "high")
        steps = ops.span(current_trace(), first, last)

        def step(state: tuple[Tracer, Any], _: None) -> tuple[Any, None]:
            return (wrap(lift(state[0]) + 1, Form.WEAK), body(*state)), None

        start = (wrap(current_trace().size(first), Form.WEAK), init)
        return _loop(step, None, start, [], values_of(None)[1], steps, hidden="[1]")[0][1]


def _flip(x: Expr) -> Expr:
    return ops.slice_axis(x, 0, x.builder.dim(lambda n: n - 1, x.shape[0]), x.shape[0], step=-1)


def _integer(number: Any, name: str) -> Dim:
    type, _ = describe(number)
    if type.shape or not is_integer(type.dtype):
        raise TypeError(f"{name} must be an integer scalar, not {type_name(type)}")
    return int(number) if isinstance(number, int | np.integer) else as_dim(lift(number).astype(INT64).value)


def _length(xs: Sequence[Expr], paths: Sequence[str], length: Any) -> Dim:
    for x, path in zip(xs, paths, strict=True):
        if not x.shape:
            raise ValueError(f"xs{path} has no axis to loop over; a list is a tree, so give np.array of one")
    if length is None and not xs:
        raise ValueError("scan needs xs or a length, and xs holds no array or range")
    steps = xs[0].shape[0] if length is None else _integer(length, "length")
    if length is not None:
        steps = _required(steps, 0, ENDLESS, "length must not be negative, but is {}")
    for x, path in zip(xs, paths, strict=True):
        if length is not None:
            steps = _required(steps, 0, x.shape[0], f"length is {{}}, which is more than the rows of xs{path}")
        elif x.shape[0] != steps and not _is_settled(x.shape[0], steps, f"xs{paths[0]} and xs{path} differ in rows"):
            message = f"xs{paths[0]} has {{}} rows, but xs{path} is {type_name(x.value.type)}"
            _required(steps, x.shape[0], x.shape[0], message)
    return steps


def _is_settled(rows: Dim, steps: Dim, problem: str) -> bool:
    is_fixed = isinstance(rows, int) and isinstance(steps, int)
    return not is_fixed and current_trace().knowledge.settles(rows, steps, problem)


def _required(dim: Dim, least: Dim, most: Dim, message: str) -> Dim:
    """`dim`, once it is known to lie between the two."""
    if isinstance(dim, int) and isinstance(least, int) and isinstance(most, int):
        if not least <= dim <= most:
            raise ValueError(message.replace("{}", str(dim)))
        return dim
    size, low, high = map(current_trace().size, (dim, least, most))
    checked = ops.check(size, (low <= size) & (size <= high), error=ValueError, message=message)
    return checked.value if isinstance(dim, Value) else dim


def _loop(
    f: Step,
    until: Callable[[Any], Any] | None,
    init: Any,
    xs: Sequence[Expr],
    rows: Skeleton,
    length: Dim,
    hidden: str = "",
    **options: Any,
) -> tuple[Any, Any]:
    """`hidden` is the start of the paths in the carry that the user does not see."""
    leaves, carry = values_of(init)
    starts = [lift(leaf) for leaf in leaves]
    names = [f"carry{path.removeprefix(hidden)}" for path in hole_paths(carry)]
    state = [Varying(start.value.type, describe(leaf)[1], True) for start, leaf in zip(starts, leaves, strict=True)]
    slices = [Varying(Type(x.dtype, x.shape[1:]), Form.ARRAY if x.ndim > 1 else Form.SCALAR) for x in xs]
    settled: list[Varying] = []

    def body(*tracers: Tracer) -> Any:
        pair = f(carry.fill(tracers[: len(state)]), rows.fill(tracers[len(state) :]))
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError("the function of a scan must return a pair, (carry, y); y may be None")
        new, skeleton = values_of(pair[0])
        order = reordered(carry, skeleton, ("the initial carry", "the new carry"))
        if need_boxes(carry, (x.value.type for x in tracers), (lift(new[i]).value.type for i in order)):
            raise _PatternChanges
        new = [_carried(new[i], old, name) for i, old, name in zip(order, tracers, names, strict=False)]
        settled[:] = [
            was._replace(type=Type(x.dtype, was.type.shape), form=x.form) for was, x in zip(state, new, strict=True)
        ]
        return new, pair[1], [] if until is None else [wrap(truth(until(carry.fill(new)), "until(carry)"))]

    # A Python number in the carry takes the body's dtype, which may change what the body does. And an outer array
    # proves to be a carry only when it is written, which may be after it was read.
    carried: list[Storage] = []
    while True:
        try:
            recording = record_body(body, [*state, *slices], carried)
        except _PatternChanges:
            return _loop_with_boxes(f, until, init, xs, rows, length, hidden, **options)
        written = [target for target in recording.writes if isinstance(target, Storage) and target not in carried]
        if settled == state and not written:
            break
        state, carried = list(settled), carried + written
    if not recording.consulted.isdisjoint(recording.writes):
        raise TracerError(MANY_VALUES)
    starts = [adopted(start, now.type.dtype) for start, now in zip(starts, state, strict=True)]
    final, ys = _emit(recording, starts, xs, length, stops=until is not None, **options)
    tracers = [wrap(x, now.form) for x, now in zip(final, state, strict=True)]
    return carry.fill(tracers), recording.results.fill([*tracers, *map(wrap, ys), None])[1]


class _PatternChanges(Exception):
    """A sparse value in the carry may leave a step with another number of entries."""


def _loop_with_boxes(f: Step, until: Callable[[Any], Any] | None, init: Any, *args: Any, **options: Any) -> Any:
    from tracegrad.transforms.sparse_boxes import boxed, unboxed

    def step(boxes: Any, x: Any) -> tuple[Any, Any]:
        carry, y = f(unboxed(boxes), x)
        return boxed(carry), y

    boxes, ys = _loop(step, until and (lambda boxes: until(unboxed(boxes))), boxed(init), *args, **options)
    return unboxed(boxes), ys


def _carried(new: Any, old: Tracer, name: str) -> Tracer:
    """The next value of one leaf of the carry. Only a Python number may change type, and only towards an array's."""
    value, form = lift(new), describe(new)[1]
    if ops.common_shape(value.shape, old.value.shape) is not None:
        value = value.fitted(old.value.shape)
        if form is Form.WEAK and adopts(value.dtype, old.dtype):
            return wrap(adopted(value, old.dtype), old.form)
        if old.form is Form.WEAK and adopts(old.dtype, value.dtype):
            return wrap(value, Form.WEAK if form is Form.WEAK else Form.SCALAR)
        if value.dtype == old.dtype:
            return wrap(value, old.form) if value.value is not old.value else Tracer(old.owner, old.value, old.form)
    raise TypeError(
        f"{name} enters a step as {type_name(old.value.type)} but leaves it as {type_name(value.value.type)}; "
        "give the initial carry the shape and dtype that the step returns"
    )


def _emit(
    recording: Recording,
    starts: list[Expr],
    xs: Sequence[Expr],
    length: Dim,
    segment: Dim | None = None,
    **options: Any,
) -> tuple[list[Expr], list[Expr]]:
    """The final carries and the ys. The cells that the body writes become further carries."""
    cells, count = recording.writes, len(starts)
    is_carried = [any(capture is cell for cell in cells) for capture in recording.captures]
    consts = [lift(capture) for capture, carried in zip(recording.captures, is_carried, strict=True) if not carried]

    def step(builder: Builder, carries: list[Expr], rows: list[Expr], fixed: list[Expr]) -> list[Expr]:
        current, remaining = dict(zip(cells, carries[count:], strict=True)), iter(fixed)
        pairs = zip(recording.captures, is_carried, strict=True)
        captures = [current[capture] if carried else next(remaining) for capture, carried in pairs]
        outputs = builder.inline(recording.graph, [*carries[:count], *rows, *captures])
        results = len(outputs) - len(cells)
        return [*outputs[:count], *outputs[results:], *outputs[count:results]]

    loop = (current_trace(), step, [*starts, *map(lift, cells)], xs, consts, length)
    if segment is None:
        _, final, ys = run_scan(*loop, **options)
    else:
        from tracegrad.transforms.checkpoint import run_in_segments

        _, final, ys = run_in_segments(*loop, segment, options["reverse"])
    for cell, value in zip(cells, final[count:], strict=True):
        assign(cell, wrap(value))
    return final[:count], ys
