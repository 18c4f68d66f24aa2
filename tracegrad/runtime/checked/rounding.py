"""Runs a graph with random errors the size of its rounding errors, to find out how far its results can be trusted.

No fixed tolerance could serve both a chaotic loop and a plain formula. The spread of such runs does.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

from tracegrad import ops
from tracegrad.ir import Graph, Node, Op
from tracegrad.ir.dtypes import accumulator, is_complex, is_float
from tracegrad.ir.graph import Params

Arrays = Sequence[np.ndarray]


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_EXACT = _names("""
    negative floor ceil trunc rint sign signbit copysign nextafter less less_equal maximum minimum select reinterpret
    real imag conjugate make_complex copy stop_gradient grad_clip iota broadcast transpose reshape slice pad concatenate
    gather update scatter as_pairs from_pairs windows swap_each max min sort argsort search_left search_right nonzero
    taped equal not_equal
""")
_ARITHMETIC = _names("add subtract multiply divide sqrt convert absolute")
# Sums of products, whose error grows with the terms and not with the total.
_SUMS = _names("sum cumsum recurrence dot scatter_add scatter_onto fold correlate csr_dot csc_dot sampled_dot")
# These may go through a transform, which spreads the error of the largest element over all.
_SPREADING_SUMS = _names("contract conv conv_image conv_filters")
_PRODUCTS = _names("prod cumprod softmax log_softmax logsumexp")
_LIBRARY_ULPS = 8  # by which two good implementations of a function differ
_WINOGRAD_ULPS = 4
# In the tails of the gamma and beta families, SciPy's results too are the exponentials of large rounded numbers.
_TAIL_ULPS = 512


class _Instrumented(Op):
    def __init__(self, op: Op, run: Callable[[Arrays, Params], Arrays]) -> None:
        self.name, self.run, self.effect = op.name, run, op.effect  # type: ignore[method-assign, assignment]


def instrumented(graph: Graph, run: Callable[[Node, Arrays, Params], Arrays]) -> Graph:
    """For the interpreter only: `run` takes the place of every node's operation, at any depth."""
    nodes = [copy.copy(node) for node in graph.nodes]
    for node, original in zip(nodes, graph.nodes, strict=True):
        node.op = _Instrumented(original.op, partial(run, original))
        if original.graphs:
            node.params = {**node.params, "graphs": tuple(instrumented(inner, run) for inner in original.graphs)}
    return Graph(graph.inputs, nodes, graph.outputs)


def is_inexact(x: np.ndarray) -> bool:
    return is_float(x.dtype) or is_complex(x.dtype)


def widened(x: np.ndarray) -> np.ndarray:
    return np.asarray(x, np.complex128 if is_complex(x.dtype) else np.float64)


def epsilon(x: Any) -> float:
    return float(ml_dtypes.finfo(getattr(x, "dtype", x)).eps)


def _largest(x: np.ndarray, axes: tuple[int, ...] | None = None) -> np.ndarray:
    return np.max(np.abs(x), axes, initial=0, where=np.isfinite(x), keepdims=True)


