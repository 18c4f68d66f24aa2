"""Sorts a few vectors in registers, by a bitonic network."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tracegrad.codegen_cpu.sorting.vectors import greatest, lane_count
from tracegrad.loops.llvm import I64, PTR, VOID, Module, Reg, Ty


def define(module: Module, name: str, element: Ty, registers: int) -> None:
    """`name(source, target, count)` sorts as many elements as `registers` hold, or fewer."""
    lanes = lane_count(module, element)
    integer = element.of_kind("int")
    with module.function(name, VOID, (PTR, PTR, I64)) as fn:
        source, target, count = fn.args
        starts, limit = range(0, registers * lanes, lanes), count.to(integer).splat(lanes)
        masks = [fn.constants(integer, range(start, start + lanes)) < limit for start in starts]
        vectors = [
            fn.select(mask, fn.load(element.vector(lanes), source.offset(start, element), mask), greatest(element))
            for start, mask in zip(starts, masks, strict=True)
        ]
        for flip in _stages(registers * lanes):
            vectors = _exchanged(vectors, flip)
        for start, mask, vector in zip(starts, masks, _in_memory_order(vectors), strict=True):
            fn.store(vector, target.offset(start, element), mask)


def _stages(count: int) -> Iterator[int]:
    """At each stage, rank `i` meets rank `i ^ flip`, and the lower of them takes the lesser element."""
    for level in range(count.bit_length() - 1):
        yield (2 << level) - 1
        yield from (1 << lower for lower in reversed(range(level)))


def _exchanged(vectors: Sequence[Reg], flip: int) -> list[Reg]:
    """Ranks run across the registers first, so that most stages move nothing between lanes."""
    fn, lanes = vectors[0].fn, vectors[0].ty.lanes
    lane_flip, register_flip = divmod(flip, len(vectors))
    partner_lanes = [lane ^ lane_flip for lane in range(lanes)]
    lesser_if_lower = [lane if lane < partner else lane + lanes for lane, partner in enumerate(partner_lanes)]
    result = []
    for register, own in enumerate(vectors):
        other = vectors[register ^ register_flip]
        if lane_flip:
            other = other.shuffle(partner_lanes)
            result.append(fn.minimum(own, other).shuffle(lesser_if_lower, fn.maximum(own, other)))
        else:
            result.append((fn.minimum if register < register ^ register_flip else fn.maximum)(own, other))
    return result


def _in_memory_order(vectors: list[Reg]) -> list[Reg]:
    lanes = vectors[0].ty.lanes
    for _ in range(lanes.bit_length() - 1):
        pairs = list(zip(vectors[::2], vectors[1::2], strict=True))
        vectors = [first.shuffle(range(odd, 2 * lanes, 2), second) for odd in (0, 1) for first, second in pairs]
    return vectors
