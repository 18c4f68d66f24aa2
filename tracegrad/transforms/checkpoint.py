"""Trades time for memory in reverse mode: `checkpoint`, and the scan in checkpointed segments."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

from tracegrad import ops
from tracegrad.ir import Dim
from tracegrad.ir.dtypes import FLOAT64, INT64
from tracegrad.ir.graph import as_dim
from tracegrad.ops import Builder, Expr
from tracegrad.ops.loop import Scanned, run_scan
from tracegrad.ops.nested import missing_sizes, nested_graph
from tracegrad.pickling import wraps
from tracegrad.trace import Tracer, active_trace, current_trace, lift, record, split, user_errors
from tracegrad.transforms.closures import Closure, with_outer_sizes

P = ParamSpec("P")
R = TypeVar("R")
Step = Callable[[Builder, list[Expr], list[Expr], list[Expr]], Sequence[Expr]]


def checkpoint(f: Callable[P, R], *, static_argnums: int | Sequence[int] = ()) -> Callable[P, R]:
    """`f`, of which reverse mode saves only the inputs. The rest is computed again when the backward pass gets there.

    Arguments that are not traced reach `f` as they are, so `static_argnums`, which JAX needs, changes nothing.
    """
    if not callable(f):
        raise TypeError(f"checkpoint takes a function, not a {type(f).__name__}")

    @wraps(f, "checkpoint")
    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        if active_trace() is None:
            return f(*args, **kwargs)

        def on_tracers(*tracers: Tracer) -> Any:
            given, named = skeleton.fill(tracers)
            return f(*given, **named)

        with user_errors():
            leaves, skeleton = split((args, kwargs), lambda leaf: isinstance(leaf, Tracer))
            recording = with_outer_sizes(record(on_tracers, leaves), leaves)
            closure = Closure(recording)
            operands = [*closure.operands(), *map(lift, leaves)]
            params = {"graphs": (closure.graph(recording, operands),), "apart": False}
            return closure.deliver(recording, current_trace().apply(ops.checkpoint, operands, params))

    return checkpointed


def segment_length(checkpoint: bool | int, length: Dim, can_segment: bool) -> Dim:
    """The steps in a segment that `scan`'s option asks for."""
    if not can_segment:
        raise ValueError("a scan with checkpoint can have neither until nor truncate_gradient")
    if checkpoint is not True:
        if operator.index(checkpoint) < 1:
            raise ValueError(f"checkpoint must be True, False or a positive number of steps, not {checkpoint}")
        return operator.index(checkpoint)
    if isinstance(length, int):
        return max(1, math.isqrt(length))
    return as_dim(ops.maximum(ops.sqrt(current_trace().size(length).astype(FLOAT64)).astype(INT64), 1).value)


def run_in_segments(
    outer: Builder,
    step: Step,
    carries: Sequence[Expr],
    xs: Sequence[Expr],
    consts: Sequence[Expr],
    length: Dim,
    segment: Dim,
    reverse: bool,
) -> Scanned:
    """As `run_scan`: a scan over whole segments, each a checkpointed scan, and a plain one over the steps left over."""
    if isinstance(length, int) and isinstance(segment, int):
        count: Dim = length // segment
    else:
        count = as_dim(ops.floor_divide(outer.size(length), outer.size(segment)).value)
    if count == 0:
        return run_scan(outer, step, carries, xs, consts, length, reverse=reverse)
    covered = outer.dim(operator.mul, count, segment)
    left = outer.dim(operator.sub, length, covered)

    def over_segments(state: Sequence[Expr]) -> tuple[list[Expr], list[Expr]]:
        blocks = [ops.slice_axis(x, 0, 0, covered).reshape((count, segment, *x.shape[1:])) for x in xs]
        fixed = [*consts, *ops.size_operands(outer, segment)]
        one_segment = functools.partial(_segment, step, segment, reverse)
        _, final, ys = run_scan(outer, one_segment, state, blocks, fixed, count, reverse=reverse)
        return final, [y.reshape((covered, *y.shape[2:])) for y in ys]

    def over_rest(state: Sequence[Expr]) -> tuple[list[Expr], list[Expr]]:
        rows = [ops.slice_axis(x, 0, covered, left) for x in xs]
        return run_scan(outer, step, state, rows, consts, left, reverse=reverse)[1:]

    if left == 0:
        return Scanned(length, *over_segments(carries))
    if reverse:
        middle, last_ys = over_rest(carries)
        final, first_ys = over_segments(middle)
    else:
        middle, first_ys = over_segments(carries)
        final, last_ys = over_rest(middle)
    ys = [ops.join(pair, 0).reshape((length, *pair[0].shape[1:])) for pair in zip(first_ys, last_ys, strict=True)]
    return Scanned(length, final, ys)


def _segment(
    step: Step, steps: Dim, reverse: bool, builder: Builder, carries: list[Expr], xs: list[Expr], consts: list[Expr]
) -> list[Expr]:
    """If `steps` is a run-time size, it is the last of `consts`."""
    operands = [*carries, *xs, *consts]
    first_const, end = len(carries) + len(xs), len(operands)

    def body(inner: Builder, inputs: list[Expr]) -> list[Expr]:
        state, rows, fixed = inputs[: len(carries)], inputs[len(carries) : first_const], inputs[first_const:end]
        length = steps if isinstance(steps, int) else fixed.pop().value
        _, final, ys = run_scan(inner, step, state, rows, fixed, length, reverse=reverse)
        return [*final, *ys]

    operands += missing_sizes(operands)
    return builder.apply(ops.checkpoint, operands, {"graphs": (nested_graph(builder, operands, body),), "apart": False})
