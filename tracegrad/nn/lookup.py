"""Rows of a table, by their numbers."""

from __future__ import annotations

from typing import Any

from tracegrad import ops
from tracegrad.ir.dtypes import INT64, is_inexact, is_integer
from tracegrad.nn.arguments import checked_indices
from tracegrad.numpy.rules.operands import array
from tracegrad.ops import Expr
from tracegrad.trace import Tracer, traceable, wrap


@traceable
def embedding(table: Any, ids: Any, *, padding_idx: Any = None) -> Tracer:
    """`table[ids]`, where a negative id raises `IndexError` too. Row `padding_idx` is read, but gets no gradient."""
    table = array(table)
    if not table.ndim:
        raise ValueError("an embedding's table needs an axis of rows, but is a scalar")
    ids = checked_indices(array(ids), table.shape[0], "id", "rows")
    rows = ops.gather(table, ids)
    padding = None if padding_idx is None else _row(table, padding_idx)
    if padding is None or not is_inexact(table.dtype):
        return wrap(rows)
    is_padding = ops.equal(ids, padding).expand(rows.shape, range(ids.ndim, rows.ndim))
    return wrap(ops.select(is_padding, ops.stop_gradient(rows), rows))


def _row(table: Expr, given: Any) -> Expr:
    """A negative one counts from the end."""
    index, count = array(given), table.builder.size(table.shape[0])
    if index.ndim or not is_integer(index.dtype):
        raise TypeError(f"padding_idx must be one integer, not {index.dtype} of shape {index.shape}")
    index = index.astype(INT64)
    message = f"padding_idx {{}} is out of bounds for {table.shape[0]} rows"
    index = ops.check(index, (index >= -count) & (index < count), error=IndexError, message=message)
    return ops.select(index < 0, index + count, index)
