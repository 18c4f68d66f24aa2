"""Cuts a module's text into pieces that LLVM can compile at the same time. Nothing is inlined, so nothing is lost."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

from tracegrad.loops.llvm.module import UNOPTIMIZED, Module

# A piece costs LLVM as much to set up as some fifty lines do. Large ones are halved, as costs are hard to foresee.
LEAST_LINES, _LEAST_LINES_BEYOND_ONE_EACH = 110, 800
_REFERENCE = re.compile(r"@([A-Za-z_][\w.]*)", re.ASCII)


class Piece(NamedTuple):
    text: str
    is_optimized: bool


def pieces(module: Module, threads: int, taken: Collection[str] = ()) -> list[Piece]:
    """All but the functions that are `taken`, the costliest first. They must be linked into one library."""
    left = {name: text for name, text in module.definitions.items() if name not in taken and not _is_table(text)}
    costs = {name: lines for name, text in left.items() if (lines := optimized_lines(text))}
    lines = sum(costs.values())
    count = max(min(threads, lines // LEAST_LINES), lines // _LEAST_LINES_BEYOND_ONE_EACH)
    count = min(len(costs), max(count, 1), 2 * threads if threads > 1 else 1)
    groups: list[list[str]] = [[] for _ in range(count)]
    loads = [0] * count
    for name in sorted(costs, key=costs.__getitem__, reverse=True):
        lightest = loads.index(min(loads))
        groups[lightest].append(name)
        loads[lightest] += costs[name]
    groups.sort(key=lambda names: sum(map(costs.__getitem__, names)), reverse=True)
    others = [name for name in left if name not in costs]
    if groups and sum(left[name].count("\n") for name in others) < LEAST_LINES:
        groups[-1] += others
    elif others:
        groups.append(others)
    return [piece(module, names) for names in groups]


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
