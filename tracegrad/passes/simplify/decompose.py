"""Brings a graph down to the primitives that the loop IR has code for."""

from __future__ import annotations

import math
from typing import Any

from tracegrad import ops
from tracegrad.ir import Graph, Value
from tracegrad.ir.dtypes import BOOL, accumulator, is_float, is_inexact
from tracegrad.ops import Builder, Expr, Primitive
from tracegrad.passes.rewrite import Rule, Rules

RULES = Rules()
# Multiplications in one matrix product, below which plain loops beat a call to the tuned routine.
_TINY_PRODUCT = 1024
_SHALLOW = 2
# Elements in a factor so small that packing the other one costs more than the product.
_TINY_FACTOR = 16


def _in_wider_dtype(op: Primitive) -> Rule:
    def accumulate_in_float32(*operands: Expr, **params: Any) -> Expr | None:
        dtype = operands[0].dtype
        if accumulator(dtype) == dtype:
            return None
        return op(*(x.astype(accumulator(x.dtype)) for x in operands), **params).astype(dtype)

    return accumulate_in_float32


for _op in (ops.reduce_sum, ops.reduce_prod, ops.reduce_max, ops.reduce_min, ops.dot, ops.scatter_add):
    RULES.on(_op)(_in_wider_dtype(_op))
for _op in ops.PRIMITIVES.values():
    if _op.decompose:
        RULES.on(_op)(_op.decompose)


@RULES.on(ops.custom, ops.library)
def inline_call(builder: Builder, *operands: Expr, graphs: tuple[Graph], **_: Any) -> list[Expr]:
    return builder.inline(graphs[0], operands)


@RULES.on(ops.checkpoint)
def inline_checkpoint(builder: Builder, *operands: Expr, graphs: tuple[Graph], apart: bool) -> list[Expr]:
    """A `cond` with one branch is a barrier: it runs in its place, and nothing inside merges with anything outside."""
    if not apart:
        return builder.inline(graphs[0], operands)
    # Any index will do but a constant, for which the branch would be inlined.
    return builder.apply(ops.cond, [builder.iota(1).reshape(()), *operands], {"graphs": graphs})


def needs_gemm(a: Value, b: Value) -> bool:
    m, k, n = (dim if isinstance(dim, int) else math.inf for dim in (*a.shape[-2:], b.shape[-1]))
    is_large = min(m, n) > 1 and k > _SHALLOW and k * min(m, n) > _TINY_FACTOR and m * k * n > _TINY_PRODUCT
    return is_large and is_float(a.dtype) and 0 not in a.shape


@RULES.on(ops.dot)
def dot_as_loops(a: Expr, b: Expr) -> Expr | None:
    """Thin, tiny and integer products are sums of elementwise products, which fuse with what is around them."""
    *batch, m, k = a.shape
    n, axis = b.shape[-1], len(batch)
    if needs_gemm(a.value, b.value):
        return None
    if k == 1:  # an outer product, whose readers should see no further axis
        a, b, outer = a.reshape((*batch, m)), b.reshape((*batch, n)), (*batch, m, n)
        product = a.expand(outer, [axis + 1]) * b.expand(outer, [axis])
        return product + 0 if is_inexact(a.dtype) else product  # a sum is never -0
    shape = (*batch, m, k, n)
    terms = a.expand(shape, [axis + 2]) * b.expand(shape, [axis])
    return ops.reduce_max(terms, axes=(axis + 1,)) if a.dtype == BOOL else terms.sum([axis + 1])


def dot_as_loops_or_blas(a: Expr, b: Expr) -> Expr | None:
    """For a target whose library multiplies half floats itself, and accumulates them in float32."""
    wide = accumulator(a.dtype)
    loops = dot_as_loops(a.astype(wide), b.astype(wide))
    return None if loops is None else loops.astype(a.dtype)
