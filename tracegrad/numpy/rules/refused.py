"""What cannot be traced but is often tried, each with the reason or the way around it."""

from __future__ import annotations

import operator
from typing import Any, NoReturn

import numpy as np

from tracegrad.errors import UnsupportedError
from tracegrad.trace import FUNCTIONS, METHODS

_BUILD_ANEW = "build a new array, as in `x = x + y`, `x = np.where(mask, y, x)` or `x = np.concatenate(parts)`"
_REASONS = {
    "put copyto fill fill_diagonal putmask place put_along_axis": f"it writes in place; {_BUILD_ANEW}",
}


class Refusal:
    def __init__(self, message: str) -> None:
        self.message = message

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedError(self.message)


FUNCTIONS[operator.setitem] = Refusal(f"assigning to part of an array cannot be traced; {_BUILD_ANEW}")
for _names, _reason in _REASONS.items():
    for _name in _names.split():
        _refusal = Refusal(f"{_name} cannot be traced: {_reason}")
        if hasattr(np, _name):
            FUNCTIONS[getattr(np, _name)] = _refusal
        if hasattr(np.ndarray, _name):
            METHODS[_name] = _refusal
