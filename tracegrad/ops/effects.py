"""Operations with effects: a check that may fail, and a call to Python that keeps its place in the order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tracegrad.errors import UnsupportedError
from tracegrad.ir import Effect, Type, Value
from tracegrad.ir.dtypes import BOOL, is_integer
from tracegrad.ir.graph import Params
from tracegrad.ops.elementwise import Elementwise
from tracegrad.ops.expr import Expr
from tracegrad.ops.primitive import Instances, Primitive, require


def _infer_check(x: Value, ok: Value, error: type[Exception], message: str) -> Type:
    require(is_integer(x.dtype) and ok.type == Type(BOOL, x.shape), "check needs integers and a mask of their shape")
    return x.type


def failure(value: int, error: type[Exception], message: str) -> Exception:
    return error(message.replace("{}", str(value)))


def _evaluate_check(x: np.ndarray, ok: np.ndarray, **params: Any) -> np.ndarray:
    if not ok.all():
        raise failure(int(x[~ok][0]), **params)
    return x


# (x, ok): gives the integers `x` if `ok` holds everywhere. Otherwise raises `error(message)`, with a refused element
# in place of "{}". Whatever relies on the check must use its result, which is what orders the two.
check = Elementwise("check", _infer_check, _evaluate_check, declared_effect=Effect.MAY_FAIL)


class ManyResults(Primitive):
    """A primitive whose rules take and give lists where others have one result. Apply it with `results`."""

    def results(self, *operands: Expr, **params: Any) -> list[Expr]:
        """Adds a node. With no operand to find the builder by, use `Builder.apply`."""
        return operands[0].builder.apply(self, operands, params)

    def on_all_instances(self, instances: Instances, *operands: Expr, **params: Any) -> list[Expr]:
        """The batching rule of one that takes any leading axes."""
        return self.results(*instances.stacked(operands), **params)

    def result_types(self, inputs: Sequence[Value], params: Params) -> Sequence[Type]:
        return self.infer(*inputs, **params)

    def run(self, arrays: Sequence[np.ndarray], params: Params) -> Sequence[np.ndarray]:
        return self.evaluate(*arrays, **params)


class InPython(ManyResults):
    """Compiles to a call of its own `evaluate`."""


class External(ManyResults):
    """Compiles to a call of the runtime's `i32 tg_<name>(ptr context, ptr arguments)`, with a host call's arguments."""


class Delegated(External):
    """A call of a GPU's library. Only that target's own passes make one, and its runtime queues it on the device."""


def _evaluate_host_call(*arrays: np.ndarray, function: Callable[..., Any], results: Sequence[Type]) -> list[np.ndarray]:
    returned = [np.asarray(result) for result in function(*(array.copy() for array in arrays)) or ()]
    types = [Type(array.dtype, array.shape) for array in returned]
    if types != list(results):
        raise TypeError(f"{function!r} returned {types}, but was declared to return {list(results)}")
    return returned


def _host_call_jvp(tangents: Any, outs: Sequence[Expr], *operands: Expr, function: Any, results: Any) -> None:
    raise UnsupportedError(f"the Python function {function!r} has no derivative")


# Calls `function(*arrays)`, which returns a sequence of arrays of the fixed types `results`.
host_call = InPython(
    "host_call",
    lambda *operands, function, results: results,
    _evaluate_host_call,
    jvp=_host_call_jvp,
    declared_effect=Effect.ORDERED,
)
