"""The loop IR's top level: a program is a sequence of steps over buffers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from tracegrad.ir import Node
from tracegrad.loops.index import Integer
from tracegrad.loops.nest import Nest, size_buffers
from tracegrad.loops.scalars import Buffer, Load, Scalar, walk


@dataclass(eq=False)
class Kernel:
    """Nests that can all be cut into `rows` parts, where no part reads what another part writes.

    So any range of rows may run through every nest before the next range starts, on any thread. The exception is a
    combining store that all parts add to; nothing in the kernel reads its buffer.
    """

    nests: list[Nest]
    rows: Integer = 1
    # Buffers that exist only inside the kernel, and those of them that never leave one iteration of one nest.
    private: set[Buffer] = field(default_factory=set)
    registers: set[Buffer] = field(default_factory=set)


class View(NamedTuple):
    buffer: Buffer
    offset: Integer
    strides: tuple[Integer, ...]
    scale: Scalar | None = None  # multiplies each element, which is rounded; not for a `Contraction`

    def reads(self) -> list[Buffer]:
        loads = (scalar for scalar in walk([self.scale] if self.scale else []) if isinstance(scalar, Load))
        return [self.buffer, *(load.buffer for load in loads)]


class Follower(NamedTuple):
    """A kernel that reduces what a product and its epilogue make. It may run after them, or part by part among them.

    When the rows of both are cut into `parts`, each part of the kernel reads only that part of the product.
    """

    kernel: Kernel
    parts: Integer


@dataclass(eq=False)
class Product:
    """`result = a @ b`, over leading batch axes. The nests of `epilogue` run on each block of it as that is finished.

    They cover the result element for element, with their innermost loop along its last axis, and may overwrite it.
    """

    a: View
    b: View
    depth: Integer
    shape: tuple[Integer, ...]
    result: Buffer
    epilogue: Kernel = field(default_factory=lambda: Kernel([]))
    # The buffer whose memory holds the result, when the epilogue replaces it in place.
    lodged_in: Buffer | None = None
    is_consumed: bool = False  # whether only the epilogue reads the result
    followers: list[Follower] = field(default_factory=list)
    node: Node | None = None


@dataclass(eq=False)
class Contraction(Product):
    """A product whose rows and depth each run over several axes, with any strides: see `ops.contract`.

    The strides of `a` are for the groups, the rows and `depths`; those of `b` for the groups, `depths` and the columns.
    """

    groups: int = 1
    depths: tuple[Integer, ...] = ()
    winograd: str | None = None


@dataclass(eq=False)
class Branch:
    """Runs the block that `index` selects, clamped. Every block writes all of `results`."""

    index: Buffer
    operands: list[Buffer]
    results: list[Buffer]
    blocks: list[list[Step]]
    node: Node | None = None


@dataclass(eq=False)
class HostCall:
    node: Node
    operands: list[Buffer]
    shapes: list[tuple[Integer, ...]]
    results: list[Buffer]
    result_shapes: list[tuple[Integer, ...]]


@dataclass(eq=False)
class LibraryCall(HostCall):
    """Of an `ops.Delegated`. It stays on the device, and the host waits only if it `reads` the first operand."""

    @property
    def reads(self) -> bool:
        return self.node.params["routine"].reads_lengths


class Carry(NamedTuple):
    """`result` holds the value before the loop and after it. A step reads `current` and writes `next`."""

    result: Buffer
    current: Buffer
    next: Buffer
    in_place: bool = False  # whether all three are the same memory


class Rows(NamedTuple):
    """In step `i`, `row` is the `i`-th part of `whole`."""

    whole: Buffer
    row: Buffer


@dataclass(eq=False)
class Repeat:
    """Runs `body` up to `length` times. With `stop`, a step that sets it is the last, and `count` gets their number."""

    length: Integer
    reverse: bool
    carries: list[Carry]
    reads: list[Rows]
    writes: list[Rows]
    consts: list[Buffer]
    body: list[Step]
    stop: Buffer | None
    count: Buffer | None
    node: Node | None = None


Step: TypeAlias = Kernel | Product | Branch | Repeat | HostCall


@dataclass
class LoopProgram:
    inputs: list[Buffer]
    constants: list[Buffer]
    outputs: list[Buffer]
    output_shapes: list[tuple[Integer, ...]]  # a reshaped output has its operand's buffer
    steps: list[Step]
    foreseen: dict[Buffer, Scalar] = field(default_factory=dict)  # the sizes that are formulas of the inputs


def blocks_of(step: Any) -> list[list[Any]]:
    """The steps inside a branch or a loop. A target's plan may have steps of its own among them."""
    return step.blocks if isinstance(step, Branch) else [step.body] if isinstance(step, Repeat) else []


