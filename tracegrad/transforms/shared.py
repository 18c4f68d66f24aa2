"""Shared variables: arrays that outlive a call, and that traced code reads and updates."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import numpy as np

from tracegrad import ops, tree
from tracegrad.configuration import config
from tracegrad.cuda.array import DeviceArray, elements_of, moved, part_of
from tracegrad.cuda.devices import Device
from tracegrad.cuda.foreign import is_on_gpu
from tracegrad.errors import TracerError, UnsupportedError
from tracegrad.ir.dtypes import DType, canonical, is_complex, is_differentiable, is_inexact, is_integer
from tracegrad.operators import Arithmetic
from tracegrad.pickling import as_call
from tracegrad.runtime.residence import home_of, named
from tracegrad.surface import offers
from tracegrad.trace import Cell, Form, Trace, Tracer, Varying, active_trace, as_resident, lift, user_errors, wrap
from tracegrad.trace.cells import locked, store, substitutes
from tracegrad.trace.tracer import apply_to_operands, operands

Pairs = Mapping["Shared", Any] | Iterable[tuple["Shared", Any]]
_READ_ONLY = "a part of a shared variable, which changes by `w[i] = x`, `w += x` or set_value"


def _reading(function: Any) -> Callable[..., Any]:
    """A method that applies `function` to the values of its arguments."""
    return lambda *args: function(*operands(args))


def _never_assigned(name: str) -> property:
    """For an attribute that NumPy lets be set. Without this, setting it would only hide the array's own."""

    def refuse(self: Shared, value: Any) -> None:
        raise AttributeError(f"the {name} of a shared variable cannot be set; use set_value, or `w[...] = x`")

    return property(lambda self: getattr(self.as_operand(), name), refuse)


