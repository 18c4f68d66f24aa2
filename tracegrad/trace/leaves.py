"""The leaves of a function's arguments: which are run-time values, and the types and arrays of those."""

from __future__ import annotations

import array
from typing import Any, NamedTuple

import numpy as np

from tracegrad import tree
from tracegrad.cuda.array import DeviceArray
from tracegrad.cuda.foreign import as_device_array, is_on_gpu
from tracegrad.errors import UnsupportedError
from tracegrad.ir import Type
from tracegrad.ir.dtypes import FLOAT64, HANDLE, INT64, canonical
from tracegrad.ir.maps import ArrayMap, holds_maps
from tracegrad.runtime.residence import on_host
from tracegrad.trace.cells import Cell
from tracegrad.trace.tracer import PLAIN, Form, Tracer


class Varying(NamedTuple):
    """Stands for an argument that has no one value, such as a loop's carry. Its sizes belong to the enclosing trace."""

    type: Type
    form: Form
    is_copy: bool = False  # and so may be written to


class Resizable(NamedTuple):
    """Stands for an argument of which some axes have a run-time size. Each size is an input just before it."""

    array: Any
    is_free: tuple[bool, ...]


def is_dynamic(leaf: Any) -> bool:
    """Whether a leaf is a run-time value. Everything else, Python's bool included, is static."""
    if type(leaf) in PLAIN:
        return True
    if isinstance(leaf, np.ndarray | np.generic):
        return not isinstance(leaf, np.str_)
    return isinstance(leaf, Tracer | ArrayMap) or type(leaf) in (int, float, complex) or is_array_like(leaf)


def is_array_like(leaf: Any) -> bool:
    """Such as pandas' and xarray's values. A traced function sees what `np.asarray` makes of them."""
    kind = type(leaf)
    protocols = ("__array__", "__array_interface__", "__array_struct__")
    is_buffer = kind is memoryview or issubclass(kind, array.array)
    if issubclass(kind, Cell | Tracer):
        return False
    return is_buffer or any(hasattr(kind, name) for name in protocols) or is_on_gpu(leaf)


def is_value(leaf: Any) -> bool:
    """Whether `lift` takes a leaf: a run-time value, or a cell, which stands for its contents."""
    return is_dynamic(leaf) or (isinstance(leaf, Cell) and leaf.is_array)


def as_array(leaf: Any) -> np.ndarray:
    """A number or an array as a plain ndarray of one of the IR's dtypes. Copies only to fix the byte order."""
    if type(leaf) is np.ndarray and leaf.dtype is FLOAT64:
        return leaf
    if isinstance(leaf, Cell) or is_on_gpu(leaf):
        return on_host(as_resident(leaf))
    if type(leaf) is int:
        if not -(2**63) <= leaf < 2**63:
            raise OverflowError(f"Python integer {leaf} does not fit in int64")
        return np.array(leaf, INT64)
    if isinstance(leaf, np.ndarray) and type(leaf) is not np.ndarray:
        _require_plain(leaf)
    if tree.is_scipy_sparse(type(leaf)):
        raise UnsupportedError(
            f"a dense array is needed here, not a {type(leaf).__name__}; use @, tg.sparse or x.toarray()"
        )
    plain = leaf.as_array() if isinstance(leaf, ArrayMap) else np.asarray(leaf)
    return plain if holds_maps(plain) else plain.astype(canonical(plain.dtype), copy=False)


def as_resident(leaf: Any) -> Any:
    """As `as_array`; but what is on a GPU stays there, as a `DeviceArray`."""
    if type(leaf) is np.ndarray and leaf.dtype is FLOAT64:
        return leaf
    return leaf.array if isinstance(leaf, Cell) else as_device_array(leaf) if is_on_gpu(leaf) else as_array(leaf)


def _require_plain(leaf: np.ndarray) -> None:
    """A subclass that computes in its own way would give other answers than the function does."""
    kind = type(leaf)
    if isinstance(leaf, np.ma.MaskedArray):
        raise UnsupportedError("masked arrays are not supported; pass x.filled() and x.mask, and use np.where")
    if isinstance(leaf, np.matrix):
        raise UnsupportedError("np.matrix is not supported, since its * and ** differ; pass np.asarray(x), and use @")
    hooks = ("__array_ufunc__", "__array_function__", "__add__", "__mul__", "__getitem__")
    if not isinstance(leaf, np.memmap) and any(getattr(kind, name) is not getattr(np.ndarray, name) for name in hooks):
        raise UnsupportedError(f"{kind.__name__} does not behave as an ndarray does; pass np.asarray(x)")


_DOUBLE = Type(FLOAT64)


def describe(leaf: Any) -> tuple[Type, Form]:
    if isinstance(leaf, Tracer):
        leaf.owner.require_open()
        return leaf.value.type, leaf.form
    if type(leaf) in (float, np.float64):
        return _DOUBLE, Form.WEAK if type(leaf) is float else Form.SCALAR
    plain = as_resident(leaf)
    if type(plain) is DeviceArray:
        return Type(plain.dtype, plain.shape), Form.SCALAR if plain.is_scalar else Form.ARRAY
    is_weak = type(leaf) in (int, complex)
    form = Form.WEAK if is_weak else Form.ARRAY if isinstance(leaf, np.ndarray) or plain.ndim else Form.SCALAR
    return Type(HANDLE if plain.dtype == HANDLE else canonical(plain.dtype), plain.shape), form
