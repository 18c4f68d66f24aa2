"""NumPy's functions, on traced values. Importing a family enters it in the tracer's tables."""

# ruff: noqa: F401
from tracegrad.numpy import (
    attributes,
    diagonals,
    einsum,
    elementwise,
    indexing,
    joining,
    norms,
    operators,
    products,
    reductions,
    refused,
    repeating,
    shapes,
    statistics,
    ufuncs,
)

__all__: list[str] = []
