"""A graph as text, one node a line, each with the source line that it came from."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from tracegrad.ir.dtypes import short_name
from tracegrad.ir.graph import Constant, Graph, Node, Value
from tracegrad.places import short_place

_LISTED_ELEMENTS = 6
_COMMENT_COLUMN = 72


def format_graph(graph: Graph) -> str:
    return "\n".join(Printer().graph(graph, "graph", indent=""))


class Printer:
    def __init__(self) -> None:
        self.names: dict[Value, str] = {}

    def graph(self, graph: Graph, title: str, indent: str) -> Iterator[str]:
        yield f"{indent}{title}({', '.join(map(self.definition, graph.inputs))}):"
        for node in graph.nodes:
            yield self.node(node, indent + "  ")
            for number, nested in enumerate(node.graphs):
                yield from self.graph(nested, f"{node.op.name}.{number}", indent + "    ")
        yield f"{indent}  return {', '.join(map(self.text, graph.outputs))}"

    def node(self, node: Node, indent: str) -> str:
        arguments = [*map(self.text, node.inputs), *self.parameters(node)]
        results = ", ".join(map(self.definition, node.outputs))
        line = f"{indent}{results}{' = ' if results else ''}{node.op.name}({', '.join(arguments)})"
        if not node.origin.line:
            return line
        return f"{line:{_COMMENT_COLUMN}}  # {short_place(node.origin.file, node.origin.line)}"

    def parameters(self, node: Node) -> Iterator[str]:
        for name, param in node.params.items():
            if not (type(param) is tuple and param and isinstance(param[0], Graph)):
                yield f"{name}={self.text(param)}"

    def definition(self, value: Value) -> str:
        return f"{self.text(value)}: {self.type(value)}"

    def type(self, value: Value) -> str:
        return f"{short_name(value.dtype)}[{', '.join(map(self.text, value.shape))}]"

    def text(self, item: Any) -> str:
        if isinstance(item, Constant):
            if item.data.ndim == 0:
                return str(item.data)
            return str(item.data.tolist()) if item.data.size <= _LISTED_ELEMENTS else f"<{self.type(item)}>"
        if isinstance(item, Value):
            return self.names.setdefault(item, f"%{len(self.names)}")
        if type(item) is tuple:
            return f"[{', '.join(map(self.text, item))}]"
        if isinstance(item, np.dtype):
            return short_name(item)
        return getattr(item, "__name__", None) or repr(item)
