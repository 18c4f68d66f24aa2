"""What a factorisation that fails does: raise `LinAlgError`, or give NaN. That is settled while tracing."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from tracegrad import ops
from tracegrad.configuration import config
from tracegrad.ir.dtypes import INT64
from tracegrad.ops import Expr
from tracegrad.ops.linalg.matrices import over_matrices

_chosen: ContextVar[str | None] = ContextVar("linalg_errors", default=None)


@contextmanager
def handled_by(choice: str | None) -> Iterator[None]:
    """For what is traced in the block. None leaves the choice to an outer block, and at last to `config`."""
    token = _chosen.set(choice or _chosen.get())
    try:
        yield
    finally:
        _chosen.reset(token)


def raises() -> bool:
    return (_chosen.get() or config.linalg_errors) == "raise"


def require_success(ok: Expr, message: str) -> None:
    """For results that are NaN already where `ok`, a boolean for each matrix of a stack, is false."""
    if raises():
        ops.check(ok.builder.full(ok.shape, 0, INT64), ok, error=np.linalg.LinAlgError, message=message)


def checked(ok: Expr, message: str, *results: Expr) -> list[Expr]:
    """The inexact `results`, which begin with the axes of `ok`. If failures give NaN, so do their derivatives."""
    require_success(ok, message)
    if raises():
        return list(results)
    return [x * over_matrices(ops.select(ok, ok.builder.full((), 1, x.dtype), math.nan), x.shape) for x in results]
