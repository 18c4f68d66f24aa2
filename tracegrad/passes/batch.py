"""Batching: turns a graph for one instance into a graph for many.

A node's own rule does all instances at once. What no rule can do runs once for each instance, in a loop. So does
everything that touches a ragged array, whose size differs between instances, since such arrays cannot be stacked.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import zip_longest

from tracegrad.errors import UnsupportedError, locate
from tracegrad.ir import Constant, Dim, Effect, Graph, Node, Type, Value
from tracegrad.ir.dtypes import INT64
from tracegrad.ops import Batched, Builder, Control, Copy, Expr, Instances, ManyResults, Primitive, size_operands
from tracegrad.ops.communication import Communication, messages_in
from tracegrad.ops.loop import run_scan, scan
from tracegrad.passes.moving_windows import WINDOWS, by_indices


def batch(graph: Graph, batched: Sequence[bool], size: Dim, forced: Sequence[bool] = ()) -> Batched:
    """The graph for `size` instances, whose `batched` inputs have a new first axis, and which outputs have one too.

    An output that all instances share has none, unless it is `forced`; flags that are left out there are false.
    If `size` is a run-time size, of any graph, the new graph takes it as one more, last input: see `size_operands`.
    """
    batcher = _Batcher(graph, batched, size)
    for position, node in enumerate(graph.nodes):
        batcher.add(node, position)
    return batcher.finish(forced)


def _sends_derivatives(node: Node) -> bool:
    """Tangents that are zero on this rank may differ by instance on another, so all ranks batch them."""
    return isinstance(node.op, ManyResults) and any(message.is_derived for message in messages_in(node))


class _Batcher:
    def __init__(self, graph: Graph, batched: Sequence[bool], size: Dim) -> None:
        self._graph, self._builder = graph, Builder()
        self._copy = Copy(self._builder)
        self._batched = {value for value, on in zip(graph.inputs, batched, strict=True) if on}
        self._copy.inputs(graph.inputs)
        self._size = self._builder.input(Type(INT64)).value if isinstance(size, Value) else size
        for value in self._batched:
            self._copy[value].type = Type(value.dtype, (self._size, *self._copy[value].shape))
        self._last_use = {value: position for position, node in enumerate(graph.nodes) for value in node.uses}
        self._last_use.update(dict.fromkeys(graph.outputs, len(graph.nodes)))
        # The region: nodes that wait to be put in a loop over the instances, until their ragged results are dead.
        self._region: list[Node] = []
        self._waiting: set[Value] = set()
        self._region_end = 0
        self._region_effect = Effect.PURE

    def add(self, node: Node, position: int) -> None:
        self._builder.origin = node.origin
        follows_region = self._region_effect and node.effect and Effect.ORDERED in (self._region_effect, node.effect)
        if not follows_region and self._waiting.isdisjoint(node.uses):
            if self._batched.isdisjoint(node.uses) and not _sends_derivatives(node):
                self._copy.node(node)
                return
            if self._apply_rule(node) or self._apply_by_indices(node):
                return
        self._defer(node)
        if self._region_end <= position:
            self._loop_over_instances(position)

    def finish(self, forced: Sequence[bool]) -> Batched:
        instances = Instances(self._size, ())
        outputs, flags = [], []
        for value, wanted in zip_longest(self._graph.outputs, forced, fillvalue=False):
            assert isinstance(value, Value)
            result, is_batched = self._copy.expr(value), value in self._batched
            outputs.append(instances.repeat(result) if wanted and not is_batched else result)
            flags.append(is_batched or bool(wanted))
        return Batched(self._builder.finish(outputs), flags)

    def _is_ragged(self, value: Value) -> bool:
        return not self._batched.isdisjoint(value.type.sizes)

    def _apply_rule(self, node: Node) -> bool:
        op = node.op
        if not isinstance(op, Primitive) or op.batch is None:
            return False
        takes_own_sizes = op is scan  # it may be able to give each instance its own number of steps
        if any(map(self._is_ragged, node.outputs)) or not (takes_own_sizes or self._batched.isdisjoint(node.sizes)):
            return False
        instances = Instances(self._size, [value in self._batched for value in node.inputs])
        callback = [batch] if isinstance(op, Control) else []
        made = op.batch(*callback, instances, *map(self._copy.expr, node.inputs), **node.params_with(self._copy))
        if made is None:
            return False
        if not isinstance(op, Control | Communication):
            made = (made if isinstance(op, ManyResults) else [made]), [True] * len(node.outputs)
        for value, result, is_batched in zip(node.outputs, *made, strict=True):
            self._copy[value] = result.value
            if is_batched:
                self._batched.add(value)
        return True

    def _apply_by_indices(self, node: Node) -> bool:
        """A window of one shape that starts elsewhere in each instance."""
        if node.op not in WINDOWS or any(map(self._is_ragged, (*node.inputs, *node.outputs))):
            return False
        graph, operands = by_indices(node)
        for_all = batch(graph, [value in self._batched for value in operands], self._size, [True]).graph
        inputs = [*map(self._copy.expr, operands), *size_operands(self._builder, self._size)]
        self._copy[node.outputs[0]] = self._builder.inline(for_all, inputs)[0].value
        self._batched.update(node.outputs)
        return True

    def _defer(self, node: Node) -> None:
        self._region.append(node)
        self._region_effect = max(self._region_effect, node.effect)
        self._waiting.update(node.outputs)
        self._batched.update(node.outputs)
        for value in filter(self._is_ragged, node.outputs):
            if value in self._graph.outputs:
                message = (
                    "under vmap, the size of a result differs from one instance to the next, so the results cannot be "
                    "stacked; reduce it, or give it a fixed size, inside the function"
                )
                raise locate(UnsupportedError(message), str(node.origin))
            self._region_end = max(self._region_end, self._last_use.get(value, 0))

    def _loop_over_instances(self, position: int) -> None:
        nodes, copy = self._region, self._copy
        used = dict.fromkeys(value for node in nodes for value in node.uses)
        free = [value for value in used if value not in self._waiting and not isinstance(value, Constant)]
        own = [value for value in free if value in self._batched]
        shared = [value for value in free if value not in self._batched]
        results = [value for node in nodes for value in node.outputs if self._last_use.get(value, 0) > position]
        region = Graph([*own, *shared], nodes, results)

        def step(builder: Builder, _: list[Expr], rows: list[Expr], consts: list[Expr]) -> list[Expr]:
            return builder.inline(region, [*rows, *consts])

        loop = run_scan(self._builder, step, [], [*map(copy.expr, own)], [*map(copy.expr, shared)], self._size)
        copy.update((value, y.value) for value, y in zip(results, loop.ys, strict=True))
        self._region, self._waiting, self._region_effect = [], set(), Effect.PURE