class Shared(Cell, Arithmetic):
    """A shared variable, as `shared` makes it. It reads as a traced array in a trace, and as its value outside."""

    __dir__ = offers("device dtype get_value name set_value strict")

    def __init__(self, array: np.ndarray, name: str | None, strict: bool) -> None:
        super().__init__(array)
        self.name, self.strict = name, strict

    def __reduce__(self) -> tuple[Any, ...]:
        state = self.__getstate__()
        value, name, strict = map(state.pop, ("contents", "name", "strict"))
        return *as_call("shared", value, name, strict=strict, device=str(home_of(value) or "cpu")), state or None

    def as_operand(self) -> Any:
        if active_trace() is None:
            array: Any = self.array
            if type(array) is DeviceArray:
                return DeviceArray(array.contents, array.dtype, array.shape, read_only=_READ_ONLY)
            view = array.view()
            view.flags.writeable = False
            return view
        tracer = self.get_value()
        tracer.storage.read_only = _READ_ONLY
        return tracer

    def kept(self, array: Any) -> Any:
        return moved(array, home_of(self.contents))

    @property
    def device(self) -> str:
        return str(home_of(self.contents) or "cpu") if active_trace() is None else Tracer.device

    def get_value(self, borrow: bool = False) -> Any:
        """A snapshot of the value, which later updates leave alone. With `borrow` it is no copy, so writes show."""
        if active_trace() is None:
            return self.array if borrow else self.array.copy()
        value = lift(self)
        # Each read is a value of its own, so that `gradients` can tell it from the variable.
        return wrap(ops.copy(value) if is_differentiable(value.dtype) else value, Form.ARRAY)

    def set_value(self, new: Any, borrow: bool = False) -> None:
        """Replaces the value. The dtype stays, and a cast that could lose something raises.

        Outside a trace the shape may change, and with `borrow` an array that needs no cast is not copied.
        """
        with user_errors():
            _write({self: self._accepted(new, borrow)})

    def _accepted(self, new: Any, borrow: bool) -> Any:
        """`new` in the variable's dtype: a tracer inside a trace, and an array outside."""
        new, dtype = operands(new), self.dtype
        if isinstance(new, list | tuple) and any(isinstance(leaf, Tracer) for leaf in tree.leaves(new)):
            new = np.stack(new)
        is_array = isinstance(new, np.ndarray | np.generic) or is_on_gpu(new)
        is_weak = new.form is Form.WEAK if isinstance(new, Tracer) else not is_array
        given: Any = new if isinstance(new, Tracer) else as_resident(new)
        if self.strict and (is_weak or given.dtype != dtype):
            kind = "Python numbers" if is_weak else f"dtype {given.dtype}"
            raise TypeError(f"{self!r} is strict, so it takes only arrays of its own dtype, not {kind}")
        if not (_numbers_fit(given, dtype) if is_weak else np.can_cast(given.dtype, dtype)):
            raise TypeError(
                f"storing a value of dtype {given.dtype} in {self!r} could change it; "
                f"if that is intended, convert it with .astype(np.{dtype})"
            )
        if isinstance(new, Tracer):
            return np.full_like(self, new, shape=()) if is_weak else new.astype(dtype)
        if active_trace() is not None:
            return wrap(lift(new if isinstance(new, np.ndarray) else given).astype(dtype))
        return _own(given, dtype, borrow, home_of(self.contents))

    @property
    def dtype(self) -> DType:
        return self.contents.dtype

    def __repr__(self) -> str:
        name = "" if self.name is None else f"{self.name!r}, "
        return f"shared({name}{self.dtype}{list(self.contents.shape)})"

    def _repr_html_(self) -> str:
        from tracegrad.display.arrays import array_card

        title, array = "shared" if self.name is None else f"shared {self.name}", self.array
        return array_card(title, array.dtype, array.shape, str(home_of(array) or "cpu"), partial(elements_of, array))

    def __format__(self, spec: str) -> str:
        return format(self.as_operand(), spec) if spec else repr(self)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"a shared variable has no attribute {name!r}")
        if callable(getattr(np.ndarray, name)):
            return partial(self._call_method, name)
        return getattr(self.as_operand(), name)

    shape, flat, real, imag = map(_never_assigned, ("shape", "flat", "real", "imag"))

    def _call_method(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        return apply_to_operands(getattr(self.as_operand(), name), *args, **kwargs)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        if method == "at" and isinstance(args[0], Shared):  # NumPy lets `at` write to a read-only array
            raise TypeError(f"{ufunc.__name__}.at cannot write into a shared variable; use set_value")
        return apply_to_operands(getattr(ufunc, method), *args, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # Any sequence of arrays may hold shared variables, and one that is left in would bring NumPy back here.
        plain = (list(x) if isinstance(x, Sequence) and type(x) not in (str, bytes, tuple) else x for x in args)
        return apply_to_operands(function, *plain, **kwargs)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.as_operand(), dtype) if copy else np.asarray(self.as_operand(), dtype)

    def __getitem__(self, index: Any) -> Any:
        return self.as_operand()[operands(index)].copy()

    def __setitem__(self, index: Any, new: Any) -> None:
        index, new = operands((index, new))
        with user_errors(), self.lock:
            value = self.get_value()
            value[index] = self._accepted(new, borrow=True)
            _write({self: value})

    def _operate(self, function: Callable[..., Any], *given: Any) -> Any:
        return function(*operands(given))

    def _operate_in_place(self, function: Callable[..., Any], augmented: Callable[..., Any], other: Any) -> Any:
        other = operands(other)  # before the lock, since reading it takes another
        with user_errors(), self.lock:
            result = function(self.as_operand(), other)
            if result.shape != self.shape:
                raise ValueError(f"a result of shape {result.shape} cannot be stored in {self!r}")
            self.set_value(result, borrow=True)
        return self

    __bool__, __int__, __float__, __complex__, __index__ = map(_reading, (bool, int, float, complex, operator.index))
    __len__, __iter__, __contains__, __divmod__ = map(_reading, (len, iter, operator.contains, divmod))
    __rdivmod__ = _reading(lambda self, other: divmod(other, self))
    __round__ = _reading(lambda self, *digits: round(self[()], *digits))
    __hash__ = object.__hash__


def _numbers_fit(numbers: Tracer | np.ndarray, dtype: DType) -> bool:
    """Python's numbers may be rounded to any float. Other dtypes must hold them exactly, which a traced int checks."""
    if is_complex(numbers.dtype) or is_inexact(dtype):
        return is_complex(dtype) or not is_complex(numbers.dtype)
    if isinstance(numbers, Tracer):
        return np.can_cast(numbers.dtype, dtype) or (is_integer(numbers.dtype) and is_integer(dtype))
    with np.errstate(invalid="ignore"):
        return np.array_equal(numbers.astype(dtype), numbers)


def _own(array: Any, dtype: DType, borrow: bool, device: Device | None) -> Any:
    if device is None:
        return np.require(array, dtype, ["C", "A", "W"]) if borrow else np.array(array, dtype, order="C")
    if type(array) is not DeviceArray:
        return moved(np.asarray(array, dtype), device)
    own = moved(array, device)
    if own.dtype != dtype:
        own = own.astype(dtype)
    elif own is array and (not borrow or own.read_only or own.is_scalar or own.contents.origin):
        own = part_of(own, 0, own.shape)
    return DeviceArray(own.contents, dtype, own.shape)


def _write(values: Mapping[Cell, Any]) -> None:
    trace = active_trace()
    if trace is None:
        store(values)
        return
    fitted = {}
    for variable, value in values.items():
        old, new = trace.read(variable), trace.lift(value)
        if ops.common_shape(new.shape, old.shape) is None:
            raise TypeError(f"inside a traced function, {variable!r} cannot change to shape {new.shape}")
        fitted[variable] = new.fitted(old.shape)  # run-time sizes are checked when it runs
    for variable, new in fitted.items():
        trace.write(variable, new)


def shared(
    value: Any, name: str | None = None, *, strict: bool = False, borrow: bool = False, device: str | None = None
) -> Shared:
    """A variable that keeps its value between calls. Traced functions read it as an array, and can update it.

    strict: only arrays of exactly its dtype can be stored in it
    borrow: `value` is not copied, if it is a writable C-contiguous array
    device: where it lives, for good; None is the GPU that has `value`, or else `tg.config.device`
    """
    with user_errors():
        trace = active_trace()
        if not is_on_gpu(value) and isinstance(value := operands(value), Tracer):
            raise TracerError("a shared variable cannot start from a traced value; make it outside, and use set_value")
        if trace and any(type(source) is Varying for outer in trace.lineage() for source in outer.sources.values()):
            raise TracerError("a shared variable cannot be made in a loop's body or under vmap; make it outside")
        array = as_resident(value)
        home = home_of(array) or named(config.device) if device is None else named(device)
        return Shared(_own(array, canonical(array.dtype), borrow, home), name, bool(strict))


def _by_variable(pairs: Pairs, caller: str) -> dict[Shared, Any]:
    found: dict[Shared, Any] = {}
    for variable, value in pairs.items() if isinstance(pairs, Mapping) else pairs:
        if not isinstance(variable, Shared):
            raise TypeError(f"{caller} takes shared variables as keys, not {type(variable).__name__}")
        if variable in found:
            raise ValueError(f"{caller} was given two values for {variable!r}")
        found[variable] = value
    return found


def update(updates: Pairs) -> None:
    """Sets several variables at once, from a dict or from pairs. All the new values are read before any is stored."""
    with user_errors():
        values = _by_variable(updates, "update")
        with locked(leaf for leaf in tree.leaves(list(values.items())) if isinstance(leaf, Cell)):
            _write({variable: variable._accepted(new, borrow=False) for variable, new in values.items()})


def givens(replacements: Pairs) -> AbstractContextManager[None]:
    """A `with` block in which each variable stands for another value, in this thread or task alone.

    The variables themselves are left alone: updates in the block change the stand-ins, and end with it.
    """
    with user_errors():
        others = _by_variable(replacements, "givens")
        values = {variable: variable._accepted(other, borrow=False) for variable, other in others.items()}
    trace = active_trace()
    return _substituted(values) if trace is None else _substituted_in(trace, values)


@contextmanager
def _substituted(arrays: Mapping[Shared, np.ndarray]) -> Iterator[None]:
    token = substitutes.set({**(substitutes.get() or {}), **{variable: Cell(x) for variable, x in arrays.items()}})
    try:
        yield
    finally:
        substitutes.reset(token)


@contextmanager
def _substituted_in(trace: Trace, tracers: Mapping[Shared, Tracer]) -> Iterator[None]:
    variables: list[Any] = list(tracers)
    before = [(held, {x: held[x] for x in variables if x in held}) for held in (trace.state, trace.writes)]
    if any(tracer.value.type.sizes for tracer in tracers.values()):
        raise UnsupportedError("givens cannot take a value whose shape is known only at run time")
    # Inner traces take their values from this one, but ask the variables for their shapes.
    blanks = {variable: np.broadcast_to(np.zeros((), x.dtype), x.shape) for variable, x in tracers.items()}
    trace.state.update((variable, trace.lift(tracer).value) for variable, tracer in tracers.items())
    try:
        with _substituted(blanks):
            yield
    finally:
        for held, saved in before:
            for variable in variables:
                held.pop(variable, None)
            held.update(saved)
