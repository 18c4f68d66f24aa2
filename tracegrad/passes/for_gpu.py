"""Rewrites the scans and scatters that rely on an order of execution, which a GPU's threads do not have."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from tracegrad import ops
from tracegrad.ir import Constant, Dim, Graph, Node, Shape, Value
from tracegrad.ir.dtypes import is_float
from tracegrad.ir.graph import estimated_count
from tracegrad.ops import Expr
from tracegrad.ops.parallel import last_turns, parallel_scan, run_sums
from tracegrad.passes.sweep import Patch, map_nested

_TINY = 32  # elements that one thread takes in order
# A thread for each lane of a scan keeps memory busy if there are this many, and this many of them lie side by side.
_MANY_LANES, _ADJACENT_LANES = 8192, 8


def for_gpu(graph: Graph, deterministic: bool) -> Graph:
    """Afterwards, updates of a `scatter` that collide are equal; and with `deterministic`, no float sums collide."""
    graph = map_nested(graph, lambda nested: for_gpu(nested, deterministic))
    rules = {node: rule for node in graph.nodes if (rule := _rule_for(node, deterministic))}
    if not rules:
        return graph
    patch = Patch(graph)
    patch.rewrites.update(rules)
    for node in graph.nodes:
        patch.builder.origin = node.origin
        patch.node(node)
    return patch.finish()


def _rule_for(node: Node, deterministic: bool) -> Callable[[Node, Patch], Expr] | None:
    if isinstance(node.op, ops.Running):
        return None if _suits_lanes(node.outputs[0].shape, node.params["axis"]) else _scan_in_parallel
    if node.op is ops.csc_dot and deterministic and is_float(node.outputs[0].dtype):
        return _by_transposed_pattern
    if node.op is ops.scatter and not node.params["unique"]:
        return _write_winners if _may_race(*node.inputs[1:]) else None
    if node.op in (ops.scatter_add, ops.scatter_onto) and deterministic and is_float(node.outputs[0].dtype):
        return _add_in_order if _may_race(*node.inputs[node.op is ops.scatter_onto :]) else None
    return None


def _suits_lanes(shape: Shape, axis: int) -> bool:
    if 0 in shape or estimated_count(shape[axis : axis + 1]) <= _TINY:
        return True
    outer, inner = estimated_count(shape[:axis], 1), estimated_count(shape[axis + 1 :], 1)
    return inner >= _ADJACENT_LANES and outer * inner >= _MANY_LANES


def _scan_in_parallel(node: Node, patch: Patch) -> Expr:
    return parallel_scan.results(*map(patch.expr, node.inputs), of=node.op.name, **node.params)[0]


def _by_transposed_pattern(node: Node, patch: Patch) -> Expr:
    """Once the entries are sorted by column, each sum belongs to one row."""
    (indices, indptr, data, y), shape = map(patch.expr, node.inputs), patch.type(node.outputs[0]).shape
    builder, count = patch.builder, indices.shape[0]
    order = ops.ranked(ops.argsort, indices)

    def passed(table: Expr, positions: Dim, search: ops.OnRows) -> Expr:
        return builder.apply(search, [table, builder.iota(positions).astype(table.dtype)], {})[0]

    rows = ops.gather(passed(indptr, count, ops.search_right) - 1, order)
    pointers = passed(ops.gather(indices, order), builder.dim(lambda n: n + 1, shape[0]), ops.search_left)
    return ops.csr_dot(rows, pointers, ops.gather(data, order), y, shape=shape)


def _may_race(updates: Value, *indices: Value) -> bool:
    if estimated_count(updates.shape) <= _TINY or estimated_count(indices[0].shape) == 1:
        return False
    return not any(map(_is_distinct, indices))


def _is_distinct(index: Value) -> bool:
    if isinstance(index, Constant):
        return np.unique(index.data).size == estimated_count(index.shape)
    return index.node is not None and index.node.op is ops.iota


def _in_turns(whole: Shape, updates: Expr, indices: Sequence[Expr]) -> tuple[Expr, Expr, list[Expr]]:
    """Each update's place as one number; then the updates and their indices. All have one axis for the turns."""
    builder = updates.builder
    turns = ops.element_count(builder, indices[0].shape)
    flat = [index.reshape([turns]) for index in indices]
    places = flat[0]
    for index, extent in zip(flat[1:], whole[1:], strict=False):
        places = places * builder.size(extent) + index
    return places, updates.reshape([turns, *whole[len(indices) :]]), flat


def _write_winners(node: Node, patch: Patch) -> Expr:
    base, updates, *indices = map(patch.expr, node.inputs)
    places, updates, indices = _in_turns(base.shape, updates, indices)
    extent = ops.element_count(patch.builder, base.shape[: len(indices)])
    (winners,) = patch.builder.apply(last_turns, [places], {"shape": (extent,)})
    return ops.scatter(base, ops.gather(updates, ops.gather(winners, places)), *indices, unique=False)


def _add_in_order(node: Node, patch: Patch) -> Expr:
    """Sorting makes a run of each place's updates. All of a run then write its total."""
    builder, (dtype, whole) = patch.builder, patch.type(node.outputs[0])
    zeros = [builder.full(whole, 0, dtype)] if node.op is ops.scatter_add else []
    base, updates, *indices = *zeros, *map(patch.expr, node.inputs)
    places, updates, indices = _in_turns(whole, updates, indices)
    fits_int32 = estimated_count(whole[: len(indices)]) <= 2**31
    order = ops.ranked(ops.argsort, places.astype(np.dtype(np.int32)) if fits_int32 else places)
    places, updates, *indices = (ops.gather(x, order) for x in (places, updates, *indices))
    (sums,) = builder.apply(run_sums, [updates, places], {})
    (ends,) = builder.apply(ops.search_right, [places, places], {})
    before = 0 if zeros else ops.gather(base, *indices).astype(sums.dtype)
    return ops.scatter(base, (before + ops.gather(sums, ends - 1)).astype(dtype), *indices, unique=False)
