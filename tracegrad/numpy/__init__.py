"""NumPy's functions, on traced values. Importing a family enters it in the tracer's tables."""

# ruff: noqa: F401
from tracegrad.numpy import (
    attributes,
    elementwise,
    indexing,
    operators,
    products,
    reductions,
    shapes,
    ufuncs,
)

__all__: list[str] = []
