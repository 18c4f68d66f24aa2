"""Rules that share one reading of a node, so that it is read once and each of them serves every spelling."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial, update_wrapper
from typing import Generic, ParamSpec

from tracegrad.ir import Op
from tracegrad.ops import Expr
from tracegrad.passes.rewrite import Rule, Rules

P = ParamSpec("P")


class Family(Generic[P]):
    """Rules with the same arguments. Calling it gives the result of the first that applies, or None."""

    def __init__(self) -> None:
        self.rules: list[Callable[P, Expr | None]] = []

    def add(self, rule: Callable[P, Expr | None]) -> Callable[P, Expr | None]:
        self.rules.append(rule)
        return rule

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Expr | None:
        for rule in self.rules:
            if (result := rule(*args, **kwargs)) is not None:
                return result
        return None


def on_each(table: Rules, ops: Iterable[Op], *rules: Rule) -> None:
    """Adds rules that take the operation as their first argument."""
    for op in ops:
        for rule in rules:
            table.on(op)(update_wrapper(partial(rule, op), rule))
