"""Reads HTML as a browser would."""

import shutil
from html.parser import HTMLParser

# With Graphviz, graphs must come out as pictures, and without it as listings. `.ci/run` installs it.
HAS_DOT = shutil.which("dot") is not None

_HTML = {"style", "div", "b", "span", "details", "summary", "pre", "table", "tbody", "tr", "th", "td"}
_SVG = {"svg", "g", "path", "polygon", "text"}


class Page(HTMLParser):
    """Checks that it has only our own tags, all closed, and nothing that runs or fetches."""

    def __init__(self, html):
        super().__init__()
        self.text, self.picture, self.rows, self.open = "", [], [], []
        self.feed(html)
        self.close()
        assert not self.open

    def handle_starttag(self, tag, attributes):
        assert tag in _HTML | _SVG
        assert not [name for name, _ in attributes if name.startswith("on") or name.endswith(("href", "src"))]
        self.open.append(tag)
        if tag == "tr":
            self.rows.append([])
        if tag in ("th", "td"):
            self.rows[-1].append("")

    def handle_endtag(self, tag):
        assert self.open.pop() == tag

    def handle_data(self, data):
        if self.open[-1:] == ["style"]:
            assert "url(" not in data and "@import" not in data
            return
        self.text += data
        if self.open[-1:] == ["text"]:
            self.picture.append(data.replace("\xa0", " "))
        if self.open[-1:] in (["th"], ["td"]):
            self.rows[-1][-1] += data


def shown(thing):
    return Page(thing._repr_html_())
