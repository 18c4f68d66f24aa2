"""The two ways to define a special function: by SciPy's values, or by a formula."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from tracegrad.ir import Graph, Type
from tracegrad.ir.dtypes import FLOAT64, accumulator
from tracegrad.ir.interpreter import interpret
from tracegrad.ops.builder import Builder
from tracegrad.ops.elementwise import FLOATS, Elementwise, elementwise
from tracegrad.ops.expr import Expr

# `(out, *operands)` gives the derivative by one operand.
Slope: TypeAlias = Callable[..., Expr] | None


def scipy_special() -> Any:
    import scipy.special

    return scipy.special


def by_width(x: Expr, single: Any, double: Any) -> Any:
    return double if x.dtype == FLOAT64 else single


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """Coefficients start at degree 0."""
    total = x.full_like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def widened(formula: Callable[..., Expr]) -> Callable[..., Expr]:
    """Half precision is computed in float32 and rounded once, as in NumPy."""
    return lambda *xs, **params: formula(*(x.astype(accumulator(x.dtype)) for x in xs), **params).astype(xs[0].dtype)


def special(
    name: str,
    *slopes: Slope,
    evaluate: Callable[..., Any] | None = None,
    formula: Callable[..., Expr] | None = None,
) -> Elementwise:
    """By default NumPy's side is SciPy's ufunc of that name. With no `formula`, `loops.math` has the code."""

    def share(slope: Callable[..., Expr]) -> Callable[..., Expr]:
        return lambda t, *values, **params: t * widened(slope)(*values, **params)

    def in_float64(*arrays: np.ndarray, **params: Any) -> np.ndarray:
        function = evaluate or getattr(scipy_special(), name)
        return function(*(x.astype(FLOAT64, copy=False) for x in arrays), **params)

    partials = [slope and share(slope) for slope in slopes]
    return elementwise(name, FLOATS, *partials, evaluate=in_float64, decompose=formula and widened(formula))


def on_arrays(formula: Callable[..., Expr]) -> Callable[..., np.ndarray]:
    """A formula as a function of float64 arrays of one shape."""

    @lru_cache(32)
    def graph(count: int, shape: tuple[int, ...], **params: Any) -> Graph:
        builder = Builder()
        return builder.finish([formula(*(builder.input(Type(FLOAT64, shape)) for _ in range(count)), **params)])

    def evaluate(*arrays: np.ndarray, **params: Any) -> np.ndarray:
        return np.array(interpret(graph(len(arrays), arrays[0].shape, **params), arrays)[0])

    return evaluate


def by_formula(name: str, formula: Callable[..., Expr], *slopes: Slope) -> Elementwise:
    """For what SciPy lacks, or has less accurately: NumPy runs the formula too."""
    return special(name, *slopes, evaluate=on_arrays(formula), formula=formula)
