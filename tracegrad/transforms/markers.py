"""Functions that leave a value alone and change only its gradient."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tracegrad import ops, tree
from tracegrad.ir.dtypes import is_differentiable, real_dtype
from tracegrad.ops import Expr
from tracegrad.trace import Tracer, lift, wrap
from tracegrad.transforms.bodies import require_no_lists
from tracegrad.transforms.shared import Shared


def _mark(values: Any, marker: Callable[[Expr], Expr]) -> Any:
    def mark(leaf: Any) -> Any:
        leaf = leaf.get_value() if isinstance(leaf, Shared) else leaf
        if isinstance(leaf, Tracer) and is_differentiable(leaf.dtype):
            return wrap(marker(lift(leaf)), leaf.form)
        return leaf

    return tree.map(mark, values)


def stop_gradient(x: Any) -> Any:
    """The tree `x`, as a constant to every derivative."""
    return _mark(x, ops.stop_gradient)


def grad_clip(x: Any, low: Any, high: Any) -> Any:
    """The tree `x`. The gradient that flows back through it is clipped to `[low, high]`, part by part if complex."""
    if all(isinstance(bound, int | float | np.ndarray | np.number) for bound in (low, high)) and np.any(low > high):
        raise ValueError(f"grad_clip needs low <= high, not {low} and {high}")
    require_no_lists(x, "grad_clip")

    def clipped(e: Expr) -> Expr:
        bounds = (lift(bound).astype(real_dtype(e.dtype)).astype(e.dtype) for bound in (low, high))
        return ops.grad_clip(e, *(bound.broadcast_to(e.shape) for bound in bounds))

    return _mark(x, clipped)
