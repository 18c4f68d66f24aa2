"""Values that change, without the writer having to place phi nodes."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tracegrad.loops.llvm.values import Operand, Reg, Ty

if TYPE_CHECKING:
    from tracegrad.loops.llvm.function import Function


class Variable:
    """A mutable local. It starts on the stack, and LLVM promotes it to a register."""

    def __init__(self, fn: Function, ty: Ty) -> None:
        self.fn, self.ty = fn, ty
        self.address = fn.stack(ty, align=None)
        fn.variables[self.address.text] = ty

    def get(self) -> Reg:
        return self.fn.emit(self.ty, f"load {self.ty.text}, {self.address}")

    def set(self, value: Operand) -> None:
        self.fn.line(f"store {self.fn.coerce(value, self.ty)}, {self.address}")
