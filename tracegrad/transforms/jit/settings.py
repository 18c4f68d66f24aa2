"""What the whole process contributes to a specialisation: settings of `tg.config`, and users' rewrite rules."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from tracegrad.configuration import config, listeners
from tracegrad.ir import Graph
from tracegrad.locks import new_lock
from tracegrad.passes.running import CompileOptions, run_pass
from tracegrad.passes.stabilize import stabilize

if TYPE_CHECKING:
    from tracegrad.passes.user_rules import UserRule

SETTINGS = ("default_float", "device", "linalg_errors", "warn_float64", "include_passes", "exclude_passes")

rules: dict[str, UserRule] = {}  # in the order that they run
_serials: dict[str, int] = {}  # how often each name has been given to a rule
_lock = new_lock()
# One interned string stands for all of it, so that the native entry has one pointer to compare.
current = {"key": ""}


def _refresh() -> None:
    with _lock:
        state = [getattr(config, name) for name in SETTINGS], [(name, _serials[name]) for name in rules]
        current["key"] = sys.intern(repr(state))


_refresh()
listeners.append(_refresh)


def add_rule(rule: UserRule) -> None:
    with _lock:
        rules[rule.name], _serials[rule.name] = rule, _serials.get(rule.name, 0) + 1
        _refresh()


def remove_rule(rule: UserRule) -> None:
    with _lock:
        if rules.get(rule.name) is rule:
            del rules[rule.name]
            _refresh()


def require_known(label: str, names: Sequence[str]) -> None:
    if names:
        from tracegrad.runtime import catalogue

        catalogue.require_known(label, names, _serials, excluding="exclude" in label)


class Passes(NamedTuple):
    """Those that are in force for one function."""

    options: CompileOptions
    rules: tuple[UserRule, ...]
    stabilizes: bool

    @classmethod
    def chosen(cls, fastmath: bool = False, include: Sequence[str] = (), exclude: Sequence[str] = ()) -> Passes:
        """What the function says of a name comes before what the settings say. Otherwise exclusion wins."""
        require_known("config.include_passes", config.include_passes)
        require_known("config.exclude_passes", config.exclude_passes)
        excluded = {*config.exclude_passes}.difference(include).union(exclude)
        included = {*config.include_passes, *include, *["fastmath"] * fastmath} - excluded
        with _lock:
            own = tuple(rule for name, rule in rules.items() if name not in excluded)
            apart = {"fastmath", "stabilize", *_serials}
        names = (tuple(sorted(group - apart)) for group in (included, excluded))
        return cls(CompileOptions("fastmath" in included, *names), own, "stabilize" not in excluded)  # type: ignore[arg-type]

    def rewritten(self, graph: Graph) -> Graph:
        """By users' rules. They come before the disk cache, which cannot key on users' code."""
        for rule in self.rules:
            from tracegrad.passes.user_rules import apply_rule

            graph = run_pass(rule.name, partial(apply_rule, rule), graph)
        return graph

    def prepare(self, graph: Graph) -> Graph:
        return stabilize(self.rewritten(graph))
