"""Printing and checks inside traced functions, the source of a NaN, and callbacks around each operation."""

from tracegrad.debug.blocks import monitor, nans
from tracegrad.debug.messages import check, print

__all__ = ["check", "monitor", "nans", "print"]
