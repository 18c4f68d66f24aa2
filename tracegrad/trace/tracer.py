"""The stand-in for an array. It speaks NumPy's protocols, and finds each operation in tables that `numpy/` fills."""

from __future__ import annotations

import importlib
import math
import operator
import weakref
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from tracegrad import tree
from tracegrad.cuda.array import DeviceArray
from tracegrad.errors import UnsupportedError
from tracegrad.ir import Value
from tracegrad.ir.dtypes import DType, is_complex, short_name
from tracegrad.operators import Arithmetic
from tracegrad.trace.cells import Cell
from tracegrad.trace.scipy_sparse import declined, is_scipy_sparse, traced

if TYPE_CHECKING:
    from tracegrad.trace.storage import Storage, View
    from tracegrad.trace.trace import Trace

# By NumPy function, ufunc, (ufunc, method name) or function of the `operator` module.
FUNCTIONS: dict[Any, Callable[..., Any]] = {}
METHODS: dict[str, Callable[..., Any]] = {}
PROPERTIES: dict[str, Callable[[Tracer], Any]] = {}
API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12")  # of the Array API standard
# Constructors, which reach a tracer only when it is their `like=`.
_TAKE_LIKE = {np.arange, np.array, np.asanyarray, np.asarray, np.ascontiguousarray, np.asfortranarray, np.empty, np.eye}
_TAKE_LIKE |= {np.fromfunction, np.fromiter, np.full, np.identity, np.ones, np.require, np.tri, np.zeros}


class Form(Enum):
    """What Python object a value stands for."""

    ARRAY = "ndarray"
    SCALAR = "NumPy scalar"
    WEAK = "Python number"  # takes the other operand's dtype in promotion

    __hash__ = object.__hash__  # Enum's own is written in Python


def _name(function: Any) -> str:
    if isinstance(function, tuple):
        return f"{_name(function[0])}.{function[1]}"
    module = getattr(function, "__module__", None)
    return f"{module.lstrip('_')}.{function.__name__}" if module else function.__name__


def fill_tables() -> None:
    importlib.import_module("tracegrad.numpy.rules").load_all()


def find_rule(key: Any, *tables: Mapping[Any, Any]) -> bool:
    """Loads the family that the name of a function or an attribute points to, and failing that all of them."""
    if not any(key in table for table in tables):
        name = key[1] if isinstance(key, tuple) else getattr(key, "__name__", key)
        importlib.import_module("tracegrad.numpy.rules").load_family_of(name)
    if not any(key in table for table in tables):
        fill_tables()
    return any(key in table for table in tables)


def require_device(device: Any) -> None:
    if device != "cpu":
        raise ValueError(f'inside a traced function the only device is "cpu", wherever it runs, and not {device!r}')


