"""Derivatives of functions along one direction: `jvp` and `vjp`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tracegrad import tree
from tracegrad.trace import split, user_errors
from tracegrad.transforms.derivative import Derivative
from tracegrad.transforms.differentiate import derivative_of
from tracegrad.transforms.reused_derivative import ReusedDerivative


def _numbers_as_arrays(function: Callable[..., Any]) -> Callable[..., Any]:
    """A constant that a function returns needs a derivative too, so it cannot stay a static Python number."""

    def converted(*args: Any) -> Any:
        numbers, skeleton = split(function(*args), lambda leaf: type(leaf) in (int, float, complex))
        return skeleton.fill(np.asarray(number)[()] for number in numbers)

    return converted


def jvp(f: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    """`f(*primals)`, and its derivative in the direction `tangents`."""
    with user_errors():
        if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
            raise TypeError("primals and tangents must be tuples, with one entry an argument")
        derivative, arguments, recording = derivative_of(_numbers_as_arrays(f), primals, Derivative)
        values, derived = derivative.push_forward(arguments.pick(tuple(tangents)))
    return recording.deliver(values), recording.results.fill_derived(values, derived)


def vjp(f: Callable[..., Any], *primals: Any) -> tuple[Any, Callable[[Any], tuple[Any, ...]]]:
    """`f(*primals)`, and a function from a cotangent of that result to a cotangent for each argument."""
    with user_errors():
        derivative, arguments, recording = derivative_of(_numbers_as_arrays(f), primals, ReusedDerivative)
        values, pull = derivative.pullback()

    def pullback(cotangent: Any) -> tuple[Any, ...]:
        with user_errors():
            if any(tree.sparse_parts(recording.results.structure)):  # their patterns must agree
                tree.flatten_like(tree.flatten(recording.results.fill(values))[1], cotangent)
            return arguments.fill(pull([*recording.results.pick(cotangent), *[None] * len(recording.writes)]))

    return recording.deliver(values), pullback
