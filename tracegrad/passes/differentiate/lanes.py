"""Sets of an array's elements, as formulas in the conditions of `select` nodes. Only those that are used get built."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from tracegrad import ops
from tracegrad.ir import Node, Value
from tracegrad.ir.dtypes import BOOL, is_differentiable
from tracegrad.ops import Copy, Expr, Linear

# How far simplification looks along a chain of conditions. Beyond it, formulas are just as right, and longer.
_LOOKBACK = 32

_REARRANGING = (ops.reshape, ops.transpose, ops.slice, ops.pad, ops.concatenate)
_NORMALISING = (ops.softmax, ops.log_softmax)


def _is_elementwise(node: Node) -> bool:
    if node.op is ops.custom and (count := node.params["rule"].elementwise):
        return not any(is_differentiable(value.dtype) for value in node.inputs[:-count])
    return isinstance(node.op, ops.Elementwise)


def can_trace_back(node: Node) -> bool:
    """Whether the lanes of a node's result tell which lanes of its operands matter."""
    known = node.op in (*_REARRANGING, *_NORMALISING, ops.broadcast, ops.logsumexp)
    return known or _is_elementwise(node) or isinstance(node.op, ops.Reduction)


class Branch(NamedTuple):
    """Where `condition` is `taken`."""

    condition: Value
    taken: bool

    @property
    def opposite(self) -> Branch:
        return Branch(self.condition, not self.taken)


class Either(NamedTuple):
    first: Lanes
    second: Lanes


class Feeding(NamedTuple):
    """The lanes of an operand of `node` that the `result` lanes are computed from."""

    result: Lanes
    node: Node
    position: int


@dataclass(eq=False)
class Lanes:
    """Those of the `outer` lanes that pass `test`. They can be computed once the node at position `ready` has run."""

    outer: Lanes | None
    test: Branch | Either | Feeding | None
    ready: int

    def chain(self) -> list[Lanes]:
        """These lanes, and the ever wider ones that they were cut from."""
        chain = [self]
        while chain[-1].outer and len(chain) < _LOOKBACK:
            chain.append(chain[-1].outer)
        return chain

    @property
    def branch(self) -> Branch | None:
        """The one condition that defines these lanes, if it is just one."""
        return self.test if self.outer is ALL and isinstance(self.test, Branch) else None


ALL = Lanes(None, None, -1)


class LaneAlgebra:
    """Makes `Lanes`. Equal formulas give the same object."""

    def __init__(self, positions: Mapping[Node | None, int]) -> None:
        self._positions = positions
        self._made: dict[Any, Lanes] = {}

    def _cut(self, outer: Lanes, test: Branch | Either | Feeding, ready: int) -> Lanes:
        return self._made.setdefault((outer, test), Lanes(outer, test, max(ready, outer.ready)))

    def within(self, lanes: Lanes, branch: Branch) -> Lanes:
        if any(wider.test == branch for wider in lanes.chain()):
            return lanes
        return self._cut(lanes, branch, self._positions.get(branch.condition.node, -1))

    def either(self, first: Lanes, second: Lanes) -> Lanes:
        if first is second or first is ALL:
            return first
        wider = set(first.chain())
        common = next((lanes for lanes in second.chain() if lanes in wider), ALL)
        if common in (first, second):
            return common
        if first.outer is second.outer and isinstance(first.test, Branch) and second.test == first.test.opposite:
            return common
        if isinstance(first.test, Either) and second in first.test:
            return first
        return self._cut(common, Either(first, second), max(first.ready, second.ready))

    def feeding(self, lanes: Lanes, node: Node, position: int) -> Lanes:
        """The lanes of an operand that `lanes` of the node's result depend on."""
        if node.op is ops.select:
            return self.within(lanes, Branch(node.inputs[0], position == 1))
        if lanes is ALL or _is_elementwise(node):
            return lanes
        return self._cut(ALL, Feeding(lanes, node, position), max(lanes.ready, self._positions[node]))


class Masks:
    """Builds `Lanes` as boolean arrays, from the conditions in a copy of their graph."""

    def __init__(self, copy: Copy) -> None:
        self._copy = copy
        self._built: dict[Lanes, Expr] = {}

    def __getitem__(self, wanted: Lanes) -> Expr:
        pending = [wanted]
        while pending:
            lanes = pending[-1]
            parts = [lanes.outer] if isinstance(lanes.test, Branch) else lanes.test or ()
            missing = [
                part for part in parts if isinstance(part, Lanes) and part is not ALL and part not in self._built
            ]
            if missing:
                pending += missing
            elif pending.pop() not in self._built:
                self._built[lanes] = self._build(lanes)
        return self._built[wanted]

    def _build(self, lanes: Lanes) -> Expr:
        match lanes.test:
            case Branch(condition, taken):
                mask = self._copy.expr(condition) if taken else ~self._copy.expr(condition)
                return self._built[lanes.outer] & mask if lanes.outer in self._built else mask
            case Either(first, second):
                return self._built[first] | self._built[second]
            case Feeding(result, node, position):
                return self._trace_back(self._built[result], node, position)
        raise AssertionError("all lanes need no mask")

    def _trace_back(self, mask: Expr, node: Node, position: int) -> Expr:
        operands, params = [Linear(BOOL, self._copy.type(x).shape) for x in node.inputs], node.params_with(self._copy)
        if node.op in _REARRANGING:
            assert isinstance(node.op, ops.Primitive) and node.op.transpose
            return node.op.transpose(mask, *operands, **params)[position]
        if node.op is ops.broadcast:
            return _any(mask, params["axes"])
        rows = _any(mask, params["axes"]) if node.op in _NORMALISING else mask
        return rows.expand(operands[0].shape, params["axes"])


def _any(mask: Expr, axes: tuple[int, ...]) -> Expr:
    repeated = mask.made_by(ops.broadcast)
    return repeated[0] if repeated and mask.params["axes"] == axes else ops.reduce_max(mask, axes=axes)
