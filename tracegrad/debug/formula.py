"""Writes a graph as the Python that it computes: formulas, loops and branches."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from tracegrad import ops
from tracegrad.ir import Constant, Dim, Graph, Node, Op, Shape, Value
from tracegrad.ir.dtypes import BOOL, short_name
from tracegrad.ops.foreign import argument_count
from tracegrad.ops.loop import ENDLESS, Layout

_WIDTH = 72  # a longer formula gets a name
_LISTED_ELEMENTS = 6
_COMPARISON, _OR, _XOR, _AND, _SHIFT, _SUM, _PRODUCT, _SIGN, _POWER, _ATOM = range(10)
_INFIX: dict[Op, tuple[str, int]] = {
    ops.equal: ("==", _COMPARISON),
    ops.not_equal: ("!=", _COMPARISON),
    ops.less: ("<", _COMPARISON),
    ops.less_equal: ("<=", _COMPARISON),
    ops.bitwise_or: ("|", _OR),
    ops.bitwise_xor: ("^", _XOR),
    ops.bitwise_and: ("&", _AND),
    ops.left_shift: ("<<", _SHIFT),
    ops.right_shift: (">>", _SHIFT),
    ops.add: ("+", _SUM),
    ops.subtract: ("-", _SUM),
    ops.multiply: ("*", _PRODUCT),
    ops.divide: ("/", _PRODUCT),
    ops.floor_divide: ("//", _PRODUCT),
    ops.remainder: ("%", _PRODUCT),
    ops.dot: ("@", _PRODUCT),
    ops.power: ("**", _POWER),
}
_PREFIX: dict[Op, str] = {ops.negative: "-", ops.invert: "~"}
_RENAMED: dict[Op, str] = {ops.select: "where", ops.absolute: "abs", ops.iota: "arange"}


class Term(NamedTuple):
    text: str
    level: int = _ATOM  # how tightly it binds
    depth: int = 0  # of operations inside one another; a name or a number has none
    truth: str = ""  # if it only turns a condition into a branch's index, or into a loop's length: that condition

    def within(self, level: int) -> str:
        return self.text if self.level >= level else f"({self.text})"


def type_of(value: Value) -> str:
    return f"{short_name(value.dtype)}[{', '.join('?' if isinstance(n, Value) else str(n) for n in value.shape)}]"


def is_hidden(node: Node) -> bool:
    """Broadcasts that NumPy would make by itself, and reshapes that only add or drop axes of length 1."""
    if node.op is ops.reshape:
        before, after = ([n for n in x.shape if n != 1] for x in (node.inputs[0], node.outputs[0]))
        return before == after
    if node.op is ops.broadcast:
        return not node.inputs[0].shape or all(axis < len(node.params["axes"]) for axis in node.params["axes"])
    return node.op is ops.copy


def _constant(value: Constant) -> Term:
    if value.data.ndim:
        return Term(str(value.data.tolist()) if value.data.size <= _LISTED_ELEMENTS else f"<{type_of(value)}>")
    text = str(value.data[()]).removesuffix(".0")
    return Term(text, _SIGN if text.startswith("-") else _ATOM)


class Writer:
    """`lines` grows with the statements. With `types`, every operation has one, which gives its type."""

    def __init__(self, taken: Iterable[str], types: bool = False) -> None:
        self.lines: list[str] = []
        self._taken, self._types, self._indent = set(taken), types, ""
        self._counts: dict[str, Iterator[int]] = {}

    def graph(self, graph: Graph, inputs: Sequence[Term]) -> list[Term]:
        terms = dict(zip(graph.inputs, inputs, strict=True))
        uses = Counter(graph.outputs)
        for node in reversed(graph.nodes):
            if is_hidden(node):
                uses[node.inputs[0]] += uses[node.outputs[0]]
            else:  # what a nested graph reads needs a name
                uses.update(node.uses + (node.inputs[node.op is ops.cond :] if node.graphs else ()))

        def term(value: Value) -> Term:
            return _constant(value) if isinstance(value, Constant) else terms[value]

        for node in graph.nodes:
            if is_hidden(node):
                results = [term(node.inputs[0])]
            elif node.graphs:
                results = self._nested(node, [*map(term, node.inputs)], [*map(term, node.sizes)], uses)
                results = [
                    self._named(x, v) if x.depth and uses[v] else x for x, v in zip(results, node.outputs, strict=True)
                ]
            else:
                whole = _operation(node, [*map(term, node.inputs)], term)
                is_inlined = len(node.outputs) == 1 and uses[node.outputs[0]] == 1 and len(whole.text) <= _WIDTH
                if is_inlined and not self._types and (node.op is ops.check or not node.effect):
                    results = [whole]
                else:
                    results = self._statement(whole, node.outputs if any(map(uses.get, node.outputs)) else ())
            terms.update(zip(node.outputs, results, strict=False))
        return [*map(term, graph.outputs)]

    def _write(self, line: str) -> None:
        self.lines.append(self._indent + line)

    def _name(self, letter: str) -> str:
        numbers = self._counts.setdefault(letter, itertools.count(1))
        return next(name for number in numbers if (name := f"{letter}{number}") not in self._taken)

    def _named(self, term: Term, value: Value) -> Term:
        return self._statement(term, [value])[0]

    def _statement(self, term: Term, values: Sequence[Value]) -> list[Term]:
        names = [self._name("t") for _ in values]
        comment = f"  # {', '.join(map(type_of, values))}" if self._types and values else ""
        self._write(f"{', '.join(names)}{' = ' if names else ''}{term.text}{comment}")
        return [*map(Term, names)]

    def _assign(self, names: Sequence[str], terms: Sequence[Term]) -> None:
        if changed := [(name, x.text) for name, x in zip(names, terms, strict=True) if name != x.text]:
            self._write(" = ".join(map(", ".join, zip(*changed, strict=True))))

    def _nested(self, node: Node, operands: list[Term], sizes: list[Term], uses: Counter[Value]) -> list[Term]:
        if node.op is ops.scan:
            loop = Layout(**node.params)
            only_carries = loop.stops and not loop.xs and len(node.outputs) == 1 + loop.carries
            if only_carries and sizes and sizes[0].truth and not uses[node.outputs[0]]:
                return [Term(""), *self._while(loop, operands, sizes[0].truth)]
            return self._loop(loop, operands, sizes)
        if node.op is ops.cond:
            return self._branch(node, operands)
        if node.op is ops.custom and (rule := node.params["rule"]).elementwise:
            own = operands[-rule.elementwise :]
            return [Term(f"{rule.name}({', '.join(x.text for x in own)})", _ATOM, 1 + max(x.depth for x in own))]
        return self.graph(node.graphs[0], operands)

    @contextmanager
    def _block(self, head: str) -> Iterator[None]:
        self._write(f"{head}:")
        outer, count = self._indent, len(self.lines)
        self._indent += "    "
        yield
        if len(self.lines) == count:
            self._write("pass")
        self._indent = outer

    def _branch(self, node: Node, operands: list[Term]) -> list[Term]:
        index, last = operands[0], len(node.graphs) - 1
        if last == 0:
            return self.graph(node.graphs[0], operands[1:])
        if index.truth and last == 1:
            heads = [f"if {index.truth}", "else"]
        else:  # the index is clamped
            name = (self._named(index, node.inputs[0]) if index.depth else index).text
            heads = [f"if {name} >= {last}", *(f"elif {name} == {i}" for i in range(last - 1, 0, -1)), "else"]
        names = [self._name("r") for _ in node.outputs]
        for head, graph in zip(heads, reversed(node.graphs), strict=True):
            with self._block(head):
                self._assign(names, self.graph(graph, operands[1:]))
        return [*map(Term, names)]

    def _while(self, loop: Layout, operands: list[Term], condition: str) -> list[Term]:
        starts, _, consts = loop.inputs(operands)
        names, builder = [*(self._name("c") for _ in starts), self._name("go")], ops.Builder()
        *carries, stop = builder.inline(loop.body, builder.inputs_like(loop.body.inputs))
        body = builder.finish([*carries, *(stop.made_by(ops.invert) or [~stop])])
        self._assign(names, [*starts, Term(condition)])
        with self._block(f"while {names[-1]}"):
            self._assign(names, self.graph(body, [*map(Term, names[:-1]), *consts]))
        return [*map(Term, names[:-1])]

    def _loop(self, loop: Layout, operands: list[Term], sizes: list[Term]) -> list[Term]:
        starts, xs, consts = loop.inputs(operands)
        i, carries = self._name("i"), [self._name("c") for _ in starts]
        stacks = [self._name("y") for _ in loop.outputs(loop.body.outputs)[1]]
        self._assign(carries, starts)
        steps = "count()" if loop.length == ENDLESS else f"range({sizes[0].text if sizes else loop.length})"
        with self._block(f"for {i} in {f'reversed({steps})' if loop.reverse else steps}"):
            rows = [Term(f"{x.within(_ATOM)}[{i}]") for x in xs]
            new, ys, stop = loop.outputs(self.graph(loop.body, [*map(Term, carries), *rows, *consts]))
            for name, y in zip(stacks, ys, strict=True):
                self._write(f"{name}[{i}] = {y.text}")
            stop = [self._named(x, loop.body.outputs[-1]) if x.depth or x.text in carries else x for x in stop]
            self._assign(carries, new)
            for flag in stop:
                self._write(f"if {flag.text}: break")
        return [*[Term(f"{i} + 1", _SUM, 1)] * loop.stops, *map(Term, (*carries, *stacks))]


def _operation(node: Node, operands: list[Term], term: Callable[[Value], Term]) -> Term:
    op, params = node.op, node.params
    depth = 1 + max((x.depth for x in operands), default=0)

    def text(param: Any) -> str:
        if isinstance(param, Value):
            return term(param).text
        if type(param) is tuple:
            return text(param[0]) if len(param) == 1 else f"({', '.join(map(text, param))})"
        return str(param) if isinstance(param, np.dtype) else getattr(param, "__name__", None) or repr(param)

    if op in _INFIX:
        (symbol, level), (left, right) = _INFIX[op], operands
        if op in (ops.less, ops.less_equal) and isinstance(node.inputs[0], Constant):
            symbol, left, right = symbol.replace("<", ">"), right, left
        needs = {_POWER: (_ATOM, _SIGN), _COMPARISON: (_OR, _OR)}.get(level, (level, level + 1))
        space = "" if level == _POWER else " "
        return Term(f"{left.within(needs[0])}{space}{symbol}{space}{right.within(needs[1])}", level, depth)
    if op is ops.integer_power:
        return Term(f"{operands[0].within(_ATOM)}**{params['exponent']}", _POWER, depth)
    if op is ops.broadcast:
        index = ["None" if axis in params["axes"] else ":" for axis in range(len(params["shape"]))]
        return Term(f"{operands[0].within(_ATOM)}[{', '.join(index[index.index(':') :])}]", _ATOM, depth)
    if op in _PREFIX:
        return Term(_PREFIX[op] + operands[0].within(_SIGN), _SIGN, depth)
    arguments = [x.text for x in operands]
    if op is ops.foreign:
        given = arguments[: argument_count(arguments, params["results"])]
        return Term(f"{params['name']}({', '.join(given)})", _ATOM, depth)
    if op is ops.convert:
        return Term(
            f"{params['dtype']}({arguments[0]})", _ATOM, depth, arguments[0] if node.inputs[0].dtype == BOOL else ""
        )
    if op is ops.select and arguments[1:] == [str(ENDLESS), "0"]:
        return Term(f"where({arguments[0]}, inf, 0)", _ATOM, depth, arguments[0])
    if op in (ops.print_line, ops.assertion):
        arguments.insert(op is ops.assertion, repr(params["template"]))
        return Term(f"{'print' if op is ops.print_line else 'check'}({', '.join(arguments)})", _ATOM, depth)
    if op is ops.transpose and params["order"] == (1, 0):
        return Term(f"{operands[0].within(_ATOM)}.T", _ATOM, depth)
    if op is ops.gather:
        return Term(f"{operands[0].within(_ATOM)}[{', '.join(arguments[1:])}]", _ATOM, depth)
    if op is ops.slice:
        return Term(f"{operands[0].within(_ATOM)}[{_window(node.inputs[0].shape, text, **params)}]", _ATOM, depth)
    if op is ops.check or (isinstance(op, ops.Reduction) and len(params["axes"]) == len(node.inputs[0].shape)):
        params = {}
    arguments += [f"{'axis' if name == 'axes' else name}={text(x)}" for name, x in params.items() if x is not False]
    return Term(f"{_RENAMED.get(op, op.name)}({', '.join(arguments)})", _ATOM, depth)


def _window(whole: Shape, text: Callable[[Dim], str], starts: Shape, steps: Sequence[int], shape: Shape) -> str:
    def axis(size: Dim, start: Dim, step: int, count: Dim) -> str:
        if count == 1 != size:  # axes of length 1 are hidden
            return text(start)
        if isinstance(size, Value) or isinstance(start, Value) or isinstance(count, Value):
            if step != 1:
                return f"{text(start)} + {step} * arange({text(count)})"
            return (
                f"{text(start)}:{text(start)} + {text(count)}" if start else ":" if count is size else f":{text(count)}"
            )
        stop = start + step * count
        begins, ends = start == (0 if step > 0 else size - 1) and count, count and not 0 <= stop < size
        return f"{'' if begins else start}:{'' if ends else stop}{'' if step == 1 else f':{step}'}"

    parts = [*map(axis, whole, starts, steps, shape)]
    while len(parts) > 1 and parts[-1] == ":":
        parts.pop()
    return ", ".join(parts) or "()"
