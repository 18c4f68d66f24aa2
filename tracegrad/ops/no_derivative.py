"""Derivatives that do not exist. Their tangents are placeholders, so only one that is really needed raises."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

from tracegrad.errors import UnsupportedError, locate
from tracegrad.ir.dtypes import is_differentiable
from tracegrad.ops.expr import Expr
from tracegrad.ops.primitive import Instances, Primitive, batch_first


def missing_tangents(outs: Sequence[Expr], tangents: Sequence[Expr | None], message: str) -> list[Expr | None]:
    given = [t for t in tangents if t is not None]
    where = str(given[0].builder.current_origin())
    return [
        missing_tangent(x.full_like(0), *given, message=message, where=where) if is_differentiable(x.dtype) else None
        for x in outs
    ]


def _refuse(*_: Any, message: str, where: str) -> NoReturn:
    raise locate(UnsupportedError(message), where)


def _missing_jvp(tangents: Sequence[Expr | None], out: Expr, *_: Expr, **params: Any) -> Expr:
    return missing_tangent(out.full_like(0), *(t for t in tangents if t is not None), **params)


# (zeros, *tangents): an unknown linear function of the tangents. To run, compile or transpose it raises `message`.
missing_tangent: Primitive = Primitive(
    "missing_tangent",
    lambda like, *_, **params: like.type,
    _refuse,
    jvp=_missing_jvp,
    transpose=_refuse,
    decompose=_refuse,
    batch=batch_first("missing_tangent"),
)


def _jvp(tangents: Sequence[Expr | None], out: Expr, *_: Expr, message: str) -> Expr | None:
    own, *others = tangents
    if all(t is None for t in others):
        return own
    return missing_tangents([out], tangents, message)[0]


def _batch(instances: Instances, x: Expr, *causes: Expr, message: str) -> Expr:
    return no_derivative(x if instances.batched[0] else instances.repeat(x), *causes, message=message)


def _first(x: Any, *_: Any, message: str) -> Any:
    return x


# (x, *causes): gives x, which depends on the `causes` in a way that has no derivative.
no_derivative: Primitive = Primitive(
    "no_derivative", lambda x, *_, message: x.type, _first, jvp=_jvp, decompose=_first, batch=_batch
)
