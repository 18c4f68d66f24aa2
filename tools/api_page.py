"""Writes docs/api.md from signatures and docstrings: `python -m tools.api_page`."""

from __future__ import annotations

import inspect
import re
from itertools import groupby
from pathlib import Path

import tracegrad as tg
from tools.public_api import MADE, RESULTS, Name, public_names

PAGE = Path(__file__).parents[1] / "docs" / "api.md"

_INTRODUCTION = """\
# API reference

`import tracegrad as tg`. `help()` says more about each name, and the [manual](README.md) has examples. This page is
written by `python -m tools.api_page`.

These names and parameters are public, and later releases keep them. So are `tracegrad.numpy`, the
[settings](configuration.md), the command line, and the attributes of results that the manual describes. Everything else
is internal and may change, whether or not it begins with an underscore: other modules, the constructors of classes that
are shown with no parameters, and the nodes and printed form of a graph. A default of `...` stands for leaving the
argument out.

The package is typed. `jit`, `grad`, `vmap` and the other decorators keep a function's parameters for type checkers and
for `inspect.signature`. Arrays are `Any`, since a function may be given traced ones.
"""


def summary(value: object) -> str:
    """The first sentence of its own docstring, or the first two if that is very short."""
    is_plain_attribute = not callable(value) and type(value).__module__ == "builtins"
    text = "" if is_plain_attribute and not isinstance(value, property | type(tg)) else value.__doc__ or ""
    paragraph = " ".join(inspect.cleandoc(text).partition("\n\n")[0].split())
    return re.match(r".{0,30}.*?(?:\.(?= [A-Z`])|$)", paragraph)[0]


def _code(name: Name) -> str:
    return f"`{name.name}{name.signature or ''}`"


def _row(name: Name) -> str:
    return "| {} | {} |".format(*(cell.replace("|", r"\|") for cell in (_code(name), summary(name.value))))


def _section(owner: str, names: list[Name]) -> str:
    kind = (RESULTS | MADE).get(owner)
    lines = [f"### {kind.__name__}\n\n{summary(kind)}" if kind else f"## {owner}"]
    lines += ["", "| Name | What it is |", "|---|---|", *(_row(name) for name in names if summary(name.value))]
    if others := [_code(name) for name in names if not summary(name.value)]:
        lines += ["", f"Also {', '.join(others)}."]
    heading = "## Objects\n\n" if owner == next(iter(RESULTS)) else ""
    return heading + "\n".join(lines) + "\n"


def page() -> str:
    sections = (_section(owner, list(names)) for owner, names in groupby(public_names(), lambda name: name.owner))
    return "\n".join([_INTRODUCTION, *sections])


if __name__ == "__main__":
    PAGE.write_text(page())
