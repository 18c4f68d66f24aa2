"""`foreign`: a call of a user's Python function, C function or GPU kernel, whose results have declared types."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from tracegrad.ir import Effect, Type, Value
from tracegrad.ir.dtypes import DType
from tracegrad.ir.graph import Params, as_dim
from tracegrad.ops.builder import Builder
from tracegrad.ops.effects import InPython
from tracegrad.ops.expr import Expr
from tracegrad.ops.no_derivative import missing_tangents
from tracegrad.ops.primitive import Instances

# A dtype and a shape for each result. Each None is a run-time size; those are the node's last operands, in order.
Declared: TypeAlias = tuple[tuple[DType, tuple[int | None, ...]], ...]
# Under vmap: a call for each instance; one call on stacked operands; or one on operands of the results' shape.
Batching: TypeAlias = Literal["loop", "stack", "broadcast"]


class Foreign(InPython):
    runs_user_code = True

    def effect(self, params: Params) -> Effect:
        return Effect.ORDERED if params["ordered"] else Effect.PURE


def call_foreign(builder: Builder, arguments: Sequence[Expr], types: Sequence[Type], **params: Any) -> list[Expr]:
    results = tuple((dtype, tuple(dim if isinstance(dim, int) else None for dim in shape)) for dtype, shape in types)
    sizes = [builder.size(size) for type in types for size in type.sizes]
    return builder.apply(foreign, [*arguments, *sizes], {**params, "results": results})


def argument_count(operands: Sequence[Any], results: Declared) -> int:
    return len(operands) - sum(shape.count(None) for _, shape in results)


def _types(operands: Sequence[Any], results: Declared) -> list[Type]:
    sizes = map(as_dim, operands[argument_count(operands, results) :])
    return [Type(dtype, tuple(next(sizes) if dim is None else dim for dim in shape)) for dtype, shape in results]


def _infer(*operands: Value, results: Declared, **_: Any) -> list[Type]:
    return _types(operands, results)


def _evaluate(*arrays: np.ndarray, function: Callable[..., Any], results: Declared, **_: Any) -> list[np.ndarray]:
    return function(arrays[: argument_count(arrays, results)], _types(arrays, results))


def _jvp(tangents: Sequence[Expr | None], outs: Sequence[Expr], *_: Expr, name: str, **__: Any) -> list[Expr | None]:
    message = f"{name} has no derivative; give it one with jvp= or vjp=, or apply tg.stop_gradient to its arguments"
    return missing_tangents(outs, tangents, message)


def _batch(instances: Instances, *operands: Expr, results: Declared, **params: Any) -> list[Expr] | None:
    if params["batching"] == "loop":
        return None
    types, size = _types([x.value for x in operands], results), instances.size

    def for_all(x: Expr, is_batched: bool) -> Expr:
        if not is_batched and not x.ndim:
            return x
        x = x if is_batched else instances.repeat(x)
        if params["batching"] == "stack":
            return x
        shape = types[0].shape
        return x.reshape((size, *[1] * (1 + len(shape) - x.ndim), *x.shape[1:])).broadcast_to((size, *shape))

    arguments = [*map(for_all, operands[: argument_count(operands, results)], instances.batched)]
    return call_foreign(operands[0].builder, arguments, [Type(x.dtype, (size, *x.shape)) for x in types], **params)


# Parameters, beside `name`, `results`, `batching` and `ordered`:
#   function(arrays, types) gives new arrays of exactly those types, and neither keeps nor changes its operands
#   language: "python"; "c", if `function.native(ranks)` is a host function that needs no Python; or "ptx", if on a
#       GPU `function.launch(stream, record, addresses, operands' types, results' types)` stands in for the call
foreign: Foreign = Foreign("foreign", _infer, _evaluate, jvp=_jvp, batch=_batch)
