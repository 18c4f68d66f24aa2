"""Finds how far a right result may be from the interpreter's, by running the graph again with larger errors.

Each operation that may round otherwise than NumPy's gets a random error, some times its bound. So do `+ - * /` and
`sqrt`, but only of operands that an error has reached. Sums of whole numbers get none. What no error reaches must be
right to the bit, and any other element as near as the runs are to each other.
"""

import copy
import zlib
from unittest import mock

import ml_dtypes
import numpy as np

from tracegrad import ops
from tracegrad.ir import interpret
from tracegrad.ir.dtypes import is_inexact
from tracegrad.ir.interpreter import Arrays

_PAIRS = 8  # of runs with opposite errors, so that one of them crosses any threshold that is near
_ULPS, _HALF_ULPS = 8, 2
_MARGIN = 4  # since errors can cancel, or wrap around

_CORRECTLY_ROUNDED = {"add", "subtract", "multiply", "divide", "sqrt", "convert"}
_SUMS = {"sum", "cumsum", "dot", "scatter_add", "scatter_onto", "fold", "correlate", "recurrence"}
_SUMS |= {"conv", "conv_filters", "conv_image"}
_PRODUCTS = {"prod", "cumprod"}
_OF_EXPONENTIALS = {"softmax", "log_softmax", "logsumexp", "logaddexp"}
_EITHER_ZERO = {"maximum", "minimum", "max", "min", "sort", *_SUMS}
_MATH = {op.name for op in vars(ops.transcendental).values() if isinstance(op, ops.Elementwise)} - {"sqrt"}
_MATH |= {"sigmoid", "softplus", "log1mexp"}
_BESIDE_ONE = {"log1p", "expm1", "softplus", "log1mexp"}
_SPECIAL = {op.name for op in vars(ops.special).values() if isinstance(op, ops.Elementwise)}
_SPECIAL |= {"normal_tail_ratio", "polygamma_step", "gamma_density", "gamma_tail_moment"}
_SPECIAL_ULPS = 40  # the largest of their documented bounds
_FACTORISED = {"lu", "cholesky", "cholesky_pushforward", "cholesky_pullback", "triangular_solve", "solve", "inverse"}
_FACTORISED |= {"det", "slogdet", "cofactors", "eigh", "svd"}
_FOURIER = {"fft", "ifft", "rfft", "irfft"}
_MAY_DIFFER = {"absolute"}.union(
    _CORRECTLY_ROUNDED, _PRODUCTS, _OF_EXPONENTIALS, _EITHER_ZERO, _MATH, _SPECIAL, _FACTORISED, _FOURIER
)


class Reference:
    """A graph's results."""

    def __init__(self, graph, arguments):
        self._graph, self._arguments, self._runs, self._untouched = graph, arguments, [], None
        self.results, self._as_written = interpret(graph, arguments), False

    def as_written(self):
        """One that allows for the errors of the formulas that stable forms have replaced, such as `log(1 + x)`."""
        other = copy.copy(self)
        other._runs, other._as_written = [], True
        return other

    def difference(self, found, signed_zeros):
        """Describes the first result that is wrong, or gives None."""
        types = [[(str(x.dtype), x.shape) for x in side] for side in (found, self.results)]
        if types[0] != types[1]:
            return f"the types are {types[0]}, not {types[1]}"
        for number, (ours, right) in enumerate(zip(found, self.results, strict=True)):
            wrong = _differs(ours, right, signed_zeros)
            for run in range(2 * _PAIRS):
                if wrong.any():
                    wrong &= ~_excuses(self._run(run)[number], ours, right, signed_zeros)
            if wrong.any():
                at = tuple(np.argwhere(wrong)[0].tolist())
                return f"result {number} is {ours[at]}, not {right[at]}, at {at}; {wrong.sum()} of {wrong.size} differ"
        return None

    def _run(self, number):
        if self._untouched is None:
            self._untouched = set()
            self._watching(_CORRECTLY_ROUNDED, lambda _, xs, y, params: self._untouched.update(map(_digest, xs)) or y)
        while len(self._runs) <= number:
            pair, side = divmod(len(self._runs), 2)
            self._runs.append(
                self._watching(_MAY_DIFFER, _Errors(pair, 1 - 2 * side, self._untouched, self._as_written))
            )
        return self._runs[number]

    def _watching(self, names, change):
        run = Arrays.run

        def changed(arrays, node):
            run(arrays, node)
            for output in node.outputs if node.op.name in names else ():
                if is_inexact(output.dtype):
                    operands = [arrays[x] for x in node.inputs]
                    arrays[output] = change(node, operands, arrays[output], node.params_with(arrays))

        with mock.patch.object(Arrays, "run", changed):
            return interpret(self._graph, self._arguments)


def _digest(x):
    return zlib.crc32((x + x.dtype.type(0) if is_inexact(x.dtype) else x).tobytes())  # the same for either zero


def _wide(x):
    return x.astype(complex if x.dtype.kind == "c" else float)


