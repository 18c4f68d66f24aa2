"""Chooses how much of a contraction falls to a block and to a thread, from shapes alone, so that results repeat."""

from __future__ import annotations

from typing import NamedTuple

from tracegrad.loops import index as ix
from tracegrad.loops.index import Integer
from tracegrad.loops.steps import Contraction

VECTOR_BYTES = 16
_FULL_GPU = 3 << 14  # threads that run at once on the largest, with the largest tile
_SHORTEST_PART = 128  # terms
_MOST_PARTS = 1024
_MOST_SUM_BYTES = 256  # of a thread's registers
# In multiply-adds, for one element.
_FROM_SHARED, _FROM_GLOBAL, _STORED = 2, 8, 32


class Tile(NamedTuple):
    """A block's part of one group's result. Each thread keeps `own_rows` by `own_columns` of the sums."""

    rows: int
    columns: int
    own_rows: int
    own_columns: int

    @property
    def threads(self) -> int:
        return self.rows * self.columns // (self.own_rows * self.own_columns)

    @property
    def depth(self) -> int:
        """The terms of one step. The next step's operands wait in registers."""
        return 16 if self.rows + self.columns <= self.threads else 8


_TALL = [
    Tile(128, 64, 8, 8),
    Tile(128, 32, 8, 4),
    Tile(64, 64, 8, 4),
    Tile(64, 32, 4, 4),
    Tile(128, 16, 4, 4),
    Tile(128, 8, 4, 2),
    Tile(128, 4, 2, 2),
    Tile(32, 32, 4, 2),
    Tile(32, 16, 2, 2),
    Tile(32, 8, 2, 2),
    Tile(16, 16, 2, 2),
]
TILES = list(dict.fromkeys([*_TALL, *(Tile(x.columns, x.rows, x.own_columns, x.own_rows) for x in _TALL)]))


class Tiling(NamedTuple):
    """`down` by `across` tiles cover a group. The depth is cut into `parts`, each with its own blocks and results."""

    tile: Tile
    down: Integer
    across: Integer
    parts: int


def ceil(a: Integer, b: int) -> Integer:
    return (a + (b - 1)) // b


def fitting(itemsize: int) -> list[Tile]:
    return [tile for tile in TILES if tile.own_rows * tile.own_columns * itemsize <= _MOST_SUM_BYTES]


def choose(step: Contraction) -> Tiling:
    rows, columns = ix.product(step.shape[:-1]), step.shape[-1] // step.groups
    depth = ix.estimate(step.depth)

    def threads(tile: Tile) -> int:
        tiles = ceil(ix.estimate(rows), tile.rows) * ceil(columns, tile.columns)
        return ix.estimate(tiles) * step.groups * tile.threads

    def parts(tile: Tile) -> int:
        return max(1, min(_FULL_GPU // max(threads(tile), 1), depth // _SHORTEST_PART, _MOST_PARTS))

    def time(tile: Tile) -> float:
        """A thread's work, times the rounds that the threads take."""
        sums, cuts = tile.own_rows * tile.own_columns, parts(tile)
        fetched = (tile.rows + tile.columns) / tile.threads
        term = sums + _FROM_SHARED * (tile.own_rows + tile.own_columns) + _FROM_GLOBAL * fetched
        work = depth / cuts * term + sums * _STORED * (1 if cuts == 1 else 3)
        return work * max(threads(tile) * cuts / _FULL_GPU, 0.5)

    tile = min(fitting(step.result.dtype.itemsize), key=time)
    return Tiling(tile, ceil(rows, tile.rows), ceil(columns, tile.columns), parts(tile))
