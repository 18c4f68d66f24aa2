"""How many tasks and how large a tile suit a kernel: worked out now for fixed sizes, and by the program for others."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import NamedTuple, TypeAlias

from tracegrad.codegen_cpu.allocator import floor_log2
from tracegrad.loops.costs import WORK_PER_NANOSECOND
from tracegrad.loops.index import Integer
from tracegrad.loops.llvm import Reg

MOST_TASKS = 128
CACHE_LINE = 64
_WORK_PER_TASK = 2500 * WORK_PER_NANOSECOND
_TILE_BYTES = 32 << 10  # what one tile touches should stay in the first-level cache
_MOST_UNKNOWN_ROWS = 32  # in a tile, when their length is a run-time size

Number: TypeAlias = Reg | int


class Demand(NamedTuple):
    """What a kernel's cuts depend on."""

    rows: Integer
    row_bytes: Integer
    work: Integer
    folds: list[tuple[Integer, Integer]]  # for each reduction across rows, its numbers of terms and of results

    @property
    def is_fixed(self) -> bool:
        return self.rows == 1 or isinstance(self.work + self.row_bytes + sum(size for _, size in self.folds), int)

    @property
    def largest_tile(self) -> int:
        if not isinstance(self.row_bytes, int):
            return _MOST_UNKNOWN_ROWS
        return 1 << max(_TILE_BYTES // max(self.row_bytes, 1), 1).bit_length() - 1

    def cuts(self, measure: Callable[[Integer], Number]) -> tuple[Number, Number, Number]:
        """The number of tasks, the rows that they start at multiples of, and the rows in a tile."""
        rows, cached = measure(self.rows), _TILE_BYTES // _most(measure(self.row_bytes), 1)
        # Small enough for the cache, and for there to be tiles to share out.
        tile = _power_of_two_below(_least(cached, self.largest_tile, _most(rows // 16, _least(rows // 2, 16))))
        grain = _least(tile, CACHE_LINE)
        tasks = _least(MOST_TASKS, (rows + (grain - 1)) // grain, measure(self.work) // _WORK_PER_TASK)
        for terms, results in self.folds:
            # Partial results are filled and then combined by one thread, so they must stay a small share.
            values = measure(terms) // _most(measure(results), 1)
            tasks = _least(tasks, _most(values // 48, _least(values // 8, 4)))
        return _most(tasks & -2, 1), grain, tile


def rows_of_task(rows: Number, grain: Number, tasks: Number, task: Reg) -> tuple[Reg, Reg]:
    grains = (rows + (grain - 1)) // grain
    start, stop = (task.fn.minimum(edge * grains // tasks * grain, rows) for edge in (task, task + 1))
    return start, stop


def _least(*numbers: Number) -> Number:
    fn = next((x.fn for x in numbers if isinstance(x, Reg)), None)
    return reduce(fn.minimum, sorted(numbers, key=lambda x: isinstance(x, int))) if fn else min(numbers)


def _most(a: Number, b: Number) -> Number:
    fn = next((x.fn for x in (a, b) if isinstance(x, Reg)), None)
    return fn.maximum(a, b) if fn else max(a, b)


def _power_of_two_below(n: Number) -> Number:
    n = _most(n, 1)
    return 1 << n.bit_length() - 1 if isinstance(n, int) else n.fn.const(n.ty, 1) << floor_log2(n)
