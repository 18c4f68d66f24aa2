"""NumPy's functions, on traced values. Importing a family enters it in the tracer's tables."""

import importlib
import pkgutil

# ruff: noqa: F401
from tracegrad.numpy.rules import (
    attributes,
    elementwise,
    indexing,
    joining,
    operators,
    products,
    python_values,
    reductions,
    shapes,
    statistics,
)


def load_all() -> None:
    """The families above serve most programs. The others load when the tracer first misses something."""
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    importlib.import_module(f"{__name__}.scipy_special").register()
