"""Keeps the code for unusual arguments out of the way: in a branch, or in an out-of-line scalar routine."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from tracegrad.loops.llvm import F64, I64, PTR, VOID, Module, Operand, Reg

# Takes float64 scalars and gives at most as many. It must be harmless on any values.
Routine: TypeAlias = Callable[..., Sequence[Reg]]


def patch(results: Sequence[Reg], rare: Reg, routine: Routine, operands: Sequence[Operand]) -> list[Reg]:
    """`results`, with `routine(*operands)` in their place in the lanes that are `rare`."""
    fn, lanes = rare.fn, rare.ty.lanes
    wide = F64.vector(lanes)
    variables = [fn.variable(result.ty, result) for result in results]
    with fn.when(rare.any(), unlikely=True):
        buffers = [fn.stack(F64, lanes, align=8) for _ in operands]
        for operand, buffer in zip(fn.unify(*operands), buffers, strict=True):
            fn.store(operand.to(wide), buffer)
        fn.call(_in_place_loop(fn.module, routine, len(buffers)), VOID, fn.const(I64, lanes), *buffers)
        for variable, result, buffer in zip(variables, results, buffers, strict=False):
            variable.set(fn.select(rare, fn.load(wide, buffer).to(result.ty), result))
    return [variable.get() for variable in variables]


def _in_place_loop(module: Module, routine: Routine, arity: int) -> str:
    """Names a function that takes a length and buffers of operands, and overwrites them with results."""
    name = f"math.{routine.__name__.lstrip('_')}"
    if not module.defines(name):
        with module.function(name, VOID, [I64, *[PTR] * arity]) as fn:
            length, *buffers = fn.args
            with fn.loop(0, length, runs=True) as i:
                slots = [buffer.offset(i, F64) for buffer in buffers]
                for result, slot in zip(routine(*(fn.load(F64, slot) for slot in slots)), slots, strict=False):
                    fn.store(result, slot)
    return name


def replace_where(condition: Reg, compute: Callable[[], Reg], usual: Reg) -> Reg:
    """`compute()` in the lanes where `condition` holds. If there are none, its code is skipped."""
    fn = usual.fn
    result = fn.variable(usual.ty, usual)
    with fn.when(condition.any()):
        result.set(fn.select(condition, compute(), usual))
    return result.get()
