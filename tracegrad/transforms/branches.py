"""`cond` and `switch`: only the chosen function runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tracegrad import ops
from tracegrad.ir import Type
from tracegrad.ir.dtypes import INT64, is_complex, is_float, is_inexact
from tracegrad.ir.graph import replace_sizes
from tracegrad.ops import Builder, Expr
from tracegrad.ops.nested import missing_sizes, nested_graph, outer_types
from tracegrad.trace import (
    Form,
    Recording,
    Tracer,
    active_trace,
    as_array,
    assign,
    current_trace,
    describe,
    lift,
    user_errors,
    wrap,
)
from tracegrad.transforms.bodies import (
    adopted,
    adopts,
    hole_paths,
    need_boxes,
    record_body,
    reordered,
    truth,
    type_name,
)
from tracegrad.transforms.sparse_boxes import boxed, unboxed


def _is_known(value: Any) -> bool:
    return type(value) in (bool, int) or (active_trace() is None and not isinstance(value, Tracer))


def cond(predicate: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Any) -> Any:
    """`if_true(*operands) if predicate else if_false(*operands)`, for a traced predicate.

    Both functions are traced, and must return trees of the same shapes and dtypes. Only the chosen one runs.
    """
    with user_errors():
        if _is_known(predicate):
            return (if_true if as_array(predicate) else if_false)(*operands)
        index = truth(predicate, "the predicate").astype(INT64)
        return _choose(index, {"if_false": if_false, "if_true": if_true}, operands)


def switch(index: Any, branches: Sequence[Callable[..., Any]], *operands: Any) -> Any:
    """`branches[index](*operands)`, for a traced index, which is clamped into range. See `cond`."""
    with user_errors():
        dtype, shape = describe(index)[0]
        if shape or is_inexact(dtype):
            raise TypeError(f"the index must be an integer scalar, not {type_name(Type(dtype, shape))}")
        if not branches:
            raise ValueError("switch needs at least one branch")
        if _is_known(index):
            return branches[min(max(int(as_array(index)), 0), len(branches) - 1)](*operands)
        position = lift(index)
        if dtype == "uint64":
            position = ops.minimum(position, len(branches))
        return _choose(position.astype(INT64), {f"branches[{i}]": f for i, f in enumerate(branches)}, operands)


def _choose(index: Expr, functions: dict[str, Callable[..., Any]], arguments: Sequence[Any]) -> Any:
    names = [f"{name}()" for name in functions]
    recordings = [record_body(partial(function, *arguments)) for function in functions.values()]
    captures = [[lift(capture) for capture in recording.captures] for recording in recordings]
    # A cell that any branch writes is a result of all; the others pass it through.
    cells = {cell: lift(cell) for recording in recordings for cell in recording.writes}
    operands = list({x.value: x for group in (*captures, cells.values()) for x in group}.values())
    operands += missing_sizes(operands)

    orders = [
        reordered(recordings[0].results, r.results, (names[0], n)) for r, n in zip(recordings, names, strict=True)
    ]
    exits = [_exit_types(*part) for part in zip(recordings, captures, orders, strict=True)]
    if need_boxes(recordings[0].results, *exits):
        in_boxes = {name: lambda *args, f=f: boxed(f(*args)) for name, f in functions.items()}
        return unboxed(_choose(index, in_boxes, arguments))
    offered = []
    for recording, used, order in zip(recordings, captures, orders, strict=True):
        types = outer_types(recording.graph, recording.graph.outputs, [x.value for x in used])
        offered.append([(types[i], recording.forms[i]) for i in order])
    paths = hole_paths(recordings[0].results)
    agreed = [_agree(options, names, path) for options, path in zip(zip(*offered, strict=True), paths, strict=True)]

    def branch(builder: Builder, inputs: list[Expr], recording: Recording, used: list[Expr], order: list[int]) -> Any:
        inner = dict(zip([x.value for x in operands], inputs, strict=True))
        outputs = builder.inline(recording.graph, [inner[x.value] for x in used])
        written = dict(zip(recording.writes, outputs[len(order) :], strict=True))
        sizes = {outer: x.value for outer, x in inner.items()}
        results = [
            adopted(outputs[i], type.dtype).fitted(replace_sizes(type.shape, sizes))
            for i, (type, _) in zip(order, agreed, strict=True)
        ]
        return [*results, *(written.get(cell, inner[before.value]) for cell, before in cells.items())]

    parts = zip(recordings, captures, orders, strict=True)
    graphs = tuple(nested_graph(index.builder, operands, branch, *part) for part in parts)
    results = index.builder.apply(ops.cond, [index, *operands], {"graphs": graphs})
    for cell, after in zip(cells, results[len(agreed) :], strict=True):
        assign(cell, wrap(after))
    return recordings[0].results.fill(wrap(x, form) for x, (_, form) in zip(results, agreed, strict=False))


def _exit_types(recording: Recording, captures: Sequence[Expr], order: Sequence[int]) -> list[Type | None]:
    """The results' types outside the branch, with None for each that has a size from inside it."""
    graph = recording.graph
    outer = dict(zip(graph.inputs, [x.value for x in captures], strict=True))
    types = [graph.outputs[i].type for i in order]
    return [Type(x.dtype, replace_sizes(x.shape, outer)) if set(x.sizes) <= outer.keys() else None for x in types]


def _agree(options: Sequence[tuple[Type, Form]], names: Sequence[str], path: str) -> tuple[Type, Form]:
    """The type of one result. A Python number takes the dtype that another branch gives."""
    leader = max(
        range(len(options)),
        key=lambda i: (options[i][1] is not Form.WEAK, is_complex(options[i][0].dtype), is_float(options[i][0].dtype)),
    )
    agreed = options[leader][0]
    for name, (type, form) in zip(names, options, strict=True):
        if type == agreed or (form is Form.WEAK and not agreed.shape and adopts(type.dtype, agreed.dtype)):
            continue
        problem = (
            f"the branches disagree: {names[leader]}{path} is {type_name(agreed)}, "
            f"but {name}{path} is {type_name(type)}"
        )
        if type.dtype != agreed.dtype or ops.common_shape(type.shape, agreed.shape) is None:
            raise TypeError(problem)
        for size, other in zip(type.shape, agreed.shape, strict=True):
            if size != other:
                current_trace().match(size, other, problem)
    return options[leader]
