"""A graph that is being recorded. Each transform opens its own; what it uses from outside becomes an input."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.cuda.foreign import is_on_gpu
from tracegrad.errors import TracerError, UnsupportedError
from tracegrad.ir import Constant, Dim, Origin, Type, Value
from tracegrad.ir.dtypes import HANDLE, INT64, is_differentiable
from tracegrad.ir.graph import replace_sizes
from tracegrad.limits import MOST_AXES, MOST_NESTED_TRACES, MOST_OPERATIONS
from tracegrad.ops import Builder, Expr
from tracegrad.ops.loop_batching import for_threads
from tracegrad.trace.captured import CapturedArray
from tracegrad.trace.cells import Cell
from tracegrad.trace.guards import Path
from tracegrad.trace.knowledge import Axis, Knowledge
from tracegrad.trace.layout import require_apart, require_c_order
from tracegrad.trace.leaves import Resizable, Varying, as_array, describe
from tracegrad.trace.sizes import derived_size
from tracegrad.trace.source import user_line
from tracegrad.trace.stack import innermost, stabilizes
from tracegrad.trace.storage import Storage, View, replayed, written
from tracegrad.trace.tracer import Form, Tracer

State = Cell | Storage

_TOO_DEEP = (
    f"loops, branches and transforms can be nested {MOST_NESTED_TRACES} deep. Every branch is traced, so a recursion "
    "through tg.cond never ends: write it as a tg.while_loop, and a long chain of conditions as a tg.switch"
)
_TOO_LONG = (
    f"a traced function can have {MOST_OPERATIONS:,} operations. Python's loops are unrolled, so write a long one with "
    "tg.scan, tg.fori_loop or tg.while_loop"
)


@cache
def _import_rules() -> None:
    """They fill the tracer's tables; no sooner than needed, for a quick start."""
    importlib.import_module("tracegrad.numpy.rules")


