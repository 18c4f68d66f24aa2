"""Writes `tg_fourier`, which deals the lines of a transform out to the thread pool, and runs NumPy's pocketfft on them.

NumPy's transforms are generalised ufuncs. Their inner loops are plain C functions, which need no GIL and keep no state.
"""

from __future__ import annotations

import ctypes
import importlib
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from tracegrad.codegen_cpu.abi import KERNEL_PARAMETERS, Status, Words
from tracegrad.errors import UnsupportedError
from tracegrad.loops import index as ix
from tracegrad.loops.index import Integer
from tracegrad.loops.llvm import F32, F64, I32, I64, PTR, VOID, Function, Module, Reg
from tracegrad.loops.scalars import Buffer
from tracegrad.loops.steps import HostCall

ROUTINE, LOOPS = "tg_fourier", "numpy_loops"
_NANOSECONDS_PER_POINT = 5
_NANOSECONDS_PER_CALL = 300
_POINTS_PER_TASK = 8192
# Every call of a loop works out its twiddle factors anew, so a task takes this many lines where there are enough.
_LINES_PER_PLAN = 32
_FEWEST_TASKS = 16
_VECTOR_LINES = 4  # pocketfft transforms up to this many at once
_LONGEST_IN_VECTORS = 1 << 15

# The table of loops has, for each of these and then each of float32 and float64, a function and its last argument.
_UFUNCS = {"fft": "DdD", "ifft": "DdD", "irfft": "Ddd", "rfft_n_even": "ddD", "rfft_n_odd": "ddD"}
_TABLE_WORDS = 4 * len(_UFUNCS)


class Problem(Words):
    """Source and result are (OUTER, length, INNER), and a line runs along the middle axis."""

    SOURCE = 0
    RESULT = 1
    POINTS = 2
    OUTER = 3
    INNER = 4
    SOURCE_LENGTH = 5
    RESULT_LENGTH = 6
    SOURCE_BYTES = 7  # of an element
    RESULT_BYTES = 8
    LOOP = 9  # odd for float64
    ROOTS = 10  # how many times the result is divided by the square root of POINTS


def nanoseconds(call: HostCall) -> Integer:
    return _NANOSECONDS_PER_CALL + _NANOSECONDS_PER_POINT * ix.product(call.shapes[0])


def problem(
    fn: Function, call: HostCall, address: Callable[[Buffer], Reg], integer: Callable[[Integer], Reg | int]
) -> Reg:
    node, (source, count), shape = call.node, call.operands, call.shapes[0]
    axis, name, n = node.params["axis"], node.op.name, fn.load(I64, address(count))
    dtypes = node.inputs[0].dtype, node.outputs[0].dtype
    ufunc = list(_UFUNCS).index("rfft_n_even") + (n & 1) if name == "rfft" else list(_UFUNCS).index(name)
    return Problem.new(
        fn,
        source=address(source),
        result=address(call.results[0]),
        points=n,
        outer=integer(ix.product(shape[:axis])),
        inner=integer(ix.product(shape[axis + 1 :])),
        source_length=integer(shape[axis]),
        result_length=integer(call.result_shapes[0][axis]),
        source_bytes=dtypes[0].itemsize,
        result_bytes=dtypes[1].itemsize,
        loop=2 * ufunc + int(np.finfo(dtypes[0]).bits == 64),
        roots=int(2 * node.params["power"]),
    )


