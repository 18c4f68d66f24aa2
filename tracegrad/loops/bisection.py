"""Binary search, for the routines of both targets."""

from __future__ import annotations

from collections.abc import Callable

from tracegrad.loops.llvm import I64, Function, Reg


def bisect(fn: Function, start: Reg | int, stop: Reg | int, is_before: Callable[[Reg], Reg]) -> Reg:
    """The first position from `start` that is not before the goal, or `stop`. It asks of none outside that range."""
    position = start.ty if isinstance(start, Reg) else I64
    low, high = fn.variable(position, start), fn.variable(position, stop)
    with fn.forever() as halving:
        halving.leave_if(low.get() >= high.get())
        middle = (low.get() + high.get()) >> 1
        before = is_before(middle)
        low.set(fn.select(before, middle + 1, low.get()))
        high.set(fn.select(before, high.get(), middle))
    return low.get()
