"""What a launch does, and the choices that are the same for a nest by itself and for several together."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from tracegrad.codegen_ptx.frame import Axis, count
from tracegrad.codegen_ptx.lanes import is_aligned
from tracegrad.codegen_ptx.reductions import Fold, through_partials
from tracegrad.codegen_ptx.threads import WARP
from tracegrad.loops import index as ix
from tracegrad.loops.index import Integer, Var
from tracegrad.loops.nest import Nest, Store
from tracegrad.loops.scalars import Buffer

BLOCK = 256  # with more threads than this, a kernel could have too many registers to launch
FULL_GPU = 1 << 18  # threads, on the largest
ONE_THREAD = 32  # elements, which are not worth sharing out
TRIPS = 4  # that a thread makes along a row, if there are threads enough
FEWEST_TERMS, MOST_TERMS = 16, 256  # that a thread adds up, where a sum can be cut
MOST_PARTS = 1024
PART = -1  # the depth of the variable that counts partial results


@dataclass(eq=False)
class Sweep:
    """One nest, in one row. The threads share out the `spread` axes, and each runs through the `serial` ones.

    A combining store is listed by where its total is kept; one that is not listed folds straight into memory.
    """

    nest: Nest
    spread: list[Axis]
    serial: list[Axis] = field(default_factory=list)
    width: int = 1  # elements at once, along the last spread axis
    by_thread: list[Store] = field(default_factory=list)  # through the serial axes
    by_group: list[Store] = field(default_factory=list)  # through the whole row
    by_block: list[Store] = field(default_factory=list)  # through all the block's rows; one total
    by_column: list[Store] = field(default_factory=list)  # through all the group's rows; a total for each element
    atomic: list[Store] = field(default_factory=list)
    continued: set[Store] = field(default_factory=set)  # totals that join what is in memory


@dataclass(eq=False)
class Schedule:
    """Each of the `rows` is taken by `parts` groups; with None, the one row is taken by the whole grid.

    With `chunked`, the rows stand for no loop: row r takes iterations r, r + rows... of the serial axes.
    """

    sweeps: list[Sweep]
    registers: set[Buffer]
    rows: Integer = 1
    group: int = BLOCK
    parts: int | None = 1
    chunked: bool = False
    blocks: int | None = None  # where their number sizes the partial results
    shared: list[Buffer] = field(default_factory=list)

    @property
    def threads(self) -> int:
        wanted = self.rows * (self.parts or BLOCK) * self.group
        return min(BLOCK, max(WARP, power_of_two(wanted))) if isinstance(wanted, int) else BLOCK


def power_of_two(n: int) -> int:
    """The least that is `n` or more."""
    return 1 << max(n - 1, 0).bit_length()


def ceil(a: int, b: int) -> int:
    return -(-a // b)


def width_for(nest: Nest, spread: Sequence[Axis], registers: set[Buffer], may_have_tail: bool) -> int:
    """Enough elements for 16 bytes, if most of the traffic is then aligned."""
    if not spread or not spread[-1].loops or nest.carried():
        return 1
    axis, loop = spread[-1], spread[-1].loops[-1]
    moving = [(b, index) for b, index in nest.accesses() if b not in registers and loop.stride(index) != 0]
    width = min(16 // max((buffer.dtype.itemsize for buffer, _ in moving), default=4), 8)
    has_one_start = len(spread) == 1 and len(axis.loops) == 1 and not axis.cut
    while width > 1 and not (may_have_tail and has_one_start):
        if ix.divides(width, axis.extent) and ix.divides(width, loop.extent):
            break
        width //= 2
    aligned = sum(is_aligned(index, loop, width) for _, index in moving)
    return width if 2 * aligned > len(moving) and ix.estimate(count(spread)) >= 2 * width else 1


def group_for(sweep: Sweep) -> int:
    """How many threads share a row."""
    if not isinstance(elements := count(sweep.spread), int):
        return BLOCK
    vectors = ceil(elements, sweep.width)
    return power_of_two(vectors) if vectors <= WARP else min(max(power_of_two(ceil(vectors, TRIPS)), WARP), BLOCK)


def collect(sweep: Sweep, owned: Sequence[Fold], listing: list[Store], parts: int) -> list[Nest]:
    """Lists the folds' stores. In several parts they go to partial results, and this gives the nests that follow."""
    later = []
    for fold in owned:
        if parts == 1:
            listing += fold.stores
            sweep.continued.update(() if fold.is_whole else fold.stores)
        else:
            redirected, rest = through_partials(fold, Var(PART, parts))
            sweep.nest = sweep.nest.redirected(redirected)
            listing += redirected.values()
            later.append(rest)
    return later
