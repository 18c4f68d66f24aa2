"""Emits scalar expressions across the lanes of a vector loop, choosing how each load and store reaches memory."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence, Set

import numpy as np

from tracegrad.codegen_cpu.kernels import masked
from tracegrad.codegen_cpu.kernels.cuts import CACHE_LINE
from tracegrad.codegen_cpu.kernels.frame import Frame
from tracegrad.ir.dtypes import BOOL as BOOL_DTYPE
from tracegrad.ir.dtypes import DType
from tracegrad.loops import elementwise
from tracegrad.loops import index as ix
from tracegrad.loops.addressing import evaluate, memory_type, plus, times
from tracegrad.loops.costs import LIBRARY_WEIGHT
from tracegrad.loops.index import Atom, Integer
from tracegrad.loops.llvm import BOOL, I32, I64, U8, Reg
from tracegrad.loops.nest import Loop
from tracegrad.loops.scalars import Apply, Buffer, Literal, Load, Position, Scalar, edge

_WIDEST_SHUFFLED_STRIDE = 4


class Lanes:
    """The values known in one scope. Outside a vector loop there is one lane.

    With `compact`, math routines are called rather than inlined, which is slower to run and quicker to compile.
    """

    def __init__(self, frame: Frame, compact: bool) -> None:
        self.frame, self.fn, self.compact = frame, frame.fn, compact
        self.loop = Loop((), 1)
        self.width = 1
        self.active: Reg | int | None = None  # in a partial vector, the number of leading lanes that count
        self.mask: Reg | None = None
        self.span: range | None = None  # the values that the loop's variable takes in this code, if they are known
        self._values: dict[Scalar, Reg] = {}
        self._stored: dict[tuple[Buffer, Integer], Reg] = {}
        self._rows: dict[tuple[Buffer, Integer], Reg] = {}  # see `find_rows`

    def inner(self) -> Lanes:
        scope = copy.copy(self)
        scope._values, scope._stored = dict(self._values), {}
        return scope

    def vector(self, loop: Loop, width: int, active: Reg | int | None, span: range | None) -> Lanes:
        """The scope of one step of `loop`, whose variable holds the first lane's value."""
        scope = self.inner()
        scope.loop, scope.width, scope.active, scope.span = loop, width, active, span
        scope.mask = None if active is None else scope.first_lanes(active)
        return scope

    def first_lanes(self, count: Reg | int) -> Reg:
        """A mask of `count` lanes, from none to all."""
        fn = self.fn
        if isinstance(count, int):
            return fn.constants(BOOL, [lane < count for lane in range(self.width)])
        # Not by shifting bits into a mask register: when LLVM widens such a mask, it leaves the new lanes set.
        return fn.constants(I32, range(self.width)) < count.to(I32)

    def assume(self, condition: Scalar) -> None:
        self.know(condition, self.fn.const(BOOL, True))

    def know(self, scalar: Scalar, value: Reg) -> None:
        self._values[scalar] = value

    def has(self, scalar: Scalar) -> bool:
        return scalar in self._values

    def varies(self, variables: frozenset[ix.Var]) -> bool:
        return self.width > 1 and not variables.isdisjoint(self.loop.variables)

    # Indices

    def stride(self, index: Integer) -> Integer | None:
        """The distance between neighbouring lanes, or None if they are irregular."""
        return self.loop.stride(index) if self.varies(ix.variables(index)) else 0

    def _atom(self, atom: Atom) -> Reg | int:
        return self.value(atom.scalar) if isinstance(atom, ix.Data) else self.frame.atom(atom)

    def first(self, index: Integer) -> Reg | int:
        """A regular index, in the first lane."""
        return evaluate(index, self._atom)

    def each(self, index: Integer) -> Reg:
        """An index, in every lane."""
        counting, stride = self.fn.constants(I64, range(self.width)), self.stride(index)
        if stride is not None:
            result = plus(self.first(index), times(counting, self.first(stride)))
        else:
            counter = self.loop.variables[-1]
            result = evaluate(index, lambda atom: plus(self._atom(atom), counting if atom == counter else 0))
        return self.fn.const(I64, result) if isinstance(result, int) else result

    # Expressions

    def value(self, scalar: Scalar) -> Reg:
        """A vector if the expression varies from lane to lane, and otherwise a scalar."""
        known = self._values.get(scalar)
        if known is None:
            known = self._values[scalar] = self._emit(scalar)
        return known

    def _emit(self, scalar: Scalar) -> Reg:
        if isinstance(scalar, Literal):
            return elementwise.constant(self.fn, scalar.dtype, scalar.value)
        if isinstance(scalar, Position):
            return self.each(scalar.index)
        if isinstance(scalar, Load):
            known = self._stored.get((scalar.buffer, scalar.index))
            return self._guarded_load(scalar) if known is None else known
        assert isinstance(scalar, Apply)
        if scalar.name == "convert" and scalar.dtype == np.int32:
            counted = self._narrow(*scalar.operands)
            if counted is not None:
                return counted
        shortcut = self._edge(scalar) if scalar.name == "less_equal" else self._settled(scalar)
        if shortcut is not None:
            return shortcut
        operands, source = [self.value(operand) for operand in scalar.operands], scalar.operands[-1].dtype
        if scalar.name == "multiply_add":
            return self.fn.intrinsic("fmuladd", *operands)
        if self.compact and scalar.weight >= LIBRARY_WEIGHT:
            return self._call_routine(scalar.name, source, self.fn.unify(*operands))
        return elementwise.compute(self.fn, scalar, operands)

    def _narrow(self, scalar: Scalar) -> Reg | None:
        """A position that counts through the lanes, as int32, with no vector of twice the size on the way."""
        if not isinstance(scalar, Position) or self.stride(scalar.index) != 1:
            return None
        return self.fn.constants(I32, range(self.width)) + self.fn.coerce(self.first(scalar.index), I64).to(I32)

    def _truth(self, condition: Scalar) -> bool | None:
        """The condition's value, if it is the same for every lane and step of this code."""
        return {"true": True, "false": False}.get(self.value(condition).text)

    def _settled(self, scalar: Apply) -> Reg | None:
        """The result, if a known condition decides it. The other operand is then not computed."""
        if scalar.name == "select" and (truth := self._truth(scalar.operands[0])) is not None:
            return self.value(scalar.operands[1 if truth else 2])
        if scalar.name == "bitwise_and" and scalar.dtype == BOOL_DTYPE:
            for known, other in (scalar.operands, scalar.operands[::-1]):
                if (truth := self._truth(known)) is not None:
                    return self.value(other if truth else known)
        return None

    def _guarded_load(self, load: Load) -> Reg:
        truth = load.guard is None or self._truth(load.guard)
        if truth is False:
            return elementwise.constant(self.fn, load.dtype, 0)
        return self.load(load.buffer, load.index, self.value(load.guard) if load.guard and not truth else None)

    def _edge(self, scalar: Apply) -> Reg | None:
        """`0 <= index` splits the lanes in two when the index counts up or down, and needs no wide comparison."""
        index, fn = edge(scalar), self.fn
        if index is None or (stride := self.stride(index)) not in (1, -1):
            return None
        offset = index - ix.of(self.loop.variables[-1]) * stride
        if self.span and isinstance(offset, int):
            ends = {offset + position * ix.estimate(stride) >= 0 for position in (self.span[0], self.span[-1])}
            if len(ends) == 1:
                return fn.const(BOOL, *ends)
        first = self.first(index)
        count = -first if stride == 1 else first + 1
        leading = self.first_lanes(count if isinstance(count, int) else fn.minimum(fn.maximum(count, 0), self.width))
        return ~leading if stride == 1 else leading

    def _call_routine(self, name: str, dtype: DType, operands: Sequence[Reg]) -> Reg:
        module, vector = self.fn.module, operands[0].ty
        symbol = f"{name}.{dtype.name}x{vector.lanes}"
        if not module.defines(symbol):
            with module.function(symbol, vector, [vector] * len(operands)) as routine:
                routine.ret(elementwise.apply(routine, name, dtype, routine.args))
        return self.fn.call(symbol, vector, *operands)

    # Memory

    def _address(self, buffer: Buffer, offset: Reg | int) -> Reg:
        return self.frame.addresses[buffer].offset(offset, memory_type(buffer.dtype))

    def find_rows(self, loop: Loop, accesses: Iterable[tuple[Buffer, Integer]], unbound: Set[ix.Var]) -> None:
        """Works out where the rows start that `loop` will walk. LLVM would do so again in every step."""
        starts: dict[tuple[Buffer, Integer], Reg] = {}
        self._rows = {}
        for buffer, index in accesses:
            if buffer in self.frame.registers or not ix.is_affine(index) or loop.stride(index) != 1:
                continue
            terms = ix.terms(index)
            outer = {m: factor for m, factor in terms.items() if m and not any(x in loop.variables for x in m)}
            if outer and (row := ix.Index(outer)).variables.isdisjoint(unbound):
                if (buffer, row) not in starts:
                    starts[buffer, row] = self._address(buffer, self.first(row))
                self._rows[buffer, index] = starts[buffer, row]

    def _first_address(self, buffer: Buffer, index: Integer) -> Reg:
        row, element = self._rows.get((buffer, index)), memory_type(buffer.dtype)
        if row is None or not self.loop.variables:
            return self._address(buffer, self.first(index))
        return row.offset(self._atom(self.loop.variables[-1]), element).offset(ix.terms(index).get((), 0), element)

    def load(self, buffer: Buffer, index: Integer, guard: Reg | None = None) -> Reg:
        fn, element, stride = self.fn, memory_type(buffer.dtype), self.stride(index)
        vector, mask, whole = element.vector(self.width), self.mask, guard is None or guard.ty.lanes == 1
        if guard is not None and stride != 0:
            mask = guard.splat(self.width) if mask is None else guard & mask
        if stride == 0:
            if guard is not None and guard.ty.lanes > 1 and mask is not None:
                guard = guard & mask
            raw = fn.load(element, self._first_address(buffer, index), None if guard is None else guard.any())
        elif stride == 1:
            raw = masked.load(self.frame.machine, vector, self._first_address(buffer, index), mask)
        elif stride == -1:
            address = self._address(buffer, plus(self.first(index), 1 - self.width))
            raw = _reversed(masked.load(self.frame.machine, vector, address, None if mask is None else _reversed(mask)))
        elif whole and isinstance(stride, int) and 0 < stride <= min(_WIDEST_SHUFFLED_STRIDE, self.width):
            raw = self._load_interleaved(buffer, self._first_address(buffer, index), stride, guard)
        else:
            raw = fn.load(vector, self._address(buffer, self.each(index).splat(self.width)), mask)
        return raw != 0 if buffer.dtype == BOOL_DTYPE else raw

    def _load_interleaved(self, buffer: Buffer, address: Reg, stride: int, guard: Reg | None) -> Reg:
        """Whole vectors, shuffled together. The last is moved back so that nothing past the last lane is read."""
        width, vector = self.width, memory_type(buffer.dtype).vector(self.width)
        result = self.fn.const(vector, 0)
        for piece in range(stride):
            start, mask = min(piece * width, (width - 1) * (stride - 1)), None if guard is None else guard.splat(width)
            if self.active is not None:
                needed = self.first_lanes((self.active - 1) * stride + 1 - start)
                mask = needed if mask is None else mask & needed
            picks = [
                width + lane * stride - start if 0 <= lane * stride - start < width else lane for lane in range(width)
            ]
            result = result.shuffle(picks, masked.load(self.frame.machine, vector, address.offset(start, vector), mask))
        return result

    def prefetch(self, buffer: Buffer, index: Integer, soon: bool) -> None:
        """For consecutive lanes, into the first-level cache if they are used `soon`. The index may be out of range."""
        if self.mask is None:
            address = self._first_address(buffer, index)
            for line in range(0, self.width * buffer.dtype.itemsize, CACHE_LINE):
                self.fn.prefetch(address.offset(line), locality=3 if soon else 2)

    def store(self, buffer: Buffer, index: Integer, value: Reg) -> None:
        """Of lanes that share an index, the last one stays."""
        self._stored[buffer, index] = value
        if buffer in self.frame.registers:
            return
        raw, stride = (value.to(U8) if buffer.dtype == BOOL_DTYPE else value).splat(self.width), self.stride(index)
        if stride == 1 and isinstance(self.active, int) and not self.frame.machine.has_cheap_masks:
            self._store_first(buffer, index, raw, self.active)
        elif self.width == 1 or stride == 1:
            masked.store(self.frame.machine, raw, self._first_address(buffer, index), self.mask)
        elif self.mask is None and stride is not None and not self.frame.machine.has_cheap_masks:
            address, step = self._first_address(buffer, index), self.first(stride)
            for lane in range(self.width):  # quicker than taking the addresses out of a vector too
                self.fn.store(raw.lane(lane), address.offset(times(lane, step), raw.ty))
        else:
            self.fn.store(raw, self._address(buffer, self.each(index).splat(self.width)), self.mask)

    def store_interleaved(self, buffer: Buffer, index: Integer, values: Sequence[Scalar]) -> None:
        """Each lane's values side by side, from `index`. The number of active lanes must be fixed."""
        if buffer in self.frame.registers:
            return
        width, count = self.width, len(values)
        parts = [x.to(U8) if buffer.dtype == BOOL_DTYPE else x for x in map(self.value, values)]
        parts = [part.splat(width) for part in parts]
        while len(parts) > 1:
            pairs = zip(parts[::2], [*parts[1::2], parts[-1]], strict=False)
            parts = [a.shuffle(range(2 * a.ty.lanes), b) for a, b in pairs]
        mixed = parts[0].shuffle([part * width + lane for lane in range(width) for part in range(count)])
        self._store_first(buffer, index, mixed, count * (self.active if isinstance(self.active, int) else width))

    def _store_first(self, buffer: Buffer, index: Integer, raw: Reg, count: int) -> None:
        """A few narrow stores are quicker than a masked one."""
        address, done = self._first_address(buffer, index), 0
        while left := count - done:
            size = 1 << left.bit_length() - 1
            self.fn.store(raw.shuffle(range(done, done + size)), address.offset(done, memory_type(buffer.dtype)))
            done += size


def _reversed(x: Reg) -> Reg:
    return x.shuffle(range(x.ty.lanes)[::-1])
