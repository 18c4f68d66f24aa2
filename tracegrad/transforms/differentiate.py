"""Gradients of functions: `grad` and `value_and_grad`."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import numpy as np

from tracegrad import tree
from tracegrad.ir.dtypes import is_complex, is_differentiable
from tracegrad.pickling import Wrapper, as_call
from tracegrad.trace import Cell, Recording, Skeleton, describe, is_value, record, split, user_errors
from tracegrad.trace.recording import HOLE
from tracegrad.trace.write_back import left_alone
from tracegrad.transforms.derivative import Derivative, as_variables, require_differentiable

D = TypeVar("D", bound=Derivative)
P = ParamSpec("P")


def split_variables(primals: Any) -> tuple[list[Any], Skeleton]:
    """The leaves to differentiate by, which must be floats."""
    leaves, arguments = split(primals, is_value)
    for leaf in arguments.leaves:
        if type(leaf) is bool or (leaf is not HOLE and not leaves):
            raise TypeError(f"cannot differentiate with respect to a {type(leaf).__name__}; pass arrays or floats")
    require_differentiable(leaves)
    return leaves, arguments


def derivative_of(
    function: Callable[..., Any], primals: Sequence[Any], kind: type[D], aux: bool = False
) -> tuple[D, Skeleton, Recording]:
    """The derivative of `function(*primals)`, the skeleton of its arguments, and its recording."""
    leaves, arguments = split_variables(tuple(primals))
    recording = record(lambda *tracers: function(*arguments.fill(as_variables(leaves, tracers))), leaves, at_once=True)
    operands, wanted = [*leaves, *recording.captures], 1 if aux else recording.result_count
    return kind(recording.graph, operands, len(leaves), recording.forms, wanted), arguments, recording


def require_cost(cost: Any) -> Any:
    if not is_value(cost):
        fix = "; with extra results, pass has_aux=True" if isinstance(cost, tuple) else ""
        raise TypeError(f"the cost must be a scalar, not a {type(cost).__name__}{fix}")
    dtype, shape = describe(cost)[0]
    if is_complex(dtype):
        raise TypeError(f"the cost must be real, but has dtype {dtype}; take its .real or abs(), or use tg.vjp")
    if shape:
        raise TypeError(f"the cost must be a scalar, but has shape {shape}; sum it, or use tg.Lop")
    return np.asarray(cost)[()] if type(cost) in (int, float) else cost


def call_with(f: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], chosen: dict[int, Any]) -> Any:
    """`f(*args, **kwargs)`, with the `chosen` stand-ins at their positions."""
    given = [chosen.get(position, arg) for position, arg in enumerate(args)]
    if len(chosen) == len(args) and not kwargs:
        return f(*given)
    others = [arg for position, arg in enumerate(args) if position not in chosen]
    with left_alone(tree.leaves([args[position] for position in chosen]), tree.leaves([*others, *kwargs.values()])):
        return f(*given, **kwargs)


def value_and_grad(
    f: Callable[P, Any], argnums: int | Sequence[int] = 0, has_aux: bool = False, *, wrt: Any = None
) -> Callable[P, tuple[Any, Any]]:
    """A function that gives `(f(...), gradient)`; see `grad`. With `has_aux`, `((cost, aux), gradient)`."""
    return _wrapper(_value_and_grad(f, argnums, has_aux, wrt), "value_and_grad", f, argnums, has_aux, wrt)


def _wrapper(
    made: Callable[..., Any], name: str, f: Callable[..., Any], argnums: Any, has_aux: bool, wrt: Any
) -> Wrapper:
    def reduce() -> tuple[Any, ...]:
        if wrt is not None:
            from tracegrad.transforms.wrapped import require_copied_together

            require_copied_together(f, wrt)
        return as_call(name, f, argnums=argnums, has_aux=has_aux, wrt=wrt)

    wrapper = Wrapper.of(made, f, reduce)
    vars(wrapper)["_argnums"] = argnums if wrt is None else ()
    return wrapper


def _value_and_grad(f: Callable[..., Any], argnums: int | Sequence[int], has_aux: bool, wrt: Any) -> Callable[..., Any]:
    if not callable(f):
        raise TypeError("grad takes a function; for values inside a traced function use tg.gradients")
    if wrt is not None:
        if argnums != 0:
            raise TypeError("give either argnums or wrt, not both")
        return _by_shared_variables(f, has_aux, wrt)
    several = isinstance(argnums, Sequence)
    numbers = [operator.index(number) for number in (argnums if isinstance(argnums, Sequence) else [argnums])]

    def with_gradient(*args: Any, **kwargs: Any) -> Any:
        def cost_and_aux(*variables: Any) -> Any:
            result = call_with(f, args, kwargs, dict(zip(positions, variables, strict=True)))
            if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
                raise TypeError("with has_aux=True the function must return a pair, (cost, aux)")
            return (require_cost(result[0]), result[1]) if has_aux else require_cost(result)

        with user_errors():
            positions = _positions(numbers, len(args))
            derivative, arguments, recording = derivative_of(
                cost_and_aux, [args[position] for position in positions], Derivative, has_aux
            )
            seed = np.float64(1) if is_differentiable(derivative.results[0].dtype) else None
            values, gradients = derivative.pull_back([seed, *[None] * (len(derivative.results) - 1)])
        gradient = arguments.fill(gradients)
        return recording.deliver(values), gradient if several else gradient[0]

    return with_gradient


def _by_shared_variables(f: Callable[..., Any], has_aux: bool, wrt: Any) -> Callable[..., Any]:
    """The variables are an argument that `f` does not take, since it finds them itself."""
    leaves = split(wrt, is_value)[0]
    if not leaves or not all(isinstance(leaf, Cell) for leaf in leaves):
        raise TypeError(
            "wrt must be a tree of shared variables, such as tg.shared_variables(model) gives; for arrays, use argnums"
        )
    by_first = _value_and_grad(lambda _, /, *args, **kwargs: f(*args, **kwargs), 0, has_aux, None)

    def with_gradient(*args: Any, **kwargs: Any) -> Any:
        return by_first(wrt, *args, **kwargs)

    return with_gradient


def _positions(numbers: Sequence[int], count: int) -> list[int]:
    if not all(-count <= number < count for number in numbers):
        raise TypeError(f"argnums is {list(numbers)}, but the function was given {count} positional arguments")
    positions = [number % count for number in numbers]
    if len(set(positions)) < len(positions):
        raise ValueError(f"argnums {list(numbers)} names an argument twice")
    return positions


def grad(
    f: Callable[P, Any], argnums: int | Sequence[int] = 0, has_aux: bool = False, *, wrt: Any = None
) -> Callable[P, Any]:
    """A function that gives the gradient of the scalar `f` by the arguments `argnums`, each of which may be a tree.

    With `has_aux`, `f` returns `(cost, aux)` and the result is `(gradient, aux)`. With `wrt`, a tree of shared
    variables, the gradient is by the values that they have when `f` is entered, and not by any argument.
    """
    with_value = _value_and_grad(f, argnums, has_aux, wrt)

    def gradient_of(*args: Any, **kwargs: Any) -> Any:
        value, gradient = with_value(*args, **kwargs)
        return (gradient, value[1]) if has_aux else gradient

    return _wrapper(gradient_of, "grad", f, argnums, has_aux, wrt)
