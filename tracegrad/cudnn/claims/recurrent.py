"""Recurrent layers.

cuDNN fails on a length of 0, and does not say what it reads or writes past a sequence's end. So an empty sequence runs
one step on zeros, and our own kernels mask all that crosses.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from tracegrad import ops
from tracegrad.cudnn import routines
from tracegrad.cudnn.api import Refused
from tracegrad.cudnn.claims.arranging import without_bfloat16
from tracegrad.cudnn.claims.layers import Layer, Site
from tracegrad.cudnn.claims.policy import Claim, tolerate
from tracegrad.cudnn.recurrent import reserve_bytes
from tracegrad.ir import Dim, Type
from tracegrad.ir.dtypes import INT64
from tracegrad.ops import Expr


def layers(site: Site) -> Layer | None:
    if not (claim := site.claim("recurrent layer")):
        return None
    try:
        stack = _Stack(site, claim)
    except Refused as refusal:
        tolerate(refusal, site.policy.mode, claim.key, site.operands[0].builder.origin)
        return None
    return Layer(stack.forward, stack.backward)


class _Stack:
    def __init__(self, site: Site, claim: Claim) -> None:
        self._claim, self._how, self._active = claim, site.label.function, site.label.active
        how, operands = self._how, [*map(without_bfloat16, site.operands)]
        self._lengths = operands.pop() if how.has_lengths else None
        self._given = len(operands) - 2 - (how.cell == "lstm")
        self._weights, (x, *self._states) = operands[: self._given], operands[self._given :]
        self._directions, self._hidden = 1 + how.bidirectional, cast(int, self._states[0].shape[2])
        # cuDNN can skip the input too, but does not say whether the input's bias is still added. An identity is sure.
        self._skipped = range(0, 4 * self._directions, 4) if how.skip_input else range(0)
        for place in self._skipped:
            self._weights.insert(place, _identities(self._weights[place]))
        self._x, self._y_shape = self._masked(x), (*x.shape[:2], self._directions * self._hidden)
        counts = [] if self._lengths is None else [ops.maximum(self._lengths, 1)]
        self._operands = [*counts, self._x, *(self._if_begun(h, 0) for h in self._states), *self._weights]
        self._reserve = [Type(np.dtype(np.uint8), (self._measure(),))] if self._active else []

    def _routine(self, stage: str) -> routines.Recur:
        how = self._how
        return routines.Recur(stage, how.cell, how.layers, self._directions, self._hidden, how.has_lengths)

    def _measure(self) -> Dim:
        """A fixed size, where that can be had, lets a CUDA graph record the program."""
        handle, routine, x = self._claim.policy.handle, self._routine("measure"), self._x
        if handle and not x.value.type.sizes:
            return reserve_bytes(handle, routine, routines.Array(x.dtype, x.shape))  # type: ignore[arg-type]
        return routines.emit(routine, self._claim.key, [x], [Type(INT64)])[0].value

    def _masked(self, sequences: Expr) -> Expr:
        if self._lengths is None:
            return sequences
        steps = sequences.builder.iota(sequences.shape[0]).expand(sequences.shape, [1, 2])
        return ops.select(steps < self._lengths.expand(sequences.shape, [0, 2]), sequences, 0)

    def _if_begun(self, state: Expr, otherwise: Any) -> Expr:
        if self._lengths is None:
            return state
        return ops.select((self._lengths > 0).expand(state.shape, [0, 2]), state, otherwise)

    def _run(self) -> list[Expr]:
        results = [Type(self._x.dtype, self._y_shape), *(h.value.type for h in self._states), *self._reserve]
        routine = self._routine("training" if self._active else "inference")
        return routines.emit(routine, self._claim.key, self._operands, results)

    def forward(self) -> list[Expr]:
        y, *finals = self._run()
        return [self._masked(y), *map(self._if_begun, finals, self._states)]

    def backward(self, *cotangents: Expr | None) -> Sequence[Expr]:
        y, *finals, reserve = self._run()
        pairs = zip(cotangents, (y, *finals), strict=True)
        dy, *dfinals = (like.full_like(0) if ct is None else ct.astype(y.dtype) for ct, like in pairs)
        operands = [*self._operands, y, reserve, self._masked(dy), *(self._if_begun(dh, 0) for dh in dfinals)]
        of_weights = any(self._active[: self._given])
        shapes = [each.shape for each in (self._x, *self._states, *self._weights * of_weights)]
        dx, *rest = self._claim.call(self._routine("weights" if of_weights else "data"), operands, *shapes)
        dweights = rest[len(finals) :] if of_weights else self._weights  # which are then not looked at
        kept = [dw for place, dw in enumerate(dweights) if place not in self._skipped]
        return [*kept, self._masked(dx), *map(self._if_begun, rest, dfinals)]


def _identities(like: Expr) -> Expr:
    """One identity matrix for each gate, stacked."""
    rows, columns = (like.builder.iota(like.shape[axis]).expand(like.shape, [1 - axis]) for axis in (0, 1))
    return ops.equal(ops.remainder(rows, like.shape[1]), columns).astype(like.dtype)
