"""Finds the rows of a pad that are all filling, so that the others need not ask at each step."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tracegrad.loops.index import Var
from tracegrad.loops.nest import Nest
from tracegrad.loops.scalars import Apply, Literal, Scalar
from tracegrad.loops.turning import is_plain


class Margin(NamedTuple):
    guard: Scalar  # where it is false, the nest stores constants
    conditions: list[Scalar]  # the parts of it that are the same along a row

    def implied(self, nest: Nest) -> list[Scalar]:
        """What is true where all the conditions are."""
        return [scalar for scalar in nest.scalars if {*_conjuncts(scalar)} <= {*self.conditions}]


def margin(nest: Nest, inner: Sequence[Var]) -> Margin | None:
    """For a nest that does nothing but pad. Its rows run along the `inner` variables."""
    guard, *others = {_guard(store.value) for store in nest.stores} or {None}
    if guard is None or others or not is_plain(nest):
        return None
    conditions = [part for part in _conjuncts(guard) if part.variables and part.variables.isdisjoint(inner)]
    return Margin(guard, conditions) if conditions else None


def _guard(value: Scalar) -> Scalar | None:
    match value:
        case Apply(name="select", operands=(guard, _, Literal())):
            return guard
    return None


def _conjuncts(condition: Scalar) -> Iterator[Scalar]:
    if isinstance(condition, Apply) and condition.name == "bitwise_and":
        for operand in condition.operands:
            yield from _conjuncts(operand)
    else:
        yield condition
