"""Compiles elementwise emitters into loops over arrays, many to a module since each compilation has a fixed cost."""

import ctypes

import numpy as np
import pytest

from tracegrad.codegen_cpu import machine
from tracegrad.loops import elementwise
from tracegrad.loops.llvm import BOOL, I64, PTR, U8, VOID

MACHINES = {"host": machine.host(), "avx2": machine.AVX2, "sse4": machine.SSE4}
RUNNABLE = {name: target for name, target in MACHINES.items() if target.features <= machine.host().features}
on_each_machine = pytest.mark.parametrize("target", RUNNABLE.values(), ids=RUNNABLE.keys())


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
