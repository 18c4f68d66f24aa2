"""Before differentiation, makes functions of a spectrum right where its values are repeated.

In `v * f(w) @ v.T` and `sum(f(w))`, `w` stands for a diagonal matrix. Where values are equal, that matrix gains
elements off its diagonal as soon as the operand moves: the coupling of `ops.spectral`. This pass follows the values and
the vectors through the graph, and adds the coupling's terms, which are zero but have derivatives. Where it loses
track, `meetings` marks what would need them.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from tracegrad import ops
from tracegrad.ir import Graph, Node, Op, Value
from tracegrad.ir.dtypes import is_complex, is_inexact
from tracegrad.ir.graph import Params
from tracegrad.ops import Builder, Expr, spectral
from tracegrad.ops.linalg.factored import solve
from tracegrad.ops.linalg.matrices import adjoint, diagonal
from tracegrad.ops.spectral.factorisation import Factorisation, as_column, as_row
from tracegrad.ops.vanishing import dot_of_zeros, vanish
from tracegrad.passes.couple import diagonals, terms
from tracegrad.passes.couple.axes import INDEX_MAPS, as_given, is_diagonal_mask, is_uniform, source_axes
from tracegrad.passes.couple.meetings import Meetings
from tracegrad.passes.couple.terms import SPECTRUM, Differentiate, Factors, Role, Track

_LINEAR = (ops.negative, ops.convert, ops.copy, ops.conjugate)
_TOTALS = (ops.reduce_sum, ops.reduce_prod, ops.logsumexp)


def couple(graph: Graph, differentiate: Differentiate) -> Graph:
    """The same function. A factorisation that is `coupled` has been through here already."""
    if not any(_is_new(node.op, node.params) for node in graph.nodes):
        return graph
    used = {value for node in graph.nodes for value in node.inputs}
    # The status is checked unless the factorisation was traced under `linalg_errors="nan"`.
    raises = (node.outputs[-1] in used for node in graph.nodes if _is_new(node.op, node.params))
    builder = _Coupler(differentiate, raises)
    outputs = [x.value for x in builder.inline(graph, builder.inputs_like(graph.inputs))]
    return builder.finish(Expr(builder, x) for x in builder.meetings.leaving(outputs))


def _is_new(op: Op, params: Params) -> bool:
    return isinstance(op, Factorisation) and "vectors" in params and not params.get("coupled")


class _Coupler(Builder):
    def __init__(self, differentiate: Differentiate, raises: Iterator[bool]) -> None:
        super().__init__()
        self._differentiate, self._raises = differentiate, raises
        self._tracks: dict[Value, Track] = {}
        self._indices: dict[Hashable, Value] = {}
        self._untracked = Builder()  # for the new terms themselves
        self._untracked.nodes = self.nodes
        self.meetings = Meetings(self._untracked)

    def emit(self, op: Op, inputs: Sequence[Value], params: Params) -> Sequence[Value]:
        self._untracked.origin = self.origin
        if _is_new(op, params):
            return self._factorise(op, inputs, params)
        tracks = [self._tracks.get(value) for value in inputs]
        if (unjoined := self._unjoined(op, [Expr(self, x) for x in inputs], params)) is not None:
            return [unjoined.value]
        if any(tracks) and (respelled := self._respelled(op, [Expr(self, x) for x in inputs], tracks, params)):
            return [respelled[0].value]
        marked = inputs if _is_quotient(op, tracks) else self.meetings.entering(op, inputs)
        results = super().emit(op, marked, params)
        node = self.nodes[-1]
        if not any(tracks) or len(results) != 1 or op.effect(params):
            return self.meetings.follow(node, inputs, results, None)
        out = self._plain(results[0])
        track, term = self._follow(node, tracks, out)
        if term is not None:
            out -= vanish(-term)  # which keeps the sign of a zero
        first = next(filter(None, tracks))
        # A total of some of the values may take only part of a repeated one.
        is_settled = term is not None if len(inputs) > 1 else op in _TOTALS and first.is_whole(node.params["axes"])
        (result,) = self.meetings.follow(node, inputs, [out.value], first.factors.values if is_settled else None)
        if track:
            self._tracks[result] = track
        return [result]

    def _plain(self, value: Value) -> Expr:
        return Expr(self._untracked, value)

    def _factorise(self, op: Op, inputs: Sequence[Value], params: Params) -> Sequence[Value]:
        """The derivative needs the vectors, so they are found at once."""
        count, coupled = len(op.result_types(inputs, params)) - 1, {} if op is spectral.qr else {"coupled": True}
        *results, status = super().emit(op, inputs, {**params, "vectors": True, **coupled})
        raises = next(self._raises)
        if coupled:
            values, left, *rest = results
            self.meetings.start(values, left, rest[0] if op is spectral.svd else None, raises)
            coupling, *outside = rest[op is spectral.svd :]
            factors = Factors(
                values, coupling, tuple(x for x in outside if x.shape != coupling.shape), op is not spectral.eig
            )
            stack = [None if dim == 1 else axis for axis, dim in enumerate(values.shape[:-1])]
            self._tracks[values] = Track(Role.VALUES, factors, (*stack, SPECTRUM), ((0, 1, values.shape[-1]),))
            self._tracks[left] = Track(Role.VECTORS, factors, (*stack, None, SPECTRUM), ((0, 1, left.shape[-1]),))
            if op is spectral.svd:
                right, (below, beside) = rest[0], map(self._plain, outside)
                picks = ((0, 1, right.shape[-2]),)
                self._tracks[right] = Track(Role.VECTORS, factors, (*stack, SPECTRUM, None), picks, transposed=True)
                for vectors, spill in (left, below), (right, adjoint(beside)):
                    if spill.shape != coupling.shape:
                        track = self._tracks[vectors]
                        padded = ops.pad_axis(spill, track.axis, 0, vectors.shape[track.axis])
                        self._tracks[vectors] = track._replace(spill=padded.value)
        return [*results[:count], status]

    def _unjoined(self, op: Op, operands: list[Expr], params: Params) -> Expr | None:
        """`vmap` joins the rows of its instances for a product with one matrix, which would lose a diagonal."""
        joined = operands[0].made_by(ops.reshape) if op is ops.dot or op is ops.reshape else None
        if not joined or not (track := self._tracks.get(joined[0].value)):
            return None
        whole = joined[0]
        if op is ops.reshape:
            return whole if whole.shape == params["shape"] else None
        rows, other = operands
        if track.role is not Role.DIAGONAL or other.value not in self._tracks or rows.shape[1:] != whole.shape[-1:]:
            return None
        stack = whole.shape[:-2]
        product = ops.dot(whole, other.expand((*stack, *other.shape), range(len(stack))))
        return product.reshape((rows.shape[0], other.shape[1]))

    def _respelled(self, op: Op, operands: list[Expr], tracks: list[Any], params: Params) -> tuple[Expr] | None:
        """The same value from elementwise operations and sums, if this is another way to write those."""
        x, track = operands[0], tracks[0]
        if not all(each and each.role is Role.VALUES for each in tracks):
            return None
        if op is ops.dot and x.shape[-2] == operands[1].shape[-1] == 1:
            return (as_column((x * ops.swap_last(operands[1])).sum([x.ndim - 1])),)
        if (op is ops.softmax or op is ops.log_softmax) and track.axis in params["axes"]:
            logarithms = x - ops.logsumexp(x, **params).expand(x.shape, params["axes"])
            return (ops.exp(logarithms) if op is ops.softmax else logarithms,)
        return None

    def _follow(self, node: Node, tracks: list[Any], out: Expr) -> tuple[Track | None, Expr | None]:
        """How the node's result follows from a factorisation, and the term that it lacks."""
        if (track := diagonals.combined(self, node, tracks)) and track.parts[0] in self._tracks:
            return track, None
        if _is_quotient(node.op, tracks):
            return self._by_diagonal(node, 1, (1 / Expr(self, *tracks[0].parts)).value)
        if node.op in INDEX_MAPS:
            return self._carried(node, 0, _moved(node, tracks[0])), None
        if node.op is ops.gather:
            return self._carried(node, 0, self._gathered(tracks[0], *node.inputs[1:])), None
        if node.op is ops.dot:
            return self._product(node, tracks, out)
        if isinstance(node.op, ops.Elementwise):
            return self._elementwise(node, tracks, out)
        if node.op in _TOTALS and tracks[0].role is Role.VALUES:
            return None, self._total(node, tracks[0], out)
        return None, None

    def _gathered(self, track: Track | None, indices: Value, *more: Value) -> Track | None:
        if track is None or track.parts or track.axis or more or len(indices.shape) != 1:
            return None
        return track._replace(picks=(*track.picks, self._indices.setdefault(as_given(self._plain(indices)), indices)))

    def _carried(self, node: Node, position: int, track: Track | None) -> Track | None:
        """Takes the arrays that go with an operand through the node too, which is linear in it."""

        def through(value: Value | None, is_zero: bool) -> Value | None:
            if value is None:
                return None
            operands = [self._plain(value if i == position else x) for i, x in enumerate(node.inputs)]
            if node.op is ops.dot and is_zero:
                return dot_of_zeros(operands[0], operands[1], first=position == 0, second=position == 1).value
            return self._untracked.apply(node.op, operands, node.params)[0].value

        return track and track._replace(spill=through(track.spill, True), slope=through(track.slope, False))

    def _scaled(self, node: Node, position: int, slope: Expr, curvature: Expr) -> tuple[Track | None, Expr]:
        """For a node that multiplies vectors by a function of the values, with these derivatives."""
        x, before = self._plain(node.inputs[position]), self._tracks[node.inputs[position]]
        term, after = terms.of_scaling(x, before, slope, curvature), self._carried(node, position, before)
        if before.spill:
            term += self._plain(before.spill) * slope
        if after and before.factors.outside:
            after = after._replace(slope=(x * slope + self._plain(after.slope) if after.slope else x * slope).value)
        return after, term

    def _slopes(self, function: Value) -> tuple[Expr, Expr]:
        """The first two derivatives of a function of the values."""
        values = self._tracks[function].factors.values
        own = {x for x, track in self._tracks.items() if track.role is Role.VALUES and track.factors.values is values}
        graph, operands = terms.formula(function, values, own)
        first = terms.derivative(graph, self._differentiate)
        inputs, graphs = [*map(self._plain, operands)], (first, terms.derivative(first, self._differentiate))
        slopes = terms.finite_slopes(*(self._untracked.inline(each, inputs)[0] for each in graphs))
        self._untracked.origin = self.origin
        return slopes

    def _total(self, node: Node, track: Track, out: Expr) -> Expr | None:
        x, axes = Expr(self, node.inputs[0]), node.params["axes"]
        if (
            track.axis not in axes
            or not is_inexact(x.dtype)
            or (node.op is ops.reduce_sum and x.value in track.factors)
        ):
            return None
        if node.op is ops.logsumexp:
            x = ops.exp(x - ops.stop_gradient(Expr(self, out.value)).expand(x.shape, axes))
        elif node.op is ops.reduce_prod:
            x = ops.log(x if is_complex(x.dtype) else abs(x))
        term = terms.of_total(track, self._slopes(x.value)[1]).sum(axes)
        return term * ops.stop_gradient(out) if node.op is ops.reduce_prod else term

    def _product(self, node: Node, tracks: list[Any], out: Expr) -> tuple[Track | None, Expr | None]:
        for position, (track, other) in enumerate((tracks, tracks[::-1])):
            if not track or track.role is not Role.VECTORS:
                continue
            summed = out.ndim - 1 - position
            if track.labels[summed] is None:
                return self._carried(node, position, track), None
            if track.axis == summed and other and other.role is Role.DIAGONAL and track.pairs_with(other):
                return self._by_diagonal(node, position, *other.parts)
        a, b = tracks
        if not (a and b and a.pairs_with(b) and (a.axis, b.axis) == (out.ndim - 1, out.ndim - 2)):
            return None, None
        pairs = [(x, y, first) for x, y, first in [(a.spill, b.slope, True), (a.slope, b.spill, False)] if x and y]
        shares = [dot_of_zeros(self._plain(x), self._plain(y), first, not first) for x, y, first in pairs]
        return None, sum(shares[1:], shares[0]) if shares else None

    def _by_diagonal(self, node: Node, position: int, function: Value) -> tuple[Track | None, Expr]:
        """For a node that multiplies vectors by a diagonal matrix of a function of the values."""
        laid, (out,) = as_column if position else as_row, node.outputs
        slopes = (laid(diagonal(x)).astype(out.dtype).broadcast_to(out.shape) for x in self._slopes(function))
        return self._scaled(node, position, *slopes)

    def _elementwise(self, node: Node, tracks: list[Any], out: Expr) -> tuple[Track | None, Expr | None]:
        op, operands, first = node.op, node.inputs, next(filter(None, tracks))
        roles = [track and track.role for track in tracks]
        if op is ops.select and roles == [None, Role.VALUES, None] and self._plain(operands[2]).uniform == 0:  # noqa: SIM102
            if is_diagonal_mask(self._plain(operands[0])):
                return first._replace(role=Role.DIAGONAL, parts=(operands[1],)), None
        for x, track in zip(operands, tracks, strict=True):
            if not (track.pairs_with(first) and track.labels == first.labels if track else is_uniform(x, first.axis)):
                return None, None
        if set(roles) <= {None, Role.VALUES}:
            return first, None
        if set(roles) == {Role.VECTORS} and (op is ops.multiply or node.params == {"exponent": 2}):
            return first._replace(role=Role.PRODUCT, parts=(operands[0], operands[-1])), None
        is_linear = op in _LINEAR or (op is ops.real and not first.factors.is_orthonormal)  # `eig` with real results
        if is_linear and roles == [Role.VECTORS] and is_inexact(out.dtype):
            return self._carried(node, 0, first._replace(conjugated=first.conjugated != (op is ops.conjugate))), None
        if op is not ops.multiply and op is not ops.divide:
            return None, None
        position = int(op is ops.multiply and roles[0] in (None, Role.VALUES))
        track, by = tracks[position], roles[1 - position]
        if roles[position] not in (Role.VECTORS, Role.PRODUCT) or by not in (None, Role.VALUES):
            return None, None
        if by is None:
            return self._carried(node, position, track) if track.role is Role.VECTORS else None, None
        factor = Expr(self, operands[1 - position])
        slopes = self._slopes((factor if op is ops.multiply else 1 / factor).value)
        if track.role is Role.VECTORS:
            return self._scaled(node, position, *slopes)
        x, other = track.parts
        return None, terms.of_scaling(self._plain(x), self._tracks[x], *slopes) * self._plain(other)


def _is_quotient(op: Op, tracks: Sequence[Track | None]) -> bool:
    """Whether it solves a diagonal matrix of the values against their vectors."""
    if op is not solve:
        return False
    matrix, b = tracks[:2]
    if not (matrix and b and (matrix.role, b.role) == (Role.DIAGONAL, Role.VECTORS)):
        return False
    return b.axis == len(b.labels) - 2 and b.pairs_with(matrix)


def _moved(node: Node, track: Track | None) -> Track | None:
    """The track of an index map's result, if that keeps the whole stack and some of the spectrum."""
    if track is None or track.parts:
        return None
    labels, picks = [None if axis is None else track.labels[axis] for axis in source_axes(node)], track.picks
    if node.op is ops.slice and SPECTRUM not in labels:
        axis, last = track.axis, picks[-1]
        start, step, count = node.params["starts"][axis], node.params["steps"][axis], node.outputs[0].shape[axis]
        if isinstance(last, tuple) and last[:2] == (0, 1):
            picks = picks[:-1]
        labels[axis], picks = SPECTRUM, (*picks, (start, step, count))
    return track._replace(labels=tuple(labels), picks=picks) if set(track.labels) <= {None, *labels} else None
