"""Printing and checks inside traced functions, the source of a NaN, and callbacks around each operation."""

from tracegrad.debug.blocks import monitor, nans
from tracegrad.debug.messages import check, print
from tracegrad.debug.pass_list import passes
from tracegrad.pickling import name_publicly

__all__ = ["check", "monitor", "nans", "passes", "print"]
__dir__ = __all__.copy
name_publicly(globals())
