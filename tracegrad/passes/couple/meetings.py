"""Marks where repeated values meet their vectors in a way that gets no coupling's terms.

The missing term is a mixed derivative: by parting the values, and by turning their vectors into each other. So each of
those two motions is followed as a tangent, its probe. Probes are zero wherever values are distinct.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import product
from operator import or_
from typing import NamedTuple

import numpy as np

from tracegrad import ops
from tracegrad.ir import Node, Op, Value
from tracegrad.ir.dtypes import FLOAT32, is_inexact
from tracegrad.ops import Builder, Expr, ManyResults
from tracegrad.ops.linalg.matrices import adjoint
from tracegrad.ops.spectral.factorisation import as_column, as_row, gaps, resolution
from tracegrad.ops.spectral.refusal import anywhere, unresolved, unresolved_together
from tracegrad.passes.couple.axes import INDEX_MAPS

_PRODUCTS = (ops.multiply, ops.dot)
_LINEAR = frozenset(
    {*INDEX_MAPS, ops.add, ops.subtract, ops.negative, ops.select, ops.convert, ops.copy, ops.concatenate}
    | {ops.reduce_sum, ops.gather, ops.real, ops.imag, ops.conjugate, ops.make_complex}
)


class Motion(NamedTuple):
    values: Value  # of the factorisation
    of_vectors: bool
    raises: bool

    @property
    def partner(self) -> Motion:
        return self._replace(of_vectors=not self.of_vectors)


class Meetings:
    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._motions: dict[Value, dict[Motion, None]] = {}
        self._makers: dict[Value, tuple[Node, int]] = {}  # before any term or marker was added
        self._probes: dict[tuple[Value, Motion], Expr | None] = {}

    def start(self, values: Value, left: Value, right: Value | None, raises: bool) -> None:
        """For a factorisation. Only `svd` has vectors on the `right`."""
        w, parting = Expr(self._builder, values), Motion(values, False, raises)
        tied = gaps(w)[0]
        steps = (self._builder.iota(w.shape[-1]) + 1).astype(w.real.dtype)
        uneven = ops.sin(steps * steps)
        turn = ops.select(tied, as_row(uneven) - as_column(uneven), 0)
        apart = turn.sum([w.ndim])  # adds up to zero over each repeated value, so symmetric functions stay put
        bases = {left: Expr(self._builder, left)}
        if right is not None:
            bases[right] = adjoint(Expr(self._builder, right))
            null = w <= resolution(w)
            apart = ops.select(null, uneven + 2, apart)  # a singular value of zero is tied with its own negative
        for value, basis in bases.items():
            axis, count = basis.ndim - 1, w.shape[-1]
            probe = ops.dot(ops.slice_axis(basis, axis, 0, count), turn.astype(basis.dtype))
            if right is not None and basis.shape[-2] != count:  # the longer vector of a zero can also leave the span
                is_longer = self._builder.size(basis.shape[-2]) > self._builder.size(count)
                probe += as_row(null & is_longer).astype(basis.dtype)
            probe = ops.pad_axis(probe, axis, 0, basis.shape[-1])
            self._seed(value, parting.partner, adjoint(probe) if value is right else probe)
        self._seed(values, parting, apart.astype(w.dtype))

    def _seed(self, value: Value, motion: Motion, probe: Expr) -> None:
        self._motions[value], self._probes[value, motion] = {motion: None}, probe

    def _pairs(self, values: Sequence[Value]) -> Iterator[tuple[Motion, list[int], list[int]]]:
        """Each motion of values whose partner is here too, and the positions that each of the two moves."""
        motions = [self._motions.get(x, {}) for x in values]
        for motion in {motion: None for each in motions for motion in each if not motion.of_vectors}:
            if turned := [i for i, each in enumerate(motions) if motion.partner in each]:
                yield motion, [i for i, each in enumerate(motions) if motion in each], turned

    def entering(self, op: Op, inputs: Sequence[Value]) -> Sequence[Value]:
        return inputs if op in _LINEAR or op is ops.dot or isinstance(op, ops.Elementwise) else self.leaving(inputs)

    def leaving(self, values: Sequence[Value]) -> Sequence[Value]:
        """Marks arrays that go out of sight. Only their cotangents can tell what became of them."""
        results = list(values)
        for motion, parted, turned in self._pairs(values):
            first = {i: mask for i in parted if i not in turned and (mask := self._mask(values[i], motion)) is not None}
            second = {i: mask for i in turned if (mask := self._mask(values[i], motion.partner)) is not None}
            if first and second:
                masks = first | second
                operands = [*(Expr(self._builder, results[i]) for i in masks), *masks.values()]
                params = {"split": len(first), "raises": motion.raises}
                for i, marked in zip(masks, self._builder.apply(unresolved_together, operands, params), strict=True):
                    results[i] = marked.value
        return results

    def follow(
        self, node: Node, inputs: Sequence[Value], results: Sequence[Value], settled: Value | None
    ) -> list[Value]:
        """The node's results, marked if need be. Those of the values `settled` have their coupling's terms."""
        motions = {motion: None for x in inputs for motion in self._motions.get(x, ())}
        motions = {motion: None for motion in motions if motion.of_vectors or motion.values is not settled}
        marked = list(results)
        if not motions or not isinstance(node.op, ops.Primitive) or not node.op.jvp or node.op is ops.stop_gradient:
            return marked
        if node.op not in _LINEAR and is_inexact(results[0].dtype):
            for motion, parted, turned in self._pairs(inputs):
                pairs = [(i, j) for i, j in product(parted, turned) if i != j or node.op not in _PRODUCTS]
                if motion in motions and pairs and (node.op is ops.dot or isinstance(node.op, ops.Elementwise)):
                    del motions[motion]
                    marked[0] = self._marked(node, marked[0], motion, pairs)
        for before, value in zip(inputs, node.inputs, strict=True):
            if value is not before:  # marked on its way in, which accounts for the values' motion
                self._probes.update({(value, motion): self._probe(before, motion) for motion in self._motions[before]})
                met = {motion for motion, _, _ in self._pairs(inputs)}
                motions = {motion: None for motion in motions if motion not in met}
        for position, value in enumerate(marked):
            if is_inexact(value.dtype):
                self._motions[value], self._makers[value] = motions, (node, position)
        return marked

    def _marked(self, node: Node, result: Value, motion: Motion, pairs: list[tuple[int, int]]) -> Value:
        masks = []
        for i, j in pairs:
            a, b = self._mask(node.inputs[i], motion), self._mask(node.inputs[j], motion.partner)
            if a is not None and b is not None:
                a, b = (a, b) if i < j else (b, a)
                masks.append(ops.dot(a.astype(FLOAT32), b.astype(FLOAT32)) > 0 if node.op is ops.dot else a & b)
        if not masks:
            return result
        return unresolved(Expr(self._builder, result), reduce(or_, masks), raises=motion.raises).value

    def _mask(self, value: Value, motion: Motion) -> Expr | None:
        probe = self._probe(value, motion)
        return None if probe is None else abs(probe) > 0

    def _probe(self, value: Value, motion: Motion) -> Expr | None:
        """Built only when asked for, so that recognised formulas pay nothing."""

        def is_missing(x: Value) -> bool:
            return motion in self._motions.get(x, ()) and (x, motion) not in self._probes

        pending = [value]
        while pending:
            if not is_missing(pending[-1]):
                pending.pop()
                continue
            node, position = self._makers[pending[-1]]
            if missing := [x for x in node.inputs if is_missing(x)]:
                pending += missing
                continue
            tangents = [self._probes.get((x, motion)) for x in node.inputs]
            moves = any(t is not None for t in tangents)
            self._probes[pending.pop(), motion] = self._tangent(node, position, tangents) if moves else None
        return self._probes.get((value, motion))

    def _tangent(self, node: Node, position: int, tangents: list[Expr | None]) -> Expr | None:
        op, operands, outs = node.op, *([Expr(self._builder, x) for x in xs] for xs in (node.inputs, node.outputs))
        assert isinstance(op, ops.Primitive) and op.jvp
        if isinstance(op, ops.Control) or node.effect:  # its rule may not run forwards, or twice
            moves = reduce(or_, (anywhere(abs(t) > 0) for t in tangents if t is not None))
            return moves.astype(outs[position].dtype).broadcast_to(outs[position].shape)
        if isinstance(op, ManyResults):
            return op.jvp(tangents, outs, *operands, **node.params)[position]
        first, last = tangents[0], tangents[-1]
        if op is ops.dot and first is not None and last is not None:
            share, axes = ops.dot(first, operands[1]), (first.ndim - 2, first.ndim - 1)
            size = ops.reduce_max(abs(share), axes=axes).expand(share.shape, axes)
            return _above_noise(share + ops.dot(operands[0], last), size)
        tangent = op.jvp(tangents, outs[0], *operands, **node.params)
        if op is ops.reduce_sum and first is not None:
            return _above_noise(tangent, abs(first).sum(node.params["axes"]))
        if op in (ops.add, ops.subtract) and first is not None:
            return _above_noise(tangent, abs(first))
        return tangent


def _above_noise(total: Expr, size: Expr) -> Expr:
    """Zero where terms of this size cancel: a projector does not move as its vectors turn."""
    return ops.select(abs(total) < size * float(np.finfo(total.dtype).eps) ** 0.75, 0, total)
