"""Reads the ways in which users may spell the type of an op's results."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tracegrad import tree
from tracegrad.ir import Shape, Type
from tracegrad.ir.dtypes import canonical, is_integer
from tracegrad.numpy.rules.sizes import given_shape
from tracegrad.trace import Form, Tracer, current_trace, describe, lift

LEAF = tree.flatten(0)[1]
_SPELLINGS = (
    "an example array, a (shape, dtype) pair, a dtype, a tuple, list or dict of those, or a function of the "
    "arguments that gives any of these"
)


class Results(NamedTuple):
    structure: tree.Structure
    types: list[Type]
    is_elementwise: bool  # each was given as a dtype alone


def read(result_type: Any, args: Sequence[Any], kwargs: Mapping[str, Any], leaves: Sequence[Tracer]) -> Results:
    """Inside a trace. `leaves` are the arrays among the arguments."""
    if _is_function(result_type):
        result_type = call_with_some(result_type, args, kwargs)
    parts: list[tuple[Any, Any]] = []
    structure = _collect(result_type, parts)
    types = [
        Type(canonical(dtype), broadcast_shape(leaves) if shape is None else _shape(shape)) for shape, dtype in parts
    ]
    return Results(structure, types, bool(parts) and all(shape is None for shape, _ in parts))


def require_purpose(name: str, results: Results, ordered: bool) -> None:
    if not results.types and not ordered:
        raise TypeError(f"{name} has no results, so it would never run; for a side effect, use as_op with ordered=True")


def require_readable(result_type: Any) -> None:
    if not _is_function(result_type):
        _collect(result_type, [])


def broadcast_shape(leaves: Sequence[Tracer]) -> Shape:
    return current_trace().broadcast_shapes((), *(lift(x).shape for x in leaves))


def call_with_some(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Calls it with the first arguments and the keywords that it has parameters for."""
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:
        return function(*args, **kwargs)
    kinds, kind = [parameter.kind for parameter in parameters.values()], inspect.Parameter
    if kind.VAR_POSITIONAL not in kinds:
        args = args[: kinds.count(kind.POSITIONAL_ONLY) + kinds.count(kind.POSITIONAL_OR_KEYWORD)]
    if kind.VAR_KEYWORD not in kinds:
        kwargs = {name: value for name, value in kwargs.items() if name in parameters}
    return function(*args, **kwargs)


def shape_and_dtype(spec: Any) -> tuple[Any, Any] | None:
    """Of one array, with a shape of None for a dtype alone. None if `spec` is anything else."""
    if is_dtype(spec):
        return None, spec
    if type(spec) in (bool, int, float, complex):
        return (), type(spec)
    if isinstance(spec, Tracer):
        return spec.shape, describe(spec)[0].dtype
    if hasattr(spec, "shape") and hasattr(spec, "dtype") and not isinstance(spec, type):
        return spec.shape, spec.dtype
    if type(spec) is dict and spec.keys() == {"shape", "dtype"} and _is_shape(spec["shape"]):
        return spec["shape"], spec["dtype"]
    if type(spec) in (tuple, list) and len(spec) == 2:
        for shape, dtype in (spec, spec[::-1]):
            if is_dtype(dtype) and _is_shape(shape):
                return shape, dtype
    return None


def _is_function(spec: Any) -> bool:
    return callable(spec) and not isinstance(spec, type) and shape_and_dtype(spec) is None


def is_dtype(spec: Any) -> bool:
    try:
        return isinstance(spec, np.dtype | str | type) and np.dtype(spec) != object
    except TypeError:
        return False


def _is_size(spec: Any) -> bool:
    if isinstance(spec, Tracer):
        return spec.form is not Form.ARRAY and is_integer(spec.dtype)
    return isinstance(spec, int | np.integer)


def _is_shape(spec: Any) -> bool:
    return all(dim is None or _is_size(dim) for dim in spec) if isinstance(spec, tuple | list) else _is_size(spec)


def _shape(spec: Any) -> Shape:
    dims = list(spec) if isinstance(spec, tuple | list) else [spec]
    if any(dim is None or (not isinstance(dim, Tracer) and dim < 0) for dim in dims):
        raise ValueError(
            f"result_type has the shape {spec}, but every size must be known before the call; compute it from the "
            "arguments' shapes, or with another op"
        )
    return given_shape(dims)


def _collect(spec: Any, parts: list[tuple[Any, Any]]) -> tree.Structure:
    if (found := shape_and_dtype(spec)) is not None:
        parts.append(found)
        return LEAF
    if spec is None:
        return tree.flatten(())[1]
    structure = tree.flatten(spec)[1]
    if structure.kind is None:
        raise TypeError(f"result_type must be {_SPELLINGS}; {spec!r} is none of them")
    if type(spec) in (tuple, list) and spec and all(type(item) is int for item in spec):
        raise TypeError(f"result_type {spec} is a shape with no dtype; write ({spec}, np.float64)")
    children = tree.flatten_like(structure._replace(children=(LEAF,) * len(structure.children)), spec)
    return structure._replace(children=tuple(_collect(child, parts) for child in children))
