"""Values that are the same on every rank: making them so, and keeping their gradients so."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tracegrad import ops, tree
from tracegrad.distributed.buckets import Term, message_for
from tracegrad.distributed.collectives import broadcast
from tracegrad.distributed.world import size
from tracegrad.errors import UnsupportedError
from tracegrad.ir import Graph
from tracegrad.ir.dtypes import accumulator, is_inexact
from tracegrad.ops import CustomRule, Expr, communication
from tracegrad.ops.nested import missing_sizes, nested_graph
from tracegrad.passes.differentiate.custom_rules import jvp_inputs
from tracegrad.trace import active_trace, assign, is_dynamic, lift, split, user_errors, wrap
from tracegrad.transforms.holders import cells_in


def replicate(state: Any, root: int = 0) -> Any:
    """Makes every rank's `state` that of rank `root`.

    Shared variables and random streams change in place, wherever they are in a tree or in an object's attributes.
    Arrays and numbers are replaced in the tree that is returned.
    """
    with user_errors():
        leaves, skeleton = split(state, is_dynamic)
        cells = sorted(cells_in(state), key=lambda cell: cell.serial)  # a set has another order in each process
        contents = [wrap(lift(cell)) if active_trace() else cell.array for cell in cells]
        new_leaves, new_contents = broadcast((leaves, contents), root, differentiable=False)
        for cell, new in zip(cells, new_contents, strict=True):
            assign(cell, new if active_trace() else new[...])
        return skeleton.fill(tree.map(_like, leaves, new_leaves))


def _like(old: Any, new: Any) -> Any:
    if active_trace() is not None:
        return new
    return type(old)(new) if type(old) in (int, float, complex) else new[...] if isinstance(old, np.ndarray) else new


def same_on_all_ranks(x: Expr, name: str) -> Expr:
    """`x` itself, where ranks start to do different things with it. Its cotangent is the mean of theirs.

    A gradient is that of the sum of all ranks' costs. If they are all one cost, that mean is the gradient of it.
    """

    def mean(tangent: Expr) -> Expr:
        builder, block = tangent.builder, tangent.astype(accumulator(x.dtype)).reshape((1, *tangent.shape))
        message = message_for([Term(name, tangent)])._replace(is_differentiable=True, is_derived=True)
        token, stamp = communication.zero(builder), builder.size(0)
        token, ticket = builder.apply(communication.start, [token, block, stamp], {"message": message})
        params = {"message": message, "dtype": block.dtype, "shape": block.shape}
        total = builder.apply(communication.wait, [token, ticket, stamp], params)[1]
        return (total.reshape(tangent.shape) / size()).astype(x.dtype)

    return _with_tangent(x, "replica", mean)


def own_to_each_rank(x: Expr, name: str) -> Expr:
    """`x` itself. No rank could give the whole gradient of what went into it, so asking for one raises."""

    def refuse(tangent: Expr) -> Expr:
        raise UnsupportedError(
            f"with sharded=True, {name} differs between ranks, so data_parallel cannot be differentiated by it from "
            "outside; compute it inside the function, and take the gradient there"
        )

    return _with_tangent(x, "shard", refuse)


def _with_tangent(x: Expr, label: str, linear_map: Callable[[Expr], Expr]) -> Expr:
    """Not by `custom_jvp`, which would trace the rule for every call, and whose rules cannot send tangents."""
    if not is_inexact(x.dtype):
        return x

    def jvp(active: Sequence[bool]) -> Graph:
        builder, inputs, (*_, tangent) = jvp_inputs(body, active)
        assert tangent is not None
        return builder.finish([*builder.apply(ops.custom, inputs, params), linear_map(tangent)])

    operands = [*missing_sizes([x]), x]
    body = nested_graph(x.builder, operands, lambda _, inputs: inputs[-1:])
    params = {"graphs": (body,), "rule": CustomRule(label, jvp, lambda graph, _: graph)}
    return x.builder.apply(ops.custom, operands, params)[0]
