"""Prefix scans of any associative operation, along the middle axis of `(outer, length, inner)`.

A team of threads walks along a lane: a warp where its elements lie close together, and otherwise one thread, whose
neighbours take the lanes beside it. Too few lanes to fill a GPU are cut into chunks. One launch finds the chunks'
totals, those are scanned in the same way, and the last launch starts each chunk from the total before it.

Only neighbours are ever combined, in their order, so the operation needs no identity and need not commute.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from tracegrad.codegen_ptx.plan import Launch, Routine
from tracegrad.codegen_ptx.routines.kernels import Array, Kernel, launch, routine
from tracegrad.codegen_ptx.threads import WARP
from tracegrad.ir.dtypes import DType
from tracegrad.loops import index as ix
from tracegrad.loops.index import Integer
from tracegrad.loops.llvm import I64, Module, Reg
from tracegrad.loops.scalars import Buffer

State: TypeAlias = Sequence[Reg]

_ENOUGH_THREADS = 1 << 18  # about what an H100 holds
_ADJACENT_LANES = 8  # fill a sector of memory
_LOADS_IN_FLIGHT = 8
# In elements for each thread of a team: the longest lane that is not worth more launches, and the shortest chunk.
_UNCUT, _LEAST_CHUNK = 64, 16


class Scan(NamedTuple):
    buffers: Sequence[Buffer]
    state: Sequence[DType]
    read: Callable[[Sequence[Array], Reg, Reg], State]  # (arrays, offset of an element, its position in the lane)
    combine: Callable[[State, State], State]  # (earlier, later)
    write: Callable[[Sequence[Array], Reg, State, State], None]  # (arrays, offset, element, all up to and with it)
    reverse: bool = False


def scan_along(module: Module, scan: Scan, shape: Sequence[Integer], axis: int) -> list[Launch | Routine]:
    outer, length, inner = ix.product(shape[:axis]), shape[axis], ix.product(shape[axis + 1 :])
    lanes = outer * inner
    # One endless lane needs the most levels, and the most room in each.
    fixed = isinstance(lanes, int) and isinstance(length, int)
    level = _Level(module, scan, inner, *(map(ix.estimate, (lanes, length)) if fixed else (1, 1 << 62)))
    return routine(level.buffers, [outer, length, inner], level.launches)


def _cut(lanes: int, length: int, team: int) -> tuple[int, int]:
    """The length of a chunk, and their number in a lane."""
    wanted, unit = _ENOUGH_THREADS // max(lanes * team, 1), _LEAST_CHUNK * team
    if length <= _UNCUT * team or wanted < 4:
        return length, 1
    chunk = -(-length // (wanted * unit)) * unit
    return chunk, -(-length // chunk)


class _Level:
    """The kernels and the scratch memory for a scan, and in `above` for that of its chunks' totals."""

    def __init__(self, module: Module, scan: Scan, inner: Integer, lanes: int, length: int) -> None:
        self.scan, self.team = scan, WARP if ix.estimate(inner) < _ADJACENT_LANES else 1
        carried = _cut(lanes, length, self.team)[1] - 1
        self.totals, self.carries = ([Buffer(dtype, (lanes * carried,)) for dtype in scan.state] for _ in range(2))
        self.buffers = [*scan.buffers, *self.carries]
        # A warp's scan of a state with many parts is long, and copies of it would use up the registers.
        most = _LOADS_IN_FLIGHT if self.team == 1 else _LOADS_IN_FLIGHT >> (len(scan.state) - 1)
        loads = min(most, 1 << (max(length - 1, 0) // self.team).bit_length())
        self.finish = _Walk(module, scan, self.carries, inner, self.team, loads).scan_chunks()
        if carried:
            self.total = _Walk(module, scan, self.totals, inner, self.team, loads).total_chunks()
            self.above = _Level(module, _of_states(scan, self.totals, self.carries), inner, lanes, carried)
            self.buffers += self.above.buffers

    def launches(self, outer: int, length: int, inner: int) -> Iterator[Launch]:
        chunk, chunks = _cut(outer * inner, length, self.team)

        def walk(name: str, states: list[Buffer], walked: int) -> Launch:
            teams = outer * walked * inner
            return launch(name, [*self.scan.buffers, *states], teams, self.team, teams, length, inner, chunk, walked)

        if chunks > 1:
            yield walk(self.total, self.totals, chunks - 1)
            yield from self.above.launches(outer, chunks - 1, inner)
        yield walk(self.finish, self.carries, chunks)


def _of_states(scan: Scan, sources: list[Buffer], targets: list[Buffer]) -> Scan:
    def read(arrays: Sequence[Array], offset: Reg, position: Reg) -> State:
        return [array[offset] for array in arrays[: len(sources)]]

    def write(arrays: Sequence[Array], offset: Reg, element: State, total: State) -> None:
        for array, value in zip(arrays[len(sources) :], total, strict=True):
            array[offset] = value

    return Scan([*sources, *targets], scan.state, read, scan.combine, write)


class _Walk(Kernel):
    """A team for each of the first `chunks` chunks of each lane. `states` has a place for all but a lane's last."""

    def __init__(self, module: Module, scan: Scan, states: list[Buffer], inner: Integer, team: int, loads: int) -> None:
        super().__init__(module, [*scan.buffers, *states], 5)
        self.scan, self.team, self.loads = scan, team, loads
        self.operands, self.states = self.arrays[: len(scan.buffers)], self.arrays[len(scan.buffers) :]
        teams, self.length, stride, chunk_length, self.chunks = self.integers
        self.inner = self.const(I64, 1) if inner == 1 else stride
        self.own = self.item(teams, team)
        self.outer, self.chunk = self.own // self.inner // self.chunks, self.own // self.inner % self.chunks
        self.origin = self.outer * self.length * self.inner + self.own % self.inner
        self.start = self.chunk * chunk_length
        self.stop = self.minimum(self.start + chunk_length, self.length)
        self.member = self.thread & (team - 1)
        self.carry = [self.variable(array.ty, 0) for array in self.states]

    def total_chunks(self) -> str:
        self._walk(self.start, writes=False)
        with self.when(self.member == 0):
            for array, carry in zip(self.states, self.carry, strict=True):
                array[self.own] = carry.get()
        return self.finish("scan_totals")

    def scan_chunks(self) -> str:
        with self.when(self.chunk > 0):
            for array, carry in zip(self.states, self.carry, strict=True):
                carry.set(array[self.own - (self.outer + 1) * self.inner])
        self._walk(self.const(I64, 0), writes=True)
        return self.finish("scan")

    def _walk(self, beginning: Reg, writes: bool) -> None:
        """Nothing is carried into the position `beginning`."""
        with self.loop(self.start, self.stop, self.team * self.loads, runs=True) as first:
            counts = [first + self.member.to(I64) + i * self.team for i in range(self.loads)]
            # Reading the last element again costs less than a branch, and what follows from it is never written.
            positions = [self.minimum(count, self.stop - 1) for count in counts] if writes else counts
            positions = [self.length - 1 - position if self.scan.reverse else position for position in positions]
            offsets = [self.origin + position * self.inner for position in positions]
            elements = [self.scan.read(self.operands, *place) for place in zip(offsets, positions, strict=True)]
            carry: State = [variable.get() for variable in self.carry]
            totals = []
            for i, element in enumerate(elements):
                own = self._across_team(element)
                totals.append(self.scan.combine(carry, own) if i else self._after(carry, own, first > beginning))
                carry = [self.shuffle("idx", x, WARP - 1) for x in totals[-1]] if self.team > 1 else totals[-1]
            for variable, value in zip(self.carry, carry, strict=True):
                variable.set(value)
            for count, offset, element, total in zip(counts, offsets, elements, totals, strict=True) if writes else ():
                with self.when(count < self.stop):
                    self.scan.write(self.operands, offset, element, total)

    def _across_team(self, state: State) -> State:
        for distance in (1 << i for i in range(self.team.bit_length() - 1)):
            state = self._after([self.shuffle("up", x, distance) for x in state], state, self.member >= distance)
        return state

    def _after(self, earlier: State, state: State, exists: Reg) -> State:
        return [self.select(exists, *pair) for pair in zip(self.scan.combine(earlier, state), state, strict=True)]
