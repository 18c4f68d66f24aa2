"""What all samplers do with their arguments: shapes, dtypes and checks, and being called outside a trace."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec

from tracegrad import ops
from tracegrad.configuration import config
from tracegrad.ir import Shape
from tracegrad.ir.dtypes import DType, canonical, is_float, is_integer
from tracegrad.numpy.rules.operands import array, require_all
from tracegrad.numpy.rules.sizes import given_shape
from tracegrad.ops import Expr
from tracegrad.trace import active_trace, current_trace, is_value
from tracegrad.trace.tracer import operands
from tracegrad.transforms.jit import jit

P = ParamSpec("P")


def sampler(*static: str) -> Callable[[Callable[P, Any]], Callable[P, Any]]:
    """Outside a trace the function is compiled, so that it gives the very numbers that it gives under `jit`."""

    def decorate(function: Callable[P, Any]) -> Callable[P, Any]:
        compiled = jit(function, static_argnames=static)

        @functools.wraps(function)
        def anywhere(*args: P.args, **kwargs: P.kwargs) -> Any:
            if active_trace():
                return function(*args, **kwargs)
            # Shared variables are read first: a stream waits for the compiler, which must not wait for a variable.
            return compiled(*operands(args), **{name: operands(x) for name, x in kwargs.items()})

        return anywhere

    return decorate


def result_shape(shape: Any, *parameters: Shape) -> Shape:
    """`shape`, which those of the parameters must broadcast to; or, for None, what they broadcast to together."""
    if shape is None:
        return current_trace().broadcast_shapes((), *parameters)
    dims = given_shape(shape)
    if any(isinstance(dim, int) and dim < 0 for dim in dims):
        raise ValueError("negative dimensions are not allowed")
    if not all(_broadcasts_to(dims, own) for own in parameters):
        raise ValueError(f"parameters of shape {' and '.join(map(str, parameters))} do not broadcast to shape {dims}")
    return dims


def _broadcasts_to(dims: Shape, own: Shape) -> bool:
    """Run-time sizes are checked later, where they meet."""
    pairs = zip(own[::-1], dims[::-1], strict=False)
    return len(own) <= len(dims) and all(a == 1 or ops.common_shape((a,), (b,)) for a, b in pairs)


def given_dtype(dtype: Any) -> DType:
    """NumPy would take the dtype of a traced number, and so hide a parameter that was given in the dtype's place."""
    if is_value(dtype):
        raise TypeError("a number or an array was given as the dtype; pass a distribution's parameters by keyword")
    return canonical(dtype)


def float_dtype(dtype: Any) -> DType:
    dtype = config.default_float if dtype is float else dtype
    if not is_float(given_dtype(dtype)):
        raise TypeError(f"this distribution needs a float dtype, not {canonical(dtype)}")
    return canonical(dtype)


def integer_dtype(dtype: Any) -> DType:
    if not is_integer(given_dtype(dtype)):
        raise TypeError(f"this distribution needs an integer dtype, not {canonical(dtype)}")
    return canonical(dtype)


def integer_array(x: Any, name: str) -> Expr:
    x = array(x)
    if not is_integer(x.dtype):
        raise TypeError(f"{name} must be an integer, not {x.dtype}")
    return x


def require(ok: Any, message: str) -> None:
    """Raises ValueError, when the function runs, unless `ok` holds everywhere."""
    require_all(array(ok), ValueError, message)
