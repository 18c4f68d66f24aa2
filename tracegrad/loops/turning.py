"""Finds the nests that turn an array round: they read it along one loop, and write along another."""

from __future__ import annotations

from tracegrad.loops import index as ix
from tracegrad.loops.index import Integer
from tracegrad.loops.nest import Loop, Nest, finest_cut
from tracegrad.loops.scalars import Buffer

STRIP = 8  # streams that a cache can follow at once, even if they lie a power of two apart
_FEWEST_ELEMENTS = 4096
_MOST_ACROSS = 4
_WIDEST_STEP = 4  # that still counts as reading along memory


def is_plain(nest: Nest) -> bool:
    """Whether each iteration only fills places of its own, so that they may run in any order."""
    own_places = all(store.fresh and not store.combine and ix.is_affine(store.offset) for store in nest.stores)
    return own_places and len(nest.stores) == len(nest.statements) and not nest.carried()


def turned_loop(nest: Nest) -> Loop | None:
    """An outer loop that suits vectors better than the innermost, since it walks most of what the nest reads."""
    *outer, inner = nest.loops() or [Loop((), 1)]
    if not outer or ix.estimate(nest.elements) < _FEWEST_ELEMENTS:
        return None
    whole = [load for load in nest.loads if len(load.variables) == len(nest.variables) and ix.is_affine(load.index)]
    turned = [load for load in whole if abs(ix.estimate(inner.stride(load.index) or 0)) > _WIDEST_STEP]
    if not turned or not is_plain(nest) or len(whole) - len(turned) + len(nest.stores) > 2 * len(turned):
        return None
    walks = (loop for loop in outer if all(loop.stride(load.index) == 1 for load in turned))
    return next((loop for loop in walks if ix.estimate(loop.extent) >= STRIP // 2), None)


def finest_cut_in_strips(nest: Nest) -> Integer:
    """`finest_cut`, but not through the strips of a turned loop."""
    loops, down = nest.loops(), turned_loop(nest)
    if down is None:
        return finest_cut(loops)
    strip = next((n for n in (2 * STRIP, STRIP, *range(2 * STRIP - 1, 3, -1)) if ix.divides(n, down.extent)), 1)
    return ix.product(loop.extent for loop in loops[: loops.index(down) + 1]) // strip


def in_order_of(nest: Nest, buffers: set[Buffer]) -> Nest | None:
    """The same statements, with loops in the order in which they read one of these buffers.

    None unless the two innermost then walk the buffer and the stores, and little else is read across its grain.
    """
    load = next((load for load in nest.loads if load.buffer in buffers), None)
    if load is None or len(nest.variables) < 2 or not ix.is_affine(load.index) or not is_plain(nest):
        return None
    *outer, inner = sorted(nest.variables, key=lambda var: -ix.estimate(ix.coefficient(load.index, var)))
    across = sum(ix.stride(index, inner) not in (0, 1) for index in nest.indices())
    if across > _MOST_ACROSS or any(ix.stride(store.offset, outer[-1]) != 1 for store in nest.stores):
        return None
    return Nest([*outer, inner], nest.statements, nodes=nest.nodes)
