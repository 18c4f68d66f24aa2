"""Loops that are special cases of `scan`: `map`, the folds, and Theano's taps."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from tracegrad import ops, tree
from tracegrad.trace import lift, traceable, user_errors, wrap
from tracegrad.transforms.bodies import as_rows
from tracegrad.transforms.loops import scan


def map(f: Callable[[Any], Any], xs: Any) -> Any:
    """`f(x)` for each `x` along the first axis of the tree `xs`, stacked. The calls run one after another."""
    return scan(lambda _, x: (None, f(x)), None, xs)[1]


def foldl(f: Callable[[Any, Any], Any], init: Any, xs: Any) -> Any:
    """`total = f(total, x)` for each `x` along the first axis of `xs`, from `init`."""
    return scan(lambda total, x: (f(total, x), None), init, xs)[0]


def foldr(f: Callable[[Any, Any], Any], init: Any, xs: Any) -> Any:
    """`total = f(total, x)` for each `x` along the first axis of `xs`, from `init` and from the last row back."""
    return scan(lambda total, x: (f(total, x), None), init, xs, reverse=True)[0]


@traceable
def taps(
    f: Callable[[tuple[Any, ...], tuple[Any, ...]], Any],
    init_history: Any,
    xs: Any = None,
    length: Any = None,
    *,
    y_taps: Sequence[int] = (-1,),
    x_taps: Sequence[int] = (0,),
    until: Callable[[Any], Any] | None = None,
    truncate_gradient: int | None = None,
) -> Any:
    """The sequence `y[t] = f((y[t + k] for k in y_taps), (x[t + k] for k in x_taps))`, stacked.

    `y_taps` are negative, and `init_history` has a row for each step that they reach back, oldest first. `x_taps` may
    have either sign; `t` runs over the rows of `xs` for which all of them, and `t` itself, are in range. Without `xs`
    the second tuple is empty. `until(y)` and the other options are as in `scan`.
    """
    with user_errors():
        y_taps, x_taps = ([operator.index(k) for k in group] for group in (y_taps, x_taps))
        if not y_taps or max(y_taps) >= 0 or not x_taps:
            raise ValueError(f"y_taps must be negative and x_taps not empty, but they are {y_taps} and {x_taps}")
        depth, behind, ahead = -min(y_taps), -min(0, *x_taps), max(0, *x_taps)
        for leaf in tree.leaves(init_history):
            if lift(leaf).shape[:1] != (depth,):
                raise ValueError(
                    f"y_taps reach back {depth} steps, so each leaf of init_history must be an array of that many "
                    f"rows, but one has shape {lift(leaf).shape}"
                )
        xs = tree.map(as_rows, xs)
        if not all(lift(leaf).ndim for leaf in tree.leaves(xs)):
            raise ValueError("each leaf of xs must be an array with an axis to loop over")

        def shifted(leaf: Any, k: int) -> Any:
            x = lift(leaf)
            return wrap(ops.slice_axis(x, 0, behind + k, ops.span(x.builder, behind + ahead, x.shape[0])))

        def step(history: list[Any], x: tuple[Any, ...]) -> tuple[list[Any], Any]:
            y = f(tuple(history[k] for k in y_taps), x)
            return [*history[1:], y], y

        history = [tree.map(lambda leaf, row=row: wrap(lift(leaf))[row], init_history) for row in range(depth)]
        windows = () if xs is None else tuple(tree.map(lambda leaf, k=k: shifted(leaf, k), xs) for k in x_taps)
        is_over = None if until is None else lambda history: until(history[-1])
        return scan(step, history, windows, length, until=is_over, truncate_gradient=truncate_gradient)[1]