class _Cuts:
    """A task takes `share` of the lines along one axis, at one position of the other. They depend on shapes alone."""

    def __init__(self, record: Reg) -> None:
        fn, n = record.fn, Problem.POINTS.load(record)
        outer, inner = Problem.OUTER.load(record), Problem.INNER.load(record)
        self.is_outer = (inner < 2 * _VECTOR_LINES) & (outer >= inner)
        self.lines, self.others = fn.select(self.is_outer, outer, inner), fn.select(self.is_outer, inner, outer)
        share = fn.maximum(_POINTS_PER_TASK // n + 1, fn.minimum(outer * inner // _FEWEST_TASKS, _LINES_PER_PLAN))
        self.share = fn.select(n > _LONGEST_IN_VECTORS, share, (share + (_VECTOR_LINES - 1)) & -_VECTOR_LINES)
        self.tasks = ((self.lines - 1) // self.share + 1) * self.others


def define(module: Module) -> None:
    module.zeroed_data(LOOPS, 8 * _TABLE_WORDS)
    with module.function("lines", I32, KERNEL_PARAMETERS) as fn:
        _write_task(fn)
    with module.function(ROUTINE, I32, (PTR, PTR), export=True) as fn:
        context, record = fn.args
        lines, n = Problem.OUTER.load(record) * Problem.INNER.load(record), Problem.POINTS.load(record)
        with fn.when((lines == 0) | (n < 1), unlikely=True):
            size = lines * fn.maximum(Problem.RESULT_LENGTH.load(record), 0) * Problem.RESULT_BYTES.load(record)
            fn.call("memset", PTR, Problem.RESULT.load(record, PTR), fn.const(I32, 0), size)
            fn.ret(Status.OK)
        # A loop that fails takes the GIL, so a thread that holds it must not wait for workers.
        time = fn.select(fn.call("PyGILState_Check", I32) == 0, lines * n * _NANOSECONDS_PER_POINT, 0)
        fn.ret(fn.call("tg_parallel", I32, context, fn.symbol("lines"), record, _Cuts(record).tasks, time))


def _write_task(fn: Function) -> None:
    _, record, task = fn.args
    cuts, inner = _Cuts(record), Problem.INNER.load(record)
    first, other = task // cuts.others * cuts.share, task % cuts.others

    def side(start: Problem, length: Problem, element: Problem) -> tuple[Reg, Reg, Reg]:
        """The task's first element, and the bytes from line to line and from point to point."""
        size = element.load(record)
        slab = length.load(record) * inner * size
        along, across = fn.select(cuts.is_outer, slab, size), fn.select(cuts.is_outer, size, slab)
        return start.load(record, PTR).offset(first * along + other * across), along, inner * size

    source = side(Problem.SOURCE, Problem.SOURCE_LENGTH, Problem.SOURCE_BYTES)
    result = side(Problem.RESULT, Problem.RESULT_LENGTH, Problem.RESULT_BYTES)
    lengths = Problem.SOURCE_LENGTH.load(record), Problem.RESULT_LENGTH.load(record)
    places = _words(source[0], _factor(record), result[0])
    sizes = _words(fn.minimum(cuts.share, cuts.lines - first), *lengths)
    steps = _words(source[1], fn.const(I64, 0), result[1], source[2], result[2])
    entry = fn.symbol(LOOPS).offset(2 * Problem.LOOP.load(record), PTR)
    loop, data = fn.load(PTR, entry), fn.load(PTR, entry.offset(1, PTR))
    _run_checked(fn, lambda: fn.call(loop, VOID, places, sizes, steps, data))


def _words(*values: Reg) -> Reg:
    words = values[0].fn.stack(I64, len(values), align=8)
    for i, value in enumerate(values):
        value.fn.store(value, words.offset(i, I64))
    return words


def _factor(record: Reg) -> Reg:
    """The address of the number that scales the result, rounded as NumPy rounds it."""
    fn, roots = record.fn, Problem.ROOTS.load(record)
    addresses = []
    for real in (F64, F32):
        n = Problem.POINTS.load(record).to(real)
        divisor = fn.select(roots == 0, 1, fn.select(roots == 1, fn.intrinsic("sqrt", n), n))
        addresses.append(fn.variable(real, 1 / divisor).address)
    return fn.select(Problem.LOOP.load(record) & 1 == 1, *addresses)


def _run_checked(fn: Function, run: Callable[[], object]) -> None:
    """A loop that cannot allocate sets a Python error, which is lost on a thread that Python does not know.

    But `malloc` has set `errno` then. That may happen on success too, so a second run, with the GIL, decides.
    """
    errno = fn.call("__error" if sys.platform == "darwin" else "__errno_location", PTR)
    fn.store(fn.const(I32, 0), errno)
    run()
    with fn.when(fn.load(I32, errno) != 0, unlikely=True):
        gil = fn.call("PyGILState_Ensure", I32)
        fn.call("PyErr_Clear", VOID)
        run()
        failed = fn.call("PyErr_Occurred", PTR) != 0
        fn.call("PyErr_Clear", VOID)
        fn.call("PyGILState_Release", VOID, gil)
        with fn.when(failed):
            fn.ret(Status.OUT_OF_MEMORY)
    fn.ret(Status.OK)


class _Ufunc(ctypes.Structure):
    """The start of `PyUFuncObject`, which is part of NumPy's C API."""

    _fields_ = (
        ("head", ctypes.c_byte * object.__basicsize__),
        ("counts", ctypes.c_int * 4),
        ("functions", ctypes.POINTER(ctypes.c_size_t)),
        ("data", ctypes.POINTER(ctypes.c_size_t)),
    )


def fill_loops(address: int) -> None:
    """Fills in the loaded table."""
    home = importlib.import_module("numpy.fft._pocketfft_umath")
    words: list[Any] = []
    for name, double in _UFUNCS.items():
        for types in (double.replace("d", "f").replace("D", "F"), double):
            words += _loop(getattr(home, name, None), f"{types[:2]}->{types[2]}")
    (ctypes.c_size_t * _TABLE_WORDS).from_address(address)[:] = words


def _loop(ufunc: Any, types: str) -> tuple[int, int]:
    if isinstance(ufunc, np.ufunc) and ufunc.signature in ("(n),()->(m)", "(m),()->(n)") and types in ufunc.types:
        fields, position = _Ufunc.from_address(id(ufunc)), ufunc.types.index(types)
        if fields.functions and fields.functions[position]:
            return fields.functions[position], fields.data[position] if fields.data else 0
    raise UnsupportedError(
        f'the FFT of NumPy {np.__version__} cannot be called from compiled code; use mode="interpret"'
    )
