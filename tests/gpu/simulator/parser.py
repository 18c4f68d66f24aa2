"""From PTX text to a flat list of instructions for each kernel, with names resolved and calls inlined."""

import itertools
import re
from collections import ChainMap
from typing import NamedTuple

import numpy as np

from tests.gpu.simulator.rules import TYPES

_HEADER = re.compile(r"\.(entry|func)\s*(?:\(([^)]*)\))?\s*([\w$]+)\s*(?:\(([^)]*)\))?([^{;]*)([{;])")
_STATEMENT = re.compile(r"\s*(?:([{}])|([\w$]+):(?!:)|([^;]+);)")
_INSTRUCTION = re.compile(r"(?:@(!?[%\w$]+)\s+)?([\w.:]+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\{[^}]*\}|\[[^]]*\]|\([^)]*\)|[^,\s]+")
_VARIABLE = re.compile(
    r"\.(global|const|shared|local|param)\s+(?:\.align\s+(\d+)\s+)?\.(\w+)\s+(?:\.ptr[.\w\s]*?\.align\s+\d+\s+)?"
    r"([\w$]+)(?:\[(\d+)\])?(?:\s*=\s*\{?([^;}]*))?"
)
SPECIAL_REGISTERS = [
    *(f"%{name}.{axis}" for name in ("tid", "ntid", "ctaid", "nctaid") for axis in "xyz"),
    *(f"%lanemask_{relation}" for relation in ("eq", "lt", "le", "gt", "ge")),
    "%laneid",
]
VARIABLE_BITS = 24


class Register(NamedTuple):
    key: str
    bits: int
    negated: bool = False


class Address(NamedTuple):
    base: object
    offset: int


class Variable(NamedTuple):
    name: str
    space: str
    size: int
    align: int
    address: int  # in its own space; of a kernel's parameter, the offset among the arguments
    initial: bytes


class Instruction(NamedTuple):
    """An operand is a `Register`, a `Variable`, an `Address`, the text of a number, or a list of those."""

    opcode: str
    operands: list
    text: str = ""


class Function(NamedTuple):
    is_kernel: bool
    results: list
    parameters: list
    directives: str
    body: str


def number(text, dtype):
    """A literal, as an array of one element."""
    if text[:2] in ("0f", "0F", "0d", "0D"):
        value = np.frombuffer(bytes.fromhex(text[2:])[::-1], "f4" if text[1] in "fF" else "f8")
        return value.view(dtype) if value.itemsize == dtype.itemsize else value.astype(dtype)
    if "." in text:
        return np.array([float(text)], dtype)
    value = int(text.rstrip("U"), 0)
    if dtype.kind == "b":
        return np.array([value != 0])
    return np.array([value % 256**dtype.itemsize], f"u{dtype.itemsize}").view(dtype)


def _variable(match, address):
    space, align, element, name, count, values = match.groups()
    dtype = TYPES[element]
    initial = b"".join(number(value.strip(), dtype).tobytes() for value in values.split(",")) if values else b""
    return Variable(name, space, dtype.itemsize * int(count or 1), int(align or dtype.itemsize), address, initial)


class Module:
    def __init__(self, text):
        text = re.sub(r"//[^\n]*|/\*.*?\*/", "", text, flags=re.DOTALL)
        self.functions, self.variables, position = {}, [], 0
        while True:
            header = _HEADER.search(text, position)
            self.variables += _VARIABLE.finditer(text, position, header.start() if header else len(text))
            if not header:
                return
            kind, results, name, parameters, directives, opening = header.groups("")
            position = header.end()
            if opening == "{":
                position = _closing_brace(text, position)
                declared = (list(_VARIABLE.finditer(part)) for part in (results, parameters))
                self.functions[name] = Function(kind == "entry", *declared, directives, text[header.end() : position])


def _closing_brace(text, start):
    end = text.index("}", start)
    depth = text.count("{", start, end)
    while depth:
        start, end = end, text.index("}", end + 1)
        depth += text.count("{", start, end) - 1
    return end


