"""Checks of the arguments that many layers take."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.ir import Shape
from tracegrad.numpy.rules.operands import floating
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
    if (value := floating(given)).ndim:
        raise ValueError(f"{name} must be one number, not an array of shape {value.shape}")
    return wrap(value)
