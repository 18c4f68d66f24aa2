"""A custom derivative is Python code, so a file holds the graphs that it gives for the first order, and no more."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import compress
from typing import TYPE_CHECKING, Any, NoReturn

from tracegrad import ops
from tracegrad.errors import UnsupportedError
from tracegrad.exporting.schema import ANYTHING, COUNT, TEXT, expect, read_fields
from tracegrad.ir import Graph
from tracegrad.ir.dtypes import is_differentiable
from tracegrad.ops import Builder, CustomRule
from tracegrad.ops.nested import outer_types
from tracegrad.passes.differentiate.custom_rules import from_jvp, jvp_inputs, or_zeros
from tracegrad.passes.stabilize import stabilize

if TYPE_CHECKING:
    from tracegrad.exporting.reading import GraphReader
    from tracegrad.exporting.writing import GraphWriter

_HIGHER = "only its first derivative was exported; export the derivative that you need"
# Each of `jvp` and `transpose` is a graph, or the reason why there is none.
_FIELDS = {"name": TEXT, "linear": COUNT, "arguments": COUNT, "jvp": ANYTHING, "transpose": ANYTHING}


def write_rule(rule: CustomRule, body: Graph, writer: GraphWriter) -> Any:
    stored: dict[str, Any] = {"name": rule.name, "linear": rule.linear, "arguments": 0}
    stored |= {"jvp": _HIGHER, "transpose": _HIGHER}
    if "jvp" in writer.kept:
        # The first operands may be values that the function closes over, of which its rule says nothing.
        for closed in range(len(body.inputs)):
            stored["jvp"] = _attempt(lambda closed=closed: writer.nested(_full_jvp(rule, body, closed), ("transpose",)))  # type: ignore[misc]
            if not isinstance(stored["jvp"], str) or "closes over" not in stored["jvp"]:
                stored["arguments"] = len(body.inputs) - closed
                break
    if "transpose" in writer.kept and rule.linear and (transpose := rule.transpose):
        stored["transpose"] = _attempt(lambda: writer.nested(stabilize(transpose()), ()))
    return stored


def _attempt(write: Callable[[], Any]) -> Any:
    """A rule that fails is no fault until somebody asks for a derivative."""
    try:
        return write()
    except Exception as error:
        return str(error) or type(error).__name__


def _full_jvp(rule: CustomRule, body: Graph, closed: int) -> Graph:
    """As `from_jvp` wants it: with a tangent for each argument and for each result, even if it is an integer."""
    is_argument = [position >= closed for position in range(len(body.inputs))]
    active = [on and is_differentiable(x.dtype) for on, x in zip(is_argument, body.inputs, strict=True)]
    builder, operands, tangents = jvp_inputs(body, is_argument)
    outputs = builder.inline(rule.jvp(active), [*operands, *compress(or_zeros(tangents, operands), active)])
    results, derived = outputs[: len(body.outputs)], iter(outputs[len(body.outputs) :])
    derivatives = [next(derived) if is_differentiable(x.dtype) else x.full_like(0) for x in results]
    return stabilize(builder.finish([*results, *derivatives]))


def read_rule(stored: Any, body: Graph, reader: GraphReader) -> CustomRule:
    name, linear, arguments, jvp, transpose = read_fields(stored, _FIELDS).values()
    count, results = len(body.inputs), len(body.outputs)
    expect(max(linear, arguments) <= count, f"a rule for at most {count} operands", max(linear, arguments))
    forward, backward = (part if type(part) is str else reader.rule_graph(part) for part in (jvp, transpose))
    if isinstance(forward, Graph):
        _require_types(forward, [*body.inputs, *body.inputs[count - arguments :]], body.outputs * 2)
    if isinstance(backward, Graph):
        _require_types(backward, [*body.inputs[: count - linear], *body.outputs], body.inputs[count - linear :])

    def kept(part: Graph | str) -> Graph:
        return part if isinstance(part, Graph) else _refuse(name, part)

    by_graph = from_jvp(name, body, lambda: kept(forward), arguments, results)

    def derive(active: Sequence[bool]) -> Graph:
        if linear and not any(active[: count - linear]):
            builder, operands, tangents = jvp_inputs(body, active)
            moved = [*operands[:-linear], *or_zeros(tangents[-linear:], operands[-linear:])]
            return builder.finish([*_applied(builder, operands), *_applied(builder, moved)])
        kept(forward)
        return by_graph.jvp(active)

    def _applied(builder: Builder, operands: Sequence[ops.Expr]) -> list[ops.Expr]:
        return builder.apply(ops.custom, operands, {"graphs": (body,), "rule": rule})

    rule = replace(by_graph, jvp=derive, linear=linear, transpose=lambda: kept(backward))
    return rule


def _require_types(graph: Graph, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
    expect(len(graph.inputs) == len(inputs), f"a rule with {len(inputs)} inputs", len(graph.inputs))
    found = outer_types(graph, [*graph.inputs, *graph.outputs], inputs)
    expect(found == [value.type for value in (*inputs, *outputs)], "a rule with the types of its function", found)


def _refuse(name: str, reason: str) -> NoReturn:
    raise UnsupportedError(f"this derivative of an exported function needs the custom rule of {name}, but {reason}")
