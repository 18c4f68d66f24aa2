"""Vector idioms that the routines share."""

from __future__ import annotations

from collections.abc import Callable

from tracegrad.codegen_cpu import polling
from tracegrad.loops.llvm import I64, U8, U64, Function, Module, Reg, Ty, ty


def lane_count(module: Module, element: Ty) -> int:
    return (32 if "avx2" in module.features else 16) // element.bytes


def greatest(element: Ty) -> float:
    return float("inf") if element.kind == "float" else 2 ** (element.bits - 1) - 1


def positions(start: Reg, lanes: int) -> Reg:
    return start + start.fn.constants(I64, range(lanes))


def sweep(count: Reg, lanes: int, body: Callable[[Reg, int], object]) -> None:
    """Calls `body(position, lanes)` for whole vectors, and then for each element that is left."""
    fn, whole = count.fn, count & -lanes
    with polling.loop(fn, 0, whole, lanes) as position:
        body(position, lanes)
    with fn.loop(whole, count) as position:
        body(position, 1)


def mask_bits(mask: Reg) -> Reg:
    return mask.view(ty("uint", mask.ty.lanes, 1)).to(I64)


def count_true(mask: Reg) -> Reg:
    return mask.fn.intrinsic("ctpop", mask_bits(mask))


def true_lanes_first(mask: Reg) -> Reg:
    """Eight bytes that list the true lanes and then the others, each in order. One of four lanes has two bytes."""
    fn: Function = mask.fn
    lanes = mask.ty.lanes
    name = f"lane_orders{lanes}"
    if not fn.module.defines(name):
        orders = (sorted(range(8), key=lambda byte: ~bits >> (byte * lanes // 8) & 1) for bits in range(1 << lanes))
        fn.module.table(name, U64, [int.from_bytes(bytes(order), "little") for order in orders])
    return fn.load(U8.vector(8), fn.symbol(name).offset(mask_bits(mask), U64))
