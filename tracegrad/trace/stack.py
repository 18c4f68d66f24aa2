"""A trace, and the stack of open ones. Each transform opens its own; what it uses from outside becomes an input."""

from __future__ import annotations

import importlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.errors import TracerError, UnsupportedError
from tracegrad.ir import Constant, Op, Origin, Type, Value
from tracegrad.ir.dtypes import HANDLE, is_differentiable
from tracegrad.ir.graph import Params, replace_sizes
from tracegrad.ops import Builder, Expr
from tracegrad.trace.captured import CapturedArray
from tracegrad.trace.cells import Cell
from tracegrad.trace.known import KnownValues
from tracegrad.trace.source import user_line
from tracegrad.trace.tracer import Form, Tracer, Varying, as_array, describe

innermost: ContextVar[Trace | None] = ContextVar("trace", default=None)
_stabilize = ContextVar("stabilize", default=True)
active_trace = innermost.get


class Trace(Builder):
    """A graph that tracers write to. With `eager`, the real arguments are at hand for Python's `if` and `while`."""

    def __init__(self, eager: bool) -> None:
        super().__init__()
        importlib.import_module("tracegrad.numpy.rules")  # it fills the tracer's tables; no sooner, for a quick start
        self.parent, self.eager, self.is_open = innermost.get(), eager, True
        self.sources: dict[Value, Any] = {}  # what each input stands for: an array, number, cell or outer tracer
        self.captured_values: dict[Value, Value] = {}  # an outer trace's value, and the input that it became
        self.captured_arrays: list[CapturedArray] = []
        self.state: dict[Cell, Value] = {}  # what each cell that was used holds now
        self.writes: dict[Cell, Value] = {}
        self._latest_capture: dict[int, CapturedArray] = {}
        self._wrapped: set[Value] = set()
        self._known = KnownValues(self._known_input)

    def emit(self, op: Op, inputs: Sequence[Value], params: Params) -> Sequence[Value]:
        if self.origin.line:  # an inlined node keeps its own line
            return super().emit(op, inputs, params)
        blank, self.origin = self.origin, Origin(*user_line(), _stabilize.get())
        try:
            return super().emit(op, inputs, params)
        finally:
            self.origin = blank

    def stand_in(self, source: Any, type: Type) -> Value:
        value = self.input(type).value
        self.sources[value] = source
        return value

    def argument(self, leaf: Any) -> Tracer:
        type, form = leaf if isinstance(leaf, Varying) else describe(leaf)
        owner = leaf.owner if isinstance(leaf, Tracer) else self.parent
        tracer = self.wrap(self.stand_in(leaf, self._own_type(owner, type)), form)
        tracer.base = "the caller's array"
        return tracer

    def read(self, cell: Cell) -> Expr:
        if cell not in self.state:
            self.state[cell] = self.stand_in(cell, describe(cell)[0])
        return Expr(self, self.state[cell])

    def write(self, cell: Cell, new: Expr) -> None:
        old = self.read(cell)
        if new.value.type != old.value.type:
            raise TypeError(
                f"inside a traced function, state of dtype {old.dtype} and shape {old.shape} cannot change to "
                f"dtype {new.dtype} and shape {new.shape}"
            )
        self.state[cell] = self.writes[cell] = new.value

    def wrap(self, value: Value, form: Form) -> Tracer:
        if is_differentiable(value.dtype) and (value in self._wrapped or isinstance(value, Constant)):
            (value,) = self.emit(ops.copy, [value], {})
        self._wrapped.add(value)
        return Tracer(self, value, form)

    def lift(self, leaf: Any) -> Expr:
        if isinstance(leaf, Tracer):
            return Expr(self, self._capture(leaf.owner, leaf.value))
        if isinstance(leaf, Cell):
            return self.read(leaf)
        array = as_array(leaf)
        if array.dtype == HANDLE:
            return self._lift_maps(array)
        if not isinstance(leaf, np.ndarray):
            return self.constant(array.copy())
        latest = self._latest_capture.get(id(leaf))
        if latest is None or not latest.unchanged():
            latest = self._latest_capture[id(leaf)] = CapturedArray(leaf, self.stand_in)
            self.captured_arrays.append(latest)
        return Expr(self, latest.value).transpose(latest.order)

    def _lift_maps(self, maps: np.ndarray) -> Expr:
        """A list from outside all traces is an input, except of a compiled function, which unpacks it once a call."""
        if not any(each.length for each in maps.flat):
            return self.full(maps.shape, 0, HANDLE)
        if self.parent or self.eager:
            return Expr(self, self.stand_in(maps, Type(HANDLE, maps.shape)))
        if maps.ndim:
            raise UnsupportedError("lists that a loop has stacked cannot enter a compiled function; jit the loop too")
        return ops.lists.unpack(self.constant(maps.item().packed()), dtype=HANDLE)

    def _capture(self, owner: Trace, value: Value) -> Value:
        if owner is self or isinstance(value, Constant):
            return value
        owner.require_open()
        source = owner.sources.get(value)
        if isinstance(source, Tracer) and owner.captured_values.get(source.value) is value:
            return self._capture(source.owner, source.value)  # so that one size is never captured as two
        if value not in self.captured_values:
            # A new tracer, since an in-place operator may yet rebind the user's.
            frozen = Tracer(owner, value, Form.ARRAY)
            self.captured_values[value] = self.stand_in(frozen, self._own_type(owner, value.type))
        return self.captured_values[value]

    def _own_type(self, owner: Trace | None, type: Type) -> Type:
        sizes = {size: self._capture(owner, size) for size in type.sizes} if owner else {}
        return Type(type.dtype, replace_sizes(type.shape, sizes)) if sizes else type

    def lineage(self) -> list[Trace]:
        """The outermost trace first, and this one last."""
        return [*self.parent.lineage(), self] if self.parent else [self]

    def require_open(self) -> None:
        trace = innermost.get()
        while trace is not None and trace is not self:
            trace = trace.parent
        if trace is None or not self.is_open:
            raise TracerError(
                "a traced value escaped: it was kept after its function returned, or handed to another thread; "
                "return it from the function instead"
            )

    def known(self, value: Value) -> np.ndarray:
        """The real array that `value` stands for in this call."""
        self.require_open()
        return self._known.evaluate(value)

    def can_know(self, value: Value) -> bool:
        try:
            self.known(value)
        except TracerError:
            return False
        return True

    def _known_input(self, value: Value) -> np.ndarray:
        source = self.sources[value]
        if isinstance(source, Tracer):
            return source.owner.known(source.value)
        if isinstance(source, Varying):
            raise TracerError(
                "Python needs the value of a traced array here, and in a loop's body or under vmap it has many; "
                "use tg.cond, tg.while_loop or np.where"
            )
        if isinstance(source, Cell) and self.parent:
            return self.parent.known(self.parent.read(source).value)
        if not all(trace.eager for trace in self.lineage()):
            raise TracerError(
                "Python needs the value of a traced array here, and under jit it has none; choose with np.where or "
                "tg.cond, or name the argument in static_argnums"
            )
        return as_array(source)