def _differs(x, y, signed_zeros):
    if not is_inexact(x.dtype):
        return np.asarray(x != y)
    x, y = _wide(x), _wide(y)
    if x.dtype.kind == "c":  # which part of an infinite number is NaN is not specified
        return np.asarray((x != y) & (np.isfinite(x) | np.isfinite(y)))
    differs = (x != y) | (signed_zeros & (np.signbit(x) != np.signbit(y)))
    return np.asarray(differs & ~(np.isnan(x) & np.isnan(y)))


def _excuses(other, ours, right, signed_zeros):
    """Where a run with errors is about as far off. Integers and special values that it changes may be anything."""
    if other.shape != right.shape:
        return np.True_
    moved = _differs(other, right, signed_zeros)
    if not is_inexact(right.dtype):
        return moved
    with np.errstate(all="ignore"):
        return moved & ~(abs(_wide(ours) - _wide(right)) > _MARGIN * abs(_wide(other) - _wide(right)))


class _Errors:
    def __init__(self, seed, sign, untouched, as_written):
        self._as_written = as_written
        self._rng, self._sign, self._untouched = np.random.default_rng(seed), sign, untouched

    def __call__(self, node, operands, y, params):
        name, limits = node.op.name, ml_dtypes.finfo(y.dtype)
        size, terms = self._bound(node, operands, y, params)
        if size is None and name not in _EITHER_ZERO:
            return y
        noise = self._noise(y)
        if size is not None:
            ulps = (_ULPS + terms / 8) if y.itemsize > 2 else _HALF_ULPS
            error = ulps * (size * float(limits.eps) + float(limits.smallest_subnormal))
            overflows = size > float(limits.max)  # a partial sum may, in some order
            anything = np.where(abs(noise.real) > 0.75, noise.real * np.inf, np.where(noise.real > 0, np.nan, 0))
            moved = np.where(overflows, anything, _wide(y) + noise * error)
            y = np.where(np.isfinite(y) | (overflows & (name in _SUMS)), moved, y).astype(y.dtype)
        if name not in _EITHER_ZERO:
            return y
        zero = np.zeros_like(y)
        return np.where(y == 0, np.where(noise.real > 0, -zero, zero), y)

    def _noise(self, y):
        """Between a half and 1, with either sign."""
        uniform = self._rng.random((1 + (y.dtype.kind == "c"), *y.shape)) - 0.5
        noise = self._sign * (uniform + np.copysign(0.5, uniform))
        return noise[0] + 1j * noise[1] if y.dtype.kind == "c" else noise[0]

    def _bound(self, node, operands, y, params):
        """What an error is relative to, or None if there is none; and how many terms add to it."""
        name, is_complex = node.op.name, any(x.dtype.kind == "c" for x in operands)
        if name in _SUMS:
            return _bound_of_sum(node, operands, y, params)
        if name in _PRODUCTS:
            return (None, 0) if _are_whole(operands) else (abs(_wide(y)), max(operands[0].shape, default=1))
        if name in _OF_EXPONENTIALS:
            largest = 1 + max(_sizes(x).max(initial=0) for x in operands)
            terms = 0 if name == "logaddexp" else np.prod([operands[0].shape[axis] for axis in params["axes"]])
            return abs(_wide(y)) * largest if name == "softmax" else abs(_wide(y)) + largest, terms
        if self._as_written and name in _BESIDE_ONE:
            return abs(_wide(y)) + 1, 0
        if name in _SPECIAL:
            return np.maximum(abs(_wide(y)), 1), 8 * _SPECIAL_ULPS
        if name in _FACTORISED or name in _FOURIER:  # by the measure of whole arrays, since all are well conditioned
            largest = max(_sizes(x).max(initial=0) for x in (y, *operands) if is_inexact(x.dtype))
            return np.full(y.shape, largest), 8 * operands[0].shape[-1] * (name in _FACTORISED)
        is_touched = name in _CORRECTLY_ROUNDED and not self._untouched.issuperset(map(_digest, operands))
        is_rounded = name in _MATH or (is_complex and name in ("multiply", "divide", "absolute", "sqrt"))
        return (abs(_wide(y)) if is_touched or is_rounded else None), 0


def _sizes(x):
    return np.where(np.isfinite(x), abs(_wide(x)), 0)


def _are_whole(operands):
    return all(np.all((x == np.round(x)) | ~np.isfinite(x)) for x in operands)


def _bound_of_sum(node, operands, y, params):
    def of(change):
        return np.asarray(node.op.run([change(x) if is_inexact(x.dtype) else x for x in operands], params)[0])

    size = of(_sizes)
    if "sliding" in params and params["sliding"].algos[node.op.role] != "direct":
        return np.full(y.shape, size.max(initial=0)), 0  # Winograd's errors are relative to the largest results
    if _are_whole(operands) and size.max(initial=0) <= 2 / float(ml_dtypes.finfo(y.dtype).eps):
        return None, 0
    return size, of(lambda x: np.ones(x.shape))