class Listing:
    """A kernel's `instructions`, and the `variables` that they name. Only a branch has a guard: its second operand."""

    def __init__(self, module, name, tables):
        self.functions, self.instructions, self.variables = module.functions, [], set()
        self._serial, self._callers = itertools.count(), []
        self._slots = itertools.count(1)
        self._outermost = {key: Register(key, 32) for key in SPECIAL_REGISTERS} | {"_": Register("_", 0)} | tables
        self._unused = {match[4]: match for match in module.variables if match[4] not in tables}
        parameters = [_variable(match, 8 * i) for i, match in enumerate(self.functions[name].parameters)]
        self._inline(name, [parameter._replace(space="argument") for parameter in parameters])
        self._emit("exit")

    def _emit(self, opcode, *operands, text=""):
        self.instructions.append(Instruction(opcode, list(operands), text))

    def _inline(self, name, arguments):
        if name in self._callers or name not in self.functions:
            raise NotImplementedError(f"a call of {name}, which is recursive or not defined")
        self._callers.append(name)
        function, instance = self.functions[name], next(self._serial)
        names = (match[4] for match in function.results + function.parameters)
        scope = ChainMap(dict(zip(names, arguments, strict=True)), self._outermost)
        for brace, label, statement in _STATEMENT.findall(function.body):
            if brace:
                scope = scope.new_child() if brace == "{" else scope.parents
            elif label:
                self._emit("label", (instance, label))
            elif statement[0] == ".":
                self._declare(statement, scope)
            else:
                self._instruction(" ".join(statement.split()), scope, instance)
        self._emit("label", (instance, "return"))
        self._callers.pop()

    def _declare(self, statement, scope):
        if match := re.fullmatch(r"\.reg\s+\.(\w+)\s+(.*)", statement, re.DOTALL):
            bits, serial = 1 if match[1] == "pred" else 8 * TYPES[match[1]].itemsize, next(self._serial)
            for stem, count in re.findall(r"([%\w$]+)(?:<(\d+)>)?", match[2]):
                names = [f"{stem}{i}" for i in range(int(count))] if count else [stem]
                scope.maps[0].update({name: Register(f"{name}/{serial}:{bits}", bits) for name in names})
        elif match := _VARIABLE.fullmatch(statement.strip()):
            scope[match[4]] = _variable(match, next(self._slots) << VARIABLE_BITS)
        elif not statement.startswith(".pragma"):
            raise NotImplementedError(f"the directive {statement}")

    def _instruction(self, text, scope, instance):
        guard, opcode, rest = _INSTRUCTION.fullmatch(text).groups()
        operands, stem = _OPERAND.findall(rest), opcode.removesuffix(".uni")
        condition = [self._operand(guard, scope)] if guard else []
        if stem in ("bra", "ret"):
            return self._emit("bra", (instance, operands[0] if operands else "return"), *condition, text=text)
        if guard:
            after = (next(self._serial), "skip")
            self._emit("bra", after, condition[0]._replace(negated=not condition[0].negated), text=text)
        if stem == "call":
            (callee,) = (operand for operand in operands if operand[0] != "(")
            lists = (self._operand(operand, scope) for operand in operands if operand[0] == "(")
            self._inline(callee, list(itertools.chain(*lists)))
        else:
            self._emit(opcode, *(self._operand(operand, scope) for operand in operands), text=text)
        if guard:
            self._emit("label", after)

    def _operand(self, text, scope):
        if text[0] in "-0123456789":
            return text
        if text[0] in "{(" or "|" in text:
            return [self._operand(part, scope) for part in re.findall(r"[^{}()|,\s]+", text)]
        if text[0] == "[":
            base, _, offset = text[1:-1].partition("+")
            return Address(self._operand(base.strip(), scope), int(offset or "0", 0))
        if text[0] == "!":
            return scope[text[1:]]._replace(negated=True)
        for names in scope.maps:
            if text in names:
                if type(found := names[text]) is Variable:
                    self.variables.add(found)
                return found
        if text not in self._unused:
            raise NotImplementedError(f"the operand {text}")
        self._outermost[text] = _variable(self._unused[text], next(self._slots) << VARIABLE_BITS)
        return self._operand(text, scope)


def place_tables(module, memory):
    """Gives the module's global and constant variables their addresses in `memory`, and their values."""
    tables = {}
    for match in module.variables:
        if match[1] != "shared":
            table = _variable(match, 0)
            table = tables[table.name] = table._replace(address=memory.allocate(table.size))
            memory.write(table.address, table.initial.ljust(table.size, b"\0"))
            region = memory.find(table.address)
            region.name, region.space, region.align = table.name, table.space, table.align
    return tables
