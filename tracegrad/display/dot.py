"""A graph in Graphviz's DOT language. Values have the numbers that the listing gives them."""

from __future__ import annotations

import html
from collections.abc import Iterator, Sequence

from tracegrad.display.style import shortened
from tracegrad.ir import Constant, Graph, Node, Value
from tracegrad.ir.printer import Printer
from tracegrad.places import printable, short_place

_LONGEST_TEXT = 48
# Translucent, so that a page's theme shows through.
_INPUT, _OUTPUT, _PURE, _EFFECT, _NESTING = "#10a37f", "#e8790c", "#2f81f7", "#e5484d", "#a855f7"
_LINE, _DIM = "#8b929b", "#5f6670"
_FONT = 'fontname="Helvetica,Arial,sans-serif"'
_DEFAULTS = [
    # The limits keep the layout of a tangled graph quick, at the price of a few more crossings.
    f"graph [{_FONT} fontsize=10 ranksep=0.26 nodesep=0.22 compound=true nslimit=4 mclimit=0.5]",
    f'node [{_FONT} fontsize=10 shape=box style="rounded,filled" margin="0.1,0.04" width=0 height=0]',
    f'edge [{_FONT} fontsize=8 color="{_LINE}" arrowsize=0.6]',
]


def to_dot(graph: Graph, background: str = "white") -> str:
    lines = [*_DEFAULTS, f"bgcolor={background}", *_Writer(graph).graph(graph)]
    return "digraph tracegrad {\n" + "".join(f"  {line}\n" for line in lines) + "}\n"


def _text(text: str) -> str:
    """For an HTML-like label, where Graphviz still expands escapes such as `\\N`, and misreads a lone bracket."""
    return html.escape(shortened(printable(text), _LONGEST_TEXT)).replace("\\", "\\\\").replace("]", "&#93;") or " "


def _box(name: str, colour: str, title: str, details: Sequence[str]) -> str:
    small = [f'<font point-size="8" color="{_DIM}">{_text(line)}</font>' for line in details if line]
    rows = "".join(f"<tr><td>{row}</td></tr>" for row in [_text(title), *small])
    label = f'<table border="0" cellspacing="0" cellpadding="1">{rows}</table>'
    return f'{name} [label=<{label}> color="{colour}" fillcolor="{colour}22"]'


class _Writer:
    """Names in the DOT are all of our own making. The user's text is only ever in a label."""

    def __init__(self, graph: Graph) -> None:
        self.printer = Printer()
        list(self.printer.graph(graph, "graph", indent=""))  # which numbers the values
        self.boxes: dict[Value, str] = {}
        self.count = 0

    def new_name(self) -> str:
        self.count += 1
        return f"n{self.count}"

    def graph(self, graph: Graph) -> Iterator[str]:
        for position, value in enumerate(graph.inputs):
            self.boxes[value] = self.new_name()
            title = graph.names[position] if graph.names else f"input {position}"
            yield _box(self.boxes[value], _INPUT, title, [self.printer.definition(value)])
        for node in graph.nodes:
            yield from self.node(node)
        name = self.new_name()
        yield _box(name, _OUTPUT, f"return {', '.join(map(self.printer.text, graph.outputs))}", [])
        yield from self.edges(graph.outputs, name)

    def node(self, node: Node) -> Iterator[str]:
        name, printer = self.new_name(), self.printer
        title = f"{node.op.name}({', '.join(map(printer.text, node.inputs))})"
        results = [printer.definition(value) for value in node.outputs]
        results = results if len(results) <= 4 else [*results[:3], f"and {len(results) - 3} more"]
        where = "" if not node.origin.line else short_place(node.origin.file, node.origin.line)
        colour = _NESTING if node.graphs else _EFFECT if node.effect else _PURE
        last = " · ".join(filter(None, [*results[-1:], where]))
        ending = [last] if len(last) <= _LONGEST_TEXT else [*results[-1:], where]
        yield _box(name, colour, title, [", ".join(printer.parameters(node)), *results[:-1], *ending])
        yield from self.edges(node.inputs, name)
        yield from self.edges([size for size in node.sizes if size not in node.inputs], name, " [style=dotted]")
        for number, nested in enumerate(node.graphs):
            cluster = f"cluster_{name}_{number}"
            yield f"subgraph {cluster} {{"
            yield f"  label=<{_text(f'{node.op.name}.{number}')}> labeljust=l"
            yield f'  style="rounded,filled" color="{_NESTING}" fillcolor="{_NESTING}0d"'
            yield from (f"  {line}" for line in self.graph(nested))
            yield "}"
            # The latest box is the nested graph's `return`.
            yield f'n{self.count} -> {name} [ltail={cluster} style=dashed color="{_NESTING}" minlen=2]'
        self.boxes.update(dict.fromkeys(node.outputs, name))

    def edges(self, values: Sequence[Value], name: str, style: str = "") -> Iterator[str]:
        for source in dict.fromkeys(self.boxes[value] for value in values if not isinstance(value, Constant)):
            yield f"{source} -> {name}{style}"
