"""Compiles elementwise emitters into loops over arrays, many to a module since each compilation has a fixed cost."""

import ctypes
import re

import ml_dtypes
import numpy as np
import pytest

from tracegrad.codegen_cpu import machine
from tracegrad.loops import elementwise
from tracegrad.loops.llvm import BOOL, I64, PTR, U8, VOID

MACHINES = {"host": machine.host(), "avx2": machine.AVX2, "sse4": machine.SSE4}
RUNNABLE = {name: target for name, target in MACHINES.items() if target.features <= machine.host().features}
on_each_machine = pytest.mark.parametrize("target", RUNNABLE.values(), ids=RUNNABLE.keys())

BOOLEAN, BFLOAT16 = np.dtype(bool), np.dtype(ml_dtypes.bfloat16)
INTEGERS = [np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
HALVES = [np.dtype(np.float16), BFLOAT16]
FLOATS = [np.dtype(np.float32), np.dtype(np.float64)]
DTYPES = [BOOLEAN, *INTEGERS, *HALVES, *FLOATS]


def special_values(dtype):
    if dtype == BOOLEAN:
        return np.array([False, True])
    if dtype in INTEGERS:
        info = np.iinfo(dtype)
        small = np.array([0, 1, 2, 3, 7, info.bits - 1, info.bits, info.bits + 1, 100])
        extreme = np.array([info.min, info.min + 1, info.max // 2 + 1, info.max - 1, info.max], dtype)
        return np.concatenate([small.astype(dtype), (-small).astype(dtype), extreme])
    info = ml_dtypes.finfo(dtype)
    magnitudes = [0, info.smallest_subnormal, info.smallest_normal, 0.1, 0.5, 1, 1.5, 2, 2.5, 3, 1000, info.max, np.inf]
    magnitudes = np.array([*map(float, magnitudes), np.nan]).astype(dtype)
    return np.concatenate([magnitudes, -magnitudes])


def special_operands(dtype, arity):
    """Every combination of special values."""
    return [grid.ravel() for grid in np.meshgrid(*[special_values(dtype)] * arity)]


def random_values(dtype, count, rng):
    """A shuffled mix of any bit patterns and of moderate numbers."""
    if dtype == BOOLEAN:
        return rng.random(count) < 0.5
    moderate = rng.normal(0, 20, count // 2)
    moderate = moderate.astype(np.int64) if dtype in INTEGERS else moderate
    patterns = np.frombuffer(rng.bytes(count // 2 * dtype.itemsize), dtype)
    return rng.permutation(np.concatenate([moderate.astype(dtype), patterns]))


def assert_identical(got, expected, operands, label):
    """The same bits, except that any NaN is as good as another."""
    assert got.dtype == expected.dtype
    bits = f"u{got.itemsize}"
    with np.errstate(invalid="ignore"):
        wrong = np.flatnonzero((got.view(bits) != expected.view(bits)) & ((got == got) | (expected == expected)))[:5]
    assert not len(wrong), f"{label} of {[x[wrong] for x in operands]} gave {got[wrong]}, not {expected[wrong]}"


class Kernels:
    """`add` every kernel first; the first call of one compiles them all."""

    def __init__(self, target):
        self.target = target
        self.module = target.module()
        self.names = []
        self.library = None

    def add(self, emit, sources, result, lanes=None):
        """A function of arrays that applies `emit(fn, *registers)` to `lanes` elements at a time."""
        lanes = lanes or self.target.vector_bytes // sources[0].itemsize
        name = f"kernel{len(self.names)}"
        self.names.append(name)
        with self.module.function(name, VOID, [I64] + [PTR] * (1 + len(sources)), export=True) as fn:
            length, out, *inputs = fn.args
            with fn.loop(0, length, lanes) as i:
                operands = [_load(fn, dtype, base, i, lanes) for dtype, base in zip(sources, inputs, strict=True)]
                value = emit(fn, *operands)
                assert value.ty is elementwise.register_type(result).vector(lanes)
                value = value.to(U8) if result.kind == "b" else value
                fn.store(value, out.offset(i, value.ty))
        return lambda *arrays: self._run(name, arrays, result, lanes)

    def ufunc(self, name, dtype, arity, result=None, lanes=None):
        def emit(fn, *operands):
            return elementwise.apply(fn, name, dtype, operands)

        return self.add(emit, [dtype] * arity, dtype if result is None else result, lanes)

    def external_calls(self):
        """The functions that the machine code calls and the module does not define."""
        callees = re.findall(r"^\s+(?:callq|bl)\s+(\S+)", self.target.assembly(self.module), re.MULTILINE)
        return {name for name in callees if not self.module.defines(name)}

    def entry(self, name, array_count):
        if self.library is None:
            self.library = machine.Library(self.target.object_code(self.module), self.names)
        return ctypes.CFUNCTYPE(None, ctypes.c_int64, *[ctypes.c_void_p] * array_count)(self.library[name])

    def _run(self, name, arrays, result, lanes):
        length = len(arrays[0])
        padded = -(-length // lanes) * lanes
        buffers = [np.empty(padded, result), *(np.resize(array, padded) for array in arrays)]
        self.entry(name, len(buffers))(padded, *(buffer.ctypes.data for buffer in buffers))
        return buffers[0][:length]


def _load(fn, dtype, base, index, lanes):
    element = elementwise.register_type(dtype)
    if element is BOOL:
        return fn.load(U8.vector(lanes), base.offset(index)) != 0
    return fn.load(element.vector(lanes), base.offset(index, element))
