"""What is known of a plan before it runs: when each temporary lives, where it lies, and whether the host must look."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from tracegrad.codegen_ptx.plan import Launch, Plan, Routine
from tracegrad.loops import index as ix
from tracegrad.loops import memory, steps
from tracegrad.loops.index import Integer
from tracegrad.loops.nest import size_buffers
from tracegrad.loops.scalars import Buffer
from tracegrad.loops.steps import Branch, LibraryCall, Product, Repeat, blocks_of

ALIGNMENT = 256  # what cuBLAS is quickest with
_SCALE = ALIGNMENT // memory.ALIGNMENT


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


class Stage(NamedTuple):
    """A step, the temporaries that are `born` just before it and `dead` just after it, and the stages of its blocks."""

    step: Any
    born: list[Buffer]
    dead: list[Buffer]
    blocks: list[list[Stage]]
    is_fixed: bool


class Layout:
    """Temporaries of a fixed size have `offsets` in an arena. The caller provides the outputs of a fixed size."""

    def __init__(self, plan: Plan) -> None:
        self.offsets: dict[Buffer, int] = {}
        self.checks, self.foreseen = plan.checks, plan.foreseen
        self._arena = memory.Arena()
        self._living = {*plan.inputs, *plan.constants, *(x for x in plan.outputs if isinstance(x.bytes, int))}
        measures = size_buffers(dim for shape in plan.output_shapes for dim in shape)
        self.stages = self._block(plan.steps, kept=[*measures, *plan.outputs])
        self.arena_bytes = self._arena.size * _SCALE

    def _block(self, block: Sequence[Any], kept: Iterable[Buffer] = ()) -> list[Stage]:
        last_use = {x: i for i, step in enumerate(block) for x in _uses(step) if x not in self._living}
        for buffer in kept:
            last_use.pop(buffer, None)
        dying: list[list[Buffer]] = [[] for _ in block]
        for buffer, i in last_use.items():
            dying[i].append(buffer)
        return list(map(self._stage, block, dying))

    def _stage(self, step: Any, dying: list[Buffer]) -> Stage:
        bound: list[Buffer] = []  # the loop gives these their addresses
        needed = needs(step)
        if isinstance(step, Repeat):
            bound += [x.row for x in (*step.reads, *step.writes)] + [carry.current for carry in step.carries]
            bound += [carry.next for carry in step.carries if carry.in_place]
            bound += [x.whole for x in step.writes if step.stop]
            needed += [carry.next for carry in step.carries] + ([step.stop] if step.stop else [])
        self._living.update(bound)
        born = [buffer for buffer in dict.fromkeys(needed) if buffer not in self._living]
        self._living.update(born)
        for buffer in born:
            if isinstance(buffer.bytes, int):
                self.offsets[buffer] = self._arena.allocate(-(-buffer.bytes // _SCALE)) * _SCALE
        blocks = [self._block(block) for block in blocks_of(step)]
        dead = [buffer for buffer in dying if buffer in self._living]
        self._living.difference_update(dead)
        for buffer in dead:
            if buffer in self.offsets:
                self._arena.release(self.offsets[buffer] // _SCALE)
        return Stage(step, born, dead, blocks, is_fixed(step))


def needs(step: Any) -> list[Buffer]:
    """The buffers that must be in memory when a step starts, each after the sizes that measure it."""
    if not isinstance(step, Launch | Routine):
        return steps.buffers(step)
    numbers = [step.items, *step.integers] if isinstance(step, Launch) else []
    return [*size_buffers([*numbers, *(dim for buffer in step.buffers for dim in buffer.shape)]), *step.buffers]


def _uses(step: Any) -> Iterator[Buffer]:
    yield from needs(step)
    if isinstance(step, Repeat):
        yield from (carry.next for carry in step.carries)
        yield from [step.stop] if step.stop else []
    yield from (buffer for block in blocks_of(step) for inner in block for buffer in _uses(inner))


def fixed_launches(block: Sequence[Any]) -> int | None:
    """About how many launches the steps make, if the host can issue them all with no look at the device."""
    total = 0
    for step in block:
        if not is_fixed(step):
            return None
        if isinstance(step, Launch | Product) or (isinstance(step, LibraryCall) and not step.reads):
            total += 1
        elif isinstance(step, Routine):
            total += len([*step.launches(ix.estimate)])
        elif isinstance(step, Branch) and len(step.blocks) == 1 and (each := fixed_launches(*step.blocks)) is not None:
            total += each
        elif isinstance(step, Repeat) and not step.stop and (each := fixed_launches(step.body)) is not None:
            total += ix.estimate(step.length) * each
        else:
            return None
    return total


def is_fixed(step: Any) -> bool:
    """Whether it has no run-time size of its own."""
    return all(isinstance(number, int) for number in numbers(step))


def numbers(step: Any) -> Iterator[Integer]:
    growing = [x.whole for x in step.writes] if isinstance(step, Repeat) and step.stop else []
    yield from (buffer.size for buffer in needs(step) if buffer not in growing)
    if isinstance(step, Launch):
        yield from (step.items, *step.integers)
    elif isinstance(step, Product):
        yield from (step.depth, *step.shape, step.a.offset, step.b.offset, *step.a.strides, *step.b.strides)
    elif isinstance(step, Repeat):
        yield step.length
    elif isinstance(step, LibraryCall):
        yield from (dim for shape in (*step.shapes, *step.result_shapes) for dim in shape)
