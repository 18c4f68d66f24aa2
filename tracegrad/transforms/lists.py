"""`List`: a growable list of arrays that traces, compiles and differentiates."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from tracegrad import ops, tree
from tracegrad.errors import TracerError
from tracegrad.ir import Dim
from tracegrad.ir.dtypes import (
    BOOL,
    COMPLEX128,
    FLOAT64,
    HANDLE,
    INT64,
    DType,
    canonical,
    is_complex,
    is_inexact,
    is_integer,
    short_name,
)
from tracegrad.ir.maps import EMPTY, ArrayMap, dims_of, elements_of
from tracegrad.ops import Expr, lists
from tracegrad.pickling import as_call
from tracegrad.trace import Form, Tracer, current_trace, describe, is_value, lift, traceable, wrap
from tracegrad.transforms.bodies import adopted, adopts, type_name
from tracegrad.transforms.loops import fori_loop


class List:
    """An immutable list of arrays that have one dtype and one rank, and any shapes: Theano's typed list.

    Methods give new lists, as in `xs = xs.append(x)`. A list is a tree, so it can be a loop's carry, a branch's result,
    and an argument or a result of any transform. An empty one needs its `dtype` and `ndim`.
    """

    __slots__ = ("_handle", "dtype", "ndim")
    _handle: Any  # a map, or a tracer for one
    dtype: DType
    ndim: int

    def __init__(self, arrays: Iterable[Any] = (), *, dtype: Any = None, ndim: int | None = None) -> None:
        items = list(arrays)
        if not items and (dtype is None or ndim is None):
            raise TypeError("an empty List needs its dtype and ndim, as in tg.List(dtype=float, ndim=1)")
        self.dtype = canonical(np.result_type(*{describe(x)[0].dtype for x in items}) if dtype is None else dtype)
        self.ndim = len(describe(items[0])[0].shape) if ndim is None else operator.index(ndim)
        if self.ndim < 0:
            raise ValueError(f"ndim must not be negative, but is {ndim}")
        self._handle = EMPTY
        if items:
            self._handle = self.extend(items)._handle

    def __repr__(self) -> str:
        items = list(self) if isinstance(self._handle, ArrayMap) else "<traced>"
        return f"List({items}, dtype={self.dtype}, ndim={self.ndim})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        if type(self) is not List or not isinstance(self._handle, ArrayMap):
            return super().__reduce_ex__(protocol)
        return as_call("List", list(self), dtype=self.dtype, ndim=self.ndim)

    # Reading

    @property
    def length(self) -> Any:
        """The number of arrays. Unlike `len`, it may be traced."""
        if isinstance(self._handle, ArrayMap):
            return self._handle.length
        return wrap(self._length(), Form.WEAK)

    def __len__(self) -> int:
        length = self.length
        if isinstance(length, Tracer) and not length.owner.knowledge.can_know(length.value):
            raise TracerError("this List has a run-time length; use xs.length, and loop with tg.fori_loop")
        return operator.index(length)

    def __iter__(self) -> Iterator[Any]:
        if not isinstance(self._handle, ArrayMap):
            return (self[i] for i in range(len(self)))
        arrays = (elements_of(entry).view(self._wide).reshape(dims_of(entry)) for entry in self._handle.entries())
        if is_complex(self.dtype):
            arrays = (array.view(COMPLEX128)[..., 0] for array in arrays)
        return (array.astype(self.dtype)[()] for array in arrays)

    @traceable
    def __getitem__(self, index: Any) -> Any:
        position, length = _index(index), self._length()
        ok = (position >= -length) & (position < length)
        position = ops.check(position, ok, error=IndexError, message="list index {} is out of range")
        key = ops.select(position < 0, position + length, position)
        dims = self._dims(key)
        return wrap(self._restored(self._read(key, dims), _sizes(dims)[: self.ndim]))

    @traceable
    def count(self, x: Any) -> Any:
        """How many of the arrays have the shape and the elements of `x`."""
        matches = self._matcher(x)
        return self._fold(lambda key, total: total + matches(key).astype(INT64), _index(0), Form.WEAK)

    @traceable
    def index(self, x: Any) -> Any:
        """The position of the first array that equals `x`. Raises `ValueError` if there is none."""
        matches = self._matcher(x)
        found = lift(self._fold(lambda key, first: ops.select((first < 0) & matches(key), key, first), _index(-1)))
        return wrap(ops.check(found, found >= 0, error=ValueError, message="the array is not in the list"), Form.WEAK)

    def __contains__(self, x: Any) -> bool:
        return bool(self.count(x))

    @traceable
    def concatenate(self, axis: int | None = 0) -> Any:
        """All the arrays, joined along their first axis; or with `axis=None`, all their elements in a vector."""
        if axis is not None and (axis != 0 or not self.ndim):
            raise ValueError(f"a List of rank {self.ndim} cannot be concatenated along axis {axis}; use axis=None")
        handle = self._lifted()
        flat = lists.flatten(handle, handle, dtype=self._wide, shape=(lists.element_total(handle),))
        count = ops.right_shift(flat.builder.size(flat.shape[0]), 1).value if is_complex(self.dtype) else flat.shape[0]
        flat = self._restored(flat, [count])
        if axis is None or self.ndim == 1:
            return wrap(flat)
        length = self._length()
        ops.check(length, length > 0, error=ValueError, message="an empty List has no shape to concatenate to")

        def add_rows(key: Expr, total: Expr) -> Expr:
            dims = self._dims(key)
            fits = ops.equal(dims, self._dims(_index(0))) | (dims.builder.iota(dims.shape[0]) < 1)
            message = "array {} of the List differs from the first beyond axis 0"
            ops.check(key, _all(fits), error=ValueError, message=message)
            return total + dims.builder.size(_sizes(dims)[0])

        rows = lift(self._fold(add_rows, _index(0)))
        return wrap(flat.reshape((rows.value, *_sizes(self._dims(_index(0)))[1 : self.ndim])))

    # New lists

    def append(self, x: Any) -> List:
        """A new list, with `x` at the end."""
        return self.extend([x])

    @traceable
    def extend(self, arrays: List | Iterable[Any]) -> List:
        """A new list, with the arrays of another `List`, or of any iterable, at the end."""
        handle, length = self._lifted(), self._length()
        if not isinstance(arrays, List):
            for offset, x in enumerate(arrays):
                handle += self._entry(length + offset, x)
            return self._with(handle)
        if (arrays.dtype, arrays.ndim) != (self.dtype, self.ndim):
            raise TypeError(f"a {self._kind} cannot be extended by a {arrays._kind}")
        start = wrap(length)
        return self._with(arrays._copied(handle, lambda key: key + lift(start)))

    @traceable
    def insert(self, index: Any, x: Any) -> List:
        """A new list, with `x` before position `index`, which is clipped to the list as in Python."""
        position, length = _index(index), self._length()
        gap = wrap(ops.select(position < 0, ops.maximum(position + length, 0), ops.minimum(position, length)))
        return self._with(self._copied(self._entry(lift(gap), x), lambda key: key + (key >= lift(gap)).astype(INT64)))

    @traceable
    def remove(self, x: Any) -> List:
        """A new list, without the first array that equals `x`. Raises `ValueError` if there is none."""
        gap = self.index(x)

        def keep(key: Expr, handle: Expr) -> Expr:
            moved = handle + self._moved(key, key - (key > lift(gap)).astype(INT64))
            return ops.select(ops.equal(key, lift(gap)), handle, moved)

        return self._with(lift(self._fold(keep, lift(EMPTY))))

    @traceable
    def reverse(self) -> List:
        """A new list, with the arrays in the opposite order."""
        last = wrap(self._length() - 1)
        return self._with(self._copied(lift(EMPTY), lambda key: lift(last) - key))

    # In terms of the primitives

    @property
    def _kind(self) -> str:
        return f"List of {short_name(self.dtype)} arrays of rank {self.ndim}"

    @property
    def _wide(self) -> DType:
        """The dtype that elements are kept in, which holds them exactly."""
        return FLOAT64 if is_inexact(self.dtype) else INT64

    def _restored(self, kept: Expr, shape: Sequence[Dim]) -> Expr:
        """From a vector of kept elements. A complex array is kept with a last axis of 2."""
        array = ops.from_pairs(kept.reshape((*shape, 2))) if is_complex(self.dtype) else kept.reshape(shape)
        return array.astype(self.dtype)

    def _lifted(self) -> Expr:
        handle = lift(self._handle)
        if handle.dtype != HANDLE or handle.ndim:
            raise TypeError("this List was stacked with others, as by scan or vmap, and can only be looped over")
        return handle

    def _with(self, handle: Expr) -> List:
        return _rebuilt((self.dtype, self.ndim), [wrap(handle)])

    def _length(self) -> Expr:
        return lists.length(self._lifted(), dtype=INT64)

    def _dims(self, key: Expr) -> Expr:
        zeros = key.builder.full((self.ndim + is_complex(self.dtype),), 0, INT64)
        return lists.dims(self._lifted(), key, zeros, dtype=INT64, shape=zeros.shape) if zeros.shape[0] else zeros

    def _read(self, key: Expr, dims: Expr) -> Expr:
        count = ops.element_count(key.builder, _sizes(dims))
        return lists.read(self._lifted(), key, dims, dtype=self._wide, shape=(count,))

    def _item(self, x: Any) -> Expr:
        item, is_weak = lift(x), describe(x)[1] is Form.WEAK
        converts = adopts(item.dtype, self.dtype) if is_weak else np.can_cast(item.dtype, self.dtype)
        if item.ndim != self.ndim or not (converts or item.dtype == self.dtype):
            raise TypeError(f"a {self._kind} cannot hold {type_name(item.value.type)}")
        item = (adopted(item, self.dtype) if is_weak else item).astype(self.dtype)
        return (ops.as_pairs(item) if is_complex(self.dtype) else item).astype(self._wide)

    def _entry(self, key: Expr, x: Any) -> Expr:
        item = self._item(x)
        return lists.entry(_flat(item), key, _dims_of(item), dtype=HANDLE)

    def _moved(self, key: Expr, new_key: Expr) -> Expr:
        dims = self._dims(key)
        return lists.entry(self._read(key, dims), new_key, dims, dtype=HANDLE)

    def _fold(self, step: Callable[[Expr, Expr], Expr], start: Expr, form: Form | None = None) -> Tracer:
        """`state = step(key, state)` for each key. `step` runs in a trace of its own, and must lift what it uses."""
        final = fori_loop(0, wrap(self._length()), lambda key, state: wrap(step(lift(key), lift(state))), wrap(start))
        return wrap(lift(final), form)

    def _copied(self, target: Expr, new_key: Callable[[Expr], Expr]) -> Expr:
        return lift(self._fold(lambda key, handle: handle + self._moved(key, new_key(key)), target))

    def _matcher(self, x: Any) -> Callable[[Expr], Expr]:
        wanted = wrap(self._item(x))

        def matches(key: Expr) -> Expr:
            elements, dims = _flat(lift(wanted)), _dims_of(lift(wanted))
            found = lists.read(self._lifted(), key, dims, dtype=self._wide, shape=elements.shape)
            return _all(ops.equal(self._dims(key), dims)) & _all(ops.equal(found, elements))

        return matches


def _rebuilt(kind: tuple[DType, int], children: list[Any]) -> List:
    result = object.__new__(List)
    (result.dtype, result.ndim), (result._handle,) = kind, children
    return result


def _taken_apart(xs: List) -> tuple[list[Any], tuple[DType, int]]:
    return [xs._handle.sealed() if isinstance(xs._handle, ArrayMap) else xs._handle], (xs.dtype, xs.ndim)


tree.register(List, _taken_apart, _rebuilt)


def _index(index: Any) -> Expr:
    position = lift(index) if is_value(index) else lift(operator.index(index))
    if position.ndim or not is_integer(position.dtype):
        raise TypeError(f"a List is indexed by an integer, not by {type_name(position.value.type)}")
    return position.astype(INT64)


def _all(mask: Expr) -> Expr:
    return ops.reduce_min(mask, axes=(0,)) if mask.shape != (0,) else mask.builder.full((), True, BOOL)


def _flat(x: Expr) -> Expr:
    return x.reshape([ops.element_count(x.builder, x.shape)])


def _dims_of(x: Expr) -> Expr:
    trace = current_trace()
    return ops.join([trace.size(dim).reshape([1]) for dim in x.shape], 0) if x.ndim else trace.full((0,), 0, INT64)


def _sizes(dims: Expr) -> list[Dim]:
    rank = dims.shape[0]
    assert isinstance(rank, int)
    return [ops.slice_axis(dims, 0, axis, 1).reshape(()).value for axis in range(rank)]
