"""Arithmetic on run-time sizes. Each formula has one value, in the outermost trace that has its operands.

So `x[1:]` and `x[:-1]` are plainly as long as each other, and either can leave the loop or the branch that made it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from tracegrad.ir import Dim, Op, Value
from tracegrad.ir.graph import Params, as_dim
from tracegrad.ops import Builder
from tracegrad.trace.tracer import Tracer

if TYPE_CHECKING:
    from tracegrad.trace.stack import Trace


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
    while owner.parent and (outer := _captured_from(owner, owner.parent, dims)):
        owner, dims = owner.parent, outer
    return as_dim(trace.capture(owner, formula(*map(_Arithmetic(owner).size, dims)).value))


def _captured_from(trace: Trace, parent: Trace, dims: Sequence[Dim]) -> list[Dim] | None:
    sources = [trace.sources.get(dim) if isinstance(dim, Value) else dim for dim in dims]
    for dim, source in zip(dims, sources, strict=True):
        if isinstance(dim, Value) and not (
            isinstance(source, Tracer) and trace.captured_values.get(source.value) is dim
        ):
            return None
    return [
        parent.capture(x.owner, x.value) if isinstance(x, Tracer) else dim for x, dim in zip(sources, dims, strict=True)
    ]
