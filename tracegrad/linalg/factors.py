"""The Cholesky and LU factorisations."""

from __future__ import annotations

from typing import Any

from tracegrad.linalg.arguments import inexact
from tracegrad.numpy.rules import solving
from tracegrad.trace import Tracer, traceable, wrap


@traceable
def cholesky(a: Any, *, lower: bool) -> Tracer:
    """The factor of a positive definite matrix, of which the same triangle is read.

    `lower` has no default, since NumPy's factor is the lower one and SciPy's the upper.
    """
    return wrap(solving.cholesky(*inexact(a), upper=not lower))
