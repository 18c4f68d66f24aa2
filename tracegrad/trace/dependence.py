"""What a traced value comes from, which decides whether and how Python may know it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tracegrad.ir import Constant, Node, Value
from tracegrad.ir.dtypes import is_differentiable
from tracegrad.ops import stop_gradient
from tracegrad.ops.nested import gives_ordered_results

# Bits of a set. Plain integers, since enum.Flag is slow.
CAPTURED = 1  # a NumPy array that the function was not given
NUMBER = 2  # an argument with no axes
ARRAY = 4  # any other argument, or state; or a run-time size that a number has given
SIZE = 8  # an axis that `dynamic` names
MANY = 16  # something with no one value: a carry, a row of a loop or of vmap, or an ordered effect
DERIVATIVE = 32  # something that may be differentiated, by way of floats alone
EFFECT = 64  # what an ordered effect returns, which is among the MANY


def _runs_user_code(node: Node) -> bool:
    """Such a node may give another value on the next call, from the same operands."""
    return node.op.runs_user_code or any(x.op.runs_user_code for graph in node.graphs for x in graph.all_nodes())


class Dependences:
    """Of the values of one growing graph. Each node is looked at once, when a later value is first asked about."""

    def __init__(self, nodes: Sequence[Node], of_input: Callable[[Value], int]) -> None:
        self._nodes, self._of_input = nodes, of_input
        self._found: dict[Value, int] = {}
        self._done = 0

    def of(self, value: Value) -> int:
        if isinstance(value, Constant):
            return 0
        if value.node is None and value not in self._found:
            self._note(value, self._of_input(value))
        while value not in self._found:
            node = self._nodes[self._done]
            self._done += 1
            bits = MANY | EFFECT if gives_ordered_results(node) else ARRAY if _runs_user_code(node) else 0
            for used in node.uses:
                bits |= self.of(used)
            for output in node.outputs:
                self._note(output, bits & ~DERIVATIVE if node.op is stop_gradient else bits)
                for size in output.type.sizes:
                    self._found[size] = self.of(size) | (ARRAY if self.of(size) & NUMBER else 0)
        return self._found[value]

    def _note(self, value: Value, bits: int) -> None:
        self._found[value] = bits if is_differentiable(value.dtype) else bits & ~DERIVATIVE
