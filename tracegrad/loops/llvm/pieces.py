"""Cuts a module's text into pieces that LLVM can compile at the same time. Nothing is inlined, so nothing is lost."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

from tracegrad.loops.llvm.function import UNOPTIMIZED
from tracegrad.loops.llvm.module import Module

LEAST_LINES = 110  # a piece costs LLVM as much to set up as some thirty lines do
MOST_LINES = 3000  # unless one function has more; Ctrl-C waits for the piece that LLVM is working on
_REFERENCE = re.compile(r"@([A-Za-z_][\w.]*)", re.ASCII)


class Piece(NamedTuple):
    text: str
    is_optimized: bool


def pieces(module: Module, threads: int, taken: Collection[str] = (), least: int = LEAST_LINES) -> list[Piece]:
    """All but the functions that are `taken`. They must be linked into one library."""
    left = {name: text for name, text in module.definitions.items() if name not in taken and not _is_table(text)}
    costs = {name: lines for name, text in left.items() if (lines := optimized_lines(text))}
    is_one_piece = threads == 1 and 0 < sum(costs.values()) <= MOST_LINES
    groups = [list(costs)] if is_one_piece else _deal(costs, threads, least)
    others = [name for name in left if name not in costs]
    if groups and sum(left[name].count("\n") for name in others) < LEAST_LINES:
        groups[-1] += others
    elif others:
        groups.append(others)
    return [piece(module, names) for names in groups]


def _deal(costs: dict[str, int], threads: int, least: int) -> list[list[str]]:
    """Ever smaller groups. Costs are hard to foresee, and so the threads still finish at about the same time."""
    groups: list[list[str]] = []
    left, room = sum(costs.values()), 0
    for name in sorted(costs, key=costs.__getitem__, reverse=True):
        if not groups or (room <= 0 and 2 * left >= least):
            groups.append([])
            room = min(max(left // (threads + 1), least), MOST_LINES) if threads > 1 else MOST_LINES
        groups[-1].append(name)
        left, room = left - costs[name], room - costs[name]
    return groups


def optimized_lines(definition: str) -> int:
    is_optimized = definition.startswith("define ") and UNOPTIMIZED not in definition.partition("\n")[0]
    return definition.count("\n") if is_optimized else 0


def piece(module: Module, names: Iterable[str]) -> Piece:
    """Its functions are all exported, since another piece may call them. Each piece has its own tables."""
    own = {name: module.definitions[name].replace("define internal ", "define ", 1) for name in names}
    used = dict.fromkeys(name for text in own.values() for name in _REFERENCE.findall(text) if name not in own)
    text = "\n\n".join([*own.values(), *(_stand_in(module, name) for name in used)]) + "\n"
    return Piece(text, any(map(optimized_lines, own.values())))


def _is_table(definition: str) -> bool:
    return " = private constant " in definition[:200]


def _stand_in(module: Module, name: str) -> str:
    definition = module.definitions.get(name, "")  # which is empty until it has been written
    if not definition or definition.startswith("define "):
        return module.declarations.get(name, f"declare void @{name}()")
    return definition if _is_table(definition) else f"@{name} = external global i8"
