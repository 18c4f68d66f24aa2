"""A perfect loop nest with its statements, and what fusion needs to know about how it touches memory."""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from tracegrad.ir import Node
from tracegrad.lazy import computed_once
from tracegrad.loops import index as ix
from tracegrad.loops.index import Integer, Var
from tracegrad.loops.scalars import Buffer, Load, Position, Scalar, edges_of, index_operands, walk


class Store(NamedTuple):
    """`buffer[index] = value`. With `combine`, the values for one index are folded with that elementwise primitive.

    A buffer that is not `fresh` holds what an earlier nest stored, and is changed in place: a fold starts from that,
    and a plain store replaces some elements, in the order of the iterations.
    """

    buffer: Buffer
    offset: Integer
    value: Scalar
    combine: str | None = None
    fresh: bool = True


class Check(NamedTuple):
    """Unless `ok`, the call ends here with the error of `node`, about `value`."""

    ok: Scalar
    value: Scalar
    node: Node


Statement: TypeAlias = Store | Check


class Loop(NamedTuple):
    """Adjacent loops that walk memory as one. The innermost variable counts through them all; the others stay 0."""

    variables: tuple[Var, ...]
    extent: Integer

    def stride(self, index: Integer) -> Integer | None:
        """The distance between its iterations, or None if they are irregular."""
        strides = [ix.stride(index, var) for var in self.variables]
        return None if None in strides else strides[-1]


def _roots(statement: Statement) -> list[Scalar]:
    if isinstance(statement, Check):
        return [statement.ok, statement.value]
    return [statement.value, *index_operands(statement.offset)]


class Nest:
    """Statements that run in order for each value of `variables`.

    Iterations are independent but for combining stores, unless the nest reads what it wrote at another index.
    Unguarded loads at a store's own index come before it, so that one buffer can replace another in place.
    `nodes` are those of the graph that it computes, for reports only: no code depends on them.
    """

    def __init__(
        self,
        variables: Sequence[Var],
        statements: Iterable[Statement],
        breaks: Iterable[int] = (),
        nodes: Iterable[Node] = (),
    ) -> None:
        self.variables, self.nodes = tuple(variables), tuple(nodes)
        self.statements = list(statements)
        self.elements = ix.product([var.extent for var in variables])
        self.scalars = walk([root for statement in self.statements for root in _roots(statement)])
        self.loads = [scalar for scalar in self.scalars if isinstance(scalar, Load)]
        self.stores = [statement for statement in self.statements if isinstance(statement, Store)]
        self.weight = sum([scalar.weight for scalar in self.scalars]) + len(self.statements)
        # The depths at which a loop cannot be collapsed into the one around it.
        self.breaks = set(breaks)
        indices = dict.fromkeys(self.indices()) if len(variables) > 1 else ()
        for depth in range(1, len(variables)):
            if not all(_contiguous(index, variables[depth - 1], variables[depth]) for index in indices):
                self.breaks.add(depth)

    def redirected(self, stores: Mapping[Store, Store]) -> Nest:
        """The same loops, with some stores sent elsewhere."""
        nest = copy.copy(self)
        nest.statements = [stores.get(s, s) if isinstance(s, Store) else s for s in self.statements]
        nest.stores = [stores.get(store, store) for store in self.stores]
        return nest

    def indices(self) -> list[Integer]:
        read = [scalar.index for scalar in self.scalars if isinstance(scalar, (Load, Position))]
        return read + [store.offset for store in self.stores]

    def accesses(self) -> list[tuple[Buffer, Integer]]:
        return [(load.buffer, load.index) for load in self.loads] + [(x.buffer, x.offset) for x in self.stores]

    def reads(self) -> list[Buffer]:
        return list(dict.fromkeys([load.buffer for load in self.loads] + self.changed_in_place()))

    def changed_in_place(self) -> list[Buffer]:
        return [store.buffer for store in self.stores if not store.fresh]

    def combining_stores(self) -> list[list[Store]]:
        """By buffer. One has several when a short axis was written out."""
        groups: dict[Buffer, list[Store]] = {}
        for store in self.stores:
            if store.combine:
                groups.setdefault(store.buffer, []).append(store)
        return list(groups.values())

    def own_offset(self) -> Integer:
        """The number of the iteration."""
        return ix.ravel([ix.of(var) for var in self.variables], [var.extent for var in self.variables])

    def sizes(self) -> list[Buffer]:
        """The buffers of the run-time sizes that it depends on."""
        extents = [var.extent for var in self.variables]
        return size_buffers(extents + self.indices() + [buffer.size for buffer, _ in self.accesses()])

    @property
    def work(self) -> Integer:
        """In the units of `costs.WORK_PER_NANOSECOND`."""
        return self.elements * self.weight * max(4, *[scalar.dtype.itemsize for scalar in self.scalars])

    def carried(self) -> list[Load]:
        """The loads of what an earlier iteration stored."""
        stored = {(store.buffer, store.offset) for store in self.stores}
        written = {buffer for buffer, _ in stored}
        return [load for load in self.loads if load.buffer in written and (load.buffer, load.index) not in stored]

    def reads_windows(self) -> bool:
        """Whether some load comes back to the same elements at other positions, as overlapping windows do."""
        return any(
            ix.is_affine(load.index)
            and ix.estimate(ix.product(var.extent for var in ix.variables(load.index))) > ix.estimate(load.buffer.size)
            for load in self.loads
            if load.guard is None
        )

    def loops(self) -> list[Loop]:
        return collapse(self.variables, self.breaks)

    def locality(self, buffer: Buffer, index: Integer) -> Integer:
        """Into how many equal parts the nest and the buffer can both be cut, so that each part keeps to its own."""
        # Most questions repeat, but remembering a computed index would keep its buffers alive.
        answer = _locality if index_operands(index) else _remembered_locality
        return answer(self.variables, buffer.size, index, self._edges.get((buffer, index), ()))

    @computed_once
    def _edges(self) -> dict[tuple[Buffer, Integer], tuple[Integer, ...]]:
        """For the places that are touched only under a guard, the indices that are not negative then."""
        found: dict[tuple[Buffer, Integer], tuple[Integer, ...]] = {}
        if any(load.guard for load in self.loads):
            for load in self.loads:
                place, edges = (load.buffer, load.index), tuple(edges_of(load.guard))
                found[place] = tuple(edge for edge in found.get(place, edges) if edge in edges)
            found.update(((store.buffer, store.offset), ()) for store in self.stores)
        return found


