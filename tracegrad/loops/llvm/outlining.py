"""Moves stretches of a long function into functions of their own, which different threads can then compile."""

from __future__ import annotations

import re

from tracegrad.loops.llvm.function import Function
from tracegrad.loops.llvm.values import I32, PTR, Reg

_LEAST_LINES = 110  # a function costs LLVM as much to set up as some ten lines do, and a call costs time to run
_VALUE, _DEFINED = re.compile(r"%[va]\d+"), re.compile(r"^(%v\d+) = ", re.MULTILINE)


class Stretch:
    """What is written into `fn` from now on. That returns an i32, which is not 0 if it returns early.

    Later code may use nothing that the stretch computes, nor a variable that it is the first to set.
    """

    def __init__(self, fn: Function) -> None:
        self._fn = fn
        self._begin()

    def _begin(self) -> None:
        self._start, self._block = len(self._fn.lines), self._fn.current_block

    def outline_if_long(self) -> None:
        """A new stretch begins after one that has been moved."""
        fn = self._fn
        if len(fn.lines) - self._start < _LEAST_LINES:
            return
        lines = fn.take_back(self._start, self._block)
        part, arguments = self._function_of(lines)
        status = fn.call(fn.module.add_unique("part", part), I32, *arguments)
        if any(line.startswith("ret ") for line in lines):
            with fn.when(status != 0, unlikely=True):
                fn.ret(status)
        self._begin()

    def _function_of(self, lines: list[str]) -> tuple[Function, list[Reg]]:
        """Every value keeps its name. A variable is copied in and out, so that it can be a register in between."""
        fn, text = self._fn, "\n".join(lines)
        defined, earlier = set(_DEFINED.findall(text)), set(_VALUE.findall("\n".join(fn.lines)))
        part, arguments, shared = fn.continuation(self._block), [], []
        for name in (name for name in dict.fromkeys(_VALUE.findall(text)) if name not in defined):
            variable = fn.variables.get(name)
            if variable:
                part.allocations[name] = fn.allocations[name]
            if not variable or name in earlier:
                arguments.append(Reg(fn, fn.types[name], name))
                part.args.append(Reg(part, fn.types[name], f"{name}.outer" if variable else name))
                shared += [(variable, Reg(part, PTR, name), part.args[-1])] if variable else []
        for kind, own, outer in shared:
            part.line(f"store {part.emit(kind, f'load {kind}, {outer}')}, {own}")
        part.lines += lines
        for kind, own, outer in shared:
            part.line(f"store {part.emit(kind, f'load {kind}, {own}')}, {outer}")
        part.ret(0)
        return part, arguments
