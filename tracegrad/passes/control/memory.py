"""Judges whether a loop can afford to keep more values from every step."""

from __future__ import annotations

import math
from collections.abc import Iterable

from tracegrad.ir import Value
from tracegrad.passes.control.scopes import Scan

_ALWAYS_AFFORDABLE = 16 << 20  # bytes, over all steps
_MOST_GROWTH = 4  # times what the loop stores already
_TYPICAL_SIZE = 256  # stands for a run-time size


def element_count(value: Value) -> int:
    return math.prod(dim if isinstance(dim, int) else _TYPICAL_SIZE for dim in value.shape)


def byte_count(values: Iterable[Value]) -> int:
    return sum(element_count(value) * value.dtype.itemsize for value in values)


def is_affordable(scan: Scan, values: Iterable[Value]) -> bool:
    """Whether these values of the body can be stacked. Its xs and ys are stacked as it is."""
    stored = {*scan.xs, *scan.ys.values()}
    extra, length = byte_count(set(values) - stored), scan.layout.length
    return extra <= _MOST_GROWTH * byte_count(stored) or (
        isinstance(length, int) and extra * length <= _ALWAYS_AFFORDABLE
    )