class Trace(Builder):
    """A graph that tracers write to. Only the outermost may have a `path`: then it is for other arguments too."""

    def __init__(self, path: Path | None = None) -> None:
        super().__init__()
        _import_rules()
        self.parent, self.is_open = innermost.get(), True
        self.depth: int = self.parent.depth + 1 if self.parent else 1
        if self.depth > MOST_NESTED_TRACES:
            raise ValueError(_TOO_DEEP)
        self.path: Path | None = self.parent.path if self.parent else path
        self.is_lazy: bool = bool(self.parent and self.parent.is_lazy)  # it is, or lies in, a body that may not run
        self.sources: dict[Value, Any] = {}  # what each input stands for: an array, number, state or outer tracer
        self.captured_values: dict[Value, Value] = {}  # an outer trace's value, and the input that it became
        self.captured_arrays: list[CapturedArray] = []
        self.arguments: list[tuple[Any, Storage]] = []  # each array that was given, and its stand-in's storage
        self.state: dict[State, Value] = {}  # what each cell, and each outer storage that it writes, holds now
        self.writes: dict[State, Value] = {}
        self.carried: set[Storage] = set()  # the outer storages that a loop's body is known to write
        self.outer_storages: set[Storage] = set()  # that it reads or writes
        self.layouts: dict[Value, str | tuple[Trace, Value]] = {}  # "C", "F", or like another value
        self.in_c_order: dict[Value, bool] = {}  # the inputs that must be, and whether without gaps too
        self.knowledge = Knowledge(self)
        self._latest_capture: dict[int, CapturedArray] = {}
        self._on_gpu: dict[int, Value] = {}  # the inputs for captured device arrays, by their identity
        self._replays: dict[tuple[View, Value], Value] = {}
        self._wrapped: set[Value] = set()

    def current_origin(self) -> Origin:
        """An inlined node keeps its own line. Each new node asks once, so their number is limited here."""
        if len(self.nodes) >= MOST_OPERATIONS:
            raise ValueError(_TOO_LONG)
        return self.origin if self.origin.line else Origin(*user_line(), stabilizes.get())

    def dim(self, formula: Callable[..., Any], *dims: Dim) -> Dim:
        return derived_size(self, formula, dims) if Value in map(type, dims) else super().dim(formula, *dims)

    def stretches(self, size: Dim, other: Dim) -> bool:
        return size == 1 or (isinstance(size, Value) and size is not other and self.knowledge.stretches(size, other))

    def match(self, size: Dim, other: Dim, problem: str) -> Dim:
        return 0 if self.knowledge.settles(size, other, problem) else super().match(size, other, problem)

    def stand_in(self, source: Any, type: Type) -> Value:
        value = self.input(type).value
        self.sources[value] = source
        if not isinstance(source, np.ndarray | Tracer) and _draws_to_gpu(source):
            for_threads.set(True)  # until the outermost trace ends
        return value

    def argument(self, leaf: Any) -> Tracer:
        """A stand-in with a storage of its own. What is written to that reaches the caller when the trace ends."""
        if isinstance(leaf, Resizable):
            (dtype, sizes), form = describe(leaf.array)
            axes = zip(sizes, leaf.is_free, strict=True)
            shape = [self.stand_in(Axis(n), Type(INT64)) if free else n for n, free in axes]  # type: ignore[arg-type]
            source, type, leaf = leaf.array, Type(dtype, tuple(shape)), leaf.array
        else:
            source = self.parent.snapshot(leaf) if self.parent and isinstance(leaf, Tracer) else leaf
            type, form = leaf[:2] if isinstance(leaf, Varying) else describe(leaf)
            type = self._own_type(leaf.owner if isinstance(leaf, Tracer) else self.parent, type)
        tracer = self.wrap(self.stand_in(source, type), form)
        if tracer.storage:
            tracer.storage.read_only = _why_read_only(leaf)
            self.arguments.append((leaf, tracer.storage))
        return tracer

    def wrap(self, value: Value, form: Form) -> Tracer:
        if len(value.type.shape) > MOST_AXES:
            raise ValueError(
                f"an array can have {MOST_AXES} axes, as in NumPy, and this would have {len(value.shape)}; vmap, scan "
                "and Jacobians add some, so reshape to fewer first"
            )
        if (value in self._wrapped or isinstance(value, Constant)) and is_differentiable(value.dtype):
            (value,) = self.emit(ops.copy, [value], {})
        elif isinstance(value, Constant) and form is Form.ARRAY:  # its views must be nodes, which can be followed back
            (value,) = self.emit(ops.reshape, [value], {"shape": value.shape})
        self._wrapped.add(value)
        return Tracer(self, value, form, Storage(self, value) if form is Form.ARRAY else None)

    def laid_out(self, x: Expr, layout: str | tuple[Trace, Value]) -> Expr:
        """`x` as a value of its own, which NumPy would hold in this order."""
        same = ops.copy(x) if is_differentiable(x.dtype) else ops.reshape(x, shape=x.shape)
        self.layouts[same.value] = layout
        return same

    # Cells and storages

    def read(self, state: State) -> Expr:
        if isinstance(state, Storage) and state.owner is self:
            return Expr(self, state.value)
        if state not in self.state:
            type = self._own_type(state.owner, state.first.type) if isinstance(state, Storage) else describe(state)[0]
            self.state[state] = self.stand_in(state, type)
        return Expr(self, self.state[state])

    def write(self, state: State, new: Expr) -> None:
        old = self.read(state)
        if new.dtype != old.dtype or ops.common_shape(new.shape, old.shape) is None:
            raise TypeError(
                f"inside a traced function, state of dtype {old.dtype} and shape {old.shape} cannot change to "
                f"dtype {new.dtype} and shape {new.shape}"
            )
        new = new.fitted(old.shape)
        if isinstance(state, Storage):
            new = self.laid_out(new, (state.owner, state.first))
            self._wrapped.add(new.value)
            if state.owner is self:
                state.value = new.value
                return
            self.outer_storages.add(state)
        self.state[state] = self.writes[state] = new.value

    def holding(self, storage: Storage) -> tuple[Trace, Value]:
        """The latest contents, and the trace that has them."""
        trace: Trace | None = self
        while trace is not None and trace is not storage.owner:
            trace.outer_storages.add(storage)
            if storage in trace.state:
                return trace, trace.state[storage]
            trace = trace.parent
        if trace is None:
            storage.owner.require_open()
        return storage.owner, storage.value

    def store(self, target: Tracer, new: Expr, through: View | None = None, unique: bool = False) -> None:
        """Assigns to an array; or to a part of it, given the view that goes on to there."""
        storage, view = target.storage, through or target.route
        target.owner.require_open()
        if reason := (view and view.read_only) or _why_read_only(target):
            raise ValueError(f"assignment destination is read-only: it is {reason}; write to a .copy() of it")
        assert storage
        if storage.twin:
            require_apart(storage.twin)
        if view and view.is_reshaped:
            require_c_order(storage)
        self.write(storage, written(self, view, self.read(storage), new, unique))

    # From outside values to its own

    def snapshot(self, tracer: Tracer) -> Tracer:
        """A tracer for what this one holds now, which later writes leave alone."""
        return Tracer(*self._resolve(tracer), tracer.form)

    def _resolve(self, tracer: Tracer) -> tuple[Trace, Value]:
        storage, view = tracer.storage, tracer.route
        if storage is None:
            return tracer.owner, tracer.value
        if storage.twin and self.holding(storage.twin.storage)[1] is not storage.twin.contents:
            require_apart(storage.twin)
            storage.twin = None
        holder, contents = self.holding(storage)
        if contents is tracer.basis:
            return tracer.owner, tracer.value
        if view is None:
            return holder, contents
        if (view, contents) not in self._replays:
            if view.is_reshaped:
                require_c_order(storage)
            result = replayed(self, view, Expr(self, self.capture(holder, contents)))[-1]
            self._replays[view, contents] = self.wrap(result.value, Form.SCALAR).value
        return self, self._replays[view, contents]

    def value_of(self, tracer: Tracer) -> Value:
        storage = tracer.storage
        if tracer.owner is self and (
            storage is None or (storage.owner is self and storage.value is tracer.basis and not storage.twin)
        ):
            return tracer.value
        return self.capture(*self._resolve(tracer))

    def lift(self, leaf: Any) -> Expr:
        if isinstance(leaf, Tracer):
            return Expr(self, self.value_of(leaf))
        if isinstance(leaf, Cell | Storage):
            return self.read(leaf)
        if is_on_gpu(leaf):
            if id(leaf) not in self._on_gpu:
                self._on_gpu[id(leaf)] = self.stand_in(leaf, describe(leaf)[0])
            return Expr(self, self._on_gpu[id(leaf)])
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
        if self.parent or not self.path:
            return Expr(self, self.stand_in(maps, Type(HANDLE, maps.shape)))
        if maps.ndim:
            raise UnsupportedError("lists that a loop has stacked cannot enter a compiled function; jit the loop too")
        return ops.lists.unpack(self.constant(maps.item().packed()), dtype=HANDLE)

    def capture(self, owner: Trace, value: Value) -> Value:
        if owner is self or isinstance(value, Constant):
            return value
        owner.require_open()
        source = owner.sources.get(value)
        if isinstance(source, Tracer) and owner.captured_values.get(source.value) is value:
            return self.capture(source.owner, source.value)  # so that one size is never captured as two
        if value not in self.captured_values:
            frozen = Tracer(owner, value, Form.ARRAY)
            self.captured_values[value] = self.stand_in(frozen, self._own_type(owner, value.type))
        return self.captured_values[value]

    def _own_type(self, owner: Trace | None, type: Type) -> Type:
        sizes = {size: self.capture(owner, size) for size in type.sizes} if owner else {}
        return Type(type.dtype, replace_sizes(type.shape, sizes)) if sizes else type

    def release(self) -> None:
        """Lets go of the arrays of a closed trace, which lies in cycles and may wait long for the collector."""
        for holder in (self.sources, self.captured_arrays, self.arguments, self._latest_capture):
            holder.clear()
        self.knowledge.release()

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


def _draws_to_gpu(source: Any) -> bool:
    return source.is_array and is_on_gpu(source.contents) if isinstance(source, Cell) else is_on_gpu(source)


def _why_read_only(leaf: Any) -> str:
    if isinstance(leaf, Varying):
        return "" if leaf.is_copy else "a row that a loop or vmap hands out"
    if isinstance(leaf, Tracer):
        own = leaf.storage.read_only if leaf.storage else "a value that a rule was given"
        return (leaf.route and leaf.route.read_only) or own
    return "" if isinstance(leaf, np.ndarray) or is_on_gpu(leaf) else f"a {type(leaf).__name__}, and not an ndarray"
