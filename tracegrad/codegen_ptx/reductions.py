"""Sorts a nest's combining stores: which can be folded by threads that each own their results, and which collide."""

from __future__ import annotations

from typing import NamedTuple

from tracegrad.loops import index as ix
from tracegrad.loops.index import Integer, Var
from tracegrad.loops.nest import Loop, Nest, Store
from tracegrad.loops.scalars import Buffer, Load, Scalars, index_operands, walk
from tracegrad.ops.reduction import identity


class Fold(NamedTuple):
    """The combining stores into one buffer. There are several when a short axis was written out."""

    stores: list[Store]
    kept: tuple[Loop, ...]  # the loops that move them
    collides: bool  # whether two iterations of those may reach one element
    is_whole: bool  # whether they make every element from nothing

    @property
    def needs_filling(self) -> bool:
        return self.stores[0].fresh and not self.is_whole

    def filling(self) -> Nest:
        buffer, _, _, combine, _ = self.stores[0]
        assert combine
        variables = [] if buffer.size == 1 else [Var(0, buffer.size)]
        start = Scalars().literal(buffer.dtype, identity(combine, buffer.dtype))
        return Nest(variables, [Store(buffer, ix.of(variables[0]) if variables else 0, start)])

    def is_local(self, nest: Nest, rows: Integer) -> bool:
        return all(ix.divides(rows, nest.locality(store.buffer, store.offset)) for store in self.stores)


def folds(nest: Nest) -> list[Fold]:
    return [_fold(nest, stores) for stores in nest.combining_stores()]


def _fold(nest: Nest, stores: list[Store]) -> Fold:
    moving = frozenset().union(*(ix.variables(store.offset) for store in stores))
    kept = tuple(loop for loop in nest.loops() if not moving.isdisjoint(loop.variables))
    covers = len(stores) * ix.product(loop.extent for loop in kept) == stores[0].buffer.size
    is_plain = all(ix.is_affine(store.offset) for store in stores)
    is_apart = all(_is_injective(store.offset, kept) for store in stores) and (
        len(stores) == 1 or (covers and is_plain)
    )
    # A total is stored after the nest's body, so an address that the body computes is gone by then.
    addressing = walk([x for store in stores for x in index_operands(store.offset)])
    written = {store.buffer for store in nest.stores}
    is_apart = is_apart and not any(isinstance(x, Load) and x.buffer in written for x in addressing)
    return Fold(stores, kept, not is_apart, is_apart and covers and stores[0].fresh)


def _is_injective(index: Integer, loops: tuple[Loop, ...]) -> bool:
    steps = []
    for loop in loops:
        stride = loop.stride(index)
        if stride is None:
            return False
        steps.append((stride if ix.estimate(stride) > 0 else -stride, loop.extent))
    reach: Integer = 1
    for stride, extent in sorted(steps, key=lambda step: ix.estimate(step[0])):
        if not ix.never_negative(stride - reach):
            return False
        reach = reach + stride * (extent - 1)
    return True


def through_partials(fold: Fold, part: Var) -> tuple[dict[Store, Store], Nest]:
    """Stores into a result for each value of `part`, and the nest that folds those into the real one."""
    kept = [var for loop in fold.kept for var in loop.variables]
    own, size = ix.ravel([*map(ix.of, kept)], [var.extent for var in kept]), ix.product(var.extent for var in kept)
    # Many results are folded by a thread each, and few by a warp each; either way neighbours read neighbours.
    by_threads = ix.estimate(size) >= 2048
    offset = ix.of(part) * size + own if by_threads else own * part.extent + ix.of(part)
    redirected, statements, scalars = {}, [], Scalars()
    for store in fold.stores:
        partials = Buffer(store.buffer.dtype, (part.extent, size))
        redirected[store] = store._replace(buffer=partials, offset=offset, fresh=True)
        statements.append(store._replace(value=scalars.load(partials, offset), fresh=fold.is_whole))
    return redirected, Nest([part, *kept] if by_threads else [*kept, part], statements)
