"""The one driver of rewrite rules.

A graph is rebuilt in order. Each node meets the rules for its operation when its operands are final, and what a rule
builds meets them too, so one sweep reaches a fixed point in time linear in the graph. Equal nodes merge on the way.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

from tracegrad.ir import Effect, Graph, Op, Value
from tracegrad.ir.graph import Params
from tracegrad.ops import Builder, Control, Expr, ManyResults
from tracegrad.ops.communication import Communication
from tracegrad.passes.running import rule_gate

# rule(*operands, **params) gives the node's replacement, or None where it does not apply. The rule of an operation
# with many results takes the builder first, since there may be no operand to find it by, and gives a list.
Rule: TypeAlias = Callable[..., Any]
R = TypeVar("R", bound=Rule)
_ORDERED = Effect.ORDERED  # an enumeration is slow to look into


class Rules(dict[Op, list[Rule]]):
    """A table of rules by the operation they start from, tried in the order they were added."""

    def on(self, *ops: Op) -> Callable[[R], R]:
        def add(rule: R) -> R:
            for op in ops:
                self.setdefault(op, []).append(rule)
            return rule

        return add

    def __add__(self, other: Rules) -> Rules:
        return Rules({op: self.get(op, []) + other.get(op, []) for op in {**self, **other}})


class Rewriter(Builder):
    """A builder that tries its rules on every node that it is given, and merges equal nodes."""

    def __init__(self, rules: Rules) -> None:
        super().__init__()
        self.rules, self._may_try = rules, rule_gate.get()
        self._results: dict[Any, Sequence[Value]] = {}

    def rebuild(self, graph: Graph) -> Graph:
        return self.finish(self.inline(graph, self.inputs_like(graph.inputs)))

    def nested(self, graph: Graph) -> Graph:
        return type(self)(self.rules).rebuild(graph)

    def rewrite(self, op: Op, inputs: Sequence[Value], params: Params) -> Sequence[Value] | None:
        """What the first rule that applies puts in a node's place, or None."""
        if op not in self.rules:
            return None
        operands = [Expr(self, value) for value in inputs]
        for rule in self.rules[op]:
            if self._may_try and not self._may_try(rule, op, self.origin):
                continue
            if isinstance(op, ManyResults):
                if (replacements := rule(self, *operands, **params)) is not None:
                    return [replacement.value for replacement in replacements]
            elif (replacement := rule(*operands, **params)) is not None:
                return (replacement.value,)
        return None

    def emit(self, op: Op, inputs: Sequence[Value], params: Params) -> Sequence[Value]:
        if isinstance(op, ManyResults):
            # Before its graphs are rewritten and whatever their effects, since a rule may do away with the nesting.
            if isinstance(op, Control | Communication) and (replaced := self.rewrite(op, inputs, params)) is not None:
                return replaced
            if isinstance(op, Control):
                return super().emit(op, inputs, {**params, "graphs": tuple(map(self.nested, params["graphs"]))})
        if op.effect(params) is _ORDERED:
            return super().emit(op, inputs, params)
        key = (op, self.origin.stabilize, *inputs, *(sorted(params.items()) if params else ()))
        results = self._results.get(key)
        if results is None:
            results = self.rewrite(op, inputs, params)
            results = self._results[key] = super().emit(op, inputs, params) if results is None else results
        return results
