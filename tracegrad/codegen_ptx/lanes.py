"""Emits expressions for the few neighbouring elements that a thread takes at once, in one wide access if it can."""

from __future__ import annotations

import copy

from tracegrad.codegen_ptx.frame import Frame
from tracegrad.ir.dtypes import BOOL
from tracegrad.loops import elementwise
from tracegrad.loops import index as ix
from tracegrad.loops.addressing import evaluate, memory_type, plus
from tracegrad.loops.index import Atom, Integer
from tracegrad.loops.llvm import I64, U8, Reg
from tracegrad.loops.nest import Loop
from tracegrad.loops.scalars import Apply, Buffer, Literal, Load, Position, Scalar


def is_aligned(index: Integer, loop: Loop, width: int) -> bool:
    """Whether `width` iterations, from a multiple of that, touch one aligned stretch."""
    if loop.stride(index) != 1:
        return False
    others = (c for monomial, c in ix.terms(index).items() if not {*loop.variables}.intersection(monomial))
    return all(coefficient % width == 0 for coefficient in others)


class Lanes:
    """The values known in one scope. The lanes run along `loop`, whose variable holds the first one's value."""

    def __init__(self, frame: Frame) -> None:
        self.frame, self.fn = frame, frame.fn
        self.loop, self.width = Loop((), 1), 1
        self._values: dict[Scalar, Reg] = {}
        self._stored: dict[tuple[Buffer, Integer], Reg] = {}

    def inner(self, loop: Loop | None = None, width: int = 1) -> Lanes:
        scope = copy.copy(self)
        scope._values, scope._stored = dict(self._values), {}
        if loop and width > 1:
            scope.loop, scope.width = loop, width
        return scope

    def give(self, scalar: Scalar, value: Reg) -> None:
        self._values[scalar] = value

    def varies(self, index: Integer) -> bool:
        return not ix.variables(index).isdisjoint(self.loop.variables)

    def at(self, index: Integer, lane: int, is_local: bool = False) -> Reg | int:
        frame = self.frame
        variables = frame.in_row_zero if is_local else frame.variables

        def leaf(atom: Atom) -> Reg | int:
            if isinstance(atom, ix.Data):
                return self.value(atom.scalar).lane(lane).to(frame.word)
            return plus(frame.atom(atom, variables), lane if atom in self.loop.variables[-1:] else 0)

        return evaluate(index, leaf)

    def address(self, buffer: Buffer, index: Integer, lane: int = 0) -> Reg:
        return self.frame.element(buffer, self.at(index, lane, buffer in self.frame.local))

    def _gathered(self, lanes: list[Reg]) -> Reg:
        result = lanes[0] if len(lanes) == 1 else self.fn.const(lanes[0].ty.vector(len(lanes)), 0)
        for position, value in enumerate(lanes):
            result = result.with_lane(position, value)
        return result

    # Expressions

    def value(self, scalar: Scalar) -> Reg:
        """A vector if the expression varies from lane to lane, and otherwise a scalar."""
        if scalar not in self._values:
            self._values[scalar] = self._emit(scalar)
        return self._values[scalar]

    def _emit(self, scalar: Scalar) -> Reg:
        if isinstance(scalar, Literal):
            return elementwise.constant(self.fn, scalar.dtype, scalar.value)
        if isinstance(scalar, Position):
            lanes = range(self.width if self.varies(scalar.index) else 1)
            return self._gathered([self.frame.as_word(self.at(scalar.index, lane)).to(I64) for lane in lanes])
        if isinstance(scalar, Load):
            if (scalar.buffer, scalar.index) in self._stored:
                return self._stored[scalar.buffer, scalar.index]
            return self.load(scalar.buffer, scalar.index, self.value(scalar.guard) if scalar.guard else None)
        assert isinstance(scalar, Apply)
        operands = [self.value(operand) for operand in scalar.operands]
        if scalar.name == "multiply_add":
            return self.fn.intrinsic("fma", *operands)
        return elementwise.compute(self.fn, scalar, operands)

    # Memory

    def _is_wide(self, buffer: Buffer, index: Integer) -> bool:
        alignment = self.frame.local.get(buffer) or self.frame.context.alignment(buffer)
        fits = self.width > 1 and min(self.width * buffer.dtype.itemsize, 16) <= alignment
        return fits and is_aligned(index, self.loop, self.width)

    def load(self, buffer: Buffer, index: Integer, guard: Reg | None = None) -> Reg:
        fn, element = self.fn, memory_type(buffer.dtype)
        if not self.varies(index):
            raw = fn.load(element, self.address(buffer, index), None if guard is None else guard.any())
        elif guard is None and self._is_wide(buffer, index):
            raw = fn.load_aligned(element.vector(self.width), self.address(buffer, index))
        else:
            guards = [None if guard is None else guard.lane(lane) for lane in range(self.width)]
            raw = self._gathered([fn.load(element, self.address(buffer, index, i), x) for i, x in enumerate(guards)])
        return raw != 0 if buffer.dtype == BOOL else raw

    def store(self, buffer: Buffer, index: Integer, value: Reg) -> None:
        self._stored[buffer, index] = value
        if buffer in self.frame.registers:
            return
        raw = value.to(U8) if buffer.dtype == BOOL else value
        if self._is_wide(buffer, index):
            self.fn.store_aligned(raw.splat(self.width), self.address(buffer, index))
            return
        for lane in range(self.width if self.varies(index) else raw.ty.lanes):
            self.fn.store(raw.lane(lane), self.address(buffer, index, lane))
