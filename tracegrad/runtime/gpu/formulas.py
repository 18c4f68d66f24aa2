"""Works out on the host the sizes that follow from its own numbers, which spares it a wait for the device."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any

from tracegrad.ir.dtypes import BOOL, INT64
from tracegrad.loops.scalars import Apply, Buffer, Literal, Load, Scalar, walk

_OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
    "floor_divide": lambda a, b: b and a // b,
    "remainder": lambda a, b: b and a % b,
    "maximum": max,
    "minimum": min,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "select": lambda condition, a, b: a if condition else b,
}


def evaluate(formula: Scalar, known: Mapping[Buffer, int]) -> int | None:
    """None if it takes more than the `known` numbers and exact integer arithmetic."""
    values: dict[Scalar, int] = {}
    for scalar in walk([formula]):
        if scalar.dtype not in (INT64, BOOL):
            return None
        if isinstance(scalar, Literal):
            value = int(scalar.value)
        elif isinstance(scalar, Load) and scalar.buffer in known:
            value = known[scalar.buffer]
        elif isinstance(scalar, Apply) and scalar.name in _OPERATIONS:
            value = int(_OPERATIONS[scalar.name](*(values[operand] for operand in scalar.operands)))
        else:
            return None
        if not (value in (0, 1) if scalar.dtype == BOOL else abs(value) < 2**63):
            return None
        values[scalar] = value
    return values[formula]
