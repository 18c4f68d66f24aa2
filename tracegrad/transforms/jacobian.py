"""Whole Jacobians and Hessians: a derivative, batched over the unit vectors."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

from tracegrad import ops
from tracegrad.ir import Dim, Shape
from tracegrad.ir.dtypes import complex_dtype, is_complex, real_dtype
from tracegrad.ops import Expr
from tracegrad.pickling import wraps
from tracegrad.trace import current_trace, is_value, lift, record, split, traceable, user_errors, wrap
from tracegrad.transforms.bodies import require_no_lists
from tracegrad.transforms.derivative import as_variables
from tracegrad.transforms.differentiate import _positions, call_with, grad, split_variables
from tracegrad.transforms.directional import jvp
from tracegrad.transforms.reused_derivative import ReusedDerivative
from tracegrad.transforms.vmap import record_instance, run_instances

P = ParamSpec("P")
Function = Callable[..., Any]
Argnums = int | Sequence[int]
# (derivative, variables, count) -> all results, and a block for each of the first `count` results and each variable
Mode = Callable[[ReusedDerivative, list[Expr], int], tuple[list[Any], list[list[Expr]]]]

_COMPLEX_BY_COMPLEX = (
    "no one matrix holds the derivative of a complex result by a complex argument; use tg.jvp or tg.vjp, or pass the "
    "real and imaginary parts as arguments. A holomorphic f has the Jacobian of lambda x: f(z + x) at real zeros"
)


def jacfwd(f: Callable[P, Any], argnums: Argnums = 0, has_aux: bool = False) -> Callable[P, Any]:
    """A function that gives the Jacobian of `f` column by column, which suits few inputs and many outputs.

    Each leaf of the result of `f` is replaced by a tree like the arguments `argnums`, whose leaves have the shape
    `result.shape + argument.shape`. With `has_aux`, `f` returns `(result, aux)` and this gives `(jacobian, aux)`.
    """
    return _jacobian(f, argnums, has_aux, _by_columns)


def jacrev(f: Callable[P, Any], argnums: Argnums = 0, has_aux: bool = False) -> Callable[P, Any]:
    """A function that gives the Jacobian of `f` row by row, which suits many inputs and few outputs; see `jacfwd`."""
    return _jacobian(f, argnums, has_aux, _by_rows)


jacobian = jacrev


def hessian(f: Callable[P, Any], argnums: Argnums = 0, has_aux: bool = False) -> Callable[P, Any]:
    """A function that gives the Hessian of `f`, the Jacobian of its Jacobian; see `jacfwd`."""
    return jacfwd(jacrev(f, argnums, has_aux), argnums, has_aux)


def hvp(f: Function, x: Any, v: Any) -> Any:
    """The Hessian of the scalar `f` at `x`, times `v`, without forming the Hessian. `x` and `v` may be trees."""
    return jvp(grad(f), (x,), (v,))[1]


def _jacobian(f: Function, argnums: Argnums, has_aux: bool, mode: Mode) -> Function:
    if not callable(f):
        raise TypeError(f"a Jacobian is taken of a function, not of a {type(f).__name__}")
    numbers = [operator.index(number) for number in (argnums if isinstance(argnums, Sequence) else [argnums])]

    @wraps(f, "jacfwd" if mode is _by_columns else "jacrev", argnums=argnums, has_aux=has_aux)
    def jacobian_of(*args: Any, **kwargs: Any) -> Any:
        def result_and_aux(variables: Any) -> tuple[Any, Any]:
            chosen = dict(zip(positions, variables if isinstance(argnums, Sequence) else [variables], strict=True))
            result = call_with(f, args, kwargs, chosen)
            if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
                raise TypeError("with has_aux=True the function must return a pair, (result, aux)")
            return (result[0], result[1]) if has_aux else (result, None)

        with user_errors():
            positions = _positions(numbers, len(args))
            point = tuple(args[position] for position in positions)
            pair = _at_point(result_and_aux, point if isinstance(argnums, Sequence) else point[0], mode)
        return pair if has_aux else pair[0]

    return jacobian_of


@traceable
def _at_point(function: Callable[[Any], tuple[Any, Any]], point: Any, mode: Mode) -> tuple[Any, Any]:
    """The Jacobian of the first result of `function`, and its second result."""
    leaves, variables = split_variables(point)
    if not leaves:
        raise TypeError(f"cannot differentiate with respect to a {type(point).__name__}; pass arrays or floats")
    count = 0

    def traced(*tracers: Any) -> tuple[Any, Any]:
        nonlocal count
        result, aux = function(variables.fill(as_variables(leaves, tracers)))
        require_no_lists((point, result), "a Jacobian")
        arrays, skeleton = split(result, is_value)
        count = len(arrays)
        if all(any(is_complex(lift(x).dtype) for x in side) for side in (tracers, arrays)):
            raise TypeError(_COMPLEX_BY_COMPLEX)
        return skeleton.fill(wrap(lift(x)) for x in arrays), aux

    recording = record(traced, leaves)
    derivative = ReusedDerivative(recording.graph, [*leaves, *recording.captures], len(leaves), recording.forms, count)

    def values_and_blocks(derivative: ReusedDerivative) -> list[Any]:
        values, blocks = mode(derivative, [lift(x) for x in derivative.operands[: len(leaves)]], count)
        return [*values, *(wrap(block) for row in blocks for block in row)]

    outputs, results = derivative.composed(mode, values_and_blocks), len(recording.forms)
    blocks = iter(outputs[results:])
    return recording.deliver([*(variables.fill(blocks) for _ in range(count)), *outputs[count:results]])


def _by_columns(derivative: ReusedDerivative, variables: list[Expr], count: int) -> tuple[list[Any], list[list[Expr]]]:
    def push(*tangents: Any) -> list[Any]:
        values, derived = derivative.push_forward(tangents)
        return [*derived[:count], *values]

    basis = _Basis(variables)
    columns, values = basis.apply(push, count)
    blocks = [[_rotated(part, x.ndim) for part, x in zip(basis.cut(y), variables, strict=True)] for y in columns]
    return list(map(wrap, values, derivative.forms)), blocks


def _by_rows(derivative: ReusedDerivative, variables: list[Expr], count: int) -> tuple[list[Any], list[list[Expr]]]:
    values, pull = derivative.pullback()
    basis = _Basis([lift(value) for value in values[:count]])
    rows, _ = basis.apply(lambda *cotangents: pull([*cotangents, *[None] * (len(values) - count)]), len(variables))
    return values, [list(row) for row in zip(*map(basis.cut, rows), strict=True)]


def _rotated(x: Expr, count: int) -> Expr:
    """`x` with its first `count` axes last."""
    return x.transpose([*range(count, x.ndim), *range(count)])


def _real_shape(x: Expr) -> Shape:
    return (*x.shape, 2) if is_complex(x.dtype) else x.shape


class _Basis:
    """The unit vectors of the space that some arrays span together: one a real element, two a complex one."""

    def __init__(self, arrays: Sequence[Expr]) -> None:
        self._trace, self._arrays = current_trace(), arrays
        self._counts = [ops.element_count(self._trace, _real_shape(x)) for x in arrays]
        self._starts: list[Dim] = [
            0,
            *itertools.accumulate(self._counts, functools.partial(self._trace.dim, operator.add)),
        ]
        self._size = self._starts.pop()

    def apply(self, function: Function, count: int) -> tuple[list[Expr], list[Expr]]:
        """The first `count` results of `function`, stacked for all unit vectors; and the rest, which they share."""
        units = list(map(self._units, self._arrays, self._starts, self._counts))
        # No cell is forked: every row and column belongs to the same call, with the same random draws.
        outputs, batched = run_instances(record_instance(function, units), units, self._size, {})
        return ops.Instances(self._size, batched[:count]).stacked(outputs[:count]), outputs[count:]

    def cut(self, stacked: Expr) -> list[Expr]:
        """For each array, the part of a stacked result that belongs to its elements, with its axes first."""
        parts = []
        for x, start, count in zip(self._arrays, self._starts, self._counts, strict=True):
            part = ops.slice_axis(stacked, 0, start, count).reshape((*_real_shape(x), *stacked.shape[1:]))
            if is_complex(x.dtype):
                pairs = part.move_axis(x.ndim, part.ndim - 1)
                part = ops.from_pairs(pairs.astype(real_dtype(complex_dtype(part.dtype))))
            parts.append(part)
        return parts

    def _units(self, like: Expr, start: Dim, count: Dim) -> Expr:
        trace = self._trace
        is_one = ops.equal(trace.iota(self._size).reshape((self._size, 1)), trace.iota(count) + trace.size(start))
        units = is_one.astype(real_dtype(like.dtype)).reshape((self._size, *_real_shape(like)))
        return ops.from_pairs(units) if is_complex(like.dtype) else units
