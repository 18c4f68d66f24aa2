"""The pieces that every display is made of. Arguments are plain text, unless their type is `Html`."""

from __future__ import annotations

import html
from collections.abc import Iterable, Sequence
from typing import NewType

from tracegrad.places import printable

Html = NewType("Html", str)

# Each colour is translucent or mixed with the page's own text colour, so one sheet suits light and dark themes.
_STYLE = """
.tg{--tg-rule:rgba(128,128,128,.3);--tg-mono:ui-monospace,Menlo,Consolas,"DejaVu Sans Mono",monospace;
display:inline-block;box-sizing:border-box;min-width:min(24em,100%);max-width:100%;margin:2px 0;vertical-align:top;
border:1px solid var(--tg-rule);border-radius:6px;font:13px/1.45 system-ui,sans-serif;text-align:left}
.tg .tg-head{padding:6px 12px;background:rgba(128,128,128,.1);overflow-wrap:anywhere}
.tg .tg-head b{font-family:var(--tg-mono);margin-right:.7em}
.tg .tg-dim,.tg .tg-comment{opacity:.68}
.tg .tg-note{padding:6px 12px;opacity:.75;max-width:60em}
.tg details{border-top:1px solid var(--tg-rule);margin:0}
.tg summary{display:list-item;padding:5px 12px;cursor:pointer}
.tg summary b{margin-right:.7em;font-weight:600}
.tg details details{margin-left:12px}
.tg .tg-scroll{overflow:auto;max-height:36em;padding:6px 12px}
.tg .tg-scroll pre{margin:0;padding:0;border:0;background:none;color:inherit;white-space:pre;overflow:visible;
font:12px/1.5 var(--tg-mono)}
.tg .tg-scroll table{margin:0;border:0;border-collapse:collapse;table-layout:auto;color:inherit;
font:12px/1.5 var(--tg-mono)}
.tg .tg-scroll table tbody tr{background:none;border:0}
.tg .tg-scroll table :is(td,th){padding:1px 1.2em 1px 0;border:0;text-align:left;white-space:pre;max-width:none}
.tg .tg-scroll table th{font-weight:400;opacity:.68}
.tg .tg-scroll .tg-numbers :is(td,th){text-align:right}
.tg .tg-picture{overflow:auto;max-height:64em;padding:8px 12px;text-align:center}
.tg .tg-picture svg{max-width:none;height:auto}
.tg .tg-picture text{fill:currentColor}
.tg .tg-picture text[fill]{opacity:.7}
.tg .tg-keyword{color:color-mix(in srgb,#a855f7 70%,currentColor)}
.tg .tg-operation{color:color-mix(in srgb,#2f81f7 72%,currentColor);font-weight:600}
.tg .tg-type{color:color-mix(in srgb,#10a37f 70%,currentColor)}
.tg .tg-number{color:color-mix(in srgb,#e8790c 72%,currentColor)}
""".replace("\n", "")


def escape(text: str) -> Html:
    """Jupyter would typeset what lies between dollar signs, were it not for the classes that `card` sets."""
    return Html(html.escape(printable(text)))


def card(title: str, subtitle: str, *parts: Html) -> Html:
    """A whole display."""
    head = f'<div class="tg-head"><b>{escape(title)}</b> <span class="tg-dim">{escape(subtitle)}</span></div>'
    return Html(f'<style>{_STYLE}</style><div class="tg tex2jax_ignore mathjax_ignore">{head}{"".join(parts)}</div>')


def section(title: str, subtitle: str, *parts: Html, is_open: bool = False) -> Html:
    """One that folds."""
    summary = f'<summary><b>{escape(title)}</b> <span class="tg-dim">{escape(subtitle)}</span></summary>'
    return Html(f"<details{' open' * is_open}>{summary}{''.join(parts)}</details>")


def note(text: str) -> Html:
    return Html(f'<div class="tg-note">{escape(text)}</div>')


def table(rows: Iterable[Sequence[str]], header: Sequence[str] = (), *, of_numbers: bool = False) -> Html:
    """The first cell of each row is its heading."""

    def cells(tag: str, texts: Sequence[str]) -> str:
        return "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts)

    lines = [cells("th", header)] * bool(header) + [cells("th", row[:1]) + cells("td", row[1:]) for row in rows]
    body = "".join(f"<tr>{line}</tr>" for line in lines)
    kind = ' class="tg-numbers"' * of_numbers
    return Html(f'<div class="tg-scroll"><table{kind}><tbody>{body}</tbody></table></div>')


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def shortened(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"
