"""Code as highlighted text: graphs, loops, LLVM, assembly and PTX."""

from __future__ import annotations

import re
from typing import Any

from tracegrad.display.style import Html, card, counted, escape, note, shortened

MOST_LINES = 1000
_LONGEST_LINE = 400

_TYPE = r"\b(?:[fiuc]\d+|bf16|bool)\b"
_NUMBER = r"(?<![\w%.$@])-?(?:0[xfd][\dA-Fa-f]+|\d+\.?\d*(?:e[-+]?\d+)?|inf|nan)(?![\w.])"
_STRING = r"'(?:\\.|[^'\\])*'" + r'|"(?:\\.|[^"\\])*"'
# By language, a pattern for each of the style sheet's classes. The first that matches wins.
_TOKENS = {
    "graph": {
        "text": _STRING,
        "comment": r"# .*",
        "keyword": r"^ *(?:return\b|[\w.]+(?=\(.*\):$))",
        "type": _TYPE + r"\[[^\]]*\]",
        "operation": r"\b\w+(?=\()",
    },
    "loops": {
        "comment": r"# .*",
        "keyword": r"^ *(?:kernel in|scratch|for|let|check|repeat|carry|case|followed in)\b",
        "type": _TYPE + r"(?=[\[(])",
        "operation": r"\b\w+(?=\()|@",
    },
    "LLVM IR": {
        "text": _STRING,
        "comment": r";.*",
        "keyword": r"^(?:define|declare|attributes|target|[\w.]+:)",
        "type": r"<\d+ x \w+>|(?<![%.])\b(?:i\d+|half|float|double|ptr|void)\b",
        "operation": r"(?<== )[a-z]+\b|^ +[a-z]+\b",
    },
    "assembly": {"comment": r"(?:#(?![-\d])|//).*", "keyword": r"^[\w.$]+:|^ +\.\w+", "operation": r"^ +[a-z][\w.]*"},
    "PTX": {"comment": r"//.*", "keyword": r"^[\w.$]+:|^ *\.\w+", "operation": r"^ +[a-z][\w.:]*"},
}


class Listing(str):
    """A string of code, which a notebook highlights."""

    language: str

    @classmethod
    def of(cls, text: str, language: str) -> Listing:
        listing = cls(text)
        listing.language = language
        return listing

    @property
    def extent(self) -> str:
        return counted(len(self.splitlines()), "line")

    def _repr_html_(self) -> str:
        return card(self.language, self.extent, highlighted(self, self.language))

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


def highlighted(text: str, language: str) -> Html:
    tokens = {**_TOKENS[language], "number": _NUMBER}
    pattern = re.compile("|".join(f"(?P<{kind}>{token})" for kind, token in tokens.items()))
    lines = text.rstrip("\n").split("\n")
    shown = "\n".join(_line(shortened(line.expandtabs(), _LONGEST_LINE), pattern) for line in lines[:MOST_LINES])
    left_out = len(lines) - MOST_LINES
    rest = note(f"And {counted(left_out, 'more line')}, which print() shows.") if left_out > 0 else ""
    return Html(f'<div class="tg-scroll"><pre>{shown}</pre></div>{rest}')


def _line(line: str, pattern: re.Pattern[str]) -> str:
    parts, end = [], 0
    for token in pattern.finditer(line):
        parts += [escape(line[end : token.start()]), f'<span class="tg-{token.lastgroup}">{escape(token[0])}</span>']
        end = token.end()
    return "".join([*parts, escape(line[end:])])
