"""Recognises the sums whose neighbouring results share their loads, as those over sliding windows do."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from tracegrad.loops import index as ix
from tracegrad.loops.index import Var
from tracegrad.loops.nest import Nest, Store

MOST_NEIGHBOURS = 12


class TiledSum(NamedTuple):
    """The runs of loops around the innermost."""

    results: list[Var]
    terms: list[Var]  # of one result
    neighbours: list[Var]  # few enough for their totals to stay in registers


def tiled_sum(nest: Nest) -> TiledSum | None:
    store, *others = nest.statements
    if others or not (isinstance(store, Store) and store.combine and store.fresh and len(nest.variables) > 1):
        return None
    loops, kept = nest.variables[:-1], ix.variables(store.offset)
    runs = [list(run) for _, run in itertools.groupby(loops, kept.__contains__)]
    results = runs.pop(0) if loops[0] in kept else []
    terms, neighbours = (runs.pop(0) if runs else [] for _ in range(2))
    count = ix.product(var.extent for var in neighbours)
    if not terms or runs or not isinstance(count, int) or count > MOST_NEIGHBOURS:
        return None
    is_whole = ix.product(var.extent for var in kept) == store.buffer.size and all(map(ix.is_affine, nest.indices()))
    is_shared = results and neighbours and all(len(load.variables) < len(nest.variables) for load in nest.loads)
    return TiledSum(results, terms, neighbours) if is_whole and (is_shared or nest.reads_windows()) else None
