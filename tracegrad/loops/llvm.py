"""Writes LLVM IR as text. LLVM's syntax lives here alone: generators use operators and `with` blocks.

Text is about twenty times quicker to produce than `llvmlite.ir` objects.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, Literal, TypeAlias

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

    def __repr__(self) -> str:
        return self.text

    def vector(self, lanes: int) -> Ty:
        return ty(self.kind, self.bits, lanes)

    def of_kind(self, kind: Kind) -> Ty:
        return ty(kind, self.bits, self.lanes)

    @property
    def scalar(self) -> Ty:
        return ty(self.kind, self.bits, 1)

    @property
    def bytes(self) -> int:
        """The size of one lane."""
        return self.bits // 8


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
_SYMBOL = re.compile(r"[A-Za-z_][\w.]*", re.ASCII)


def _operator(symbol: str, reflected: bool = False) -> Callable[[Reg, Any], Reg]:
    compares = symbol in _COMPARISONS
    opcodes = _COMPARISONS[symbol] if compares else _ARITHMETIC[symbol]

    def apply(self: Reg, other: Operand) -> Reg:
        a, b = self.fn.unify(other, self) if reflected else self.fn.unify(self, other)
        opcode = opcodes[_OPCODE_COLUMN.get(a.ty.kind, 2)]
        if opcode is None:
            raise TypeError(f"{symbol} is not defined for {a.ty}")
        return self.fn.emit(BOOL.vector(a.ty.lanes) if compares else a.ty, f"{opcode} {a}, {b.text}")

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
        return self.fn.emit(self.ty, f"fneg {self}") if self.ty.kind == "float" else 0 - self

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
        return self.fn.emit(target, f"{opcode} {self} to {target.text}")

    def view(self, element: Ty) -> Reg:
        """The same bits, read as lanes of `element`."""
        target = element.vector(self.ty.bits * self.ty.lanes // element.bits)
        if target.text == self.ty.text:
            return Reg(self.fn, target, self.text)
        return self.fn.emit(target, f"bitcast {self} to {target.text}")

    def splat(self, lanes: int) -> Reg:
        if self.ty.lanes == lanes:
            return self
        if self.ty.lanes != 1:
            raise TypeError(f"cannot spread {self.ty} across {lanes} lanes")
        wide = self.ty.vector(lanes)
        if self.is_constant:
            return Reg(self.fn, wide, f"splat ({self})")
        first = self.fn.emit(wide, f"insertelement {wide.text} poison, {self}, i64 0")
        return self.fn.emit(wide, f"shufflevector {first}, {wide.text} poison, <{lanes} x i32> zeroinitializer")

    def lane(self, index: Reg | int) -> Reg:
        if self.ty.lanes == 1:
            return self
        return self.fn.emit(self.ty.scalar, f"extractelement {self}, {self.fn.coerce(index, I64)}")

    def with_lane(self, index: Reg | int, value: Operand) -> Reg:
        element = self.fn.coerce(value, self.ty.scalar)
        if self.ty.lanes == 1:
            return element
        return self.fn.emit(self.ty, f"insertelement {self}, {element}, {self.fn.coerce(index, I64)}")

    def shuffle(self, picks: Sequence[int], other: Reg | None = None) -> Reg:
        """Picks lanes from this vector followed by `other`."""
        if len(picks) == 1:
            return (self if other is None or picks[0] < self.ty.lanes else other).lane(picks[0] % self.ty.lanes)
        second = f"{self.ty.text} poison" if other is None else other
        mask = self.fn.constants(I32, picks)
        return self.fn.emit(self.ty.vector(len(picks)), f"shufflevector {self}, {second}, {mask}")

    def any(self) -> Reg:
        return self if self.ty.lanes == 1 else self.view(ty("uint", self.ty.lanes, 1)) != 0

    def offset(self, count: Reg | int, element: Ty = I8) -> Reg:
        """This pointer, `count` elements on. A vector of counts gives a vector of pointers."""
        if isinstance(count, int):
            if count == 0:
                return self
            count = self.fn.const(I64, count)
        lanes = max(self.ty.lanes, count.ty.lanes)
        return self.fn.emit(PTR.vector(lanes), f"getelementptr {element.scalar.text}, {self}, {count}")


class Variable:
    """A mutable local. It starts on the stack, and LLVM promotes it to a register."""

    def __init__(self, fn: Function, ty: Ty) -> None:
        self.fn, self.ty = fn, ty
        self.address = fn.stack(ty, align=None)

    def get(self) -> Reg:
        return self.fn.emit(self.ty, f"load {self.ty.text}, {self.address}")

    def set(self, value: Operand) -> None:
        self.fn.line(f"store {self.fn.coerce(value, self.ty)}, {self.address}")


class Loop:
    """The ways out of a `Function.forever` block."""

    def __init__(self, fn: Function, start: str, end: str) -> None:
        self._fn, self._start, self._end = fn, start, end

    def leave_if(self, condition: Reg) -> None:
        self._fn.jump_if(condition, self._end)

    def repeat_if(self, condition: Reg) -> None:
        self._fn.jump_if(condition, self._start)


def _literal(element: Ty, value: float) -> str:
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


class Function:
    """One function under construction. Made by `Module.function`."""

    def __init__(self, module: Module, result: Ty, parameters: Sequence[Ty]) -> None:
        self.module, self.result = module, result
        self.args = [Reg(self, parameter, f"%a{i}") for i, parameter in enumerate(parameters)]
        self._entry: list[str] = []
        self._lines: list[str] = []
        self._count = 0

    def line(self, text: str) -> None:
        self._lines.append(text)

    def emit(self, result: Ty, text: str) -> Reg:
        self._count += 1
        name = f"%v{self._count}"
        self._lines.append(f"{name} = {text}")
        return Reg(self, result, name)

    def body(self) -> str:
        last = "ret void" if self.result is VOID else "unreachable"
        return "\n  ".join(["{", *self._entry, *self._lines, last]) + "\n}"

    # Values

    def const(self, target: Ty, value: float) -> Reg:
        return Reg(self, target.scalar, _literal(target, value)).splat(target.lanes)

    def constants(self, element: Ty, values: Sequence[float]) -> Reg:
        """A vector with one value a lane."""
        if len(values) == 1:
            return self.const(element.scalar, values[0])
        items = ", ".join(f"{element.scalar.text} {_literal(element, value)}" for value in values)
        return Reg(self, element.vector(len(values)), f"<{items}>")

    def symbol(self, name: str) -> Reg:
        """The address of a function or of data that the module defines or declares."""
        return Reg(self, PTR, f"@{name}")

    def coerce(self, value: Operand, target: Ty) -> Reg:
        if not isinstance(value, Reg):
            return self.const(target, value)
        if value.ty is target:
            return value
        if value.ty.scalar.text != target.scalar.text:
            raise TypeError(f"expected {target}, got {value.ty}")
        return Reg(self, target, value.splat(target.lanes).text)

    def unify(self, *values: Operand, lanes: int = 1) -> list[Reg]:
        """Gives all the first register's element type and the widest one's lanes."""
        types = [value.ty for value in values if isinstance(value, Reg)]
        target = types[0].vector(max(lanes, *(t.lanes for t in types)))
        return [self.coerce(value, target) for value in values]

    def select(self, condition: Reg, if_true: Operand, if_false: Operand) -> Reg:
        a, b = self.unify(if_true, if_false, lanes=condition.ty.lanes)
        return self.emit(a.ty, f"select {condition}, {a}, {b}")

    def minimum(self, a: Operand, b: Operand) -> Reg:
        """The smaller operand, or `b` when they are unordered."""
        x, y = self.unify(a, b)
        return self.select(x < y, x, y)

    def maximum(self, a: Operand, b: Operand) -> Reg:
        """The larger operand, or `b` when they are unordered."""
        x, y = self.unify(a, b)
        return self.select(x > y, x, y)

    def intrinsic(self, name: str, *operands: Operand) -> Reg:
        """`llvm.<name>`, whose operands and result share one type: sqrt, fabs, fma, floor, copysign, ctpop..."""
        args = self.unify(*operands)
        return self.call(f"llvm.{name}.{args[0].ty.suffix}", args[0].ty, *args)

    def call(self, callee: str | Reg, result: Ty, *args: Reg) -> Reg:
        """Calls through a pointer, or by name. A name that the module does not define is linked at load time."""
        if isinstance(callee, str):
            self.module.declare(callee, result, [arg.ty for arg in args])
            callee = self.symbol(callee)
        text = f"call {result.text} {callee.text}({', '.join(map(str, args))})"
        if result is VOID:
            self.line(text)
            return Reg(self, VOID, "")
        return self.emit(result, text)

    # Memory. Accesses assume the alignment of one lane.

    def stack(self, element: Ty, count: int = 1, align: int | None = 64) -> Reg:
        self._count += 1
        alignment = f", align {align}" if align else ""
        self._entry.append(f"%v{self._count} = alloca {element.text}, i64 {count}{alignment}")
        return Reg(self, PTR, f"%v{self._count}")

    def variable(self, target: Ty, initial: Operand | None = None) -> Variable:
        variable = Variable(self, target)
        if initial is not None:
            variable.set(initial)
        return variable

    def load(self, target: Ty, address: Reg, mask: Reg | None = None) -> Reg:
        """Reads adjacent lanes, or gathers from a vector of addresses. Masked-off lanes touch nothing and are 0."""
        if mask is None and address.ty.lanes == 1:
            return self.emit(target, f"load {target.text}, {address}, align {target.bytes}")
        if mask is not None and target.lanes == 1:
            value = self.variable(target, 0)
            with self.when(mask):
                value.set(self.load(target, address))
            return value.get()
        kind = "load" if address.ty.lanes == 1 else "gather"
        name = f"llvm.masked.{kind}.{target.suffix}.{address.ty.suffix}"
        lanes = self.coerce(True if mask is None else mask, BOOL.vector(target.lanes))
        return self.call(name, target, address, self.const(I32, target.bytes), lanes, self.const(target, 0))

    def store(self, value: Reg, address: Reg, mask: Reg | None = None) -> None:
        if mask is None and address.ty.lanes == 1:
            self.line(f"store {value}, {address}, align {value.ty.bytes}")
        elif mask is not None and value.ty.lanes == 1:
            with self.when(mask):
                self.store(value, address)
        else:
            kind = "store" if address.ty.lanes == 1 else "scatter"
            name = f"llvm.masked.{kind}.{value.ty.suffix}.{address.ty.suffix}"
            lanes = self.coerce(True if mask is None else mask, BOOL.vector(value.ty.lanes))
            self.call(name, VOID, value, address, self.const(I32, value.ty.bytes), lanes)

    def prefetch(self, address: Reg, write: bool = False, locality: int = 3) -> None:
        self.call("llvm.prefetch.p0", VOID, address, *(self.const(I32, n) for n in (write, locality, 1)))

    def atomic_load(self, target: Ty, address: Reg, order: str = "acquire") -> Reg:
        return self.emit(target, f"load atomic {target.text}, {address} {order}, align {target.bytes}")

    def atomic_store(self, value: Reg, address: Reg, order: str = "release") -> None:
        self.line(f"store atomic {value}, {address} {order}, align {value.ty.bytes}")

    def atomic_update(self, operation: str, address: Reg, value: Reg, order: str = "seq_cst") -> Reg:
        """Applies add, sub, xchg, or, max... and returns the old value."""
        return self.emit(value.ty, f"atomicrmw {operation} {address}, {value} {order}")

    def compare_exchange(self, address: Reg, expected: Operand, new: Operand) -> Reg:
        """Stores `new` if the address holds `expected`, and says whether it did."""
        old, new = self.unify(expected, new)
        pair = self.emit(VOID, f"cmpxchg {address}, {old}, {new} seq_cst seq_cst")
        return self.emit(BOOL, f"extractvalue {{{old.ty.text}, i1}} {pair.text}, 1")

    # Control flow

    def _label(self) -> str:
        self._count += 1
        return f"b{self._count}"

    def _branch(self, condition: Reg, if_true: str, if_false: str, unlikely: bool = False) -> None:
        weights = ', !prof !{!"branch_weights", i32 1, i32 2000}' if unlikely else ""
        self.line(f"br {condition}, label %{if_true}, label %{if_false}{weights}")

    def _jump(self, target: str, then_open: str) -> None:
        self._lines += (f"br label %{target}", f"{then_open}:")

    def jump_if(self, condition: Reg, target: str) -> None:
        onward = self._label()
        self._branch(condition, target, onward)
        self.line(f"{onward}:")

    def ret(self, value: Operand | None = None) -> None:
        self.line("ret void" if value is None else f"ret {self.coerce(value, self.result)}")
        self.line(f"{self._label()}:")

    @contextmanager
    def when(self, condition: Reg, unlikely: bool = False) -> Iterator[None]:
        inside, end = self._label(), self._label()
        self._branch(condition, inside, end, unlikely)
        self.line(f"{inside}:")
        yield
        self._jump(end, end)

    def choose(self, condition: Reg, if_true: Callable[[], object], if_false: Callable[[], object]) -> None:
        first, second, end = self._label(), self._label(), self._label()
        self._branch(condition, first, second)
        self.line(f"{first}:")
        if_true()
        self._jump(end, second)
        if_false()
        self._jump(end, end)

    @contextmanager
    def forever(self) -> Iterator[Loop]:
        start, end = self._label(), self._label()
        self._jump(start, start)
        yield Loop(self, start, end)
        self._jump(start, end)

    @contextmanager
    def loop(self, start: Reg | int, stop: Reg | int, step: Reg | int = 1, runs: bool = False) -> Iterator[Reg]:
        """`for i in range(start, stop, step)`, with a positive step. `runs` promises at least one iteration."""
        first, last = self.coerce(start, I64), self.coerce(stop, I64)
        before, inside, latch, end = self._label(), self._label(), self._label(), self._label()
        if not (runs or (isinstance(start, int) and isinstance(stop, int) and start < stop)):
            self.jump_if(first >= last, end)
        self._jump(before, before)
        self._jump(inside, inside)
        index = self.emit(I64, f"phi i64 [{first.text}, %{before}], [%{latch}.next, %{latch}]")
        yield index
        self._jump(latch, latch)
        self.line(f"%{latch}.next = add nsw {index}, {self.coerce(step, I64).text}")
        self._branch(Reg(self, I64, f"%{latch}.next") < last, inside, end)
        self.line(f"{end}:")


class Module:
    """A unit of compilation. `str()` gives its text. `features` names what the target's instruction set has."""

    def __init__(self, features: frozenset[str] = frozenset(), attributes: str = "") -> None:
        self.features = features
        self._attributes = f"nounwind {attributes}"
        self._definitions: dict[str, str] = {}
        self._declarations: dict[str, str] = {}
        self._names_by_text: dict[str, str] = {}

    def __str__(self) -> str:
        declarations = (text for name, text in self._declarations.items() if name not in self._definitions)
        return "\n\n".join([*self._definitions.values(), "\n".join(declarations)]) + "\n"

    def defines(self, name: str) -> bool:
        return name in self._definitions

    @property
    def imports(self) -> list[str]:
        """The symbols that must be supplied when the module is loaded."""
        return [name for name in self._declarations if name not in self._definitions and not name.startswith("llvm.")]

    def declare(self, name: str, result: Ty, parameters: Sequence[Ty]) -> None:
        if name not in self._declarations:
            self._declarations[_checked(name)] = f"declare {result.text} @{name}({', '.join(map(str, parameters))})"

    def declare_data(self, name: str) -> None:
        self._declarations[_checked(name)] = f"@{name} = external global i8"

    def zeroed_data(self, name: str, size: int) -> None:
        self._definitions[_checked(name)] = f"@{name} = global [{size} x i8] zeroinitializer, align 128"

    def table(self, name: str, element: Ty, values: Sequence[float]) -> None:
        items = ", ".join(f"{element.text} {_literal(element, value)}" for value in values)
        array = f"[{len(values)} x {element.text}] [{items}]"
        self._definitions[_checked(name)] = f"@{name} = private constant {array}, align 64"

    @contextmanager
    def function(self, name: str, result: Ty, parameters: Sequence[Ty], export: bool = False) -> Iterator[Function]:
        self._definitions[_checked(name)] = ""  # claimed now, so that the body may call itself
        fn = Function(self, result, parameters)
        yield fn
        self._define(name, fn, fn.body(), export)

    def add_unique(self, prefix: str, fn: Function) -> str:
        """Adds a finished function, unless an identical one is there already, and returns the name to call."""
        body = fn.body()
        if body not in self._names_by_text:
            name = self._names_by_text[body] = _checked(f"{prefix}{len(self._names_by_text)}")
            self._define(name, fn, body, export=False)
        return self._names_by_text[body]

    def _define(self, name: str, fn: Function, body: str, export: bool) -> None:
        linkage = "" if export else "internal "
        signature = f"{fn.result.text} @{name}({', '.join(map(str, fn.args))})"
        self._definitions[name] = f"define {linkage}{signature} {self._attributes} {body}"


def _checked(name: str) -> str:
    if not _SYMBOL.fullmatch(name):
        raise ValueError(f"{name!r} is not a plain symbol name")
    return name
