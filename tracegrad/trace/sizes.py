"""Arithmetic on run-time sizes. Each formula has one value, in the outermost trace that has its operands.

So `x[1:]` and `x[:-1]` are plainly as long as each other, and either can leave the loop or the branch that made it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from tracegrad.ir import Dim, Op, Type, Value
from tracegrad.ir.dtypes import INT64
from tracegrad.ir.graph import Params, as_dim
from tracegrad.ops import Builder, Elementwise, check
from tracegrad.trace.tracer import Tracer

if TYPE_CHECKING:
    from tracegrad.trace.trace import Trace

_DEEPEST = 8


class _Arithmetic(Builder):
    """Writes to a trace what is not there yet."""

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self._trace = trace

    def emit(self, op: Op, inputs: Sequence[Value], params: Params) -> Sequence[Value]:
        known, key = self._trace.knowledge.formulas, (op, *inputs, *params.items())
        if key not in known:
            known[key] = self._trace.emit(op, inputs, params)
        return known[key]


def derived_size(trace: Trace, formula: Callable[..., Any], dims: Sequence[Dim]) -> Dim:
    owner = trace
    while (parent := owner.parent) and not owner.knowledge.keeps_formulas and all(_is_outer(owner, x) for x in dims):
        sources = [owner.sources[dim] if isinstance(dim, Value) else dim for dim in dims]
        owner, dims = parent, [parent.capture(x.owner, x.value) if isinstance(x, Tracer) else x for x in sources]
    return as_dim(trace.capture(owner, formula(*map(_Arithmetic(owner).size, dims)).value))


def _is_outer(trace: Trace, dim: Dim) -> bool:
    source = trace.sources.get(dim) if isinstance(dim, Value) else None
    return isinstance(dim, int) or (isinstance(source, Tracer) and trace.captured_values.get(source.value) is dim)


def rederived(trace: Trace, value: Value, depth: int = _DEEPEST) -> Dim:
    """The same integer, with the arithmetic that the user did on sizes done as `derived_size` does it."""
    node = value.node
    if not (node and depth and isinstance(node.op, Elementwise)):
        return as_dim(value)
    if node.op is check:  # it stays where it is
        return rederived(trace, node.inputs[0], depth)
    if any(x.type != Type(INT64) for x in node.inputs):
        return value
    return derived_size(trace, partial(node.op, **node.params), [rederived(trace, x, depth - 1) for x in node.inputs])
