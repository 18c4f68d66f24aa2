"""Identities that refuse a gradient which needs the coupling of repeated values, where no rule has supplied it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from operator import and_, or_
from typing import Any

import numpy as np

from tracegrad.errors import UnsupportedError
from tracegrad.ir.dtypes import INT64
from tracegrad.ops.effects import ManyResults, check
from tracegrad.ops.elementwise import Elementwise, select
from tracegrad.ops.expr import Expr

_NO_DERIVATIVE = (
    "this gradient passes through repeated eigenvalues or singular values and their vectors, in a formula that cannot "
    "be differentiated there; write it as `v * f(w) @ v.T`, `v @ np.diag(f(w)) @ v.T` or `u * f(s) @ vh`, on the same "
    "side of any loop, branch, checkpoint or custom rule as the factorisation, and with eigh for svd(hermitian=True)"
)


def anywhere(mask: Expr) -> Expr:
    return mask.astype(INT64).sum(range(mask.ndim)) > 0


def _refused(ct: Expr, where: Expr, raises: bool) -> Expr:
    if not raises:
        return ct * select(where, ct.full_like(np.nan), 1)
    check(ct.builder.full((), 0, INT64), ~anywhere(where), error=UnsupportedError, message=_NO_DERIVATIVE)
    return ct


# (x, mask): gives x. A cotangent under the mask either `raises` or turns into NaN.
unresolved: Elementwise = Elementwise(
    "unresolved",
    lambda x, mask, raises: x.type,
    lambda x, mask, raises: x,
    jvp=lambda tangents, out, x, mask, raises: unresolved(tangents[0], mask, raises=raises),
    transpose=lambda ct, x, mask, raises: [_refused(ct, mask & (abs(ct) > 0), raises), None],
    decompose=lambda x, mask, raises: x,
)


def _arrays(*operands: Any, **_: Any) -> list[Any]:
    return list(operands[: len(operands) // 2])


def _jvp(tangents: Sequence[Any], outs: Sequence[Expr], *operands: Expr, **params: Any) -> list[Expr | None]:
    given = [x.full_like(0) if t is None else t for t, x in zip(tangents, outs, strict=False)]
    marked = given[0].builder.apply(unresolved_together, [*given, *operands[len(outs) :]], params)
    return [None if t is None else x for t, x in zip(tangents, marked, strict=False)]


def _transpose(cts: Sequence[Any], *operands: Any, split: int, raises: bool) -> list[Expr | None]:
    hits = {i: operands[len(cts) + i] & (abs(ct) > 0) for i, ct in enumerate(cts) if ct is not None}
    groups = [[anywhere(hit) for i, hit in hits.items() if (i < split) == first] for first in (True, False)]
    if all(groups):
        both = reduce(and_, (reduce(or_, group) for group in groups))
        cts = [_refused(ct, hits[i] & both, raises) if i in hits else None for i, ct in enumerate(cts)]
    return [*cts, *[None] * len(cts)]


# (*arrays, *their masks): gives the arrays. Refuses only if there are cotangents on both sides of the `split`.
unresolved_together: ManyResults = ManyResults(
    "unresolved_together",
    lambda *operands, **_: [x.type for x in _arrays(*operands)],
    _arrays,
    jvp=_jvp,
    transpose=_transpose,
    decompose=lambda builder, *operands, **_: _arrays(*operands),
    batch=lambda instances, *xs, **params: unresolved_together.on_all_instances(instances, *xs, **params),
)
