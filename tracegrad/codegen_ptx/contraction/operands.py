"""Brings an operand into shared memory step by step, with neighbouring threads at neighbouring addresses.

An operand's lines are the rows of `a`, or the columns of `b`. A thread keeps to the same few lines through a whole
tile, and to one place in each step. So it finds its lines once, and one offset along the depth for each step.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from typing import NamedTuple, TypeVar

from tracegrad.codegen_ptx.contraction.tiling import VECTOR_BYTES, Tile
from tracegrad.codegen_ptx.frame import Context, Frame
from tracegrad.codegen_ptx.threads import WARP
from tracegrad.loops import index as ix
from tracegrad.loops.addressing import divmod_unsigned, memory_type, plus, times
from tracegrad.loops.index import Integer
from tracegrad.loops.llvm import I32, Reg
from tracegrad.loops.steps import Contraction, View

_SECTOR_BYTES, _CACHE_LINE_BYTES = 32, 128
_Number = TypeVar("_Number", int, Reg)


class Run(NamedTuple):
    extent: Integer
    stride: Integer


class Operand(NamedTuple):
    """A thread loads `width` adjacent elements at once. They, and its neighbours, lie `along_depth` or across it."""

    view: View
    lines: list[Run]
    depths: list[Run]
    side: int  # lines in a tile
    tile: Tile
    along_depth: bool = False
    width: int = 1

    @property
    def pitch(self) -> int:
        """In shared memory, where a term's lines are adjacent. The extra spreads a line's terms over the banks."""
        return self.side + VECTOR_BYTES // self.view.buffer.dtype.itemsize

    @property
    def lines_at_once(self) -> int:
        return self.tile.threads * self.width // self.tile.depth

    def place(self, thread: _Number) -> tuple[_Number, _Number]:
        """A thread's first line in the tile, and its first term in the step."""
        neighbours = (self.tile.depth if self.along_depth else self.lines_at_once) // self.width
        near, far = (thread & (neighbours - 1)) * self.width, thread >> (neighbours.bit_length() - 1)
        return (far, near) if self.along_depth else (near, far)

    def traffic(self, grain: int) -> float:
        """How many times what it needs a warp's load fetches, if memory comes `grain` bytes at a time."""
        places = [(line, term) for line, term in map(self.place, range(WARP)) if line < self.side]
        starts = [_estimate(self.lines, line) + _estimate(self.depths, term) for line, term in places]
        itemsize = self.view.buffer.dtype.itemsize
        return len({start * itemsize // grain for start in starts}) * grain / (len(starts) * self.width * itemsize)

    @property
    def is_scattered(self) -> bool:
        return self.traffic(_SECTOR_BYTES) > 2


def operands(context: Context, step: Contraction, tile: Tile) -> tuple[Operand, Operand]:
    (*rows, columns), a, b = step.shape, step.a, step.b
    rank = len(step.shape)
    left = Operand(a, _runs(rows, a.strides[1:rank]), _runs(step.depths, a.strides[rank:]), tile.rows, tile)
    across = _runs([columns // step.groups], b.strides[-1:])
    right = Operand(b, across, _runs(step.depths, b.strides[1:-1]), tile.columns, tile)
    return _coalesced(context, left), _coalesced(context, right)


def _runs(extents: Iterable[Integer], strides: Iterable[Integer]) -> list[Run]:
    """Axes that walk memory as one are joined, which saves a division."""
    runs: list[Run] = []
    for extent, stride in zip(extents, strides, strict=True):
        if extent != 1:
            outer = runs.pop().extent if runs and runs[-1].stride == extent * stride else 1
            runs.append(Run(outer * extent, stride))
    return runs or [Run(1, 0)]


def _estimate(runs: Sequence[Run], position: int) -> int:
    offset = 0
    for extent, stride in reversed(runs):
        position, own = divmod(position, max(ix.estimate(extent), 1))
        offset += own * ix.estimate(stride)
    return offset


def _coalesced(context: Context, operand: Operand) -> Operand:
    options = (operand._replace(along_depth=along, width=_width(context, operand, along)) for along in (False, True))
    return min(options, key=lambda x: (x.traffic(_SECTOR_BYTES) + x.traffic(_CACHE_LINE_BYTES), -x.width))


def _width(context: Context, operand: Operand, along_depth: bool) -> int:
    view, tile = operand.view, operand.tile
    *others, inner = (*operand.lines, *operand.depths) if along_depth else (*operand.depths, *operand.lines)
    width = min(context.alignment(view.buffer), VECTOR_BYTES) // view.buffer.dtype.itemsize
    width = min(width, operand.side * tile.depth // tile.threads) if inner.stride == 1 else 1
    steps = [inner.extent, view.offset, view.strides[0], *(run.stride for run in others)]
    while width > 1 and not all(ix.divides(width, step) for step in steps):
        width //= 2
    return max(width, 1)


class Loader:
    """One thread's share of an operand, for the tile that starts at line `first` of a `group`.

    A load that would fall outside the operand moves to its edge. The extra lines give sums that are never stored, and
    the extra terms are made zero.
    """

    def __init__(self, frame: Frame, operand: Operand, group: Reg | int, first: Reg | int) -> None:
        self.frame, self.fn, self.operand = frame, frame.fn, operand
        view, self.element = operand.view, memory_type(operand.view.buffer.dtype)
        self.line, self.term = operand.place(self.fn.thread)
        self.depth = ix.product(run.extent for run in operand.depths)
        start = plus(frame.integer(view.offset), times(group, frame.integer(view.strides[0])))
        count, self.starts = ix.product(run.extent for run in operand.lines), {}
        for skipped in range(0, operand.side, operand.lines_at_once):
            line = frame.as_word(plus(first, frame.as_word(self.line + skipped)))
            if operand.lines_at_once > operand.side or not ix.divides(operand.side, count):
                line = self.fn.minimum(line, frame.integer(count - (1 if operand.along_depth else operand.width)))
            self.starts[skipped] = plus(start, self._offset(operand.lines, line))
        self.waiting = {skipped: self.fn.variable(self.element.vector(operand.width)) for skipped in self.starts}

    def _offset(self, runs: Sequence[Run], position: Reg | int) -> Reg | int:
        frame = self.frame
        offset: Reg | int = 0
        for index, (extent, stride) in reversed(list(enumerate(runs))):
            if isinstance(position, Reg):  # division is far slower in 64 bits
                is_short = _is_short(ix.product(run.extent for run in runs[: index + 1]))
                position = position.to(I32 if is_short else frame.word)
            position, own = divmod_unsigned(position, frame.integer(extent)) if index else (0, position)
            offset = plus(offset, times(frame.as_word(own), frame.integer(stride)))
        return offset

    def fetch(self, step: Reg) -> None:
        """Starts the loads for the step that begins at this term, which may lie past the end."""
        frame, operand = self.frame, self.operand
        last = frame.integer(self.depth - (operand.width if operand.along_depth else 1))
        offset = self._offset(operand.depths, self.fn.minimum(step + frame.as_word(self.term), last))
        for skipped, waiting in self.waiting.items():
            address = frame.element(operand.view.buffer, plus(self.starts[skipped], offset))
            waiting.set(self.fn.load_aligned(waiting.ty, address))

    def deliver(self, step: Reg, board: Reg) -> None:
        """Puts what was fetched for that step into shared memory."""
        frame, fn, operand = self.frame, self.fn, self.operand
        corner = board.offset(self.term * operand.pitch + self.line, self.element)
        with fn.when(self.line < operand.side) if operand.lines_at_once > operand.side else nullcontext():
            for skipped, waiting in self.waiting.items():
                values = waiting.get()
                if not ix.divides(operand.tile.depth, self.depth):
                    values = fn.select(step + frame.as_word(self.term) < frame.integer(self.depth), values, 0)
                parts = map(values.lane, range(operand.width)) if operand.along_depth else [values]
                for term, part in enumerate(parts):
                    fn.store_aligned(part, corner.offset(term * operand.pitch + skipped, self.element))


def _is_short(count: Integer) -> bool:
    return isinstance(count, int) and count < 2**31
