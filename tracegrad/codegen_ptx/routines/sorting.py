"""A stable merge sort. A block sorts a tile: several short rows, or a piece of a long one, whose runs then merge.

Each pass leaves out the entries of a run that cannot reach the window of ranks, so the passes of a top-k shrink.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tracegrad import ops
from tracegrad.codegen_ptx.plan import Launch, Routine
from tracegrad.codegen_ptx.routines.kernels import THREADS, Kernel, launch, routine
from tracegrad.codegen_ptx.routines.order import comparison_key, from_key, greatest, lossless_key
from tracegrad.codegen_ptx.routines.tiles import PER_THREAD, TILE, Entry, Tile, taken_from_first
from tracegrad.ir.dtypes import INT64
from tracegrad.loops import index as ix
from tracegrad.loops.llvm import I32, I64, Module, Reg
from tracegrad.loops.scalars import Buffer
from tracegrad.loops.steps import HostCall


def sort(module: Module, call: HostCall) -> list[Launch | Routine]:
    (x, start, count), (result,), shape = call.operands, call.results, call.shapes[0]
    dtypes = [np.dtype(f"i{x.dtype.itemsize}")]
    if call.node.op is ops.argsort:
        dtypes.append(np.dtype(np.int32) if isinstance(shape[-1], int) and shape[-1] <= 2**31 else INT64)
    merges = not isinstance(shape[-1], int) or shape[-1] > TILE
    front, back = ([Buffer(dtype, shape if merges else (0,)) for dtype in dtypes] for _ in range(2))
    splits = Buffer(INT64, (2, *shape[:-1], (shape[-1] + (TILE - 1)) // TILE))
    sort_tiles = _sort_tiles(_Pass(module, [start, result, *front, x], len(dtypes)))
    if merges:
        split = _split(_Pass(module, [start, result, *front, splits], len(dtypes)))
        merge = _merge(_Pass(module, [start, result, *back, splits, *front], len(dtypes)))

    def launches(rows: int, length: int, count: int) -> Iterator[Launch]:
        pieces, run = -(-length // TILE), min(max(1 << (length - 1).bit_length(), PER_THREAD), TILE)
        sizes, tiles = (rows, length, count, pieces), -(-rows // (TILE // run)) * pieces
        source, target = front, back
        yield launch(sort_tiles, [start, result, *source, x], tiles, THREADS, *sizes, run.bit_length() - 1)
        while run < length:
            run *= 2
            level = run.bit_length() - 1
            yield launch(split, [start, result, *source, splits], 2 * tiles, 1, *sizes, level)
            yield launch(merge, [start, result, *target, splits, *source], tiles, THREADS, *sizes, level)
            source, target = target, source

    buffers = [x, start, result, *front, *([*back, splits] if merges else [])]
    ranks = call.node.outputs[0].shape[-1]  # the result's buffer may have the shape of a later reshape
    sizes = [ix.product(shape[:-1]), shape[-1], ranks if isinstance(ranks, int) else ix.of(ix.Size(count))]
    return routine(buffers, sizes, launches)


class _Pass(Kernel):
    """A step towards sorted runs of `2 ** level` entries, which have so many `columns`."""

    def __init__(self, module: Module, buffers: Sequence[Buffer], columns: int) -> None:
        super().__init__(module, buffers, 5)
        self.rows, self.length, self.count, self.pieces, self.level = self.integers
        self.run, self.start, self.window = 1 << self.level, self.arrays[0][0], self.arrays[1]
        self.runs, self.others = self.arrays[2 : 2 + columns], self.arrays[2 + columns :]

    def ranks_needed(self, run_length: Reg) -> tuple[Reg, Reg]:
        """The range within a run. The rest of the row can raise an entry's rank by its own length at most."""
        return self.start - (self.length - run_length), self.minimum(self.start + self.count, run_length)

    def put(self, row: Reg, column: Reg, writes: Sequence[_Write]) -> None:
        """Into the result, if a run is a whole row."""

        def index(write: _Write, row_length: Reg, first_column: Reg) -> Reg:
            return row * row_length + first_column + (write.down * row_length.to(I32) + write.along).to(I64)

        with self.when(self.run >= self.length):
            for write in writes:
                with self.when(write.needed):
                    key, *position = write.entry
                    value = position[0] if position else from_key(key, self.window.ty)
                    self.window[index(write, self.count, column - self.start)] = value
            self.ret()
        for write in writes:
            with self.when(write.needed):
                for array, value in zip(self.runs, write.entry, strict=True):
                    array[index(write, self.length, column)] = value


