"""Checks of the arguments that many layers take."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.ir import Dim, Shape
from tracegrad.ir.dtypes import INT64, is_integer
from tracegrad.numpy.rules.operands import floating
from tracegrad.numpy.rules.sizes import given_shape
from tracegrad.ops import Expr
from tracegrad.trace import wrap


def require_choice(given: Any, choices: Sequence[str], name: str) -> None:
    if not isinstance(given, str) or given not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {given!r}")


def shaped(x: Expr, shape: Shape, name: str) -> Expr:
    """`x`, which must have `shape`. Run-time sizes are compared at run time."""
    if ops.common_shape(x.shape, shape) is None:
        raise ValueError(f"{name} must have shape {shape}, not {x.shape}")
    return x.fitted(shape)


def coefficient(given: Any, name: str) -> Any:
    """A Python float if it is known. Otherwise a traced float, so that a function that reads it gets no label."""
    if isinstance(given, int | float | np.integer | np.floating):
        return float(given)
    if given is None or isinstance(given, str):
        raise TypeError(f"{name} must be a number, not {given!r}")
    if (value := floating(given)).ndim:
        raise ValueError(f"{name} must be one number, not an array of shape {value.shape}")
    return wrap(value)


def checked_shape(given: Any) -> Shape:
    shape = given_shape(given)
    if any(isinstance(dim, int) and dim < 0 for dim in shape):
        raise ValueError(f"the shape {shape} has a negative size")
    return shape


def checked_indices(indices: Expr, count: Dim, name: str, things: str) -> Expr:
    """As int64. Unlike NumPy's, they may not be negative."""
    if not is_integer(indices.dtype):
        raise TypeError(f"{name}s must be integers, not {indices.dtype}")
    indices, message = indices.astype(INT64), f"{name} {{}} is out of bounds for {count} {things}"
    is_valid = (indices >= 0) & (indices < indices.builder.size(count))
    return ops.check(indices, is_valid, error=IndexError, message=message)
