"""Loads and stores some of a vector's adjacent lanes.

Only AVX-512 can mask elements of one or two bytes. Elsewhere LLVM would write a branch for each lane, which takes it
milliseconds, so those get a loop over the lanes.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from tracegrad.codegen_cpu.machine import Machine
from tracegrad.loops.llvm import BOOL, I64, U64, Reg, Ty, ty

_LEAST_LANES = 8


def load(machine: Machine, vector: Ty, address: Reg, mask: Reg | None) -> Reg:
    fn = address.fn
    if mask is None or not _needs_a_loop(machine, vector, mask):
        return fn.load(vector, address, mask)
    result, bits = fn.variable(vector, 0), vector.of_kind("uint")

    def by_lanes() -> None:
        with _each_lane(mask) as lane:
            is_here = fn.constants(bits, range(vector.lanes)) == lane.to(bits)
            result.set(fn.select(is_here, fn.load(vector.scalar, address.offset(lane, vector)), result.get()))

    fn.choose((~mask).any(), by_lanes, lambda: result.set(fn.load(vector, address)))
    return result.get()


def store(machine: Machine, value: Reg, address: Reg, mask: Reg | None) -> None:
    fn, element = address.fn, value.ty.scalar
    if mask is None or not _needs_a_loop(machine, value.ty, mask):
        fn.store(value, address, mask)
        return

    def by_lanes() -> None:
        copy = fn.stack(element, value.ty.lanes, align=16)
        fn.store(value, copy)
        with _each_lane(mask) as lane:
            fn.store(fn.load(element, copy.offset(lane, element)), address.offset(lane, element))

    fn.choose((~mask).any(), by_lanes, lambda: fn.store(value, address))


def _needs_a_loop(machine: Machine, vector: Ty, mask: Reg) -> bool:
    return vector.bytes < 4 and vector.lanes >= _LEAST_LANES and not (mask.is_constant or machine.has_cheap_masks)


@contextmanager
def _each_lane(mask: Reg) -> Iterator[Reg]:
    fn = mask.fn
    left = fn.variable(U64, mask.view(ty("uint", mask.ty.lanes, 1)).to(U64))
    with fn.forever() as lanes:
        bits = left.get()
        lanes.leave_if(bits == 0)
        yield fn.call("llvm.cttz.i64", I64, bits, fn.const(BOOL, True))
        left.set(bits & (bits - 1))
