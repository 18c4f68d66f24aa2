"""Keeps the totals of a `TiledSum` in registers.

The loops over neighbouring results are written out, so that those share their loads. If the lanes hold different
results, the loops over the terms move inside the vector loop, and each total is stored once.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import NamedTuple

from tracegrad.loops import index as ix
from tracegrad.loops.index import Integer, Var
from tracegrad.loops.nest import Nest
from tracegrad.loops.scalars import Apply, Load, Position, Scalar, Scalars
from tracegrad.loops.tiles import tiled_sum

_MOST_WEIGHT = 480  # of the body, once written out


class RegisterTile(NamedTuple):
    nest: Nest
    inside: int  # how many of the loops around the vector loop run inside it


def register_tile(nest: Nest, rows: Integer) -> RegisterTile | None:
    """For a nest that is cut into `rows`. The new one's stores are whole when the loops over the terms end."""
    if not (runs := tiled_sum(nest)) or not ix.divides(rows, ix.product(var.extent for var in runs.results)):
        return None
    (outer, terms, written), (store,), lanes = runs, nest.stores, nest.variables[-1]
    has_results = lanes in ix.variables(store.offset)
    if not _fit(written, nest):
        return None
    if has_results and written and _fit([terms[-1], *written], nest):
        terms, written = terms[:-1], [terms[-1], *written]
    ranges = (range(ix.estimate(var.extent)) for var in written)
    places = [dict(zip(written, at, strict=True)) for at in itertools.product(*ranges)]
    # The uses of one load are side by side, so that it soon leaves its register.
    window = max(nest.loads, key=lambda load: len(load.variables)).index
    places.sort(key=lambda place: sum(ix.estimate(ix.coefficient(window, var)) * at for var, at in place.items()))
    scalars, inside = Scalars(), len(terms) if has_results else 0
    stores = [store._replace(offset=_at(store.offset, at), value=_value_at(nest, scalars, at)) for at in places]
    apart = range(max(len(outer), 1), len(outer) + inside + 1) if inside else ()  # loops that move cannot be collapsed
    return RegisterTile(Nest([*outer, *terms, lanes], stores, apart), inside)


def _fit(written: list[Var], nest: Nest) -> bool:
    count = ix.product(var.extent for var in written)
    return isinstance(count, int) and count <= max(_MOST_WEIGHT // nest.weight, 1)


def _at(index: Integer, place: Mapping[Var, int]) -> Integer:
    for var, value in place.items():
        index = index + ix.coefficient(index, var) * (value - ix.of(var))
    return index


def _value_at(nest: Nest, scalars: Scalars, place: Mapping[Var, int]) -> Scalar:
    new: dict[Scalar | None, Scalar] = {}
    for scalar in nest.scalars:
        if isinstance(scalar, Load):
            new[scalar] = scalars.load(scalar.buffer, _at(scalar.index, place), new.get(scalar.guard))
        elif isinstance(scalar, Position):
            new[scalar] = scalars.position(_at(scalar.index, place))
        elif isinstance(scalar, Apply):
            new[scalar] = scalars.apply(scalar.name, scalar.dtype, *(new[x] for x in scalar.operands))
        else:
            new[scalar] = scalar
    return new[nest.stores[0].value]
