"""A product with the same matrix at every step becomes one tall product, if the recurrence does not run through it.

It goes before the loop when its other operand comes from the xs alone, and after it when only ys come from its result.
The work between it and those xs or ys goes with it.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from tracegrad import ops
from tracegrad.ir import Constant, Dim, Graph, Node, Value
from tracegrad.ir.dtypes import is_float
from tracegrad.ops import Expr, Primitive
from tracegrad.passes.batch import batch
from tracegrad.passes.control.hoist import may_not_end
from tracegrad.passes.control.memory import byte_count, element_count, is_affordable
from tracegrad.passes.control.scopes import Loop, Scan, made_by, stored_form
from tracegrad.passes.sweep import Patch, innermost_first

_FITS_IN_REGISTERS = 16  # elements


def move_step_products(graph: Graph) -> Graph:
    return innermost_first(graph, _move)


def _move(node: Node, patch: Patch) -> bool:
    if node.op is not ops.scan or not any(inner.op is ops.dot for inner in node.graphs[0].nodes):
        return False
    body = _Body(Scan(node))
    return bool(body.products) and (_move_before(body, patch) or _move_after(body, patch))


class _Body:
    def __init__(self, scan: Scan) -> None:
        self.scan, self.nodes = scan, scan.body.nodes
        self.invariant = self.following(scan.consts, checks=False)
        self.products = [node for node in self.nodes if node.op is ops.dot and self._has_fixed_matrix(node)]

    def _has_fixed_matrix(self, dot: Node) -> bool:
        fixed = [x for x in dot.inputs if not self.varies(x)]
        return len(fixed) == 1 and is_float(fixed[0].dtype) and element_count(fixed[0]) > _FITS_IN_REGISTERS

    def varies(self, value: Value) -> bool:
        return value not in self.invariant and not isinstance(value, Constant)

    def can_batch(self, node: Node) -> bool:
        has_rule = isinstance(node.op, Primitive) and node.op.batch and not isinstance(node.op, ops.ManyResults)
        sizes = [*node.sizes, *(size for value in node.inputs for size in value.type.sizes)]
        return (bool(has_rule) or node.op is ops.iota) and all(size in self.scan.consts for size in sizes)

    def following(self, sources: Iterable[Value], checks: bool) -> set[Value]:
        """The `sources`, and what can be computed from them for all steps at once."""
        known = set(sources)
        for node in self.nodes:
            # A check of invariants must not run if there are no steps. One of xs then has nothing to check.
            is_safe = not node.effect or (checks and any(map(self.varies, node.inputs)))
            if is_safe and all(x in known or isinstance(x, Constant) for x in node.uses) and self.can_batch(node):
                known.update(node.outputs)
        return known

    def subgraph(self, given: Sequence[Value], wanted: Sequence[Value]) -> Graph:
        """From the `given` values and the consts to the `wanted` ones."""
        replaced = {value.node for value in given}
        nodes = [node for node in self.nodes if node not in replaced]
        return Graph([*given, *self.scan.consts], nodes, wanted).pruned(keep_effects=False)

    def temporaries(self, part: Graph) -> list[Value]:
        """What stands for the memory that `part` takes at each step: its results, and the largest value on the way."""
        made = [node.outputs[0] for node in part.nodes if node.op not in ops.VIEWS and self.varies(node.outputs[0])]
        return [*part.outputs, *sorted(made, key=lambda value: byte_count([value]))[-1:]]

    def for_all_steps(self, part: Graph, stacks: Mapping[Value, Expr], steps: Dim, patch: Patch) -> list[Expr]:
        outside = self.scan.outside(patch)
        operands = [stacks[value] if value in stacks else outside.expr(value) for value in part.inputs]
        batched = batch(part, [value in stacks for value in part.inputs], steps, [True] * len(part.outputs))
        size = [patch.builder.size(steps)] if isinstance(steps, Value) else []
        return patch.builder.inline(batched.graph, [*operands, *size])


def _behind_views(value: Value) -> Value:
    while node := made_by(value, *ops.VIEWS):
        value = node.inputs[0]
    return value


def _move_before(body: _Body, patch: Patch) -> bool:
    scan = body.scan
    if scan.stop:  # the rows beyond the last step may be many, and unfit to be read
        return False
    # A check may fail sooner than it would have, if nothing that comes between can be told from it.
    only_checks = all(node.op is ops.check or not (node.effect or may_not_end(node)) for node in body.nodes)
    ahead = body.following([*scan.consts, *scan.xs], checks=only_checks)
    moved: list[Value] = []
    for dot in (dot for dot in body.products if dot.outputs[0] in ahead):
        # The operand is stored for the product in any case, so the loop need not compute it again.
        sources = (_behind_views(x) for x in dot.inputs if body.varies(x))
        more = list(dict.fromkeys([*moved, *dot.outputs, *(x for x in sources if x.node)]))
        if is_affordable(scan, body.temporaries(body.subgraph(scan.xs, more))):
            moved = more
    if not moved:
        return False
    loop = Loop(scan, patch)
    xs = {x: patch.expr(scan.operand[x]) for x in scan.xs}
    arrays = dict(zip(moved, body.for_all_steps(body.subgraph(scan.xs, moved), xs, loop.length, patch), strict=True))
    for node in body.nodes:
        if node.outputs and node.outputs[0] in arrays and not node.effect:
            loop.inside[node.outputs[0]] = loop.row(arrays[node.outputs[0]].value).value
        else:
            loop.inside.node(node)
    ys = {result: arrays[y] for result, y in scan.ys.items() if y in arrays}
    loop.close(without=ys)
    patch.replace(ys, ys.values())
    return True


def _move_after(body: _Body, patch: Patch) -> bool:
    scan, late = body.scan, set[Value]()
    for dot in body.products:
        more = late | _only_for_ys(body, dot)
        if more != late:
            part = _late_part(body, more)
            stacked = [stored_form(value) for value in part.inputs if body.varies(value)]
            if is_affordable(scan, [*stacked, *body.temporaries(part)]):
                late = more
    if not late:
        return False
    part, loop = _late_part(body, late), Loop(scan, patch)
    given = [value for value in part.inputs if body.varies(value)]
    results = [result for result, y in scan.ys.items() if y in late]
    loop.copy(body.nodes)
    loop.close(stack=[loop.inside[value] for value in given], without=results)
    stacks = {value: loop.stacked(loop.inside[value]) for value in given}
    patch.replace(results, body.for_all_steps(part, stacks, loop.steps, patch))
    return True


def _only_for_ys(body: _Body, dot: Node) -> set[Value]:
    """The product's result and all that comes from it; or nothing, if the loop needs any of that."""
    values = {*dot.outputs}
    for node in body.nodes:
        if node is dot or not values.isdisjoint(node.uses):
            if node.effect or not body.can_batch(node):
                return set()
            values.update(node.outputs)
    return values if values.isdisjoint([*body.scan.next.values(), *body.scan.stop]) else set()


def _late_part(body: _Body, late: set[Value]) -> Graph:
    """From what the loop must stack to the ys that are among the `late` values."""
    read = (value for node in body.nodes if not late.isdisjoint(node.outputs) for value in node.inputs)
    given = dict.fromkeys(value for value in read if value not in late and body.varies(value))
    return body.subgraph(list(given), [y for y in body.scan.ys.values() if y in late])
