"""Printing and assertions. Their parameters are plain text, so graphs that hold them can be compared and stored.

A template is a format string whose fields are numbers of operands. With `!c`, two operands are a complex array's parts.
"""

from __future__ import annotations

import string
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from tracegrad.errors import locate
from tracegrad.ir import Effect, Type, Value
from tracegrad.ir.dtypes import BOOL, INT64, is_float
from tracegrad.ops.branch import cond
from tracegrad.ops.builder import Builder
from tracegrad.ops.effects import InPython, ManyResults, check
from tracegrad.ops.expr import Expr
from tracegrad.ops.nested import missing_sizes, nested_graph
from tracegrad.ops.primitive import Instances, require
from tracegrad.ops.reduction import reduce_min


def render(template: str, arrays: Sequence[np.ndarray]) -> str:
    pieces = []
    for text, field, spec, conversion in string.Formatter().parse(template):
        pieces.append(text)
        if field is not None:
            array = arrays[int(field)]
            if conversion == "c":
                array = array.astype(np.result_type(array, np.complex64))
                array.imag = arrays[int(field) + 1]
            pieces.append(formatted(array, spec or "", as_repr=conversion == "r"))
    return "".join(pieces)


def formatted(array: np.ndarray, spec: str, as_repr: bool = False) -> str:
    """A format spec applies to each element."""

    def element(x: Any) -> str:
        return format(float(x) if is_float(x.dtype) else x.item(), spec)

    if as_repr:
        return format(repr(array[()]), spec)
    if not spec:
        return str(array[()])
    return np.array2string(array, formatter={"all": element}) if array.ndim else element(array[()])


def write_line(*arrays: np.ndarray, template: str) -> list[np.ndarray]:
    if sys.stdout is not None:
        sys.stdout.write(render(template, arrays) + "\n")  # in one piece, among threads
        sys.stdout.flush()
    return []


print_line = InPython("print", lambda *_, template: [], write_line, declared_effect=Effect.ORDERED)


def _infer_assertion(ok: Value, *_: Value, instances: int, **__: Any) -> list[Type]:
    require(ok.dtype == BOOL and len(ok.shape) >= instances, "an assertion needs a mask with an axis for each vmap")
    return []


def _evaluate_assertion(ok: np.ndarray, *arrays: np.ndarray, template: str, instances: int) -> list[np.ndarray]:
    if ok.all():
        return []
    first = np.unravel_index(np.argmin(ok), ok.shape)[:instances]
    own = [x[(*(min(i, size - 1) for i, size in zip(first, x.shape, strict=False)), ...)] for x in arrays]
    raise AssertionError(render(template, own))


def _batch_assertion(batch: Instances, ok: Expr, *values: Expr, template: str, instances: int) -> list[Expr]:
    own = [x if on else x.reshape((1, *x.shape)) for x, on in zip(values, batch.batched[1:], strict=True)]
    operands = [ok if batch.batched[0] else batch.repeat(ok), *own]
    return ok.builder.apply(assertion, operands, {"template": template, "instances": instances + 1})


def _decompose_assertion(builder: Builder, ok: Expr, *values: Expr, template: str, instances: int) -> list[Expr]:
    """Only a branch that is not taken while it holds calls Python."""
    holds = reduce_min(ok, axes=tuple(range(ok.ndim))) if ok.ndim else ok
    if not values and "{}" not in (message := render(template, ())):
        check(builder.full((), 0, INT64), holds, error=AssertionError, message=message)
        return []
    params = {"template": template, "instances": instances, "where": str(builder.origin)}
    operands = [ok, *values, *missing_sizes([ok, *values])]
    fails = nested_graph(builder, operands, lambda inner, xs: inner.apply(failure, xs[: 1 + len(values)], params))
    graphs = (fails, nested_graph(builder, operands, lambda *_: []))
    return builder.apply(cond, [holds.astype(INT64), *operands], {"graphs": graphs})


def _evaluate_failure(*arrays: np.ndarray, where: str, **params: Any) -> list[np.ndarray]:
    try:
        return _evaluate_assertion(*arrays, **params)
    except AssertionError as error:
        raise locate(error, where) from None


# (ok, *values): raises AssertionError unless `ok` holds everywhere. The first `instances` axes of all operands are
# those of `vmap`, and the message has the values of the first instance that fails.
assertion = ManyResults(
    "assertion",
    _infer_assertion,
    _evaluate_assertion,
    decompose=_decompose_assertion,
    batch=_batch_assertion,
    declared_effect=Effect.MAY_FAIL,
)
failure = InPython("failed_assertion", _infer_assertion, _evaluate_failure, declared_effect=Effect.MAY_FAIL)
