"""Passes that change what a function computes, and so run only on request."""

from __future__ import annotations

from tracegrad import ops
from tracegrad.ir import Graph
from tracegrad.ir.dtypes import accumulator, is_float
from tracegrad.ops import Expr
from tracegrad.passes.rewrite import Rewriter, Rules

_SATURATED = 3.65  # just past where the fraction below reaches 1


def _rational_sigmoid(x: Expr) -> Expr | None:
    """From Lambert's continued fraction for tanh, cut off after five terms."""
    if not is_float(x.dtype):
        return None
    y = ops.minimum(ops.maximum(x.astype(accumulator(x.dtype)) * 0.5, -_SATURATED), _SATURATED)
    square = y * y
    tanh = y * ((square + 105) * square + 945) / ((square * 15 + 420) * square + 945)
    return ops.minimum(ops.maximum(tanh * 0.5 + 0.5, 0), 1).astype(x.dtype)


def remove_checks(graph: Graph) -> Graph:
    """Those of `tg.debug.check`. Bounds checks and guards are another operation, and stay."""
    return Rewriter(Rules({ops.assertion: [lambda *_, **__: []]})).rebuild(graph)


def fast_sigmoid(graph: Graph) -> Graph:
    return Rewriter(Rules({ops.sigmoid: [_rational_sigmoid]})).rebuild(graph)