class _Write(NamedTuple):
    """Its place is counted from the tile's, in 32 bits: a tile has several rows only if they are short."""

    down: Reg
    along: Reg
    entry: Entry
    needed: Reg


def _sort_tiles(fn: _Pass) -> str:
    """Rows are padded to a run with the greatest key, which stays last since the sort is stable."""
    (x,), key_type, with_positions = fn.others, fn.runs[0].ty, len(fn.runs) > 1
    tile, block, level = Tile(fn, [key_type, *[I32] * with_positions]), fn.block.to(I64), fn.level.to(I32)
    row, column = block // fn.pieces * (TILE >> fn.level), block % fn.pieces * TILE
    rows, run_length = fn.minimum(fn.rows - row, TILE).to(I32), fn.minimum(fn.length - column, TILE).to(I32)
    places = [(slot >> level, slot & ((1 << level) - 1)) for slot in tile.striped]

    def entry(down: Reg, along: Reg) -> Entry:
        nearest = fn.minimum(down, rows - 1) * fn.length.to(I32) + fn.minimum(along, run_length - 1)
        value = x[row * fn.length + column + nearest.to(I64)]
        key = comparison_key(value) if with_positions else lossless_key(value)
        return [fn.select(along < run_length, key, greatest(key_type)), *[along] * with_positions]

    tile.fill(tile.striped, [entry(*place) for place in places])
    tile.sort_own()
    with fn.loop(PER_THREAD.bit_length() - 1, level) as done:
        half = 1 << done
        start = tile.own[0] & (-2 * half)
        tile.merge(start, start + half, start + 2 * half)
    low, high = (fn.maximum(rank, 0).to(I32) for rank in fn.ranks_needed(run_length.to(I64)))
    writes = []
    for slot, (down, along) in zip(tile.striped, places, strict=True):
        key, *came_from = tile[slot]
        needed = (down < rows) & (along >= low) & (along < high)
        writes.append(_Write(down, along, [key, *(column + i.to(I64) for i in came_from)], needed))
    fn.put(row, column, writes)
    return fn.finish("sort_tiles")


class _Share(NamedTuple):
    """A tile's share of a merge: ranks `low` to `high`, of the runs that meet at column `middle` of `row`."""

    row: Reg
    start: Reg
    middle: Reg
    stop: Reg
    low: Reg
    high: Reg


def _share(fn: _Pass, tile: Reg) -> _Share:
    """Threads end here if it is empty."""
    column = tile % fn.pieces * TILE
    start = column & -fn.run
    middle, stop = (fn.minimum(start + reach, fn.length) for reach in (fn.run >> 1, fn.run))
    low, high = fn.ranks_needed(stop - start)
    low, high = fn.maximum(low, column - start), fn.minimum(high, column - start + TILE)
    fn.leave_if(low >= high)
    return _Share(tile // fn.pieces, start, middle, stop, low, high)


def _split(fn: _Pass) -> str:
    """Finds where each end of each share lies in the two runs. In the merge, a whole block would wait for this."""
    (splits,), keys = fn.others, fn.runs[0]
    end = fn.item(2 * fn.rows * fn.pieces)
    row, start, middle, stop, low, high = _share(fn, end >> 1)
    rank = fn.select((end & 1) == 0, low, high)
    splits[end] = taken_from_first(lambda column: keys[row * fn.length + column], start, middle, stop, rank)
    return fn.finish("sort_split")


def _merge(fn: _Pass) -> str:
    (splits, *sources), block = fn.others, fn.block.to(I64)
    row, start, middle, _, low, high = _share(fn, block)
    skipped = splits[2 * block]
    from_first, size = (splits[2 * block + 1] - skipped).to(I32), (high - low).to(I32)
    first, second = start + skipped, middle + (low - skipped) - from_first.to(I64)
    tile = Tile(fn, [source.ty for source in sources])

    def entry(slot: Reg) -> Entry:
        index = row * fn.length + fn.select(slot < from_first, first, second) + slot.to(I64)
        return [source[index] for source in sources]

    tile.fill(tile.striped, [entry(fn.minimum(slot, size - 1)) for slot in tile.striped])
    tile.merge(fn.const(I32, 0), from_first, size)
    fn.put(row, start + low, [_Write(fn.const(I32, 0), slot, tile[slot], slot < size) for slot in tile.striped])
    return fn.finish("sort_merge")
