"""Choosing each element from one of several arrays or formulas."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.errors import UnsupportedError
from tracegrad.ir.dtypes import BOOL, INT64, is_float
from tracegrad.numpy.rules.grids import brought_into_range
from tracegrad.numpy.rules.indexing import gather
from tracegrad.numpy.rules.lengths import as_value
from tracegrad.numpy.rules.operands import array, cast, positions, promote, truth
from tracegrad.numpy.rules.registry import implements
from tracegrad.numpy.rules.shapes import flat
from tracegrad.ops import Expr
from tracegrad.trace import Form, Tracer, wrap


@implements(np.select, form=Form.ARRAY)
def select(condlist: Any, choicelist: Any, default: Any = 0) -> Expr:
    if len(condlist) != len(choicelist):
        raise ValueError(f"there are {len(condlist)} conditions for {len(choicelist)} choices")
    result, *choices = promote(default, *choicelist)
    for condition, choice in reversed(list(zip(map(array, condlist), choices, strict=True))):
        if condition.dtype != BOOL:
            raise TypeError(f"conditions must be boolean, not {condition.dtype}")
        result = ops.select(condition, choice, result)
    return result


@implements(np.choose)
def choose(a: Any, choices: Any, out: None = None, mode: str = "raise") -> Expr:
    index, message = array(a), "there is no choice number {}"
    if is_float(index.dtype):
        raise TypeError(f"choices are picked by integers, not by {index.dtype}")
    if isinstance(choices, Tracer | np.ndarray):
        table = array(choices)
        index = brought_into_range(index.astype(INT64), as_value(table.shape[0]), mode, message)
        places = [positions(table.shape[1:], axis) for axis in range(table.ndim - 1)]
        return gather(table, range(table.ndim), [index, *places], 0)
    if not choices:
        raise ValueError("np.choose needs at least one choice")
    result, *others = promote(*choices)
    index = brought_into_range(index.astype(INT64), as_value(len(choices)), mode, message)
    result = result.broadcast_to(index.builder.broadcast_shapes(result.shape, index.shape))
    for number, choice in enumerate(others, 1):
        result = ops.select(ops.equal(index, number), choice, result)
    return result


@implements(method="choose")
def _choose_method(a: Any, *choices: Any, mode: str = "raise") -> Expr:
    return choose(a, choices[0] if len(choices) == 1 else choices, mode=mode)


def _on_each_element(function: Callable[[Tracer], Any], x: Expr) -> Expr:
    """NumPy hands `function` only the elements that it is for. With all of them it must give the same."""
    nodes, vector = x.builder.nodes, wrap(flat(x))
    start, reached = len(nodes), {vector.value}
    result = array(function(vector))
    for node in nodes[start:]:
        if not reached.isdisjoint(node.inputs):
            reached.update(node.outputs)
            if not isinstance(node.op, ops.Elementwise) or node.effect:
                raise UnsupportedError(
                    "np.piecewise traces only elementwise functions that cannot fail; write y[mask] = f(x[mask])"
                )
    return result.broadcast_to(flat(x).shape).reshape(x.shape)


@implements(np.piecewise, form=Form.ARRAY)
def piecewise(x: Any, condlist: Any, funclist: Any, *args: Any, **kw: Any) -> Expr:
    x = array(x)
    is_listed = isinstance(condlist, list | tuple) or np.ndim(condlist) > 0
    is_one = not is_listed or (x.ndim and not np.iterable(condlist[0]))
    conditions = [truth(condition) for condition in ([condlist] if is_one else condlist)]
    if len(funclist) - len(conditions) not in (0, 1):
        raise ValueError(f"{len(conditions)} conditions need as many functions or one more, not {len(funclist)}")

    def piece(item: Any) -> Expr:
        value = _on_each_element(lambda vector: item(vector, *args, **kw), x) if callable(item) else item
        return cast(value, x.dtype).broadcast_to(x.shape)

    result = piece(funclist[-1] if len(funclist) > len(conditions) else 0)
    for condition, item in zip(conditions, funclist, strict=False):
        if ops.common_shape(condition.shape, x.shape[: condition.ndim]) is None:
            raise IndexError(f"a condition of shape {condition.shape} does not match shape {x.shape}")
        everywhere = condition.fitted(x.shape[: condition.ndim]).expand(x.shape, range(condition.ndim, x.ndim))
        result = ops.select(everywhere, piece(item), result)
    return result
