"""A key that graphs share only if they are the same program, so that tracing again need not mean compiling again."""

from __future__ import annotations

from typing import Any

import numpy as np

from tracegrad.ir import Constant, Graph, Value
from tracegrad.runtime.values import Key, contents_key, value_key


class _ByIdentity:
    def __init__(self, target: Any) -> None:
        self.target = target

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other.target is self.target

    def __hash__(self) -> int:
        return id(self.target)


def fingerprint(graph: Graph) -> Key:
    names: dict[Value, Key] = {value: number for number, value in enumerate(graph.inputs)}

    def key(part: Any) -> Key:
        if isinstance(part, Value):
            if part not in names and isinstance(part, Constant):
                names[part] = (part.shape, contents_key(part.data))
            return Value, names[part]
        if isinstance(part, tuple | list):
            return tuple(map(key, part))
        if isinstance(part, np.ndarray):
            return contents_key(part)
        return fingerprint(part) if isinstance(part, Graph) else value_key(part) or _ByIdentity(part)

    nodes = []
    for node in graph.nodes:
        nodes.append((node.op, node.origin, key(node.inputs), tuple(node.params), key(tuple(node.params.values()))))
        for value in node.outputs:
            names[value] = len(names)
    return key([value.type for value in graph.inputs]), tuple(nodes), key(graph.outputs)
