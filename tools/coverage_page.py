"""Writes docs/coverage.md from the tracer's tables: `python -m tools.coverage_page`."""

from __future__ import annotations

import importlib
import textwrap
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from tracegrad.numpy.calls import REPLACEMENTS
from tracegrad.numpy.rules.unavailable import Refusal
from tracegrad.trace import FUNCTIONS, METHODS, PROPERTIES, Tracer, fill_tables

PAGE = Path(__file__).parents[1] / "docs" / "coverage.md"
VERSION = ".".join(np.__version__.split(".")[:2])

TRACED, MADE, AS_IT_IS, REFUSED = "Traced", "Made by `tracegrad.numpy`", "Works as it is", "Refused"
MEANINGS = {
    TRACED: "Takes traced arrays, with plain `import numpy`",
    MADE: "NumPy does not dispatch it, so it takes and gives traced values only through `tracegrad.numpy`",
    AS_IT_IS: "Needs no traced values. It runs while tracing, and its result is a constant",
    REFUSED: "Raises an error for a traced array, for the reason given",
}
# NumPy never hands these to a tracer, so no table has them; yet they want an array's contents or its memory.
_NEVER_DISPATCHED = {
    "asmatrix bmat": "np.matrix is not traced; use np.block and `@`",
    "frompyfunc": "arrays of objects are not traced; use `tracegrad.numpy.vectorize`",
    "frombuffer isfortran nested_iters": "a traced array has no place in memory to ask about",
}
_REASON_OF = {name: reason for names, reason in _NEVER_DISPATCHED.items() for name in names.split()}


def _by_rule(rule: Any) -> tuple[str, str]:
    """A status, and the reason for a refusal."""
    if rule is None:
        return REFUSED, "it has no rule"
    return (REFUSED, rule.reason) if isinstance(rule, Refusal) else (TRACED, "")


def _of_function(name: str, function: Any) -> tuple[str, str]:
    if isinstance(function, np.ufunc | type(np.sum)):
        return _by_rule(FUNCTIONS.get(function))
    if name in _REASON_OF:
        return REFUSED, _REASON_OF[name]
    if name == "row_stack":  # a deprecated wrapper
        return _of_function("vstack", np.vstack)
    return MADE if function in REPLACEMENTS else AS_IT_IS, ""


def _of_module(module: Any) -> dict[str, tuple[str, str]]:
    public = {name: getattr(module, name) for name in dir(module) if not name.startswith("_")}
    return {name: _of_function(name, x) for name, x in public.items() if callable(x) and not isinstance(x, type)}


def _of_attribute(name: str) -> tuple[str, str]:
    rule = METHODS.get(name) or PROPERTIES.get(name)
    return (TRACED, "") if rule is None and name in vars(Tracer) else _by_rule(rule)


def survey() -> dict[str, dict[str, tuple[str, str]]]:
    """For each part of NumPy, the status of each name in it."""
    fill_tables()
    importlib.import_module("tracegrad.numpy.fft")  # it and its imports fill REPLACEMENTS
    linalg, fft = _of_module(np.linalg), _of_module(np.fft)
    return {
        "numpy": _of_module(np),
        "numpy.ndarray": {name: _of_attribute(name) for name in dir(np.ndarray) if not name.startswith("_")},
        "numpy.linalg": {name: status for name, status in linalg.items() if name in np.linalg.__all__},
        "numpy.fft": {name: status for name, status in fft.items() if name in np.fft.__all__},
    }


def _spans(names: Iterable[str]) -> str:
    return " ".join(f"`{name}`" for name in sorted(names))


def _section(part: str, statuses: dict[str, tuple[str, str]]) -> list[str]:
    groups = defaultdict(list)
    for name, status in statuses.items():
        groups[status].append(name)
    blocks = [f"## {part}"]
    for status in (TRACED, MADE, AS_IT_IS):
        if names := groups.get((status, "")):
            blocks += [f"### {status}", textwrap.fill(_spans(names), 120)]
    rows = sorted(f"| {_spans(names)} | {reason} |" for (_, reason), names in groups.items() if reason)
    return [*blocks, f"### {REFUSED}", "\n".join(["| Names | Why |", "|---|---|", *rows])] if rows else blocks


def page() -> str:
    parts = survey()
    table = [f"| | {' | '.join(parts)} | |", "|---" * (len(parts) + 2) + "|"]
    for status, meaning in MEANINGS.items():
        counts = (sum(found == status for found, _ in names.values()) for names in parts.values())
        table.append(f"| {status} | {' | '.join(map(str, counts))} | {meaning} |")
    table.append(f"| All | {' | '.join(str(len(names)) for names in parts.values())} | |")
    blocks = [
        "# Coverage of NumPy",
        f"Every function, method and attribute of NumPy {VERSION}, aliases included. `python -m tools.coverage_page` "
        "writes this page\nfrom the code. [NumPy inside a traced function](numpy.md) has the keywords and the "
        "differences in results.",
        "\n".join(table),
        *(block for part, statuses in parts.items() for block in _section(part, statuses)),
    ]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
