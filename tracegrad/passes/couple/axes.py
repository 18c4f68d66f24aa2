"""Follows the axes of an array through index maps."""

from __future__ import annotations

from collections.abc import Hashable
from itertools import takewhile

from tracegrad import ops
from tracegrad.ir import Constant, Node, Value
from tracegrad.ops.index_maps import long_axes

INDEX_MAPS = (ops.transpose, ops.broadcast, ops.reshape, ops.slice, ops.pad)


def source_axes(node: Node) -> list[int | None]:
    """For each axis of an index map's result, the operand's axis that it is the whole of, in order."""
    before, after, params = node.inputs[0].shape, node.outputs[0].shape, node.params
    if node.op is ops.transpose:
        return list(params["order"])
    if node.op is ops.broadcast:
        kept = iter(range(len(before)))
        return [None if axis in params["axes"] else next(kept) for axis in range(len(after))]
    if node.op is ops.reshape:
        old, new = long_axes(before), long_axes(after)
        same: dict[int, int] = {}
        for pairs in (zip(new, old, strict=False), zip(new[::-1], old[::-1], strict=False)):
            same.update(takewhile(lambda pair: after[pair[0]] == before[pair[1]], pairs))
        return [same.get(axis) for axis in range(len(after))]
    windows = zip(params["starts"], params["steps"], after, strict=True)
    return [axis if window == (0, 1, before[axis]) else None for axis, window in enumerate(windows)]


def is_uniform(value: Value, axis: int, depth: int = 8) -> bool:
    """Whether `value` plainly does not vary along `axis`."""
    node = value.node
    if node is None or not depth:
        return isinstance(value, Constant) and not value.data.ndim
    if node.op in INDEX_MAPS:
        source = source_axes(node)[axis]
        return node.op is ops.broadcast if source is None else is_uniform(node.inputs[0], source, depth - 1)
    return isinstance(node.op, ops.Elementwise) and all(is_uniform(x, axis, depth - 1) for x in node.inputs)


def is_diagonal_mask(mask: ops.Expr) -> bool:
    """Whether it is the mask of `np.diag`, also under `vmap`."""
    while mask.ndim > 2 and (one := mask.made_by(ops.broadcast)) and max(mask.params["axes"]) < mask.ndim - 2:
        mask = one[0]
    compared = mask.made_by(ops.equal)
    terms = compared[0].made_by(ops.subtract) if compared and compared[1].uniform == 0 else None
    if not terms or mask.ndim != 2 or {term.params.get("axes") for term in terms} != {(0,), (1,)}:
        return False
    return all((x := term.made_by(ops.broadcast)) and x[0].made_by(ops.iota) is not None for term in terms)


def as_given(indices: ops.Expr) -> Hashable:
    """What tells indices apart, whichever axis they were checked against and wrapped around."""
    if isinstance(indices.value, Constant):
        return indices.value.array.tobytes()
    sign, wrapped, checked = indices.made_by(ops.select) or (indices,) * 3
    tested, terms, given = sign.made_by(ops.less), wrapped.made_by(ops.add), checked.made_by(ops.check)
    if tested and terms and given and tested[0].value is terms[0].value is checked.value and tested[1].uniform == 0:
        return given[0].value, terms[1].value
    return indices.value
