"""The largest elements along an axis."""

from __future__ import annotations

from typing import Any

from tracegrad import ops
from tracegrad.numpy.rules.operands import array, one_axis, require_real
from tracegrad.numpy.rules.shapes import flipped
from tracegrad.numpy.rules.sizes import fixed_or_traced
from tracegrad.ops.index_maps import span
from tracegrad.trace import Tracer, traceable, wrap


@traceable
def top_k(x: Any, k: Any, axis: int = -1) -> tuple[Tracer, Tracer]:
    """The `k` largest elements along `axis`, largest first, and their int64 positions.

    NaN is the largest of all, and of equal elements the earlier comes first. It takes O(n + k log k) a row.
    """
    require_real("top_k", x := array(x))
    axis, last, count = one_axis(axis, x.ndim), x.ndim - 1, fixed_or_traced(k)
    length, message = x.shape[axis], f"cannot take the top {{}} along axis {axis} of shape {x.shape}"
    if isinstance(count, int) and (count < 0 or (isinstance(length, int) and count > length)):
        raise ValueError(message.format(count))
    rows = x.move_axis(axis, last)
    if not (isinstance(count, int) and isinstance(length, int)):
        wanted = x.builder.size(count)
        fits = (wanted >= 0) & (wanted <= x.builder.size(length))
        checked = ops.check(wanted, fits, error=ValueError, message=message)
        count = count if isinstance(count, int) else checked.value
        rows = ops.slice_axis(rows, last, (checked - wanted).value, length)  # so that the sort waits for the check
    # Flipped before the sort as well as after it, so that equal elements keep their order.
    from_end = ops.ranked(ops.argsort, flipped(rows, [last]), span(x.builder, count, length), count)
    order = x.builder.size(length) - 1 - flipped(from_end, [last])
    return wrap(ops.take_in_rows(rows, order).move_axis(last, axis)), wrap(order.move_axis(last, axis))
