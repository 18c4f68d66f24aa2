"""Buffers, and the expressions for one element that loop bodies are made of."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tracegrad.ir.dtypes import BOOL, INT64, DType
from tracegrad.loops import index as ix
from tracegrad.loops.costs import weight
from tracegrad.loops.index import Integer, Var


@dataclass(eq=False)
class Buffer:
    """A contiguous array. `data` is set for a constant."""

    dtype: DType
    shape: tuple[Integer, ...]
    data: np.ndarray | None = None
    size: Integer = field(init=False)
    serial: int = field(init=False, repr=False, default_factory=itertools.count().__next__)

    def __post_init__(self) -> None:
        self.size = ix.product(self.shape)
        if isinstance(self.size, int) and self.size * self.dtype.itemsize >= 2**62:
            raise MemoryError(f"an array of shape {self.shape} is too large to exist")

    @property
    def bytes(self) -> Integer:
        return self.size * self.dtype.itemsize


class Scalar:
    """An expression. Those of one `Scalars` table are equal only if they are the same object."""

    __slots__ = ("dtype", "operands", "variables", "weight")

    def __init__(self, dtype: DType, operands: tuple[Scalar, ...] = (), index: Integer = 0) -> None:
        self.dtype = dtype
        self.operands = (*operands, *index_operands(index))
        self.variables: frozenset[Var] = ix.variables(index)
        for operand in operands:
            self.variables |= operand.variables
        self.weight = 0


def index_operands(index: Integer) -> list[Scalar]:
    others = ix.other_atoms(index)
    return [atom.scalar for atom in others if isinstance(atom, ix.Data)] if others else []


class Literal(Scalar):
    __slots__ = ("value",)

    def __init__(self, dtype: DType, bits: bytes) -> None:
        super().__init__(dtype)
        self.value = np.frombuffer(bits, dtype)[0]


class Position(Scalar):
    """An index as an int64 value."""

    __slots__ = ("index",)

    def __init__(self, index: Integer) -> None:
        super().__init__(INT64, index=index)
        self.index = index


class Load(Scalar):
    """An element of a buffer. Where `guard` is false nothing is read, and the value is of no use."""

    __slots__ = ("buffer", "guard", "index")

    def __init__(self, buffer: Buffer, index: Integer, guard: Scalar | None) -> None:
        super().__init__(buffer.dtype, () if guard is None else (guard,), index)
        self.buffer, self.index, self.guard = buffer, index, guard
        self.weight = 1


class Apply(Scalar):
    """An elementwise primitive, by name."""

    __slots__ = ("name",)

    def __init__(self, name: str, dtype: DType, operands: tuple[Scalar, ...]) -> None:
        super().__init__(dtype, operands)
        self.name = name
        self.weight = weight(name)


class Scalars:
    """Makes each distinct expression once, and folds what is known."""

    def __init__(self) -> None:
        self._made: dict[tuple[Any, ...], Any] = {}

    def _make(self, *key: Any) -> Scalar:
        return self._made.get(key) or self._made.setdefault(key, key[0](*key[1:]))

    def literal(self, dtype: DType, value: Any) -> Scalar:
        return self._make(Literal, dtype, np.array(value, dtype).tobytes())

    def position(self, index: Integer) -> Scalar:
        return self.literal(INT64, index) if isinstance(index, int) else self._make(Position, index)

    def load(self, buffer: Buffer, index: Integer, guard: Scalar | None = None) -> Scalar:
        if buffer.size == 0:  # only a failed check or a false guard leads here
            return self.literal(buffer.dtype, 0)
        if buffer.data is not None and isinstance(index, int) and 0 <= index < buffer.data.size:
            return self.literal(buffer.dtype, buffer.data.reshape(-1)[index])
        if guard is not None and ix.is_affine(index) and ix.within(index, buffer.size):
            guard = None
        return self._make(Load, buffer, index, guard)

    def apply(self, name: str, dtype: DType, *operands: Scalar) -> Scalar:
        if name == "select" and isinstance(operands[0], Literal):
            return operands[1 if operands[0].value else 2]
        return self._make(Apply, name, dtype, operands)

    def at_least_zero(self, index: Integer) -> Scalar:
        if (holds := ix.never_negative(index)) or ix.never_negative(-1 - index):
            return self.literal(BOOL, holds)
        return self.apply("less_equal", BOOL, self.position(0), self.position(index))

    def all(self, conditions: Iterable[Scalar | None]) -> Scalar:
        result = self.literal(BOOL, True)
        for condition in conditions:
            if isinstance(condition, Literal) and not condition.value:
                return condition
            if condition is not None and not isinstance(condition, Literal):
                is_first = isinstance(result, Literal)
                result = condition if is_first else self.apply("bitwise_and", BOOL, result, condition)
        return result


def edge(scalar: Scalar) -> Integer | None:
    """The index, if this is the condition `0 <= index`."""
    if isinstance(scalar, Apply) and scalar.name == "less_equal":
        low, position = scalar.operands
        if isinstance(low, Literal) and low.value == 0 and isinstance(position, Position):
            return position.index
    return None


def edges_of(condition: Scalar | None) -> Iterator[Integer]:
    """The affine indices that are not negative where the condition holds."""
    if isinstance(condition, Apply) and condition.name == "bitwise_and":
        for operand in condition.operands:
            yield from edges_of(operand)
    elif condition is not None and (index := edge(condition)) is not None and ix.is_affine(index):
        yield index


def walk(roots: Iterable[Scalar]) -> list[Scalar]:
    """Each subexpression once, operands first."""
    found: dict[Scalar, None] = {}
    pending = [*roots][::-1]
    while pending:
        scalar = pending.pop()
        if scalar in found:
            continue
        if all(map(found.__contains__, scalar.operands)):
            found[scalar] = None
        else:
            pending += (scalar, *reversed(scalar.operands))
    return list(found)
