"""Native code between a program's table of host functions and a user's C function.

A program's own code is the same for every function. The adapter is linked to the function's address as it is loaded.
"""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tracegrad.codegen_cpu.abi import Status
from tracegrad.codegen_cpu.entry.hosts import NativeFunction
from tracegrad.codegen_cpu.machine import Library, host
from tracegrad.extend.c_signatures import CFunction
from tracegrad.ir import Type
from tracegrad.ir.dtypes import DType, kind
from tracegrad.loops.llvm import I32, I64, PTR, U8, VOID, Function, Reg, Ty, ty

_HOST_FUNCTION = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p)


class _Operand(NamedTuple):
    address: Reg
    size: Reg
    rank: int


class CCall:
    """The `function` of a `foreign` node. `outputs` are the positions of the parameters that point at results.

    With no pointers, operands have one shape or none, and the function is mapped over them. Otherwise the operands are
    the other parameters' values, then the bytes in each output; and the results are what the function returns, the
    outputs, and room for a copy of each array that it reads, which it may then overwrite.
    """

    def __init__(self, function: CFunction, outputs: Sequence[int] = (), itemsizes: Sequence[int] = ()) -> None:
        self._function, self._outputs, self._itemsizes = function, outputs, itemsizes
        self._adapters: dict[tuple[int, ...], NativeFunction] = {}

    def __repr__(self) -> str:
        return self._function.name

    def __call__(self, arrays: Sequence[np.ndarray], types: Sequence[Type]) -> list[np.ndarray]:
        operands = [np.require(array, requirements=["C", "A"]) for array in arrays]
        results = [np.empty(shape, dtype) for dtype, shape in types]  # type: ignore[type-var]
        words = [word for x in operands for word in (x.ctypes.data, *x.shape)] + [x.ctypes.data for x in results]
        record, adapter = np.array(words, np.uint64), self.native([x.ndim for x in operands])
        _HOST_FUNCTION(adapter.address)(None, record.ctypes.data)
        return results

    def native(self, ranks: Sequence[int]) -> NativeFunction:
        """For operands of these ranks. Run-time sizes at their end shift the results' addresses too."""
        key, function = tuple(ranks), self._function
        if key not in self._adapters:
            module = host().module()
            with module.function("adapter", I32, (PTR, PTR), export=True) as fn:
                self._write(fn, key)
            imports = {"callee": function.address, **({"user_data": function.last} if function.last else {})}
            library = Library(host().object_code(module), ["adapter"], imports)
            self._adapters.setdefault(key, NativeFunction(library["adapter"], (library, function.owner)))
        return self._adapters[key]

    def _write(self, fn: Function, ranks: Sequence[int]) -> None:
        positions = itertools.count()

        def word(target: Ty) -> Reg:
            return fn.load(target, fn.args[1].offset(next(positions), I64))

        operands = []
        for rank in ranks:
            address, count = word(PTR), fn.const(I64, 1)
            for _ in range(rank):
                count *= word(I64)
            operands.append(_Operand(address, count, rank))
        function = self._function
        pointers = sum(parameter.is_pointer for parameter in function.parameters)
        results = [word(PTR) for _ in range((function.returns is not None) + pointers)]
        if pointers:
            self._call_once(fn, operands, results)
        else:
            self._map(fn, operands[: len(function.parameters)], results)
        fn.ret(Status.OK)

    def _map(self, fn: Function, operands: Sequence[_Operand], results: Sequence[Reg]) -> None:
        function = self._function
        with fn.loop(0, next((x.size for x in operands if x.rank), 1)) as i:
            values = [
                _load(fn, dtype, x.address.offset(i, _stored(dtype)) if x.rank else x.address)
                for x, (dtype, _) in zip(operands, function.parameters, strict=True)
            ]
            returned = self._call(fn, values)
            if results:
                fn.store(returned, results[0].offset(i, returned.ty))

    def _call_once(self, fn: Function, operands: Sequence[_Operand], results: Sequence[Reg]) -> None:
        function, first = self._function, int(self._function.returns is not None)
        inputs, lengths = iter(operands), iter(operands[len(function.parameters) - len(self._outputs) :])
        outputs, copies = iter(results[first:]), iter(results[first + len(self._outputs) :])
        itemsizes, values = iter(self._itemsizes), []
        for position, (dtype, is_pointer) in enumerate(function.parameters):
            if position in self._outputs:
                values.append(fn.call("memset", PTR, next(outputs), fn.const(I32, 0), fn.load(I64, next(lengths)[0])))
            elif is_pointer:
                x = next(inputs)
                values.append(fn.call("memcpy", PTR, next(copies), x.address, x.size * next(itemsizes)))
            else:
                values.append(_load(fn, dtype, next(inputs).address))
        returned = self._call(fn, values)
        if first:
            fn.store(returned, results[0])

    def _call(self, fn: Function, values: list[Reg]) -> Reg:
        function = self._function
        if function.last:
            fn.module.declare_data("user_data")
        if function.last is not None:
            values = [*values, fn.symbol("user_data") if function.last else fn.const(I64, 0)]
        return fn.call("callee", VOID if function.returns is None else _stored(function.returns), *values)


def _stored(dtype: DType | None) -> Ty:
    assert dtype is not None
    return U8 if kind(dtype) == "bool" else ty(kind(dtype), 8 * dtype.itemsize, 1)


def _load(fn: Function, dtype: DType | None, address: Reg) -> Reg:
    """C's callers widen the integers that are narrower than `int`."""
    value = fn.load(_stored(dtype), address)
    return value if value.ty.bits >= 32 else value.to(ty(value.ty.kind, 32, 1))
