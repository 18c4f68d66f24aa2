"""Emits a contraction's kernel. A block takes a tile through the depth, with the sums in its threads' registers."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from tracegrad.codegen_ptx.body import write_body
from tracegrad.codegen_ptx.contraction.operands import Loader, operands
from tracegrad.codegen_ptx.contraction.tiling import VECTOR_BYTES, Tiling, ceil
from tracegrad.codegen_ptx.frame import Axis, Context, Frame
from tracegrad.codegen_ptx.lanes import Lanes
from tracegrad.codegen_ptx.plan import MOST_LOOPING_BLOCKS, Launch
from tracegrad.loops import index as ix
from tracegrad.loops.addressing import divmod_unsigned, memory_type, plus, times
from tracegrad.loops.index import Var
from tracegrad.loops.llvm import I32, Reg
from tracegrad.loops.nest import Nest, Store, size_buffers
from tracegrad.loops.scalars import Scalars
from tracegrad.loops.steps import Contraction, buffers

_RESULT_BYTES = 16 << 10  # of shared memory, for sums on their way out


def write_contraction(context: Context, step: Contraction, tiling: Tiling) -> Launch:
    """The result is one of `step.shape` for each part, and the epilogue is elementwise. It is not lodged."""
    skipped = [step.result] if step.is_consumed else []
    used = [buffer for buffer in buffers(step) if buffer not in skipped]
    counted = [Nest([Var(0, count)], []) for count in (step.depth, step.result.size)]
    frame = Frame(context, used, [*counted, *step.epilogue.nests], tiling.tile.threads)
    frame.registers = step.epilogue.registers
    frame.load_sizes(size_buffers([*step.shape, *step.depths, *step.a.strides, *step.b.strides]))
    tiles = tiling.down * tiling.across * step.groups * tiling.parts
    writer, fn = _Writer(frame, step, tiling), frame.fn
    with fn.loop(frame.as_word(fn.block), frame.integer(tiles), frame.as_word(fn.blocks)) as number:
        writer.write_tile(number)
    return Launch(fn.finish("contraction"), used, tiling.tile.threads, tiles, 1, MOST_LOOPING_BLOCKS)


class _Writer:
    """A thread's rows and columns come in short runs, spread over the tile, so that a warp reads adjacent vectors."""

    def __init__(self, frame: Frame, step: Contraction, tiling: Tiling) -> None:
        self.frame, self.fn, self.step, self.tiling, self.tile = frame, frame.fn, step, tiling, tiling.tile
        tile, self.element = tiling.tile, memory_type(step.result.dtype)
        self.operands = operands(frame.context, step, tile)
        self.rows, self.columns = ix.product(step.shape[:-1]), step.shape[-1] // step.groups
        self.lanes = VECTOR_BYTES // self.element.bytes
        self.row_run, self.column_run = min(tile.own_rows, self.lanes), min(tile.own_columns, self.lanes)
        abreast = tile.columns // tile.own_columns
        down, across = self.fn.thread >> (abreast.bit_length() - 1), self.fn.thread & (abreast - 1)
        self.first_row, self.first_column = down * self.row_run, across * self.column_run
        self.row_starts = range(0, tile.rows, tile.rows // tile.own_rows * self.row_run)
        self.column_starts = range(0, tile.columns, abreast * self.column_run)
        self.band = min(tile.rows, _RESULT_BYTES // self.element.bytes // tile.columns)  # rows that leave together
        assert self.band % self.row_starts.step == 0
        self.pitch, self.passes = tile.columns + self.lanes, _passes(step)
        self.board_size = tile.depth * sum(operand.pitch for operand in self.operands)
        self.shared = self.fn.shared(self.element, max(2 * self.board_size, self.band * self.pitch))
        vector = self.element.vector(self.column_run)
        self.sums = {
            (start + row, column): self.fn.variable(vector)
            for start in self.row_starts
            for row in range(self.row_run)
            for column in self.column_starts
        }

    def write_tile(self, number: Reg | int) -> None:
        """Blocks with neighbouring numbers read the same part of the image."""
        frame, tiling, tile = self.frame, self.tiling, self.tile
        place = []
        for extent in (tiling.across, self.step.groups, tiling.down, tiling.parts):
            number, own = (number, 0) if extent == 1 else divmod_unsigned(number, frame.integer(extent))
            place.append(own)
        across, group, down, part = place
        top, left = times(down, tile.rows), times(across, tile.columns)
        for total in self.sums.values():
            total.set(0)
        self._add_up(
            [Loader(frame, x, group, first) for x, first in zip(self.operands, (top, left), strict=True)], part
        )
        self.fn.barrier()
        for band in range(0, tile.rows, self.band):
            self._put_down(band)
            self.fn.barrier()
            self._send_out(plus(top, band), left, group, part)

    def _add_up(self, loaders: Sequence[Loader], part: Reg | int) -> None:
        """Two boards take turns, so a step needs one barrier. The next step's loads fly while this one multiplies."""
        frame, fn, at_once = self.frame, self.fn, self.tile.depth
        length = frame.integer(ceil(self.step.depth, self.tiling.parts * at_once) * at_once)
        start = frame.as_word(times(part, length))
        stop = fn.minimum(start + length, frame.integer(self.step.depth))
        with fn.when(start < stop):
            turn = fn.variable(I32, 0)
            for loader in loaders:
                loader.fetch(start)
            with fn.loop(start, stop, at_once, runs=True) as step:
                left = self.shared.offset(turn.get(), self.element)
                right = left.offset(at_once * self.operands[0].pitch, self.element)
                for loader, board in zip(loaders, (left, right), strict=True):
                    loader.deliver(step, board)
                for loader in loaders:
                    loader.fetch(step + at_once)
                fn.barrier()
                self._multiply(left.offset(self.first_row, self.element), right.offset(self.first_column, self.element))
                turn.set(turn.get() ^ self.board_size)

    def _multiply(self, left: Reg, right: Reg) -> None:
        a, b = self.operands
        for term in range(self.tile.depth):
            rows = {x: self._read(left, term * a.pitch + x, self.row_run) for x in self.row_starts}
            columns = {x: self._read(right, term * b.pitch + x, self.column_run) for x in self.column_starts}
            for (row, column), total in self.sums.items():
                lane = row % self.row_run
                total.set(self.fn.intrinsic("fma", rows[row - lane].lane(lane), columns[column], total.get()))

    def _read(self, board: Reg, offset: Reg | int, width: int) -> Reg:
        return self.fn.load_aligned(self.element.vector(width), board.offset(offset, self.element))

    def _put_down(self, band: int) -> None:
        """Through shared memory, the sums can leave in any order, by a loop that has the epilogue's code only once."""
        corner = self.shared.offset(self.first_row * self.pitch + self.first_column, self.element)
        for (row, column), total in self.sums.items():
            if band <= row < band + self.band:
                self.fn.store_aligned(total.get(), corner.offset((row - band) * self.pitch + column, self.element))

    def _send_out(self, top: Reg | int, left: Reg | int, group: Reg | int, part: Reg | int) -> None:
        frame, fn, tile = self.frame, self.fn, self.tile
        width = ix.estimate(ix.gcd(self.lanes, self.columns))
        rows, columns = frame.integer(self.rows), frame.integer(self.columns)
        for is_turned, nests in self.passes:
            with fn.loop(fn.thread, self.band * tile.columns // width, tile.threads) as place:
                if is_turned:
                    across, down = divmod_unsigned(place, self.band)
                else:
                    down, across = divmod_unsigned(place, tile.columns // width)
                row, column = frame.as_word(down) + top, frame.as_word(across * width) + left
                with fn.when((row < rows) & (column < columns)):
                    sums = self._read(self.shared, down * self.pitch + across * width, width)
                    offset = ((row + times(part, rows)) * self.step.groups + group) * columns + column
                    for nest in nests:
                        self._finish(nest, sums, offset)
            fn.barrier()

    def _finish(self, nest: Nest, sums: Reg, offset: Reg) -> None:
        self.frame.bind([Axis.of(loop) for loop in nest.loops()], offset)
        scope = Lanes(self.frame).inner(nest.loops()[-1], sums.ty.lanes)
        for load in nest.loads:
            if load.buffer is self.step.result:
                scope.give(load, sums)
        write_body(scope, nest)


def _passes(step: Contraction) -> list[tuple[bool, list[Nest]]]:
    """The nests that take the sums. Neighbouring threads go down the rows for those that store channels first."""
    index = Var(0, step.result.size)
    storing = Nest([index], [Store(step.result, ix.of(index), Scalars().load(step.result, ix.of(index)))])

    def is_turned(nest: Nest) -> bool:
        return any(nest.loops()[-1].stride(store.offset) != 1 for store in nest.stores)

    nests = step.epilogue.nests if step.is_consumed else [storing, *step.epilogue.nests]
    return [(turned, list(run)) for turned, run in itertools.groupby(nests, is_turned)]
