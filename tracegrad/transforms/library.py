"""Keeps a function whole in the graph, under a label by which a target may hand it to a library."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from tracegrad import ops
from tracegrad.ir import Type
from tracegrad.ir.dtypes import INT64
from tracegrad.ops.library import Label
from tracegrad.trace import Tracer, current_trace, lift, record
from tracegrad.transforms.closures import Closure, with_outer_sizes


def labelled(what: Hashable, function: Callable[..., Any], operands: Sequence[Tracer]) -> Any:
    """`function(*operands)`, inside a trace. `what` is one of `ops.labels`, and must say all that it computes.

    A function that reads any traced value but its operands and run-time sizes gets no label.
    """
    recording = with_outer_sizes(record(function, operands), operands)
    closure, trace = Closure(recording), current_trace()
    captured = closure.operands()
    inputs = [*captured, *map(lift, operands)]
    graph = closure.graph(recording, inputs)
    if any(x.value.type != Type(INT64) for x in captured):
        return closure.deliver(recording, trace.inline(graph, inputs))
    label = Label(what, len(captured), len(operands), len(graph.outputs))
    return closure.deliver(recording, trace.apply(ops.library, inputs, {"graphs": (graph,), "label": label}))