@contextmanager
def opened(trace: Trace) -> Iterator[Trace]:
    token = innermost.set(trace)
    try:
        yield trace
    finally:
        trace.is_open = False
        innermost.reset(token)


@contextmanager
def stabilizing(enabled: bool) -> Iterator[None]:
    """With False, what is traced in the block stays as written, through every later transform."""
    token = _stabilize.set(enabled and _stabilize.get())
    try:
        yield
    finally:
        _stabilize.reset(token)


def current_trace() -> Trace:
    trace = innermost.get()
    if trace is None:
        raise TracerError("a traced value escaped: it was kept after its function returned; return it instead")
    return trace


def lift(leaf: Any) -> Expr:
    """A tracer, array or number as a value of the innermost trace."""
    return current_trace().lift(leaf)


def wrap(expr: Expr, form: Form | None = None) -> Tracer:
    """The tracer for a value of the innermost trace. Without a `form`, one of no axes is a NumPy scalar."""
    return current_trace().wrap(expr.value, Form.ARRAY if expr.ndim else form or Form.SCALAR)


def assign(cell: Cell, value: Any) -> None:
    """Writes a cell: in the innermost trace, or for real. It takes an array as its own."""
    trace = innermost.get()
    if trace is None:
        cell.array = as_array(value)
    else:
        trace.write(cell, trace.lift(value))
