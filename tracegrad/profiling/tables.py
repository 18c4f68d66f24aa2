"""Rows that show as a table, in a terminal and in a notebook."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from tracegrad.display.style import Html, card, counted, escape, note, section
from tracegrad.places import printable, short_place
from tracegrad.profiling.rows import Line

WIDTH = 120
Row = TypeVar("Row")

# These add to the style of a card. The colours let the page's background through, and so suit every theme.
_CELL = "padding:2px 8px;vertical-align:top;border-bottom:1px solid var(--tg-rule);"
_NUMBER = f"{_CELL}text-align:right;"
_BAR = "background:linear-gradient(to right,rgba(47,129,247,.4) {0:.1%},transparent {0:.1%});min-width:6em"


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

    def _html(self) -> Html:
        *numbers, last = map(escape, self._headings)
        head = "".join(f'<th style="{_NUMBER}">{x}</th>' for x in numbers) + f'<th style="{_CELL}">{last}</th>'
        body = "".join(map(_html_row, self._entries()))
        return Html(
            f'<div class="tg-scroll"><table style="width:100%"><tbody><tr>{head}</tr>{body}</tbody></table></div>'
        )

    def _repr_html_(self) -> str:
        return card(f"by {self._headings[-1]}", counted(len(self), "row"), self._html())


def _html_row(entry: Entry) -> str:
    styles = [_BAR.format(min(entry.bar, 1)), *[""] * (len(entry.cells) - 1)]
    numbers = zip(entry.cells, styles, strict=True)
    cells = "".join(f'<td style="{_NUMBER}{style}">{escape(cell)}</td>' for cell, style in numbers)
    notes = "".join(f'<div class="tg-dim">{escape(x)}</div>' for x in entry.notes)
    style = f"{_CELL}width:100%;white-space:pre-wrap;padding-left:{8 + 20 * entry.depth}px"
    return f'<tr>{cells}<td style="{style}">{escape(entry.text)}{notes}</td></tr>'


class Contents(NamedTuple):
    title: str
    sentences: list[str]
    tables: dict[str, Table[Any]]  # by the attribute that has all its rows


class Report:
    def _contents(self) -> Contents:
        raise NotImplementedError

    def __repr__(self) -> str:
        title, sentences, tables = self._contents()
        summary = "\n".join(map(clipped, [title, *sentences]))
        return "\n\n".join([summary, *(repr(table) for table in tables.values() if table)])

    def _repr_html_(self) -> str:
        title, sentences, tables = self._contents()
        sections = (
            section(f"By {table._headings[-1]}", f".{name}", table._html(), is_open=position == 0)
            for position, (name, table) in enumerate(tables.items())
            if table
        )
        return card(title, "", note(" ".join(sentences)), *sections)


def clipped(line: str) -> str:
    line = printable(line).rstrip()
    return line if len(line) <= WIDTH else line[: WIDTH - 3] + "..."


def rate(number: float | None) -> str:
    return "" if number is None else f"{number:.{1 if number >= 1 else 3}f}"


def located(line: Line) -> str:
    return f"{short_place(line.file, line.line)}  {line.text}".rstrip() if line.file else line.text
