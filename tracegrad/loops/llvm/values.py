"""Types, and SSA values with their operators."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

if TYPE_CHECKING:
    from tracegrad.loops.llvm.function import Function

Kind: TypeAlias = Literal["bool", "int", "uint", "float", "ptr", "void"]
Operand: TypeAlias = "Reg | int | float | bool"


class Ty:
    """A scalar (one lane) or vector type. Instances are interned by `ty`, so they compare by identity."""

    def __init__(self, kind: Kind, bits: int, lanes: int) -> None:
        self.kind, self.bits, self.lanes = kind, bits, lanes
        names = {"float": {16: "half", 32: "float", 64: "double"}.get(bits), "ptr": "ptr", "void": "void"}
        element = names.get(kind) or f"i{bits}"
        self.text = element if lanes == 1 else f"<{lanes} x {element}>"
        code = {"float": f"f{bits}", "ptr": "p0"}.get(kind, f"i{bits}")
        self.suffix = code if lanes == 1 else f"v{lanes}{code}"  # as in the names of overloaded intrinsics
        self.scalar: Ty = self if lanes == 1 else ty(kind, bits, 1)
        self.bytes = bits // 8  # of one lane

    def __repr__(self) -> str:
        return self.text

    def vector(self, lanes: int) -> Ty:
        return ty(self.kind, self.bits, lanes)

    def of_kind(self, kind: Kind) -> Ty:
        return ty(kind, self.bits, self.lanes)


@cache
def ty(kind: Kind, bits: int, lanes: int, /) -> Ty:
    return Ty(kind, bits, lanes)


VOID, BOOL, PTR = ty("void", 0, 1), ty("bool", 1, 1), ty("ptr", 64, 1)
I8, I16, I32, I64 = (ty("int", bits, 1) for bits in (8, 16, 32, 64))
U8, U16, U32, U64 = (ty("uint", bits, 1) for bits in (8, 16, 32, 64))
F16, F32, F64 = (ty("float", bits, 1) for bits in (16, 32, 64))

# Opcodes for floats, signed integers, and everything else.
_ARITHMETIC = {
    "+": ("fadd", "add", "add"),
    "-": ("fsub", "sub", "sub"),
    "*": ("fmul", "mul", "mul"),
    "/": ("fdiv", None, None),
    "//": (None, "sdiv", "udiv"),
    "%": (None, "srem", "urem"),
    "&": (None, "and", "and"),
    "|": (None, "or", "or"),
    "^": (None, "xor", "xor"),
    "<<": (None, "shl", "shl"),
    ">>": (None, "ashr", "lshr"),
}
_COMPARISONS = {
    "==": ("fcmp oeq", "icmp eq", "icmp eq"),
    "!=": ("fcmp une", "icmp ne", "icmp ne"),
    "<": ("fcmp olt", "icmp slt", "icmp ult"),
    "<=": ("fcmp ole", "icmp sle", "icmp ule"),
    ">": ("fcmp ogt", "icmp sgt", "icmp ugt"),
    ">=": ("fcmp oge", "icmp sge", "icmp uge"),
}
_OPCODE_COLUMN = {"float": 0, "int": 1}


def literal(element: Ty, value: float) -> str:
    if element.kind == "float":
        if element.bits == 32:
            value = struct.unpack("f", struct.pack("f", value))[0]
        return "0x" + struct.pack(">d", value).hex()
    if element.kind == "ptr":
        if value:
            raise ValueError("object code holds no process address")
        return "null"
    if element.kind == "bool":
        return "true" if value else "false"
    half = 1 << (element.bits - 1)
    return str((int(value) + half) % (2 * half) - half)


def _operator(symbol: str, reflected: bool = False) -> Callable[[Reg, Any], Reg]:
    compares = symbol in _COMPARISONS
    opcodes = _COMPARISONS[symbol] if compares else _ARITHMETIC[symbol]

    def apply(self: Reg, other: Operand) -> Reg:
        if not isinstance(other, Reg):
            other = self.fn.const(self.ty, other)
        a, b = (other, self) if reflected else (self, other)
        if a.ty is not b.ty:
            a, b = self.fn.unify(a, b)
        opcode = opcodes[_OPCODE_COLUMN.get(a.ty.kind, 2)]
        if opcode is None:
            raise TypeError(f"{symbol} is not defined for {a.ty}")
        result = ty("bool", 1, a.ty.lanes) if compares else a.ty
        return self.fn.compute(result, f"{opcode} {a.ty.text} {a.text}, {b.text}")

    return apply


class Reg:
    """An SSA value. Python numbers take the other operand's type, and scalars spread across vectors.

    `//` and `%` truncate as in C. Comparisons with NaN are false, except `!=`.
    """

    __slots__ = ("fn", "text", "ty")

    def __init__(self, fn: Function, ty: Ty, text: str) -> None:
        self.fn, self.ty, self.text = fn, ty, text

    def __str__(self) -> str:
        return f"{self.ty.text} {self.text}"

    def __bool__(self) -> bool:
        raise TypeError("a register has no value while code is written; use `with fn.when(...)`")

    @property
    def is_constant(self) -> bool:
        return self.text[0] != "%"

    __add__, __radd__ = _operator("+"), _operator("+", True)
    __sub__, __rsub__ = _operator("-"), _operator("-", True)
    __mul__, __rmul__ = _operator("*"), _operator("*", True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", True)
    __floordiv__, __rfloordiv__ = _operator("//"), _operator("//", True)
    __mod__, __rmod__ = _operator("%"), _operator("%", True)
    __and__, __rand__ = _operator("&"), _operator("&", True)
    __or__, __ror__ = _operator("|"), _operator("|", True)
    __xor__, __rxor__ = _operator("^"), _operator("^", True)
    __lshift__, __rlshift__ = _operator("<<"), _operator("<<", True)
    __rshift__, __rrshift__ = _operator(">>"), _operator(">>", True)
    __lt__, __le__, __gt__, __ge__ = _operator("<"), _operator("<="), _operator(">"), _operator(">=")
    __eq__, __ne__ = _operator("=="), _operator("!=")  # type: ignore[assignment]

    def __neg__(self) -> Reg:
        return self.fn.compute(self.ty, f"fneg {self}") if self.ty.kind == "float" else 0 - self

    def __invert__(self) -> Reg:
        return self ^ -1

    def to(self, target: Ty) -> Reg:
        """Converts each lane's value. Floats must fit an integer target, and integers narrow by truncation."""
        source, target = self.ty, target.vector(self.ty.lanes)
        if source.text == target.text:
            return Reg(self.fn, target, self.text)
        signed = source.kind == "int"
        if "ptr" in (source.kind, target.kind):
            opcode = "ptrtoint" if source.kind == "ptr" else "inttoptr"
        elif source.kind == target.kind == "float":
            opcode = "fpext" if target.bits > source.bits else "fptrunc"
        elif source.kind == "float":
            opcode = "fptosi" if target.kind == "int" else "fptoui"
        elif target.kind == "float":
            opcode = "sitofp" if signed else "uitofp"
        else:
            opcode = "trunc" if target.bits < source.bits else "sext" if signed else "zext"
        return self.fn.compute(target, f"{opcode} {self} to {target.text}")

    def view(self, element: Ty) -> Reg:
        """The same bits, read as lanes of `element`."""
        target = element.vector(self.ty.bits * self.ty.lanes // element.bits)
        if target.text == self.ty.text:
            return Reg(self.fn, target, self.text)
        return self.fn.compute(target, f"bitcast {self} to {target.text}")

    def splat(self, lanes: int) -> Reg:
        if self.ty.lanes == lanes:
            return self
        if self.ty.lanes != 1:
            raise TypeError(f"cannot spread {self.ty} across {lanes} lanes")
        wide = self.ty.vector(lanes)
        if self.is_constant:
            return Reg(self.fn, wide, f"splat ({self})")
        first = self.fn.compute(wide, f"insertelement {wide.text} poison, {self}, i64 0")
        return self.fn.compute(wide, f"shufflevector {first}, {wide.text} poison, <{lanes} x i32> zeroinitializer")

    def lane(self, index: Reg | int) -> Reg:
        if self.ty.lanes == 1:
            return self
        return self.fn.compute(self.ty.scalar, f"extractelement {self}, {self.fn.coerce(index, I64)}")

    def with_lane(self, index: Reg | int, value: Operand) -> Reg:
        element = self.fn.coerce(value, self.ty.scalar)
        if self.ty.lanes == 1:
            return element
        return self.fn.compute(self.ty, f"insertelement {self}, {element}, {self.fn.coerce(index, I64)}")

    def shuffle(self, picks: Sequence[int], other: Reg | None = None) -> Reg:
        """Picks lanes from this vector followed by `other`."""
        if len(picks) == 1:
            return (self if other is None or picks[0] < self.ty.lanes else other).lane(picks[0] % self.ty.lanes)
        second = f"{self.ty.text} poison" if other is None else other
        mask = self.fn.constants(I32, picks)
        return self.fn.compute(self.ty.vector(len(picks)), f"shufflevector {self}, {second}, {mask}")

    def frozen(self) -> Reg:
        """The same value, which LLVM cannot see the making of."""
        return self.fn.emit(self.ty, f"freeze {self}")

    def any(self) -> Reg:
        return self if self.ty.lanes == 1 else self.view(ty("uint", self.ty.lanes, 1)) != 0

    def offset(self, count: Reg | int, element: Ty = I8) -> Reg:
        """This pointer, `count` elements on. A vector of counts gives a vector of pointers."""
        if isinstance(count, int):
            if count == 0:
                return self
            count = self.fn.const(I64, count)
        operands = f"{self.ty.text} {self.text}, {count.ty.text} {count.text}"
        result = self.ty if count.ty.lanes == 1 else PTR.vector(count.ty.lanes)
        return self.fn.compute(result, f"getelementptr {element.scalar.text}, {operands}")
