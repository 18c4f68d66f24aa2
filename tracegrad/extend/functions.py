"""`as_op`: a Python or C function as an operation."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, ParamSpec, overload

from tracegrad.extend.c_signatures import c_function
from tracegrad.extend.python_functions import PythonOp
from tracegrad.extend.result_types import is_dtype, require_readable
from tracegrad.extend.rules import Differentiable, Signature, as_function, name_of
from tracegrad.pickling import as_call

P = ParamSpec("P")


@overload
def as_op(fn: Callable[P, Any], result_type: Any, **options: Any) -> Callable[P, Any]: ...
@overload
def as_op(*, result_type: Any, **options: Any) -> Callable[[Callable[P, Any]], Callable[P, Any]]: ...
def as_op(  # type: ignore[misc]
    fn: Any = ...,
    result_type: Any = ...,
    *,
    jvp: Callable[..., Any] | None = None,
    vjp: Any = None,
    vectorized: bool = False,
    ordered: bool = False,
    name: str | None = None,
) -> Callable[..., Any]:
    """A function that calls `fn` on real arrays, also from compiled code. `fn` is Python, ctypes or cffi.

    `result_type` is an example array, a `(shape, dtype)` pair, a dtype (with the arguments' broadcast shape), a tree of
    those, or a function of the arguments that gives any of these, such as `lambda x: x`.

    `jvp(primals, tangents)` gives `(result, tangent)` or the tangent alone. `vjp(primals, cotangent)` gives a tuple of
    cotangents; it may also be a pair `(fwd, bwd)`, as for `custom_vjp`. Both are traced.

    `fn` is taken to be pure, unless it is `ordered`. If it is `vectorized`, `vmap` calls it once for all instances.
    Without `fn`, this is a decorator: `@as_op(result_type=float)`.
    """
    if result_type is ... or (is_dtype(fn) and not is_dtype(result_type)):
        raise TypeError(
            "as_op takes a function and then its result_type, as in as_op(fn, lambda x: x); "
            "as a decorator, write @as_op(result_type=lambda x: x)"
        )
    require_readable(result_type)
    options: dict[str, Any] = {"jvp": jvp, "vjp": vjp, "vectorized": vectorized, "ordered": ordered, "name": name}
    if fn is ...:
        return partial(as_op, result_type=result_type, **options)
    made_by = partial(as_call, "as_op", fn, result_type, **options)
    op: Any
    if native := c_function(fn):
        from tracegrad.extend.c_functions import COp

        op, fn = COp(native._replace(name=name or native.name), vectorized, ordered), None
    elif callable(fn):
        op = PythonOp(name or name_of(fn), fn, vectorized, ordered)
    else:
        raise TypeError(f"as_op needs a Python, ctypes or cffi function, not {fn!r}")
    apply = Differentiable(op.name, partial(op, result_type), Signature(fn), jvp, vjp).call
    return as_function(op.name, apply, made_by, fn)
