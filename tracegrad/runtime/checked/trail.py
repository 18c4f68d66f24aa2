"""The passes that one compilation ran, each with the graph before and after it."""

from __future__ import annotations

import contextvars
import linecache
from collections.abc import Callable, Iterable
from typing import Any

from tracegrad.errors import VerificationError
from tracegrad.ir import UNKNOWN, Graph, Op, Origin, verify
from tracegrad.passes.running import Transform, rule_gate, rule_name, supervisor
from tracegrad.runtime.fingerprint import fingerprint

_REPEATS = 2
_MOST_LINES = 8


def quoted(origins: Iterable[Origin]) -> str:
    """The user's lines, each on a line of its own."""
    lines = list(dict.fromkeys(Origin(*origin[:2]) for origin in origins if origin[:2] != UNKNOWN[:2]))
    shown = [f"\n  {origin}: {linecache.getline(*origin[:2]).strip()}".rstrip(": ") for origin in lines[:_MOST_LINES]]
    return "".join(shown) + "\n  ..." * (len(lines) > _MOST_LINES)


class Applied:
    """One pass, which has run. Its result is well formed, and the same each time."""

    def __init__(self, name: str, transform: Transform, before: Graph) -> None:
        self.name, self._transform, self.before = name, transform, before
        self._context = contextvars.copy_context()
        try:
            self.after = transform(before)
        except Exception as error:
            error.add_note(f"in the pass {name!r}")
            raise
        if self.after is before:
            return
        if problem := _malformed(self.after):
            raise self.fault(f"leaves a malformed graph: {problem}", lambda graph: bool(_malformed(graph)))
        if any(_outline(self._again()) != _outline(self.after) for _ in range(_REPEATS)):
            raise VerificationError(f"the pass {name!r} gives different graphs when it is run again on the same one")

    def fault(self, what: str, is_wrong: Callable[[Graph], bool], origins: Iterable[Origin] = ()) -> VerificationError:
        if culprit := self._first_wrong_rule(is_wrong):
            rule, op, origin = culprit
            called = f" {rule_name(rule)!r}" if rule_name(rule).isidentifier() else ""
            subject = f"the rule{called} for {op.name}, in the pass {self.name!r},"
            return VerificationError(f"{subject} {what}{quoted([origin])}")
        return VerificationError(f"the pass {self.name!r} {what}{quoted(origins)}")

    def _again(self, gate: Callable[[Any, Op, Origin], bool] = lambda *_: True) -> Graph:
        def run() -> Graph:
            outer = rule_gate.get()
            supervisor.set(None)
            rule_gate.set(lambda *attempt: (not outer or outer(*attempt)) and gate(*attempt))
            return self._transform(self.before)

        return self._context.copy().run(run)

    def _first_wrong_rule(self, is_wrong: Callable[[Graph], bool]) -> tuple[Any, Op, Origin] | None:
        """By bisection on how many rules the pass may try."""
        attempts: list[tuple[Any, Op, Origin]] = []
        self._again(lambda *attempt: attempts.append(attempt) is None)  # type: ignore[func-returns-value]

        def is_wrong_with(count: int) -> bool:
            turns = iter(range(count))
            return is_wrong(self._again(lambda *_: next(turns, None) is not None))

        right, wrong = 0, len(attempts)
        try:
            if not attempts or is_wrong_with(0):
                return None
            while wrong - right > 1:
                middle = (right + wrong) // 2
                right, wrong = (right, middle) if is_wrong_with(middle) else (middle, wrong)
        except Exception:  # some passes cannot do without their rules, and then the pass's name must do
            return None
        return attempts[wrong - 1]


def _malformed(graph: Graph) -> str | None:
    try:
        verify(graph)
    except (VerificationError, TypeError, ValueError) as error:
        return str(error)
    return None


def _outline(graph: Graph) -> Any:
    identity = fingerprint(graph)
    return identity.structure if identity.is_portable else [node.op for node in graph.all_nodes()]
