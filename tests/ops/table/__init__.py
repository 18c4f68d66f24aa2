"""The table of operations. Each entry is checked against NumPy, and for its derivatives; see test_table.py."""

import importlib
import pkgutil

from tests.ops.table.entries import TABLE

__all__ = ["TABLE"]

for module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{module.name}")