def all_steps(block: Sequence[Any]) -> Iterator[Any]:
    for step in block:
        yield step
        for inner in blocks_of(step):
            yield from all_steps(inner)


def nests_of(step: Step) -> list[Nest]:
    """Its own, which leaves out those inside a branch or a loop."""
    if isinstance(step, Product):
        return [*step.epilogue.nests, *(nest for kernel, _ in step.followers for nest in kernel.nests)]
    return step.nests if isinstance(step, Kernel) else []


def nodes_of(step: Step) -> list[Node]:
    """The nodes that a step computes. Their origins are the user's lines."""
    own = [] if isinstance(step, Kernel) or step.node is None else [step.node]
    return list(dict.fromkeys([*own, *(node for nest in nests_of(step) for node in nest.nodes)]))


def sizes_of(step: Step) -> list[Buffer]:
    """The run-time sizes that say how much a step does. A branch and a loop leave that to the steps inside."""
    if isinstance(step, Branch | Repeat):
        return []
    dims = [dim for nest in nests_of(step) for buffer, _ in nest.accesses() for dim in buffer.shape]
    dims += [nest.elements for nest in nests_of(step)]
    if isinstance(step, Product):
        dims += [step.depth, *step.shape, step.a.buffer.size, step.b.buffer.size]
    elif isinstance(step, HostCall):
        dims += [dim for shape in (*step.shapes, *step.result_shapes) for dim in shape]
    return size_buffers(dims)


def _all_buffers(step: Step) -> Iterator[Buffer]:
    if isinstance(step, Kernel):
        for nest in step.nests:
            yield from (buffer for buffer, _ in nest.accesses() if buffer not in step.private)
            yield from nest.sizes()
    elif isinstance(step, Product):
        yield from (*step.a.reads(), *step.b.reads(), step.lodged_in or step.result)
        yield from size_buffers(
            [step.depth, *step.shape, step.a.offset, step.b.offset, *step.a.strides, *step.b.strides]
        )
        yield from size_buffers(step.depths if isinstance(step, Contraction) else ())
        yield from (buffer for buffer in _all_buffers(step.epilogue) if buffer is not step.result)
        yield from (buffer for kernel, _ in step.followers for buffer in _all_buffers(kernel))
    elif isinstance(step, Branch):
        yield from (step.index, *step.operands, *step.results)
    elif isinstance(step, Repeat):
        yield from (*step.consts, *(carry.result for carry in step.carries), *size_buffers([step.length]))
        yield from (rows.whole for rows in (*step.reads, *step.writes))
        yield from [step.count] if step.count else []
    else:
        yield from (*step.operands, *step.results)
        yield from size_buffers(dim for shape in (*step.shapes, *step.result_shapes) for dim in shape)


def buffers(step: Step) -> list[Buffer]:
    """The buffers that must be in memory while a step runs, each after the sizes that measure it."""
    used = list(dict.fromkeys(_all_buffers(step)))
    return list(dict.fromkeys([*size_buffers(dim for buffer in used for dim in buffer.shape), *used]))
