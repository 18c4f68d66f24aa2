"""Reads a value as a sum of terms, and finds the carries that do nothing but add terms up."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tracegrad import ops
from tracegrad.ir import Graph, Value
from tracegrad.ir.dtypes import BOOL, accumulator
from tracegrad.ops import Copy, Expr
from tracegrad.passes.control.scopes import Loop, Scan, made_by
from tracegrad.passes.differentiate.totals import is_zero


class Term(NamedTuple):
    value: Value
    negated: bool = False

    def onto(self, total: Expr, copy: Copy) -> Expr:
        return total - copy.expr(self.value) if self.negated else total + copy.expr(self.value)


def add_up(total: Expr, terms: Iterable[Term], copy: Copy) -> Expr:
    for term in terms:
        if not is_zero(term.value):
            total = term.onto(total, copy)
    return total


class Sums:
    """The sums in one graph. Only a value with a single use can be taken apart, or computed in another way."""

    def __init__(self, graph: Graph) -> None:
        self._uses = Counter([*graph.outputs, *(value for node in graph.nodes for value in node.uses)])

    def is_private(self, value: Value) -> bool:
        """Half floats never are: their sums are rounded at every step, and products and scatters only at the end."""
        return self._uses[value] == 1 and value.dtype != BOOL and accumulator(value.dtype) == value.dtype

    def terms(self, total: Value) -> list[Term]:
        terms, waiting = [], [Term(total)]
        while waiting:
            value, negated = waiting.pop()
            node = made_by(value, ops.add, ops.subtract, ops.negative) if self.is_private(value) else None
            if node is None:
                terms.append(Term(value, negated))
            else:
                *first, last = node.inputs
                waiting += [Term(last, negated != (node.op is not ops.add)), *(Term(x, negated) for x in first)]
        return terms

    def accumulators(self, scan: Scan) -> dict[Value, list[Term]]:
        """The terms that a step adds to each carry which the loop reads for nothing else."""
        sums = {carry: self.terms(scan.next[carry]) for carry in scan.carries if self.is_private(carry)}
        return {
            carry: [term for term in terms if term.value is not carry]
            for carry, terms in sums.items()
            if Term(carry) in terms
        }


def keep_only(loop: Loop, carry: Value, terms: Sequence[Term]) -> None:
    """Makes an accumulator add just these terms."""
    loop.next[loop.inside[carry]] = add_up(loop.inside.expr(carry), terms, loop.inside).value


def add_afterwards(loop: Loop, carry: Value, parts: Sequence[Expr]) -> None:
    """Adds to an accumulator's result what its steps have left out."""
    current, final = loop.inside[carry], loop.old.final[carry]
    stays_zero = loop.next[current] is current and is_zero(loop.starts[current])
    total, *rest = parts if stays_zero else [loop.patch.expr(final), *parts]
    loop.patch[final] = sum(rest, total).value
