"""`vmap`: a function of one instance, applied along an axis of its arguments."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import numpy as np

from tracegrad import ops, tree
from tracegrad.errors import UnsupportedError
from tracegrad.ir import Dim, Type
from tracegrad.ops import Expr
from tracegrad.passes.batch import batch
from tracegrad.passes.stabilize import stabilize
from tracegrad.pickling import wraps
from tracegrad.trace import (
    Cell,
    Form,
    Recording,
    Tracer,
    Varying,
    assign,
    current_trace,
    is_value,
    lift,
    traceable,
    user_errors,
    wrap,
)
from tracegrad.trace.recording import HOLE
from tracegrad.transforms.bodies import as_rows, hole_paths, record_body, type_name

P = ParamSpec("P")
R = TypeVar("R")


def vmap(f: Callable[P, R], in_axes: Any = 0, out_axes: Any = 0) -> Callable[P, R]:
    """A function that applies `f` to each slice of its arguments, and stacks the results.

    in_axes: the axis to slice along, or None for an argument that all instances share. A tuple has an entry for each
        positional argument, and an entry may be a tree like the argument, or like its upper levels. Keyword arguments
        are sliced along axis 0
    out_axes: in the same way, where the results get their new axis; None for one that all instances share
    """
    if not callable(f):
        raise TypeError(f"vmap takes a function, not a {type(f).__name__}")
    in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes
    with user_errors():
        for axis in tree.leaves((in_axes, out_axes)):
            if isinstance(axis, bool) or not isinstance(axis, int | np.integer):
                raise TypeError(f"in_axes and out_axes must be made of ints and None, not {axis!r}")

    @wraps(f, "vmap", in_axes=in_axes, out_axes=out_axes)
    def mapped(*args: Any, **kwargs: Any) -> Any:
        with user_errors():
            return _map(f, in_axes, out_axes, args, kwargs)

    return mapped


@traceable
def _map(f: Callable[..., Any], in_axes: Any, out_axes: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    leaves, structure = tree.flatten((args, kwargs))
    axes = axes_of_leaves(in_axes, args, "in_axes", "the positional arguments") + [0] * len(tree.leaves(kwargs))
    positional, keywords = map(tree.paths, structure.children)
    names = [*(f"args{path}" for path in positional), *(f"kwargs{path}" for path in keywords)]
    sliced = {}
    for position, (leaf, axis, name) in enumerate(zip(leaves, axes, names, strict=True)):
        if axis is not None and is_value(rows := as_rows(leaf)):
            x = lift(rows)
            problem = f"in_axes is {axis} for {name}, which is {type_name(x.value.type)}; None leaves it unmapped"
            sliced[position] = x.move_axis(_within(axis, x.ndim, problem), 0)
    size, arrays = common_size(list(sliced.values()), [names[position] for position in sliced])

    def one_instance(*tracers: Tracer) -> Any:
        own = dict(zip(sliced, tracers, strict=True))
        given, named = tree.unflatten(structure, [own.get(i, _shareable(leaf)) for i, leaf in enumerate(leaves)])
        return f(*given, **named)

    recording = record_instance(one_instance, arrays)
    forks = {cell: cell.fork(size) for cell in recording.captures if isinstance(cell, Cell)}
    outputs, batched = run_instances(recording, arrays, size, {cell: x for cell, x in forks.items() if x is not None})
    return _stack_results(recording, outputs, batched, size, out_axes)


def _shareable(leaf: Any) -> Any:
    """An array that instances share is traced too, so that they can index it."""
    return wrap(lift(leaf), Form.ARRAY) if isinstance(leaf, np.ndarray) else leaf


def record_instance(function: Callable[..., Any], arrays: Sequence[Expr]) -> Recording:
    """Traces `function` on one row of each array."""
    rows = [Varying(Type(x.dtype, x.shape[1:]), Form.ARRAY if x.ndim > 1 else Form.SCALAR) for x in arrays]
    recording = record_body(function, rows)
    # A formula that is cut in two by a loop over the instances, or by a masked branch, would not be recognised later.
    return recording._replace(graph=stabilize(recording.graph))


def run_instances(
    recording: Recording, arrays: Sequence[Expr], size: Dim, forks: dict[Cell, Any]
) -> tuple[list[Expr], list[bool]]:
    """The results for all rows, and which are batched. Each instance has its own row of the `forks`, for a cell."""
    trace, count = current_trace(), recording.result_count
    is_forked = [isinstance(capture, Cell) and capture in forks for capture in recording.captures]
    captures = [lift(forks[x] if forked else x) for x, forked in zip(recording.captures, is_forked, strict=True)]
    graph, batched = batch(recording.graph, [*[True] * len(arrays), *is_forked], size)
    outputs = trace.inline(graph, [*arrays, *captures, *ops.size_operands(trace, size)])
    for cell, value, differs in zip(recording.writes, outputs[count:], batched[count:], strict=True):
        if cell in forks:
            continue
        if differs:
            raise UnsupportedError(
                "under vmap, the instances write different values to one "
                f"{'shared variable' if isinstance(cell, Cell) else 'array from outside'}, of type "
                f"{type_name(lift(cell).value.type)}; return the values, and update it outside vmap"
            )
        assign(cell, wrap(value))
    return outputs[:count], batched[:count]


def _stack_results(recording: Recording, outputs: list[Expr], batched: list[bool], size: Dim, out_axes: Any) -> Any:
    skeleton = recording.results
    axes = axes_of_leaves(out_axes, skeleton.fill([HOLE] * len(outputs)), "out_axes", "the result", "whole")
    axes = [axis for axis, leaf in zip(axes, skeleton.leaves, strict=True) if leaf is HOLE]
    results = []
    for x, differs, axis, path, form in zip(
        outputs, batched, axes, hole_paths(skeleton), recording.forms, strict=False
    ):
        if axis is None:
            if differs:
                raise ValueError(f"out_axes is None for result{path}, which depends on a mapped argument")
            results.append(wrap(x, form))
        else:
            stacked = x if differs else x.expand((size, *x.shape), [0])
            problem = f"out_axes is {axis} for result{path}, which is {type_name(stacked.value.type)} when stacked"
            results.append(wrap(stacked.move_axis(0, _within(axis, stacked.ndim, problem))))
    return skeleton.fill(results)


def axes_of_leaves(axes: Any, values: Any, name: str, role: str, sparse: tree.SparseAs = "data") -> list[Any]:
    """An axis for each leaf of `values`, from a tree that may stop short of the leaves."""
    prefix = _with_none_as_leaf(tree.flatten(axes)[1])
    try:
        parts = tree.flatten_like(prefix, values)
    except ValueError:
        raise ValueError(f"{name} is {axes!r}, which does not match {role}, {tree.flatten(values)[1]}") from None
    return [
        axis
        for axis, part in zip(tree.flatten_like(prefix, axes), parts, strict=True)
        for _ in tree.flatten(part, sparse=sparse)[0]
    ]


def _with_none_as_leaf(structure: tree.Structure) -> tree.Structure:
    if structure.kind is type(None):
        return tree.Structure()
    return structure._replace(children=tuple(map(_with_none_as_leaf, structure.children)))


def _within(axis: int, rank: int, problem: str) -> int:
    if not -rank <= axis < rank:
        raise ValueError(problem)
    return operator.index(axis) % rank


def common_size(arrays: Sequence[Expr], names: Sequence[str]) -> tuple[Dim, list[Expr]]:
    """The number of instances, and the arrays with just that as their first dimension. A fixed number is preferred."""
    if not arrays:
        raise ValueError("vmap needs at least one array to map over, but in_axes selects none")
    leader = max(range(len(arrays)), key=lambda i: isinstance(arrays[i].shape[0], int))
    size = arrays[leader].shape[0]
    expected = f"{names[leader]} has {size if isinstance(size, int) else 'another number'}"
    return size, [
        _with_rows(x, size, f"the mapped axes differ in size: {name} has {{}} instances, but {expected}")
        for x, name in zip(arrays, names, strict=True)
    ]


def _with_rows(x: Expr, size: Dim, problem: str) -> Expr:
    if x.shape[0] == size:
        return x
    if isinstance(x.shape[0], int):
        raise ValueError(problem.replace("{}", str(x.shape[0])))
    if current_trace().knowledge.settles(x.shape[0], size, problem):
        return ops.slice_axis(x, 0, 0, size)
    found = x.builder.size(x.shape[0])
    checked = ops.check(found, ops.equal(found, x.builder.size(size)), error=ValueError, message=problem)
    return ops.slice_axis(x, 0, (checked - found).value, size)  # from zero, but only once the check has passed
