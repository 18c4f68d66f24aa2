"""Judges whether a loop can afford to keep more values from every step."""

from __future__ import annotations

from collections.abc import Iterable

from tracegrad.ir import Value
from tracegrad.ir.graph import estimated_count
from tracegrad.passes.control.scopes import Scan

_ALWAYS_AFFORDABLE = 16 << 20  # bytes, over all steps
_MOST_GROWTH = 4  # times what the loop stores already
_TYPICAL_SIZE = 256  # stands for a run-time size


def element_count(value: Value) -> float:
    return estimated_count(value.shape, _TYPICAL_SIZE)


def byte_count(values: Iterable[Value]) -> float:
    return sum(element_count(value) * value.dtype.itemsize for value in values)


def is_affordable(scan: Scan, values: Iterable[Value]) -> bool:
    """Whether these values of the body can be stacked. Its xs and ys are stacked as it is."""
    stored = {*scan.xs, *scan.ys.values()}
    extra, length = byte_count(set(values) - stored), scan.layout.length
    is_small = isinstance(length, int) and extra * length <= _ALWAYS_AFFORDABLE
    return is_small or extra <= _MOST_GROWTH * byte_count(stored)
