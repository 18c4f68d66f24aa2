"""Writes the tables that the native entry interprets. A method whose step makes an object gives its register."""

from __future__ import annotations

import math
import struct
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple, NewType

import numpy as np

from tracegrad.codegen_cpu.entry import cpython, launch, results, size_steps, state_steps, steps
from tracegrad.codegen_cpu.entry.dispatch import library, spare_arenas
from tracegrad.codegen_cpu.entry.steps import ALIGNMENT, SMALLEST_POOLED
from tracegrad.ir.dtypes import DType

Register = NewType("Register", int)

_LARGEST_ALLOCATION = 1 << 62


class Table(NamedTuple):
    words: bytes
    kept: list[Any]  # whatever the words point at


class Spare(NamedTuple):
    """An input array whose memory an output may take. State is taken only if its cell alone refers to it."""

    slot: int
    array: Register
    is_state: bool


def release_arenas() -> None:
    spare_arenas.clear()


@cache
def _address(step: steps.Step) -> int:
    return library()[steps.symbol(step)]


def _possible(size: int) -> int:
    if size > _LARGEST_ALLOCATION:
        raise MemoryError(f"cannot allocate {size:,} bytes")
    return size


class TableWriter:
    """A table for calls with these arguments. A test that fails makes the entry try the next table."""

    def __init__(self, positional: int, keywords: tuple[str, ...] = ()) -> None:
        self.arguments = [Register(index) for index in range(positional + len(keywords))]
        self._positional, self._keywords = positional, keywords
        self._registers = len(self.arguments)
        self._rows: list[int] = []
        self._kept: list[Any] = []
        self._arena_size = np.zeros(1, np.int64)
        self._words = 0  # in use at the arena's start: the slots, then spare words

    def _add(self, step: steps.Step, source: int, *operands: int) -> None:
        self._rows += (_address(step), source, *operands, *[0] * (steps.OPERANDS - len(operands)))

    def _make(self, step: steps.Step, source: int, *operands: int) -> Register:
        self._add(step, source, *operands)
        self._registers += 1
        return Register(self._registers - 1)

    def keep(self, value: Any) -> int:
        """Keeps an object alive as long as the table, and gives its address."""
        self._kept.append(value)
        return id(value)

    def _numbers(self, numbers: Sequence[int] | np.ndarray) -> int:
        self.keep(array := np.asarray(numbers, np.int64))
        return array.ctypes.data

    def finish(self, result: Register) -> Table:
        self._add(steps.give, result)
        keywords = self.keep(self._keywords) if self._keywords else 0
        words = (self._positional, keywords, len(self.arguments), self._registers, *self._rows)
        return Table(struct.pack(f"{len(words)}q", *words), self._kept)

    # Reading. What is not there reads as NotImplemented.

    def constant(self, value: Any) -> Register:
        return self._make(steps.constant, 0, self.keep(value))

    def referent(self, weak: weakref.ref[Any]) -> Register:
        """Also tests that the object is alive."""
        return self._make(steps.referent, 0, self.keep(weak))

    def attribute(self, source: Register, name: str) -> Register:
        return self._make(steps.read, source, cpython.address("PyObject_GetAttr"), self.keep(name))

    def item(self, source: Register, key: Any) -> Register:
        return self._make(steps.read, source, cpython.address("PyObject_GetItem"), self.keep(key))

    def element(self, sequence: Register, index: int) -> Register:
        return self._make(steps.read, sequence, cpython.address("PySequence_GetItem"), index)

    def members(self, source: Register) -> Register:
        """`tuple(source)`."""
        return self._make(steps.read, source, cpython.address("PySequence_Tuple"))

    def entry(self, mapping: Register, key: Any) -> Register:
        """A dict's item, with no call to `__missing__`."""
        return self._make(steps.read_entry, mapping, self.keep(key))

    def global_variable(self, function: Register, name: str) -> Register:
        return self._make(steps.read_global, function, self.keep(name))

    def closure_variable(self, function: Register, index: int) -> Register:
        return self._make(steps.read_cell, function, index)

    def apply(self, function: Callable[[Any], Any], argument: Register) -> Register:
        return self._make(steps.apply, argument, self.keep(function))

    # Testing

    def require_unset(self, variable: ContextVar[Any]) -> None:
        self._add(steps.is_unset, 0, self.keep(variable))

    def require_referent(self, source: Register, weak: weakref.ref[Any]) -> None:
        self._add(steps.is_referent, source, self.keep(weak))

    def require_value(self, source: Register, value: Any, is_equal: Callable[[Any], bool] | None = None) -> None:
        self._add(steps.is_value, source, self.keep(value), self.keep(is_equal) if is_equal else 0)

    def require_same(self, source: Register, other: Register) -> None:
        self._add(steps.is_register, source, other)

    def require_type(self, source: Register, kind: type) -> None:
        self._add(steps.has_type, source, self.keep(kind))

    def require_length(self, source: Register, length: int) -> None:
        self._add(steps.has_length, source, length)

    def require_layout(self, array: Register, dtype: DType, shape: Sequence[int | None]) -> None:
        """For a register that is known to hold an array. A size of None is any."""
        sizes = self._numbers([-1 if size is None else size for size in shape])
        self._add(steps.has_layout, array, self.keep(dtype), len(shape), sizes)

    # Running: `open_slots`, a binding for every slot, then `run`

    def open_slots(self, count: int) -> None:
        self._words = count
        self._add(steps.take_arena, 0, self._numbers(self._arena_size), self.keep(np.dtype(np.uint8)))

    def bind_array(self, slot: int, source: Register) -> None:
        self._make(steps.bind_array, source, slot)

    def bind_scalar(self, slot: int, source: Register) -> None:
        """For a float, a complex or a NumPy scalar."""
        self._add(steps.bind_scalar, source, slot)

    def bind_integer(self, slot: int, source: Register) -> None:
        """Also tests that it fits in 64 bits."""
        self._add(steps.unbox_integer, source, self.bind_words(slot, 1))

    def bind_dimension(self, slot: int, source: Register, axis: int) -> None:
        self._add(steps.read_dimension, source, self.bind_words(slot, 1), axis)

    def bind_address(self, slot: int, address: int) -> None:
        self._add(steps.bind_address, 0, slot, address)

    def bind_words(self, slot: int, count: int) -> int:
        """Points the slot at spare words, and gives the first one's number."""
        first, self._words = self._words, self._words + count
        self._add(steps.bind_words, 0, slot, first)
        return first

    def bind_result(
        self, slot: int, dtype: DType, shape: Sequence[int], spare: Spare | None = None, input_bytes: Sequence[int] = ()
    ) -> Register:
        """A new array; or the `spare` one, on calls where it overlaps none of the other inputs, which are bound."""
        size = _possible(math.prod(shape) * dtype.itemsize)
        layout = (self.keep(dtype), len(shape), self._numbers(shape))
        allocator = id(results.allocator()) if size >= SMALLEST_POOLED else 0
        if spare is None:
            array = self._make(steps.new_array, 0, *layout, allocator)
        else:
            reuse = self._numbers((spare.slot, spare.is_state, allocator, len(input_bytes), *input_bytes))
            array = self._make(state_steps.reuse_array, spare.array, *layout, reuse)
        self.bind_array(slot, array)
        return array

    def forecast(self, function: int) -> None:
        """Comes after the slots are bound, and gives the call's time in place of `run`'s estimate."""
        self._add(size_steps.forecast, 0, function)

    def foreseen_array(self, first_word: int, dtype: DType, ndim: int) -> Register:
        return self._make(size_steps.new_foreseen_array, 0, first_word, self._result(dtype, ndim))

    def _result(self, dtype: DType, ndim: int) -> int:
        return self._numbers((self.keep(dtype), ndim, dtype.itemsize, id(results.allocator())))

    def run(
        self,
        program: int,
        arena_bytes: int,
        nanoseconds: int,
        host_table: np.ndarray | None,
        failure: Callable[[int, int], BaseException | None],
    ) -> None:
        """Runs the program at an address. If it fails, raises `failure(status, context)`, or misses on None."""
        offset = -(-8 * self._words // ALIGNMENT) * ALIGNMENT
        self._arena_size[0] = ALIGNMENT + offset + _possible(arena_bytes)
        hosts = 0 if host_table is None else host_table.ctypes.data
        self.keep(host_table)
        words = (program, offset, nanoseconds, hosts, self.keep(failure), self.keep(launch.may_interrupt))
        self._add(launch.run, 0, self._numbers(words))

    # State

    def lock(self, locks: Sequence[threading.RLock]) -> None:
        """Takes them in this order, and holds them until `unlock` or the end of the call. Once a table."""
        acquires = self._numbers([self.keep(lock.acquire) for lock in locks])
        releases = self._numbers([self.keep(lock.release) for lock in locks])
        self._add(state_steps.lock, 0, len(locks), acquires, releases)

    def unlock(self) -> None:
        self._add(state_steps.unlock, 0)

    def set_attribute(self, target: Register, name: str, value: Register) -> None:
        self._add(state_steps.assign, target, cpython.address("PyObject_SetAttr"), self.keep(name), value)

    def overwrite(self, array: Register, value: Register) -> None:
        """`array[...] = value`."""
        self._add(state_steps.assign, array, cpython.address("PyObject_SetItem"), self.keep(...), value)

    # Building the result

    def scalar_in(self, word: int, dtype: DType) -> Register:
        return self._make(steps.box_scalar, 0, word, self.keep(dtype))

    def array_described_by(self, first_word: int, dtype: DType, ndim: int) -> Register:
        return self._make(size_steps.copy_out, 0, first_word, self._result(dtype, ndim))

    def sequence(self, kind: type, items: Sequence[Register]) -> Register:
        """A tuple or a list."""
        prefix = "PyTuple" if kind is tuple else "PyList"
        functions = (cpython.address(f"{prefix}_New"), cpython.address(f"{prefix}_SetItem"))
        return self._make(steps.pack_sequence, 0, len(items), self._numbers(items), *functions)

    def dictionary(self, entries: Mapping[Any, Register]) -> Register:
        mapping = self.apply(dict.copy, self.constant({}))
        for key, value in entries.items():
            self._add(state_steps.assign, mapping, cpython.address("PyDict_SetItem"), self.keep(key), value)
        return mapping
