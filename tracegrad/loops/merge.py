"""Inside one kernel, merges nests with the same loops, so that values pass between them in registers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from tracegrad.loops import index as ix
from tracegrad.loops.index import Integer
from tracegrad.loops.nest import Nest, collapse, finest_cut
from tracegrad.loops.scalars import Buffer
from tracegrad.loops.tiles import tiled_sum

_MOST_ACCUMULATORS = 8


class _Merged:
    def __init__(self, first: Nest) -> None:
        self.variables, self.parts = first.variables, [first]
        tile = tiled_sum(first)  # whose neighbouring totals need all the registers
        self.closed = bool(first.carried() or first.changed_in_place() or (tile and tile.neighbours))
        self.breaks = set(first.breaks)
        self.written = {store.buffer for store in first.stores}
        self.at_hand = {(store.buffer, store.offset) for store in first.stores if not store.combine}
        self.accumulators = sum(bool(store.combine) for store in first.stores)

    def absorb(self, other: _Merged, rows: Integer) -> bool:
        if self.closed or self.variables != other.variables:
            return False
        passed = [load for load in other.parts[0].loads if load.buffer in self.written]
        if not all(load.guard is None and (load.buffer, load.index) in self.at_hand for load in passed):
            return False
        breaks, accumulators = self.breaks | other.breaks, self.accumulators + other.accumulators
        if accumulators > _MOST_ACCUMULATORS or not ix.divides(rows, finest_cut(collapse(self.variables, breaks))):
            return False
        self.breaks, self.accumulators = breaks, accumulators
        self.parts += other.parts
        self.written |= other.written
        self.at_hand |= other.at_hand
        return True

    def nest(self) -> Nest:
        if len(self.parts) == 1:
            return self.parts[0]
        statements = [statement for part in self.parts for statement in part.statements]
        return Nest(self.variables, statements, nodes=dict.fromkeys(node for part in self.parts for node in part.nodes))


def merge_nests(nests: Sequence[Nest], rows: Integer, keep_order: bool = False) -> list[Nest]:
    """Each nest joins the first that it can, of those no earlier than what it reads."""
    merged: list[_Merged] = []
    written_by: dict[Buffer, int] = {}
    for nest in nests:
        single = _Merged(nest)
        earliest = max((written_by.get(buffer, 0) for buffer in nest.reads()), default=0)
        options = range(max(len(merged) - 1, 0) if keep_order else earliest, len(merged))
        position = next((i for i in options if not single.closed and merged[i].absorb(single, rows)), len(merged))
        if position == len(merged):
            merged.append(single)
        for buffer in single.written:
            written_by[buffer] = max(written_by.get(buffer, 0), position)
    return [item.nest() for item in merged]


def register_buffers(nests: Sequence[Nest], internal: set[Buffer]) -> set[Buffer]:
    """Those of `internal` whose elements are read only in the iteration that makes them."""
    users = Counter(buffer for nest in nests for buffer in {buffer for buffer, _ in nest.accesses()})
    in_memory = {load.buffer for nest in nests for load in nest.carried()}
    in_memory |= {store.buffer for nest in nests for store in nest.stores if store.combine or not store.fresh}
    return {buffer for buffer in internal if users[buffer] == 1} - in_memory
