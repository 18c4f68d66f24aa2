"""A shuffle's swaps with no loop over them, for a GPU, where that loop would be the work of one thread."""

from __future__ import annotations

import operator
from collections.abc import Sequence

from tracegrad import ops
from tracegrad.ops import Builder, Expr
from tracegrad.ops.loop import run_scan

_FEW = 32


def swaps_in_parallel(items: Expr, here: Expr, there: Expr) -> Expr | None:
    """A rule for `ops.swap_each`, which follows each item back to where it began.

    A swap makes two writes, each of what the last write to the other place left there, or of that place's own item.
    These links make a forest over the items and then the writes, whose roots are items.
    """
    builder, (swaps,), (length,) = items.builder, here.shape, items.shape
    if isinstance(swaps, int) and swaps <= _FEW:
        return None
    count = builder.dim(operator.mul, swaps, 2)
    turns, first_write = builder.iota(count), builder.size(length)
    swap = ops.right_shift(turns, 1)
    places = ops.select((turns & 1) > 0, ops.gather(there, swap), ops.gather(here, swap))
    order = ops.ranked(ops.argsort, places)
    place, earlier = ops.gather(places, order), ops.gather(order, ops.maximum(turns - 1, 0))
    found = ops.select((turns > 0) & ops.equal(ops.gather(places, earlier), place), first_write + earlier, place)
    links = ops.join([builder.iota(length), ops.scatter(turns, found, order ^ 1, unique=True)], 0)
    last = ops.scatter(builder.iota(length), first_write + turns, places, unique=False)
    return ops.gather(items, ops.gather(_roots(links, swaps if isinstance(swaps, int) else None), last))


def _roots(links: Expr, depth: int | None) -> Expr:
    """Each round doubles the reach of the links. With a known `depth`, the host need not ask whether they are done."""

    def jump(builder: Builder, carries: Sequence[Expr], *_: Sequence[Expr]) -> list[Expr]:
        (near,) = carries
        far = ops.gather(near, near)
        return [far] if depth else [far, ops.reduce_min(ops.equal(far, near), axes=(0,))]

    rounds = depth.bit_length() if depth else 64
    return run_scan(links.builder, jump, [links], [], [], rounds, stops=not depth).carries[0]