def _locality(variables: tuple[Var, ...], size: Integer, index: Integer, edges: tuple[Integer, ...]) -> Integer:
    parts: Integer = 1
    best, span, rest = parts, size, index
    for var in variables:
        step = ix.exact_quotient(span, var.extent)
        if step is None or ix.coefficient(index, var) != step:
            break
        parts, span, rest = parts * var.extent, step, rest - ix.of(var) * step
        if ix.within(rest, span) or (edges and ix.within(ix.narrowed(rest, edges), span)):
            best = parts
    return best


_remembered_locality = functools.lru_cache(maxsize=512)(_locality)


def size_buffers(integers: Iterable[Integer]) -> list[Buffer]:
    found = [atom.buffer for x in integers if not isinstance(x, int) for atom in x.others if isinstance(atom, ix.Size)]
    return list(dict.fromkeys(found))


def _contiguous(index: Integer, outer: Var, inner: Var) -> bool:
    if isinstance(index, int):
        return True
    for atom in index.others:
        if isinstance(atom, ix.Quotient | ix.Remainder) and {outer, inner} & ix.atom_variables(atom):
            return False
    return ix.coefficient(index, outer) == ix.coefficient(index, inner) * inner.extent


def collapse(variables: Sequence[Var], breaks: set[int]) -> list[Loop]:
    """One `Loop` for each run of variables between the `breaks`."""
    loops = []
    for start, stop in itertools.pairwise([0, *sorted(breaks), len(variables)] if variables else []):
        group = tuple(variables[start:stop])
        loops.append(Loop(group, ix.product([var.extent for var in group])))
    return loops


def outermost_cut(loops: Sequence[Loop], rows: Integer) -> tuple[int, Integer] | None:
    """The fewest outer loops whose iterations fall into `rows` equal parts, and how many iterations make a part."""
    for count in range(len(loops) + 1):
        per_row = ix.exact_quotient(ix.product(loop.extent for loop in loops[:count]), rows)
        if per_row is not None:
            return count, per_row
    return None


def finest_cut(loops: Sequence[Loop]) -> Integer:
    """The most parts that these loops can be run in. The innermost is for vectors, and is cut only when alone."""
    return ix.product(loop.extent for loop in (loops[:-1] or loops))
