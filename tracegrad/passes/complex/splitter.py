"""A builder that takes nodes on complex values and adds nodes on their parts."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from tracegrad import ops
from tracegrad.errors import UnsupportedError
from tracegrad.ir import Constant, Graph, Op, Type, Value
from tracegrad.ir.dtypes import complex_dtype, is_complex, real_dtype
from tracegrad.ir.graph import Params
from tracegrad.ops import Copy, Expr
from tracegrad.ops.loop import Layout
from tracegrad.passes.complex import arithmetic, functions, has_complex, order
from tracegrad.passes.rewrite import Rewriter, Rules
from tracegrad.passes.simplify.fold import fold

_FORMULAS = arithmetic.RULES + functions.RULES + order.RULES
# These do to each part what they do to the whole, and can carry a last axis of pairs along.
_MOVING = (ops.broadcast, ops.transpose, ops.reshape, ops.slice, ops.pad, ops.concatenate, ops.gather)
_BY_PARTS = (
    *_MOVING,
    *ops.UPDATES,
    *(ops.add, ops.subtract, ops.negative, ops.select, ops.rint),
    *(ops.reduce_sum, ops.cumsum, ops.scatter_add, ops.windows, ops.fold),
)
_LAST_AXIS = {"shape": 2, "starts": 0, "steps": 1}


class _Parts(NamedTuple):
    """`pairs` holds both as they lie in memory, if that takes no interleaving. What goes unused is dead code."""

    real: Expr
    imag: Expr
    pairs: Expr | None = None


class _Splitter(Rewriter):
    """The complex values that it gives belong to no node. They only stand for their parts."""

    def __init__(self) -> None:
        super().__init__(Rules())
        self._parts: dict[Value, _Parts] = {}

    def nested(self, graph: Graph) -> Graph:
        """Each complex input and output becomes two."""
        if not has_complex(graph):
            return graph
        inner = _Splitter()
        inputs, inner.inputs = inner.inputs_like(graph.inputs), []
        for x in inputs:
            if is_complex(x.dtype):
                inner._parts[x.value] = _Parts(*(inner.input(Type(real_dtype(x.dtype), x.shape)) for _ in range(2)))
            else:
                inner.inputs.append(x.value)
        return inner.finish(inner._spread(x.value for x in inner.inline(graph, inputs)))

    def rewrite(self, op: Op, inputs: Sequence[Value], params: Params) -> Sequence[Value] | None:
        # Folding finds the parts that are zero.
        return fold(op, inputs, params) if isinstance(op, ops.Elementwise) else None

    def emit(self, op: Op, inputs: Sequence[Value], params: Params) -> Sequence[Value]:
        if isinstance(op, ops.Control):
            return self._control(op, inputs, params)
        types = [*(value.type for value in inputs), *op.result_types(inputs, params)]
        if not any(is_complex(type.dtype) for type in types):
            return super().emit(op, inputs, params)
        operands = [Expr(self, value) for value in inputs]
        if (result := self._structural(op, operands, params)) is not None:
            return (result.value,)
        assert isinstance(op, ops.Primitive)
        for rule in (*_FORMULAS.get(op, ()), *filter(None, [op.decompose])):
            if isinstance(op, ops.ManyResults):
                if (results := rule(self, *operands, **params)) is not None:
                    return [x.value for x in results]
            elif (result := rule(*operands, **params)) is not None:
                return (result.value,)
        if not isinstance(op, ops.InPython | ops.External):
            raise UnsupportedError(f"{op.name} of complex numbers, at {self.origin}, cannot be compiled")
        return [self.loaded(value).value for value in super().emit(op, [self.stored(x) for x in operands], params)]

    def loaded(self, value: Value) -> Expr:
        """From a value that the new graph really has."""
        if not is_complex(value.dtype):
            return Expr(self, value)
        return self._from_pairs(Expr(self, *super().emit(ops.as_pairs, [value], {})))

    def stored(self, x: Expr) -> Value:
        if not is_complex(x.dtype):
            return x.value
        pairs = self._pairs(x)
        whole = pairs.made_by(ops.as_pairs)
        return whole[0].value if whole else super().emit(ops.from_pairs, [pairs.value], {})[0]

    def _joined(self, real: Expr, imag: Expr, pairs: Expr | None = None) -> Expr:
        value = Value(Type(complex_dtype(real.dtype), real.shape))
        self._parts[value] = _Parts(real, imag, pairs)
        return Expr(self, value)

    def _parts_of(self, value: Value) -> _Parts:
        if isinstance(value, Constant) and value not in self._parts:
            parts = (value.data.real, value.data.imag)
            if value.data.ndim:
                self._parts[value] = _Parts(*map(self.constant, (*parts, np.stack(parts, -1))))
            else:
                self._parts[value] = _Parts(*(self.full(value.shape, part, part.dtype) for part in parts))
        return self._parts[value]

    def _from_pairs(self, pairs: Expr) -> Expr:
        real, imag = (ops.slice_axis(pairs, pairs.ndim - 1, i, 1).reshape(pairs.shape[:-1]) for i in range(2))
        return self._joined(real, imag, pairs)

    def _pairs(self, z: Expr) -> Expr:
        real, imag, pairs = self._parts_of(z.value)
        if pairs is not None:
            return pairs
        shape = (*z.shape, 2)
        is_first = ops.equal(self.iota(2).expand(shape, range(z.ndim)), 0)
        return ops.select(is_first, real.expand(shape, [z.ndim]), imag.expand(shape, [z.ndim]))

    def _structural(self, op: Op, operands: list[Expr], params: Params) -> Expr | None:
        if op is ops.make_complex:
            return self._joined(*operands)
        if op is ops.from_pairs:
            return self._from_pairs(*operands)
        if op is ops.as_pairs:
            return self._pairs(*operands)
        if op is ops.real or op is ops.imag:
            return getattr(self._parts_of(operands[0].value), op.name)
        if op not in _BY_PARTS:
            return None
        has_pairs = [self._parts_of(x.value).pairs is not None for x in operands if is_complex(x.dtype)]
        if op in ops.UPDATES and has_pairs[0]:  # so that it can still happen in place
            return self._from_pairs(self._on_pairs(op, operands, params))
        real, imag = (
            self.apply(op, [getattr(x, part) if is_complex(x.dtype) else x for x in operands], params)[0]
            for part in ("real", "imag")
        )
        if op in _MOVING and all(x.imag.uniform == 0 and not np.signbit(x.imag.uniform) for x in _complex(operands)):
            imag = imag.full_like(0)
        pairs = self._on_pairs(op, operands, params) if op in _MOVING and all(has_pairs) else None
        return self._joined(real, imag, pairs)

    def _on_pairs(self, op: Op, operands: list[Expr], params: Params) -> Expr:
        last = {**_LAST_AXIS, "order": operands[0].ndim}
        longer = {name: (*param, last[name]) if name in last else param for name, param in params.items()}
        return self.apply(op, [self._pairs(x) if is_complex(x.dtype) else x for x in operands], longer)[0]

    def _spread(self, values: Iterable[Value]) -> list[Expr]:
        exprs = (Expr(self, value) for value in values)
        return [part for x in exprs for part in ((x.real, x.imag) if is_complex(x.dtype) else (x,))]

    def _control(self, op: ops.Control, inputs: Sequence[Value], params: Params) -> Sequence[Value]:
        if op in (ops.custom, ops.library) and has_complex(params["graphs"][0]):
            return [x.value for x in self.inline(params["graphs"][0], [Expr(self, value) for value in inputs])]
        counts: dict[str, Any] = {}
        if op is ops.scan:
            carries, xs, _ = Layout(**params).inputs(inputs)
            counts = {"carries": len(self._spread(carries)), "xs": len(self._spread(xs))}
        results = iter(super().emit(op, [x.value for x in self._spread(inputs)], {**params, **counts}))
        return [
            self._joined(*(Expr(self, part) for part in islice(results, 2))).value
            if is_complex(dtype)
            else next(results)
            for dtype, _ in op.result_types(inputs, params)
        ]


def _complex(operands: Sequence[Expr]) -> list[Expr]:
    return [x for x in operands if is_complex(x.dtype)]


def split(graph: Graph) -> Graph:
    builder = _Splitter()
    inputs = [builder.loaded(x.value) for x in Copy(builder).inputs(graph.inputs)]
    return builder.finish(Expr(builder, builder.stored(x)) for x in builder.inline(graph, inputs))
