"""Elementwise functions that are not ufuncs."""

from __future__ import annotations

from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.errors import UnsupportedError
from tracegrad.numpy.operands import promote, truth
from tracegrad.numpy.registry import implements
from tracegrad.ops import Expr
from tracegrad.trace import Form


@implements(np.where, form=Form.ARRAY)
def where(condition: Any, *branches: Any) -> Expr:
    if not branches:
        raise UnsupportedError("np.where(condition) has a size that depends on values; use np.where(condition, x, y)")
    if len(branches) != 2:
        raise ValueError("either both or neither of x and y should be given")
    return ops.select(truth(condition), *promote(*branches))
