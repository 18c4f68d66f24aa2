"""A function under construction: constants, calls, memory and control flow."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from tracegrad.loops.llvm.masks import safe_mask
from tracegrad.loops.llvm.values import BOOL, I32, I64, PTR, VOID, Operand, Reg, Ty, literal
from tracegrad.loops.llvm.variables import Variable

if TYPE_CHECKING:
    from tracegrad.loops.llvm.module import Module

# The attributes of code that is quicker to compile than to run.
UNOPTIMIZED = "optnone noinline"


class Loop:
    """The ways out of a `Function.forever` block."""

    def __init__(self, fn: Function, start: str, end: str) -> None:
        self._fn, self._start, self._end = fn, start, end

    def leave_if(self, condition: Reg) -> None:
        self._fn.jump_if(condition, self._end)

    def repeat_if(self, condition: Reg) -> None:
        self._fn.jump_if(condition, self._start)


class Function:
    """One function under construction. Made by `Module.function`."""

    def __init__(self, module: Module, result: Ty, parameters: Sequence[Ty]) -> None:
        self.module, self.result = module, result
        self.args = [Reg(self, parameter, f"%a{i}") for i, parameter in enumerate(parameters)]
        self.types = {arg.text: arg.ty for arg in self.args}  # of all values, by name
        self.variables: dict[str, Ty] = {}  # by the name of the address
        self.allocations: dict[str, str] = {}
        self.lines: list[str] = []
        self._count = 0
        self.current_block = self._first_block = "entry"
        self._computed: dict[str, Reg] = {}  # in this block, by the instruction's text
        self.attributes = ""

    def line(self, text: str) -> None:
        self.lines.append(text)

    def emit(self, result: Ty, text: str) -> Reg:
        self._count += 1
        name = f"%v{self._count}"
        self.lines.append(f"{name} = {text}")
        self.types[name] = result
        return Reg(self, result, name)

    def compute(self, result: Ty, text: str) -> Reg:
        """An instruction whose operands decide its value, so that a block needs it only once."""
        known = self._computed.get(text)
        if known is None:
            known = self._computed[text] = self.emit(result, text)
        return known if known.ty is result else Reg(self, result, known.text)

    def body(self) -> str:
        last = "ret void" if self.result is VOID else "unreachable"
        return "\n  ".join(["{", f"{self._first_block}:", *self.allocations.values(), *self.lines, last]) + "\n}"

    def take_back(self, start: int, block: str) -> list[str]:
        """Removes the lines from `start` on, which was in `block`."""
        taken, self.lines[start:] = self.lines[start:], []
        self.current_block, self._computed = block, {}
        return taken

    def continuation(self, block: str) -> Function:
        """An empty function that lines from `block` on can be moved to, with no clash of names."""
        other = Function(self.module, self.result, ())
        other.current_block = other._first_block = block
        other._count, other.attributes = self._count, self.attributes
        return other

    # Values

    def const(self, target: Ty, value: float) -> Reg:
        text = literal(target, value)
        return Reg(self, target, text if target.lanes == 1 else f"splat ({target.scalar.text} {text})")

    def constants(self, element: Ty, values: Sequence[float]) -> Reg:
        """A vector with one value a lane."""
        if len(values) == 1:
            return self.const(element.scalar, values[0])
        items = ", ".join(f"{element.scalar.text} {literal(element, value)}" for value in values)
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
        first = None
        for value in values:
            if isinstance(value, Reg):
                first, lanes = first or value.ty, lanes if lanes > value.ty.lanes else value.ty.lanes
        assert first, "one operand must be a register"
        target = first if first.lanes == lanes else first.vector(lanes)
        return [self.coerce(value, target) for value in values]

    def select(self, condition: Reg, if_true: Operand, if_false: Operand) -> Reg:
        a, b = self.unify(if_true, if_false, lanes=condition.ty.lanes)
        if a.ty.kind == "float" and "neon" in self.module.features:
            # Or LLVM makes `x < c ? x : c` an fminnm, which gives NaN where x is a signalling one.
            a, b = (self.compute(x.ty, f"freeze {x}") for x in (a, b))
        return self.compute(a.ty, f"select {condition}, {a}, {b}")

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

    def assembly(self, template: str, result: Ty, constraints: str, *args: Reg) -> Reg:
        """An instruction of the target's, which is never dropped, duplicated into branches or reordered."""
        text = (
            f'call {result.text} asm sideeffect "{template}", "{constraints}"({", ".join(map(str, args))}) convergent'
        )
        if result is VOID:
            self.line(text)
            return Reg(self, VOID, "")
        return self.emit(result, text)

    # Memory. Accesses assume the alignment of one lane, unless they are `aligned` to all.

    def address_in(self, address: Reg, space: int) -> Reg:
        """The number that an address has in its own address space."""
        there = self.emit(PTR, f"addrspacecast {address} to ptr addrspace({space})")
        return self.emit(I64, f"ptrtoint ptr addrspace({space}) {there.text} to i64")

    def load_aligned(self, target: Ty, address: Reg) -> Reg:
        return self.emit(target, f"load {target.text}, {address}, align {target.bytes * target.lanes}")

    def store_aligned(self, value: Reg, address: Reg) -> None:
        self.line(f"store {value}, {address}, align {value.ty.bytes * value.ty.lanes}")

    def stack(self, element: Ty, count: int = 1, align: int | None = 64) -> Reg:
        self._count += 1
        name, alignment = f"%v{self._count}", f", align {align}" if align else ""
        self.allocations[name], self.types[name] = f"{name} = alloca {element.text}, i64 {count}{alignment}", PTR
        return Reg(self, PTR, name)

    def variable(self, target: Ty, initial: Operand | None = None) -> Variable:
        variable = Variable(self, target)
        if initial is not None:
            variable.set(initial)
        return variable

    def load(self, target: Ty, address: Reg, mask: Reg | None = None) -> Reg:
        """Reads adjacent lanes, or gathers from a vector of addresses. Masked-off lanes touch nothing and are 0."""
        if mask is None and address.ty.lanes == 1:
            # LLVM's quick code generator would fold the load of one float into a select's blend, which reads 16 bytes.
            is_apart = self.attributes == UNOPTIMIZED and target.kind == "float" and target.lanes == 1
            return self.emit(target, f"load {'volatile ' * is_apart}{target.text}, {address}, align {target.bytes}")
        if mask is not None and target.lanes == 1:
            value = self.variable(target, 0)
            with self.when(mask):
                value.set(self.load(target, address))
            return value.get()
        kind = "load" if address.ty.lanes == 1 else "gather"
        if kind == "load" and mask is not None:
            mask = safe_mask(self.coerce(mask, BOOL.vector(target.lanes)), target)
            if mask is None:
                return self.const(target, 0)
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

    def fence(self) -> None:
        self.line("fence seq_cst")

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
        self.line(f"br label %{target}")
        self._open(then_open)

    def _open(self, block: str) -> None:
        self.lines.append(f"{block}:")
        self.current_block, self._computed = block, {}

    def jump_if(self, condition: Reg, target: str) -> None:
        onward = self._label()
        self._branch(condition, target, onward)
        self._open(onward)

    def ret(self, value: Operand | None = None) -> None:
        self.line("ret void" if value is None else f"ret {self.coerce(value, self.result)}")
        self._open(self._label())

    @contextmanager
    def when(self, condition: Reg, unlikely: bool = False) -> Iterator[None]:
        inside, end = self._label(), self._label()
        self._branch(condition, inside, end, unlikely)
        self._open(inside)
        yield
        self._jump(end, end)

    def choose(self, condition: Reg, if_true: Callable[[], object], if_false: Callable[[], object]) -> None:
        first, second, end = self._label(), self._label(), self._label()
        self._branch(condition, first, second)
        self._open(first)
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
    def loop(
        self, start: Reg | int, stop: Reg | int, step: Reg | int = 1, runs: bool = False, opaque: bool = False
    ) -> Iterator[Reg]:
        """`for i in range(start, stop, step)`, with a positive step. `runs` promises at least one iteration.

        LLVM cannot tell how an `opaque` counter moves, so it leaves indices as they are written. Its search for
        cheaper ones can be a third of a kernel's time to compile.
        """
        counter = next((x.ty for x in (start, stop, step) if isinstance(x, Reg) and x.ty.bits == 32), I64)
        first, last = self.coerce(start, counter), self.coerce(stop, counter)
        before, inside, end = self.current_block, self._label(), self._label()
        if runs or (isinstance(start, int) and isinstance(stop, int) and start < stop):
            self._jump(inside, inside)
        else:
            self._branch(first >= last, end, inside)
            self._open(inside)
        phi, index = len(self.lines), self.emit(counter, f"phi {counter.text} [{first.text}, %{before}]")
        yield index
        following = self.emit(counter, f"add nsw {index}, {self.coerce(step, counter).text}")
        following = following.frozen() if opaque else following
        self.lines[phi] += f", [{following.text}, %{self.current_block}]"
        self._branch(following < last, inside, end)
        self._open(end)
