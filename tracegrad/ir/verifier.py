"""Checks that a graph is closed, in SSA form and well typed."""

from __future__ import annotations

from tracegrad.errors import VerificationError
from tracegrad.ir.dtypes import HANDLE, INT64, canonical
from tracegrad.ir.graph import Constant, Graph, Node, Type, Value


def verify(graph: Graph) -> None:
    """Raises `VerificationError` at the first fault."""
    defined: set[Value] = set()

    def use(value: Value, where: str) -> None:
        if not isinstance(value, Constant) and value not in defined:
            raise VerificationError(f"{where} uses a value that is not defined before it")

    def define(value: Value, producer: Node | None, where: str) -> None:
        if value in defined or isinstance(value, Constant) or value.node is not producer:
            raise VerificationError(f"{where} defines a value that belongs elsewhere")
        if value.dtype != HANDLE:
            canonical(value.dtype)
        for dim in value.shape:
            if isinstance(dim, Value):
                use(dim, f"a shape in {where}")
            if not (dim.type == Type(INT64) if isinstance(dim, Value) else type(dim) is int and dim >= 0):
                raise VerificationError(f"{where} has a dimension that is neither a count nor an int64 scalar")
        defined.add(value)

    for value in sorted(graph.inputs, key=lambda value: bool(value.shape)):  # any input can be another's size
        define(value, None, "the input list")
    for node in graph.nodes:
        where = f"{node.op.name} at {node.origin}"
        for value in node.uses:
            use(value, where)
        for nested in node.graphs:
            verify(nested)
        if list(map(node.resolved, node.op.result_types(node.inputs, node.params))) != [
            value.type for value in node.outputs
        ]:
            raise VerificationError(f"{where} has results of the wrong type")
        for value in node.outputs:
            define(value, node, where)
    for value in graph.outputs:
        use(value, "the output list")
