"""Keeps ordered effects from happening twice, when part of a graph runs ahead of the rest or a call starts over."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import compress
from typing import NamedTuple

from tracegrad import ops
from tracegrad.errors import GuardError, UnsupportedError, locate
from tracegrad.ir import Effect, Graph, Node, Value
from tracegrad.ops import Builder, Copy
from tracegrad.ops.loop import Layout
from tracegrad.ops.nested import leaves


def is_guard(node: Node) -> bool:
    """Whether it checks an answer that Python was given while tracing. If it fails, the call starts over."""
    return node.op is ops.check and issubclass(node.params["error"], GuardError)


def _has_guard(node: Node) -> bool:
    return any(map(is_guard, leaves(node)))


def _is_output(node: Node) -> bool:
    return not node.outputs and not node.graphs and node.effect is Effect.ORDERED


def silenced(graph: Graph) -> Graph:
    """Without the ordered effects that give no results."""
    return _without(graph, _is_output) if graph.effect is Effect.ORDERED else graph


def without_messages(graph: Graph) -> Graph:
    """The same nodes, less the prints and assertions, and what only those read."""
    nodes = [node for node in graph.nodes if node.outputs]
    return Graph(graph.inputs, nodes, graph.outputs).pruned()


def copy_silenced(copy: Copy, node: Node) -> None:
    _copy_without(copy, node, _is_output)


def _without(graph: Graph, is_dropped: Callable[[Node], bool]) -> Graph:
    copy = Copy(Builder())
    copy.inputs(graph.inputs)
    for node in graph.nodes:
        _copy_without(copy, node, is_dropped)
    return copy.builder.finish(map(copy.expr, graph.outputs))


def _copy_without(copy: Copy, node: Node, is_dropped: Callable[[Node], bool]) -> None:
    """A check that is dropped gives its operand."""
    if is_dropped(node):
        copy.update(zip(node.outputs, [copy[value] for value in node.inputs], strict=False))
    elif node.graphs and any(map(is_dropped, leaves(node))):
        copy.node_with(node, graphs=tuple(_without(graph, is_dropped) for graph in node.graphs))
    else:
        copy.node(node)


def guards_first(graph: Graph) -> Graph:
    """With every guard, and what it is computed from, ahead of the first ordered effect.

    A failed guard starts the call again, and then nothing has happened yet. Nodes move where they can. Of a loop or a
    branch that cannot, only the part that its guards need runs ahead, and the guards leave the original.
    """
    first = next((i for i, node in enumerate(graph.nodes) if node.effect is Effect.ORDERED), len(graph.nodes))
    rest = graph.nodes[first:]
    if not any(map(_has_guard, rest)):
        return graph
    main = Copy(Builder())
    main.inputs(graph.inputs)
    for node in graph.nodes[:first]:
        main.node(node)
    ahead, moved = Copy(main.builder, main.items()), set()
    for part in _parts(rest, set()):
        part.copy_into(ahead)
        if part.is_whole and all(main.get(x) is ahead.get(x) or x.node in moved for x in part.node.uses):
            moved.add(part.node)
    for node in rest:
        if node in moved:
            main.update((value, ahead[value]) for value in node.outputs)
        else:
            _copy_without(main, node, is_guard)
    return main.builder.finish(map(main.expr, graph.outputs))


class _Part(NamedTuple):
    """As much of a node as guards need: with other `graphs`, reading some `operands`, and giving some `results`."""

    node: Node
    graphs: tuple[Graph, ...]
    operands: Sequence[bool]
    results: Sequence[bool]
    is_whole: bool = False

    def copy_into(self, copy: Copy) -> None:
        node, builder = self.node, copy.builder
        if self.is_whole:
            copy.node(node)
            return
        builder.origin = node.origin
        operands = [
            copy.expr(x) if is_read else builder.full(copy.type(x).shape, 0, x.dtype)
            for x, is_read in zip(node.inputs, self.operands, strict=True)
        ]
        if node.op in (ops.scan, ops.cond):
            results = builder.apply(node.op, operands, {**node.params_with(copy), "graphs": self.graphs})
        else:
            results = builder.inline(self.graphs[0], operands)
        copy.update(zip(compress(node.outputs, self.results), (x.value for x in results), strict=True))


def _parts(nodes: Sequence[Node], live: set[Value]) -> list[_Part]:
    """What the guards and the `live` values need of these nodes. What that reads joins `live`."""
    parts = []
    for node in reversed(nodes):
        wanted = [value in live for value in node.outputs]
        if not any(wanted) and not _has_guard(node):
            continue
        if node.graphs and (node.effect is Effect.ORDERED or not any(wanted)):
            part = _part_of_loop(node, wanted) if node.op is ops.scan else _part_of_call(node, wanted)
        elif node.effect is Effect.ORDERED:
            raise _cannot(node)
        else:
            part = _Part(node, (), [True] * len(node.inputs), [True] * len(wanted), is_whole=True)
        parts.append(part)
        live.update(compress(node.inputs, part.operands), node.sizes)
        live.update(size for value in node.inputs for size in value.type.sizes)
    return parts[::-1]


def _sliced(graph: Graph, outputs: Sequence[Value]) -> tuple[Graph, list[bool]]:
    """A graph of the guards and of `outputs`, and which of its inputs matter."""
    live = set(outputs)
    copy = Copy(Builder())
    copy.inputs(graph.inputs)
    for part in _parts(graph.nodes, live):
        part.copy_into(copy)
    live.update(size for value in graph.inputs for size in value.type.sizes)
    return copy.builder.finish(map(copy.expr, outputs)), [value in live for value in graph.inputs]


def _part_of_call(node: Node, wanted: list[bool]) -> _Part:
    graphs, reads = zip(*(_sliced(graph, [*compress(graph.outputs, wanted)]) for graph in node.graphs), strict=True)
    return _Part(node, graphs, [*[True] * (node.op is ops.cond), *map(any, zip(*reads, strict=True))], wanted)


def _part_of_loop(node: Node, wanted: list[bool]) -> _Part:
    """A carry that nothing needs stays as it starts."""
    loop = Layout(**node.params)
    _, needed, wanted_ys = loop.results(wanted)
    carries, ys, stop = loop.outputs(loop.body.outputs)
    while True:
        kept = [*compress(carries, needed), *compress(ys, wanted_ys), *stop]
        body, reads = _sliced(loop.body, kept)
        if (more := [a or b for a, b in zip(needed, reads, strict=False)]) == needed:
            break
        needed = more
    outputs = iter(body.outputs)
    carried = [next(outputs) if on else same for on, same in zip(needed, body.inputs, strict=False)]
    body = Graph(body.inputs, body.nodes, [*carried, *outputs])
    return _Part(node, (body,), [*needed, *reads[loop.carries :]], [*[True] * (loop.stops + loop.carries), *wanted_ys])


def _cannot(node: Node) -> Exception:
    message = (
        f"what {node.op.name} returns here decides whether a loop or a branch runs, and in that, Python asks for a "
        "traced value; if a later call gave another answer, the effect would happen twice. Ask for the value before "
        "the loop or the branch, or use tg.cond"
    )
    return locate(UnsupportedError(message), str(node.origin))
