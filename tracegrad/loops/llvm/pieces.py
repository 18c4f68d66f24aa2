"""Cuts a module's text into pieces that LLVM can compile at the same time. Nothing is inlined, so nothing is lost."""

from __future__ import annotations

import re

from tracegrad.loops.llvm.module import UNOPTIMIZED, Module

# A piece costs LLVM as much to set up as some fifty lines do. Large ones are halved, as costs are hard to foresee.
_LEAST_LINES, _LEAST_LINES_BEYOND_ONE_EACH = 150, 800
_UNOPTIMIZED_SHARE = 0.25  # of an optimised line's cost
_LEAST_UNOPTIMIZED_LINES = 100  # that repay a piece of their own
_HEADER = re.compile(r"^define .*", re.MULTILINE)
_REFERENCE = re.compile(r"@([A-Za-z_][\w.]*)", re.ASCII)


def pieces(module: Module, threads: int) -> list[str]:
    """The costliest first. They must be linked into one library."""
    definitions = module.definitions
    costs = {name: _cost(text) for name, text in definitions.items() if text.startswith("define ")}
    plain = [name for name in costs if UNOPTIMIZED in definitions[name].partition("\n")[0]]
    if sum(costs[name] for name in plain) < _LEAST_UNOPTIMIZED_LINES * _UNOPTIMIZED_SHARE:
        plain = []
    groups = [*_deal({name: cost for name, cost in costs.items() if name not in plain}, threads), plain]
    groups = [group for group in groups if group]
    if len(groups) < 2:
        return [str(module)]
    groups[0] += [name for name, text in definitions.items() if name not in costs and not _is_table(text)]
    return [_piece(module, group) for group in groups]


def is_unoptimized(piece: str) -> bool:
    """Then a target machine that never optimises compiles it, in a quarter of the time that another would take."""
    return all(UNOPTIMIZED in header for header in _HEADER.findall(piece))


def _deal(costs: dict[str, float], threads: int) -> list[list[str]]:
    lines = int(sum(costs.values()))
    count = min(
        len(costs), 2 * threads, max(min(threads, lines // _LEAST_LINES), lines // _LEAST_LINES_BEYOND_ONE_EACH)
    )
    if min(count, threads) < 2:
        return [list(costs)]
    groups: list[list[str]] = [[] for _ in range(count)]
    loads = [0.0] * count
    for name in sorted(costs, key=costs.__getitem__, reverse=True):
        lightest = loads.index(min(loads))
        groups[lightest].append(name)
        loads[lightest] += costs[name]
    return [groups[number] for number in sorted(range(count), key=loads.__getitem__, reverse=True)]


def _cost(function: str) -> float:
    return function.count("\n") * (_UNOPTIMIZED_SHARE if UNOPTIMIZED in function.partition("\n")[0] else 1)


def _is_table(definition: str) -> bool:
    return " = private constant " in definition[:200]


def _piece(module: Module, names: list[str]) -> str:
    """Its functions are all exported, since another piece may call them. Each piece has its own tables."""
    own = {name: module.definitions[name].replace("define internal ", "define ", 1) for name in names}
    used = dict.fromkeys(name for text in own.values() for name in _REFERENCE.findall(text) if name not in own)
    return "\n\n".join([*own.values(), *(_stand_in(module, name) for name in used)]) + "\n"


def _stand_in(module: Module, name: str) -> str:
    definition = module.definitions.get(name)
    if definition is None:
        return module.declarations[name]
    if definition.startswith("define "):
        return module.declarations.get(name, f"declare void @{name}()")
    return definition if _is_table(definition) else f"@{name} = external global i8"
