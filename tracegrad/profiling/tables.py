"""Rows that show as a table, in a terminal and in a notebook."""

from __future__ import annotations

import html
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from tracegrad.places import printable, short_place
from tracegrad.profiling.rows import Line

WIDTH = 120
Row = TypeVar("Row")

# Greys and a blue that let the page's background through, and the page's own text colour, suit every theme.
_CELL = "padding:2px 8px;vertical-align:top;border-bottom:1px solid rgba(128,128,128,.25);"
_BAR = "background:linear-gradient(to right,rgba(66,133,244,.45) {0:.1%},transparent {0:.1%});min-width:5em;"


class Entry(NamedTuple):
    """One row as it is shown: its numbers, then its text, with `notes` beneath that."""

    cells: Sequence[str]
    text: str
    bar: float = 0  # from 0 to 1, behind the first cell
    depth: int = 0
    notes: Sequence[str] = ()


class Table(Sequence[Row]):
    """A sequence of rows. It shows them all, and a slice of it is a table too."""

    def __init__(
        self, headings: Sequence[str], rows: Sequence[Row], entry: Callable[[Row], Entry], hidden: int = 0
    ) -> None:
        self._headings, self._rows, self._entry, self._hidden = headings, list(rows), entry, hidden

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        picked = self._rows[index]
        return Table(self._headings, picked, self._entry) if isinstance(index, slice) else picked

    def _largest(self, most: int) -> Table[Row]:
        """Those with the longest bars, in the same order."""
        bars = [self._entry(row).bar for row in self._rows]
        kept = sorted(sorted(range(len(bars)), key=lambda i: -bars[i])[:most])
        return Table(self._headings, [self._rows[i] for i in kept], self._entry, len(bars) - len(kept))

    def _entries(self) -> list[Entry]:
        more = [Entry([""] * (len(self._headings) - 1), f"and {self._hidden} more")] if self._hidden else []
        return [*map(self._entry, self._rows), *more]

    def __repr__(self) -> str:
        entries = [Entry(self._headings[:-1], self._headings[-1]), *self._entries()]
        widths = [max(map(len, column)) for column in zip(*(entry.cells for entry in entries), strict=True)]
        lines = []
        for cells, text, _, depth, notes in entries:
            start = "".join(f"{cell:>{width}}  " for cell, width in zip(cells, widths, strict=True)) + "| " * depth
            lines += [start + text, *(f"{'| ' * depth:>{len(start)}}  {note}" for note in notes)]
        return "\n".join(map(clipped, lines))

    def _repr_html_(self) -> str:
        *numbers, last = map(html.escape, self._headings)
        head = "".join(f'<th style="{_CELL}text-align:right;white-space:nowrap">{x}</th>' for x in numbers)
        head += f'<th style="{_CELL}text-align:left">{last}</th>'
        body = "".join(map(_html_row, self._entries()))
        style = "border-collapse:collapse;margin:4px 0 12px;table-layout:auto;font-variant-numeric:tabular-nums"
        return f'<table style="{style}"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>'


def _html_row(entry: Entry) -> str:
    styles = [_BAR.format(min(entry.bar, 1)), *[""] * (len(entry.cells) - 1)]
    cells = "".join(
        f'<td style="{_CELL}text-align:right;white-space:nowrap;{style}">{html.escape(cell)}</td>'
        for cell, style in zip(entry.cells, styles, strict=True)
    )
    notes = "".join(f'<div style="opacity:.75;font-family:monospace">{html.escape(x)}</div>' for x in entry.notes)
    style = f"{_CELL}text-align:left;padding-left:{8 + 20 * entry.depth}px"
    return f'<tr>{cells}<td style="{style}">{html.escape(entry.text)}{notes}</td></tr>'


class Report:
    """Paragraphs and tables."""

    def _parts(self) -> list[str | Table[Any]]:
        raise NotImplementedError

    def __repr__(self) -> str:
        parts = ("\n".join(map(clipped, x.split("\n"))) if isinstance(x, str) else repr(x) for x in self._parts())
        return "\n\n".join(parts)

    def _repr_html_(self) -> str:
        parts = (_paragraph(x) if isinstance(x, str) else x._repr_html_() for x in self._parts())
        # The classes keep Jupyter from reading a pair of dollar signs as a formula.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _paragraph(text: str) -> str:
    return f"<p>{'<br>'.join(map(html.escape, text.splitlines()))}</p>"


def clipped(line: str) -> str:
    line = printable(line).rstrip()
    return line if len(line) <= WIDTH else line[: WIDTH - 3] + "..."


def _scaled(number: float, units: Sequence[str]) -> str:
    for unit in units:
        if abs(number) < 999.5 or unit == units[-1]:
            break
        number /= 1000
    decimals = 0 if unit == units[0] or abs(number) >= 99.95 else 1 if abs(number) >= 9.995 else 2
    return f"{number:.{decimals}f} {unit}"


def duration(seconds: float) -> str:
    return _scaled(seconds * 1e9, ("ns", "us", "ms", "s"))


def amount(nbytes: float) -> str:
    return _scaled(nbytes, ("B", "kB", "MB", "GB"))


def rate(number: float | None) -> str:
    return "" if number is None else f"{number:.1f}"


def located(line: Line) -> str:
    return f"{short_place(line.file, line.line)}  {line.text}".rstrip() if line.file else line.text
