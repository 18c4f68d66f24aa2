"""The loop IR as text that reads like Python."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from tracegrad.ir.dtypes import short_name
from tracegrad.loops import index as ix
from tracegrad.loops.index import Atom, Integer
from tracegrad.loops.nest import Check, Nest
from tracegrad.loops.scalars import Apply, Buffer, Literal, Load, Position, Scalar
from tracegrad.loops.steps import Branch, Contraction, Kernel, LoopProgram, Product, Repeat, Step, View

_INFIX = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "less": "<", "less_equal": "<=", "equal": "=="}


def format_program(program: LoopProgram) -> str:
    printer = _Printer()
    for prefix, group in (("in", program.inputs), ("const", program.constants), ("out", program.outputs)):
        printer.names.update({buffer: f"{prefix}{i}" for i, buffer in enumerate(group)})
    return "\n".join(printer.steps(program.steps))


def _indented(lines: Iterator[str], depth: int = 1) -> Iterator[str]:
    return ("  " * depth + line for line in lines)


class _Printer:
    def __init__(self) -> None:
        self.names: dict[Buffer, str] = {}
        # Within one nest: the expressions used twice, the names they have been given, and lines yet to be printed.
        self.shared: set[Scalar] = set()
        self.locals: dict[Scalar, str] = {}
        self.definitions: list[str] = []

    def name(self, buffer: Buffer) -> str:
        return self.names.setdefault(buffer, f"t{len(self.names)}")

    def steps(self, steps: Sequence[Step]) -> Iterator[str]:
        for step in steps:
            if isinstance(step, Kernel):
                yield f"kernel in {self.integer(step.rows)} rows:"
                yield from _indented(self.kernel(step))
            elif isinstance(step, Product):
                sizes = f"[{self.integers(step.shape)}] over {self.integer(step.depth)}"
                sizes += ", by Winograd" if isinstance(step, Contraction) and step.winograd else ""
                place = f" in {self.name(step.lodged_in)}" if step.lodged_in else ""
                yield f"{self.name(step.result)}{place} = {self.view(step.a)} @ {self.view(step.b)}, {sizes}"
                yield from _indented(self.kernel(step.epilogue))
                for kernel, parts in step.followers:
                    yield f"  followed in {self.integer(parts)} parts by:"
                    yield from _indented(self.steps([kernel]), 2)
            elif isinstance(step, Branch):
                for number, block in enumerate(step.blocks):
                    yield f"case {self.name(step.index)} == {number}:"
                    yield from _indented(self.steps(block))
            elif isinstance(step, Repeat):
                yield from self.repeat(step)
            else:
                results, operands = (", ".join(map(self.name, group)) for group in (step.results, step.operands))
                yield f"[{results}] = {step.node.op.name}({operands})"

    def repeat(self, loop: Repeat) -> Iterator[str]:
        until = f", until {self.name(loop.stop)}" if loop.stop else ""
        yield f"repeat {self.integer(loop.length)} times{', backwards' if loop.reverse else ''}{until}:"
        for carry in loop.carries:
            place = "in place" if carry.in_place else "by turns"
            yield f"  carry {self.name(carry.result)}: {self.name(carry.current)} -> {self.name(carry.next)}, {place}"
        for whole, row in (*loop.reads, *loop.writes):
            yield f"  {self.name(row)} is {self.name(whole)}[step]"
        yield from _indented(self.steps(loop.body))

    def view(self, view: View) -> str:
        text = f"{self.name(view.buffer)}[{self.integer(view.offset)}; strides {self.integers(view.strides)}]"
        self.locals, self.shared = {}, set()
        return f"({self.scalar(view.scale)} * {text})" if view.scale else text

    def kernel(self, kernel: Kernel) -> Iterator[str]:
        written = dict.fromkeys(store.buffer for nest in kernel.nests for store in nest.stores)
        for buffer in (buffer for buffer in written if buffer in kernel.private - kernel.registers):
            yield f"scratch {self.name(buffer)}: {short_name(buffer.dtype)}[{self.integers(buffer.shape)}]"
        for nest in kernel.nests:
            if nest.variables:
                yield f"for {', '.join(f'{self.atom(v)} < {self.integer(v.extent)}' for v in nest.variables)}:"
            yield from _indented(self.statements(nest, kernel.registers), bool(nest.variables))

    def statements(self, nest: Nest, registers: set[Buffer]) -> Iterator[str]:
        uses = Counter(operand for scalar in nest.scalars for operand in scalar.operands)
        self.locals = {}
        self.shared = {scalar for scalar, count in uses.items() if count > 1 and isinstance(scalar, Apply)}
        for statement in nest.statements:
            self.definitions = []
            if isinstance(statement, Check):
                line = f"check {self.scalar(statement.ok)}"
            else:
                buffer, offset, value, combine, _ = statement
                target = f"{self.name(buffer)}[{self.integer(offset)}]"
                operator = _INFIX.get(combine, combine) if combine else ""
                line = f"{'let ' if buffer in registers else ''}{target} {operator}= {self.scalar(value)}"
            yield from (*self.definitions, line)

    def scalar(self, x: Scalar) -> str:
        if isinstance(x, Literal):
            return str(x.value)
        if isinstance(x, Position):
            return f"({self.integer(x.index)})"
        if isinstance(x, Load):
            return f"{self.name(x.buffer)}[{self.integer(x.index)}{' if ' + self.scalar(x.guard) if x.guard else ''}]"
        assert isinstance(x, Apply)
        if x in self.locals:
            return self.locals[x]
        operands = [self.scalar(operand) for operand in x.operands]
        function = short_name(x.dtype) if x.name == "convert" else x.name
        text = f"({f' {_INFIX[x.name]} '.join(operands)})" if x.name in _INFIX else f"{function}({', '.join(operands)})"
        if x in self.shared:
            self.locals[x] = f"v{len(self.locals)}"
            self.definitions.append(f"let {self.locals[x]} = {text}")
        return self.locals.get(x, text)

    def integers(self, xs: Sequence[Integer]) -> str:
        return ", ".join(map(self.integer, xs))

    def integer(self, x: Integer) -> str:
        products = ([str(c)] * (c != 1 or not m) + [self.atom(atom) for atom in m] for m, c in ix.terms(x).items())
        return " + ".join("*".join(factors) for factors in products).replace("+ -", "- ")

    def atom(self, atom: Atom) -> str:
        if isinstance(atom, ix.Var):
            return f"i{atom.depth}"
        if isinstance(atom, ix.Size):
            return self.name(atom.buffer)
        if isinstance(atom, ix.Data):
            return self.scalar(atom.scalar)
        symbol = "//" if isinstance(atom, ix.Quotient) else "%"
        return f"(({self.integer(atom.dividend)}) {symbol} {self.integer(atom.divisor)})"