class Noise:
    """Runs operations with errors of up to `ulps` roundings each."""

    def __init__(self, seed: int, ulps: float) -> None:
        self._rng, self._ulps = np.random.default_rng(seed), ulps

    def __call__(self, node: Node, arrays: Arrays, params: Params) -> Arrays:
        op, name = node.op, node.op.name
        if name in ("equal", "not_equal") and is_inexact(arrays[0]):
            return op.run(self._sometimes_equal(*arrays), params)
        if name in _EXACT or node.graphs or name.startswith("list_") or not any(map(is_inexact, arrays)):
            return op.run(arrays, params)
        if name in _SUMS or name in _SPREADING_SUMS:
            return [self._sum(op, arrays, params)]
        if name in _ARITHMETIC:
            return [self._result(np.asarray(op.run(arrays, params)[0]), arrays, 1, name)]
        if isinstance(op, ops.Elementwise) or name in _PRODUCTS:
            (result,) = map(np.asarray, op.run([self._moved(x) for x in arrays], params))
            count = arrays[0].size / max(result.size, 1) if name == "prod" else 1
            ulps = _TAIL_ULPS if "gamma" in name or "beta" in name else _LIBRARY_ULPS
            return [self._result(result, arrays, ulps * count**0.5, name)]
        # Factorisations and transforms are accurate by the measure of a whole matrix.
        moved = [self._moved(x, whole=True) for x in arrays]
        results = [self._moved(np.asarray(x), _LIBRARY_ULPS, whole=True) for x in op.run(moved, params)]
        if all(np.isfinite(x).all() for x in arrays if is_inexact(x)):
            return results
        # How far a NaN or an infinity spreads in them is left open.
        anything = self._rng.choice([np.nan, 1])
        return [np.full(x.shape, anything, x.dtype) if is_inexact(x) else x for x in results]

    def _moved(self, x: np.ndarray, ulps: float = 1, whole: bool = False) -> np.ndarray:
        if not is_inexact(x):
            return x
        size = _largest(widened(x), tuple(range(x.ndim))[-2:]) if whole else np.abs(widened(x))
        size = np.where(size > 0, np.maximum(size, float(ml_dtypes.finfo(x.dtype).tiny)), 0)  # for subnormal numbers
        return self._shifted(x, size * (epsilon(x) * (ulps if x.itemsize > 2 else 1)))

    def _shifted(self, x: np.ndarray, error: np.ndarray) -> np.ndarray:
        direction: Any = self._rng.uniform(-1, 1, x.shape)
        if is_complex(x.dtype):
            direction = direction + 1j * self._rng.uniform(-1, 1, x.shape)
        ulps = self._ulps if x.itemsize > 2 else 1  # half floats have no digits to spare
        moved = np.asarray(widened(x) + direction * ulps * error).astype(x.dtype)
        return np.where(np.isfinite(x) & np.isfinite(error) & (error > 0), moved, x)

    def _result(self, result: np.ndarray, operands: Arrays, ulps: float, name: str) -> np.ndarray:
        """What overflowed might have been anything, and what underflowed anything tiny."""
        if not is_inexact(result):
            return result
        result = self._moved(result, ulps)
        ordinary = [np.isfinite(x) & (x != 0) for x in operands if x.shape == result.shape]
        is_ordinary, tiny = np.all(ordinary, axis=0), ml_dtypes.finfo(result.dtype).tiny
        if name not in ("add", "subtract") and self._rng.random() < 0.5:
            result = np.where(is_ordinary & (np.abs(result) < tiny), tiny, result)
        return np.where(is_ordinary & np.isinf(result), np.array(np.nan, result.dtype), result)

    def _sum(self, op: Op, arrays: Arrays, params: Params) -> np.ndarray:
        def on(change: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
            return np.asarray(op.run([change(widened(x)) if is_inexact(x) else x for x in arrays], params)[0], float)

        (result,) = map(np.asarray, op.run(arrays, params))
        size, terms = on(lambda x: np.where(np.isfinite(x), np.abs(x), 0)), on(lambda x: np.ones(x.shape))
        if op.name in _SPREADING_SUMS:
            size = _largest(size) * _WINOGRAD_ULPS
        # Errors mostly cancel, but in a long sum of like terms they have one sign.
        error = size * epsilon(accumulator(result.dtype)) * np.maximum(np.sqrt(terms) / 2, terms / 128)
        result = self._moved(self._shifted(result, error))
        may_overflow = size > float(ml_dtypes.finfo(result.dtype).max)
        return np.where(may_overflow, np.array(np.nan, result.dtype), result)

    def _sometimes_equal(self, a: np.ndarray, b: np.ndarray) -> Arrays:
        """Noise alone would hardly ever make two numbers meet."""
        is_near = np.abs(widened(a) - widened(b)) < _LIBRARY_ULPS * self._ulps * epsilon(a) * np.abs(widened(a))
        return [a, np.where(is_near & (self._rng.random(a.shape) < 0.5), a, b)]