def _dispatch(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if function not in FUNCTIONS and not find_rule(function, FUNCTIONS):
        raise UnsupportedError(f"{_name(function)} cannot be traced")
    if kwargs or not PLAIN.issuperset(map(type, args)):
        return apply_to_operands(FUNCTIONS[function], *args, **kwargs)
    return FUNCTIONS[function](*args)


def _compute(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """As `_dispatch`; but NumPy computes what cannot be traced, if it depends on no argument."""
    try:
        return _dispatch(function, args, kwargs)
    except UnsupportedError:
        calls = importlib.import_module("tracegrad.numpy.calls")
        if not calls.can_fold(function, args, kwargs):
            raise
    return calls.by_numpy(getattr(*function) if isinstance(function, tuple) else function, args, kwargs)


def apply_to_operands(implementation: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return implementation(*operands(args), **{name: operands(value) for name, value in kwargs.items()})


def operands(x: Any) -> Any:
    """`x`, with the values of its shared variables and device arrays. Lists, tuples and slices are searched."""
    if type(x) in PLAIN:
        return x
    if type(x) in (list, tuple):
        return type(x)(map(operands, x))
    if type(x) is slice:
        return slice(*operands((x.start, x.stop, x.step)))
    return x.as_operand() if isinstance(x, Cell | DeviceArray) else x


def _operator(function: Any) -> Callable[..., Any]:
    return lambda *args: _dispatch(function, args, {})


def _part(name: str) -> property:
    def assign(self: Tracer, values: Any) -> None:
        if name == "imag" and not is_complex(self.dtype):
            raise TypeError(f"an array of dtype {self.dtype} has no imaginary part to set")
        getattr(self, name)[...] = values

    return property(lambda self: self.__getattr__(name), assign)


class Tracer(Arithmetic):
    """An array whose operations are recorded. One with a `storage` can be written to, and a view has a `route` from it.

    `value` has its type, and is right while the storage holds `basis`; `lift` gives what it holds now.
    """

    __slots__ = ("__weakref__", "basis", "form", "owner", "route", "storage", "subscript", "value")
    __pandas_priority__ = 10_000  # or a Series on the left of an operator would try to convert this to an ndarray

    def __init__(self, owner: Trace, value: Value, form: Form, storage: Storage | None = None) -> None:
        self.owner, self.value, self.form = owner, value, form
        self.storage, self.basis = storage, value
        self.route: View | None = None
        self.subscript: tuple[weakref.ref[Tracer], Any] | None = None  # the array and the index that gave it

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple([Size(self.owner, dim, Form.WEAK) if isinstance(dim, Value) else dim for dim in self.value.shape])

    @shape.setter
    def shape(self, shape: Any) -> None:
        raise UnsupportedError("the shape of a traced array cannot be set; write x = x.reshape(shape)")

    @property
    def ndim(self) -> int:
        return len(self.value.shape)

    def __repr__(self) -> str:
        return f"Tracer({short_name(self.dtype)}{list(self.value.shape)})"

    def __str__(self) -> str:
        return _dispatch(format, (self, None), {})

    def __format__(self, spec: str) -> str:
        return _dispatch(format, (self, spec), {})

    def __getattr__(self, name: str) -> Any:
        if name not in METHODS and name not in PROPERTIES and not name.startswith("_"):
            find_rule(name, METHODS, PROPERTIES)
        if name in METHODS:
            return partial(apply_to_operands, METHODS[name], self)
        if name in PROPERTIES:
            return PROPERTIES[name](self)
        if not name.startswith("_") and hasattr(np.ndarray, name):
            raise AttributeError(f"ndarray.{name} cannot be traced")
        raise AttributeError(f"a traced array has no attribute {name!r}")

    def __dir__(self) -> list[str]:
        """Those of an ndarray's names that a tracer has."""
        fill_tables()
        return [name for name in dir(np.ndarray) if name in METHODS or name in PROPERTIES or hasattr(Tracer, name)]

    @property
    def flat(self) -> Any:
        return self.__getattr__("flat")

    @flat.setter
    def flat(self, values: Any) -> None:
        self.flat[:] = values

    real, imag = _part("real"), _part("imag")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        if not PLAIN.issuperset(map(type, args)):
            if any(isinstance(x, tree.Sparse) for x in args):
                return NotImplemented  # it has rules of its own
            if any(map(is_scipy_sparse, args)):
                return getattr(ufunc, method)(*map(traced, args), **kwargs)
        return _compute(ufunc if method == "__call__" else (ufunc, method), args, kwargs)

    def __array_function__(self, function: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if function in _TAKE_LIKE:
            return getattr(self.__array_namespace__(), function.__name__)(*args, **kwargs)
        return _compute(function, args, kwargs)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any:
        if api_version not in (None, *API_VERSIONS):
            raise ValueError(f"the Array API versions are {', '.join(API_VERSIONS)}, not {api_version!r}")
        return importlib.import_module("tracegrad.numpy")

    device = "cpu"

    def to_device(self, device: Any, /, *, stream: Any = None) -> Tracer:
        require_device(device)
        if stream is not None:
            raise ValueError("the CPU has no streams")
        return self

    def _operate(self, function: Callable[..., Any], *given: Any) -> Any:
        return _compute(function, given, {})

    def _operate_in_place(self, function: Callable[..., Any], augmented: Callable[..., Any], other: Any) -> Any:
        if self.form is not Form.ARRAY:
            return NotImplemented  # numbers are immutable, so Python rebinds the name
        return _dispatch(augmented, (self, other), {})

    __getitem__, __setitem__ = _operator(operator.getitem), _operator(operator.setitem)
    __contains__, __round__, __divmod__ = _operator(operator.contains), _operator(round), _operator(divmod)

    def __rdivmod__(self, other: Any) -> Any:
        return _dispatch(divmod, (other, self), {})

    def __copy__(self) -> Tracer:
        return self.copy()

    def __deepcopy__(self, memo: Any) -> Tracer:
        return self.copy()

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return operator.index(self.shape[0])

    def __iter__(self) -> Iterator[Tracer]:
        if not self.shape:
            raise TypeError("iteration over a 0-d array")
        return self._rows()

    def _rows(self) -> Iterator[Tracer]:
        # A generator, or `np.iterable` would take a refusal of `len` for a no.
        for i in range(len(self)):
            yield self[i]

    # Where Python needs a real value

    __bool__, __index__, __int__, __float__ = map(_operator, (bool, operator.index, int, float))
    __floor__, __ceil__, __trunc__ = map(_operator, (math.floor, math.ceil, math.trunc))

    def __complex__(self) -> complex:
        return complex(float(self.real), float(self.imag) if is_complex(self.dtype) else 0)

    def __hash__(self) -> int:
        return object.__hash__(self) if self.form is Form.ARRAY else _dispatch(hash, (self,), {})

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        must_stay = self.dtype.kind in "fc" or bool(self.ndim and self.owner.path)
        if (refusal := declined(must_stay)) is not None:
            return refusal
        return _dispatch(np.ndarray, (self, dtype, copy), {})


class Size(Tracer):
    """A run-time size as `shape` gives it: a Python integer that is known not to be negative."""

    __slots__ = ()

    def __hash__(self) -> int:
        return hash(self.value)

    def __eq__(self, other: object) -> Any:
        return (isinstance(other, Size) and other.value is self.value) or super().__eq__(other)


PLAIN = frozenset({Tracer, np.ndarray, float, int})  # what `operands` leaves as it is
