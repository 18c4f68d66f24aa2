"""Linear systems, inverses, determinants and Cholesky factors."""

from __future__ import annotations

from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.numpy.rules.matrices import square_stack
from tracegrad.numpy.rules.registry import implements
from tracegrad.ops import Expr
from tracegrad.ops.linalg.cholesky import cholesky as cholesky_op
from tracegrad.trace.linalg_errors import require_success


@implements(np.linalg.cholesky)
def cholesky(a: Any, *, upper: bool = False) -> Expr:
    a = square_stack(a)
    factor, status = cholesky_op.results(ops.swap_last(a) if upper else a)
    require_success(ops.equal(status, 0), "Matrix is not positive definite")
    return ops.swap_last(factor) if upper else factor
