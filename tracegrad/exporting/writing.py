"""A graph as JSON and arrays. Values are numbered in the order that they are defined; constants go by name."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.errors import GuardFailed, PathNotExported, UnsupportedError, locate
from tracegrad.exporting.primitives import DEFAULTS, ERRORS, STORABLE
from tracegrad.exporting.reading import MOST_NESTING, ORIGINS
from tracegrad.exporting.rules import write_rule
from tracegrad.exporting.schema import DTYPE
from tracegrad.ir import Constant, Dim, Graph, Node, Origin, Value
from tracegrad.ir.dtypes import HANDLE
from tracegrad.trace.guards import DYNAMIC_SIZE, Answer

_OTHER_SIZES = (
    "the sizes of this call's dynamic axes do not suit the exported function: it was traced for one answer to {}, and "
    "this call gives the other; export it with sizes that go together as these do"
)
_OTHER_PATH = (
    "this call leaves the path that was exported: Python asked for {}, and the function was traced for {}; to export "
    "every path, {}"
)


class Tables:
    """What all the graphs of a function share."""

    def __init__(self, answers: Sequence[Answer]) -> None:
        self.answers = answers
        self.arrays: dict[str, np.ndarray] = {}
        self.constants: dict[str, Any] = {}
        self._names: dict[Constant, str] = {}
        self._origins: dict[Origin, int] = {}

    def constant(self, constant: Constant) -> str:
        if constant not in self._names:
            name = self._names[constant] = f"c{len(self._names)}"
            self.constants[name] = {"dtype": DTYPE.write(constant.dtype, None), "shape": list(constant.shape)}
            if constant.dtype != HANDLE:
                self.arrays[name] = constant.data
        return self._names[constant]

    def origin(self, origin: Origin) -> int:
        return self._origins.setdefault(origin, len(self._origins))

    @property
    def origins(self) -> list[Any]:
        """Files below the working folder lose that part of their path, which means nothing elsewhere."""
        here = os.path.join(os.getcwd(), "")
        return ORIGINS.write([origin._replace(file=origin.file.removeprefix(here)) for origin in self._origins], None)


class GraphWriter:
    """For one graph. Rules may lead to themselves, so the `kept` parts of custom rules dwindle inside those."""

    def __init__(self, tables: Tables, kept: tuple[str, ...] = ("jvp", "transpose"), depth: int = 0) -> None:
        self._tables, self.kept, self._depth = tables, kept, depth
        self._numbers: dict[Value, int] = {}

    def graph(self, graph: Graph) -> Any:
        if self._depth > MOST_NESTING:
            raise UnsupportedError(f"loops and branches cannot be exported more than {MOST_NESTING} deep")
        self._define(graph.inputs)
        inputs = [{"dtype": DTYPE.write(x.dtype, None), "shape": [*map(self.dim, x.shape)]} for x in graph.inputs]
        nodes = [self._node(node) for node in graph.nodes]
        return {"inputs": inputs, "nodes": nodes, "outputs": [*map(self._value, graph.outputs)]}

    def nested(self, graph: Graph, kept: tuple[str, ...] | None = None) -> Any:
        return GraphWriter(self._tables, self.kept if kept is None else kept, self._depth + 1).graph(graph)

    def dim(self, dim: Dim) -> Any:
        return {"value": self._value(dim)} if isinstance(dim, Value) else int(dim)

    def _define(self, values: Sequence[Value]) -> None:
        for value in values:
            self._numbers[value] = len(self._numbers)

    def _value(self, value: Value) -> int | str:
        return self._tables.constant(value) if isinstance(value, Constant) else self._numbers[value]

    def _node(self, node: Node) -> Any:
        params = self._params(node)
        entry = STORABLE[node.op.name]
        assert params.keys() <= entry.params.keys(), f"the format lacks a parameter of {node.op.name}: {[*params]}"
        stored = {
            "op": node.op.name,
            "operands": [*map(self._value, node.inputs)],
            "params": {name: kind.write({**DEFAULTS, **params}[name], self) for name, kind in entry.params.items()},
            "results": len(node.outputs),
            "origin": self._tables.origin(node.origin),
        }
        self._define(node.outputs)
        return stored

    def _params(self, node: Node) -> dict[str, Any]:
        params = dict(node.params)
        if reason := self._why_refused(node):
            raise locate(UnsupportedError(reason), str(node.origin))
        if node.op is ops.custom:
            params["rule"] = write_rule(params["rule"], node.graphs[0], self)
        elif node.op is ops.check and params["error"] is GuardFailed:
            answer = self._tables.answers[GuardFailed(params["message"].format(0)).guard]
            params = {"error": PathNotExported, "message": _left_path(answer)}
        return params

    def _why_refused(self, node: Node) -> str | None:
        if (function := node.params.get("function")) is not None:
            name = node.params.get("name") or getattr(function, "__name__", function)
            return (
                f"{name} cannot be exported, since it is Python or machine code, which a file never holds; write it "
                "with NumPy's functions, or call it outside the exported function"
            )
        # Outside all rules, `undefined` would have to run.
        if (node.op is ops.undefined and "jvp" in self.kept) or node.op.name == "missing_tangent":
            return node.params["message"]
        if isinstance(node.op, ops.communication.Communication):
            return "a message between ranks cannot be exported, since it suits one rank of one job; export the model"
        if node.op.name not in STORABLE:
            return f"the primitive {node.op.name} cannot be exported, since it is no part of the file format"
        if node.op is ops.check and node.params["error"] not in (GuardFailed, *ERRORS.values()):
            return f"a check that raises {node.params['error'].__name__} cannot be exported; raise {', '.join(ERRORS)}"
        return None


def _left_path(answer: Answer) -> str:
    if answer.question.startswith("whether"):
        return _OTHER_SIZES.format(answer.question)
    given = f"the answer {answer.value}" if isinstance(answer.value, int) else "another answer"
    fix = "branch with tg.cond or np.where, and loop with tg.while_loop or tg.fori_loop"
    return _OTHER_PATH.format(
        answer.question, given, f"write x.shape[0] for len(x), {fix}" if answer.question == DYNAMIC_SIZE else fix
    )
