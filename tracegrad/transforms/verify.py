"""`verify_grad`: checks derivatives against finite differences."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tracegrad.errors import GradientError
from tracegrad.ir.dtypes import DType, is_differentiable, real_dtype
from tracegrad.trace import as_array, describe, is_value, lift, split, traceable, wrap
from tracegrad.transforms.bodies import require_no_lists
from tracegrad.transforms.differentiate import grad
from tracegrad.transforms.shared import Shared, givens

# The step and the tolerance, by the size in bytes of the coarsest float involved.
_DEFAULTS = {2: (5e-2, 2e-1), 4: (5e-3, 1e-2), 8: (1e-6, 1e-4)}


def _is_float(leaf: Any) -> bool:
    return is_value(leaf) and is_differentiable(describe(leaf)[0].dtype)


def verify_grad(
    f: Callable[..., Any],
    args: Sequence[Any],
    *,
    order: int = 1,
    n_tests: int = 2,
    eps: float | None = None,
    abs_tol: float | None = None,
    rel_tol: float | None = None,
) -> None:
    """Raises `GradientError` unless the gradients of `f(*args)`, up to `order`, agree with central differences.

    Each test projects the results onto random weights and checks every element of every float argument. An element
    fails when it exceeds both tolerances. The defaults depend on the coarsest dtype. Shared variables among the
    arguments are checked too, and keep their values.
    """
    if not isinstance(args, tuple | list):
        raise TypeError("args must be a tuple or a list, with one entry an argument")
    if order < 1 or n_tests < 1:
        raise ValueError("order and n_tests must be at least 1")
    leaves, skeleton = split(tuple(args), _is_float)
    point = [np.array(as_array(leaf)) for leaf in leaves]

    def flat(arrays: list[Any]) -> list[Any]:
        pairs = list(zip(leaves, arrays, strict=True))
        with givens({leaf: x for leaf, x in pairs if isinstance(leaf, Shared)}):
            # Copies, since `f` may write to them.
            result = f(*skeleton.fill(leaf if isinstance(leaf, Shared) else x.copy() for leaf, x in pairs))
            require_no_lists((args, result), "verify_grad")
            return [wrap(lift(x)) for x in split(result, _is_float)[0]]

    results = traceable(flat)(point)
    if not point or not results:
        raise TypeError("verify_grad needs a float among the arguments, and one among the results")
    dtypes: list[DType] = [np.asarray(x).dtype for x in (*point, *results)]
    step, tolerance = _DEFAULTS[min(real_dtype(dtype).itemsize for dtype in dtypes)]
    limits = (tolerance if abs_tol is None else abs_tol, tolerance if rel_tol is None else rel_tol)
    rng = np.random.default_rng(0)
    for _ in range(n_tests):
        function: Callable[[list[Any]], list[Any]] = flat
        for level in range(1, order + 1):
            cost = _projected(function, [_weights(rng, x) for x in traceable(function)(point)])
            function = grad(cost)
            for position, analytic in enumerate(function(point)):
                numeric = _central_differences(traceable(cost), point, position, step if eps is None else eps)
                _compare(
                    np.asarray(analytic, numeric.dtype), numeric, *limits, f"order {level}, float argument {position}"
                )


def _weights(rng: np.random.Generator, like: Any) -> np.ndarray:
    real = rng.uniform(0.5, 1.5, np.shape(like))
    return real + 1j * rng.uniform(0.5, 1.5, real.shape) if np.iscomplexobj(like) else real


def _projected(function: Callable[[list[Any]], list[Any]], weights: list[np.ndarray]) -> Callable[[list[Any]], Any]:
    return lambda arrays: sum(np.sum(x * w).real for x, w in zip(function(arrays), weights, strict=True))


def _central_differences(cost: Callable[..., Any], point: list[np.ndarray], position: int, step: float) -> np.ndarray:
    whole = point[position]
    if np.iscomplexobj(whole):
        return _slopes(cost, point, whole.real, step) + 1j * _slopes(cost, point, whole.imag, step)
    return _slopes(cost, point, whole, step)


def _slopes(cost: Callable[..., Any], point: list[np.ndarray], array: np.ndarray, step: float) -> np.ndarray:
    """By each element of an `array` that shares memory with the `point`."""
    slopes = np.empty(array.shape)
    for index in np.ndindex(array.shape):
        centre, samples = array[index], []
        for offset in (step, -step):
            array[index] = centre + offset
            samples.append((np.float64(array[index]), np.float64(cost(point))))
        array[index] = centre
        (right, above), (left, below) = samples
        with np.errstate(all="ignore"):
            slopes[index] = (above - below) / (right - left)
    return slopes


def _compare(analytic: np.ndarray, numeric: np.ndarray, abs_tol: float, rel_tol: float, where: str) -> None:
    with np.errstate(all="ignore"):
        absolute = np.abs(analytic - numeric)
        relative = absolute / np.maximum(np.abs(analytic) + np.abs(numeric), 1e-8)
    wrong = ~((absolute <= abs_tol) | (relative <= rel_tol))
    if wrong.any():
        index = tuple(map(int, np.unravel_index(np.argmax(np.where(wrong, absolute, -1)), wrong.shape)))
        raise GradientError(
            f"{where}, element {index}: the gradient is {analytic[index]:.8g} but finite differences give "
            f"{numeric[index]:.8g} (absolute error {absolute[index]:.2g} > {abs_tol:g}, "
            f"relative error {relative[index]:.2g} > {rel_tol:g})"
        )
