"""Adds up a cotangent. The gradient of reading a few elements touches only those, so n reads cost n, and not n²."""

from __future__ import annotations

import numpy as np

from tracegrad import ops
from tracegrad.ir import Constant, Value
from tracegrad.ir.dtypes import accumulator, is_float
from tracegrad.ir.graph import estimated_count
from tracegrad.ops import Expr
from tracegrad.ops.loop import Layout

_FEW_TERMS = 4  # that one fused pass adds faster
_SMALL_SHARE = 8
_TINY = 16
_ANY_SIZE = 1 << 10


def is_zero(value: Value) -> bool:
    """Whether every element is known to be +0."""
    if value.node and value.node.op is ops.broadcast:
        value = value.node.inputs[0]
    return isinstance(value, Constant) and value.data.ndim == 0 and value.data == 0 and not np.signbit(value.data.real)


def _is_sparse(term: Expr) -> bool:
    part = term.made_by(ops.pad) or term.made_by(ops.scatter_add)
    if part is None or not is_float(term.dtype) or accumulator(term.dtype) != term.dtype:
        return False
    whole, share = (estimated_count(x.shape, _ANY_SIZE) for x in (term, part[0]))
    return whole > _TINY and share * _SMALL_SHARE <= whole


def _add_in_place(total: Expr, term: Expr) -> Expr:
    node = term.value.node
    assert node
    part, *indices = (Expr(term.builder, x) for x in node.inputs)
    if node.op is ops.scatter_add:
        return ops.scatter_onto(total, part, *indices)
    window = {"starts": term.params["starts"], "steps": term.params["steps"]}
    return ops.update(total, ops.slice(total, shape=part.shape, **window) + part, **window)


def _is_handed_on(total: Value) -> bool:
    """Whether it is in memory already, as one that a loop or a write passes along is; otherwise a sum fuses with it."""
    node = total.node
    if node is None:
        return not isinstance(total, Constant)
    if node.op is ops.cond:
        return any(_is_handed_on(graph.outputs[node.outputs.index(total)]) for graph in node.graphs)
    if node.op is ops.scan:
        finals = Layout(**node.params).results(node.outputs)[1]
        return any(final is total and not is_zero(start) for start, final in zip(node.inputs, finals, strict=False))
    return node.op in ops.UPDATES


class Total:
    """In a `nested` graph, sparse terms alone stay a plain sum, which a loop around it can add to its own total."""

    def __init__(self, nested: bool) -> None:
        self._nested = nested
        self._dense: Expr | None = None
        self._sparse: list[Expr] = []

    def add(self, term: Expr) -> None:
        if _is_sparse(term):
            self._sparse.append(term)
        else:
            self._dense = term if self._dense is None else self._dense + term

    def finish(self) -> Expr:
        is_many = len(self._sparse) > _FEW_TERMS
        if self._dense is None:
            total, *terms = self._sparse
            in_place = is_many and not self._nested
        else:
            total, terms = self._dense, self._sparse
            in_place = is_many or _is_handed_on(total.value)
        for term in terms:
            total = _add_in_place(total, term) if in_place else total + term
        return total
