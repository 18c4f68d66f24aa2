"""What a driver is written in: matrices in memory, scratch, changes of layout, and calls with Fortran's convention."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeAlias

import numpy as np

from tracegrad.codegen_cpu.abi import KERNEL_PARAMETERS, Status
from tracegrad.codegen_cpu.lapack.symbols import ROUTINE
from tracegrad.ir.dtypes import DType
from tracegrad.loops.llvm import BOOL, F64, I8, I32, I64, PTR, U64, VOID, Function, Reg, Ty, ty

LARGEST = 2**31 - 1  # of LAPACK's integers
_LETTERS = {"f": "s", "d": "d", "F": "c", "D": "z"}
_TILE = 16  # of a transposition


def element_type(dtype: DType) -> Ty:
    """A complex number is a vector of two lanes."""
    lanes = 2 if dtype.kind == "c" else 1
    return ty("int" if dtype.kind in "ib" else "float", 8 * dtype.itemsize // lanes, lanes)


class Array(NamedTuple):
    """Contiguous rows, which LAPACK reads as columns. A vector is one row, and a number is one row of one."""

    address: Reg
    rows: Reg
    columns: Reg
    dtype: DType

    @property
    def size(self) -> Reg:
        return self.rows * self.columns

    def at(self, row: Reg | int, column: Reg | int = 0) -> Reg:
        return self.address.offset((self.columns * row + column) * self.dtype.itemsize)

    def load(self, row: Reg | int = 0, column: Reg | int = 0) -> Reg:
        return self.address.fn.load(element_type(self.dtype), self.at(row, column))

    def store(self, value: Reg | float, row: Reg | int = 0, column: Reg | int = 0) -> None:
        """A Python number goes into both parts of a complex element."""
        fn = self.address.fn
        fn.store(fn.coerce(value, element_type(self.dtype)), self.at(row, column))


class Work(NamedTuple):
    """Stands for two arguments, a workspace and its length, which the routine is first asked for."""

    dtype: DType


# A string is a character, and a float a number of the job's dtype. An integer is a size, and is checked for range.
Argument: TypeAlias = Array | Work | Reg | str | int | float


class Job:
    """The code for one matrix. Its scratch is freed at the end."""

    def __init__(self, fn: Function, dtype: DType) -> None:
        self.fn, self.context, self.dtype = fn, fn.args[0], dtype
        self.real_dtype, self.is_complex = np.finfo(dtype).dtype, dtype.kind == "c"
        self._blocks = fn.variable(PTR, 0)  # a list, linked through each block's first word

    def finish(self) -> None:
        """Ends the job. A driver may do so early, under a condition."""
        fn = self.fn
        with fn.forever() as freeing:
            block = self._blocks.get()
            freeing.leave_if(block == 0)
            self._blocks.set(fn.load(PTR, block))
            fn.call("tg_free", VOID, self.context, block)
        fn.ret(Status.OK)

    # Memory

    def scratch(self, rows: Reg | int, columns: Reg | int = 1, dtype: DType | None = None) -> Array:
        fn, dtype = self.fn, self.dtype if dtype is None else np.dtype(dtype)
        rows, columns = fn.coerce(rows, I64), fn.coerce(columns, I64)
        block = fn.call("tg_allocate", PTR, self.context, rows * columns * dtype.itemsize + 128)
        with fn.when(block == 0, unlikely=True):
            fn.ret(Status.OUT_OF_MEMORY)
        fn.store(self._blocks.get(), block)
        self._blocks.set(block)
        return Array(block.offset(64), rows, columns, dtype)

    def copy(self, source: Array, target: Array | None = None) -> Array:
        target = target or self.scratch(source.rows, source.columns, source.dtype)
        self.fn.call("memcpy", PTR, target.address, source.address, source.size * source.dtype.itemsize)
        return target

    def transpose(self, source: Array, target: Array | None = None) -> Array:
        """Takes a matrix to LAPACK's layout, or back. A `target` that is smaller gets its own part of the result."""
        fn, target = self.fn, target or self.scratch(source.columns, source.rows, source.dtype)
        with fn.loop(0, target.rows, _TILE) as top, fn.loop(0, target.columns, _TILE) as left:
            with fn.loop(top, fn.minimum(top + _TILE, target.rows)) as i:
                with fn.loop(left, fn.minimum(left + _TILE, target.columns)) as j:
                    target.store(source.load(j, i), i, j)
        return target

    @contextmanager
    def places(self, array: Array) -> Iterator[tuple[Reg, Reg]]:
        with self.fn.loop(0, array.rows) as row, self.fn.loop(0, array.columns) as column:
            yield row, column

    def clear(self, address: Reg, length: Reg, dtype: DType) -> None:
        self.fn.call("memset", PTR, address, self.fn.const(I32, 0), length * dtype.itemsize)

    def fill(self, array: Array, number: float) -> None:
        with self.places(array) as at:
            array.store(number, *at)

    def is_finite(self, array: Array) -> Reg:
        """For routines that iterate, some of which never end on NaN or infinity."""
        fn, spoilt = self.fn, self.fn.variable(BOOL, False)
        with self.places(array) as at:
            size = fn.intrinsic("fabs", array.load(*at))
            spoilt.set(spoilt.get() | (~(size < math.inf)).any())
        return ~spoilt.get()

    # Calls. A routine is named without the letter for its dtype; "syevd heevd" gives a real and a complex name.

    def blas(self, name: str, *arguments: Argument) -> None:
        """Also for those of LAPACK's routines that have no `info`."""
        symbol = ROUTINE + _LETTERS[self.dtype.char] + name.split()[-1 if self.is_complex else 0]
        self.fn.call(symbol, VOID, *map(self._reference, arguments))

    def lapack(self, name: str, *arguments: Argument) -> Reg:
        """Adds the last argument, `info`, and gives its value."""
        fn, info = self.fn, self.fn.variable(I32, 0)
        answers = {i: self._answer(x.dtype) for i, x in enumerate(arguments) if isinstance(x, Work)}

        def call(workspace: Callable[[Array], Sequence[Argument]]) -> None:
            parts = (workspace(answers[i]) if i in answers else [x] for i, x in enumerate(arguments))
            self.blas(name, *(x for part in parts for x in part), info.address)

        if answers:
            call(lambda answer: [answer, fn.variable(I32, -1).address])
        call(self._workspace)
        return info.get()

    def work(self, dtype: DType | None = None) -> Work:
        return Work(self.dtype if dtype is None else np.dtype(dtype))

    def _answer(self, dtype: DType) -> Array:
        one = self.fn.const(I64, 1)
        return Array(self.fn.variable(element_type(dtype), 0).address, one, one, dtype)

    def _workspace(self, answer: Array) -> list[Argument]:
        wanted = answer.load().lane(0).to(F64)
        self._require((wanted >= 0) & (wanted < LARGEST))
        length = (wanted * (1 + 2.0**-22)).to(I64) + 1  # single precision may have rounded it down
        return [self.scratch(length, dtype=answer.dtype), length]

    def require_countable(self, workspace: Reg) -> None:
        """Routines work out what they need in 32 bits. If that wraps, they ask for too little, and write beyond it."""
        self._require(workspace <= LARGEST)

    def _require(self, fits: Reg) -> None:
        with self.fn.when(~fits, unlikely=True):
            self.fn.ret(Status.TOO_LARGE)

    def _reference(self, argument: Argument) -> Reg:
        fn = self.fn
        if isinstance(argument, Array):
            return argument.address
        if isinstance(argument, str):
            return fn.variable(I8, ord(argument)).address
        if isinstance(argument, float):  # with an imaginary part after it, which a real routine does not read
            pair = fn.constants(element_type(self.real_dtype), [argument, 0])
            return fn.variable(pair.ty, pair).address
        if isinstance(argument, int):
            return fn.variable(I32, argument).address
        assert isinstance(argument, Reg)
        if argument.ty is I64:
            self._require(argument.to(U64) <= LARGEST)
        return argument if argument.ty is PTR else fn.variable(I32, argument.to(I32)).address

    # Threads

    def in_parallel(self, task: Callable[..., None], count: Reg, nanoseconds: Reg, *shared: Array | Reg) -> None:
        """Runs `task(job, number, *shared)` for each number below `count`, which must not depend on the threads."""
        fn, words = self.fn, [word for x in shared for word in (x[:3] if isinstance(x, Array) else [x])]
        record = fn.stack(I64, len(words), align=8)
        for i, word in enumerate(words):
            fn.store(word, record.offset(i, I64))
        kernel = Function(fn.module, I32, KERNEL_PARAMETERS)
        read = (kernel.load(word.ty, kernel.args[1].offset(i, I64)) for i, word in enumerate(words))
        own = [
            Array(next(read), next(read), next(read), x.dtype) if isinstance(x, Array) else next(read) for x in shared
        ]
        job = Job(kernel, self.dtype)
        task(job, kernel.args[2], *own)
        job.finish()
        name = fn.module.add_unique("task", kernel)
        status = fn.call("tg_parallel", I32, self.context, fn.symbol(name), record, count, nanoseconds)
        with fn.when(status != Status.OK, unlikely=True):
            fn.ret(status)
