"""A graph as a picture where Graphviz can draw one, and otherwise as a listing."""

from __future__ import annotations

import linecache
import os
import re
from pathlib import Path

from tracegrad.display.dot import to_dot
from tracegrad.display.listing import highlighted
from tracegrad.display.style import Html, card, counted, note, section, shortened, table
from tracegrad.files import replacing
from tracegrad.ir import Graph
from tracegrad.places import short_place

# The time for a layout grows much faster than these.
MOST_BOXES, MOST_ARROWS = 150, 300
_MOST_SOURCE_LINES = 100
_FORMATS = ("svg", "png", "pdf", "dot")


class CannotDraw(RuntimeError):
    """Graphviz is missing, or has failed."""


def draw(graph: Graph, path: str | os.PathLike[str]) -> None:
    format = Path(path).suffix.lower().removeprefix(".")
    if format not in _FORMATS:
        endings = ", ".join(f".{ending}" for ending in _FORMATS)
        raise ValueError(f"the name of a drawing must end in one of {endings}, and {os.fspath(path)!r} does not")
    source = to_dot(graph)
    contents = source.encode() if format == "dot" else _render(source, format)
    with replacing(path, durable=False) as file:
        file.write(contents)


def _render(source: str, format: str) -> bytes:
    try:
        import graphviz
    except ImportError:
        raise CannotDraw('A picture needs the graphviz package: pip install "tracegrad[viz]".') from None
    try:
        return graphviz.pipe("dot", format, source.encode(), quiet=True)
    except graphviz.ExecutableNotFound:
        fix = "apt install graphviz, or brew install graphviz"
        raise CannotDraw(f"A picture needs the dot program on the PATH: {fix}.") from None
    except (graphviz.CalledProcessError, OSError) as error:
        raise CannotDraw(f"Graphviz could not draw this graph: {error}") from None


def count_nodes(graph: Graph) -> int:
    return sum(1 for _ in graph.all_nodes())


def graph_card(graph: Graph) -> Html:
    return card("graph", counted(count_nodes(graph), "operation"), *graph_parts(graph))


def graph_parts(graph: Graph) -> list[Html]:
    listing = highlighted(str(graph), "graph")
    try:
        parts = [_picture(graph), section("Listing", "", listing)]
    except CannotDraw as reason:
        names = [(f"%{position}", name) for position, name in enumerate(graph.names[:_MOST_SOURCE_LINES])]
        parts = [listing, note(str(reason)), *([section("Inputs", "", table(names))] if names else [])]
    lines = _source_lines(graph)
    return [*parts, section("Source", counted(len(lines), "line"), table(lines))] if lines else parts


def _picture(graph: Graph) -> Html:
    nodes = list(graph.all_nodes())
    graphs = [graph, *(nested for node in nodes for nested in node.graphs)]
    boxes = len(nodes) + sum(len(each.inputs) + 1 for each in graphs)
    arrows = sum(len(set(node.uses)) for node in nodes) + sum(len(each.outputs) for each in graphs)
    if boxes > MOST_BOXES or arrows > MOST_ARROWS:
        raise CannotDraw(
            f"With {boxes:,} boxes and {arrows:,} arrows, this graph is too large to lay out quickly. "
            'Its draw("graph.svg") method takes as long as it needs.'
        )
    svg = _render(to_dot(graph, background="transparent"), "svg").decode()
    # A page needs no prologue, and a browser would show our names for the boxes as tooltips.
    svg = re.sub(r'<!--.*?-->|<title>.*?</title>|(?<=<g) id="\w+"', "", svg[svg.index("<svg") :])
    return Html(f'<div class="tg-picture">{svg}</div>')


def _source_lines(graph: Graph) -> list[tuple[str, str]]:
    places = sorted({node.origin[:2] for node in graph.all_nodes() if node.origin.line})[:_MOST_SOURCE_LINES]
    for file in {file for file, _ in places}:
        linecache.checkcache(file)
    texts = ((short_place(*place), linecache.getline(*place).strip()) for place in places)
    return [(where, shortened(text, 160)) for where, text in texts if text]
