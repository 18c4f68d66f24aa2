"""`python -m tracegrad cache list|clear`."""

from __future__ import annotations

import time
from collections.abc import Iterator

from tracegrad.configuration import config
from tracegrad.disk import store


def listing() -> Iterator[str]:
    files = _files()
    for file in files:
        entry = None if file.is_unfinished else store.read(file.name)
        title = entry.title if entry else "(unfinished)" if file.is_unfinished else "(damaged)"
        shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in title)
        yield f"{time.strftime('%Y-%m-%d %H:%M', time.localtime(file.used))}  {_size(file.size):>9}  {shown}"
    yield _total(files)


def clear() -> Iterator[str]:
    files = _files()
    for file in files:
        store.remove(file)
    yield _total(files) if config.cache == "off" else f"removed {_count(files)} from {config.cache}"


def _files() -> list[store.File]:
    try:
        return [] if config.cache == "off" else store.files()
    except FileNotFoundError:
        return []


def _total(files: list[store.File]) -> str:
    return (
        "off" if config.cache == "off" else f"{_count(files)} of at most {_size(config.cache_size)} in {config.cache}"
    )


def _count(files: list[store.File]) -> str:
    return f"{len(files)} {'entry' if len(files) == 1 else 'entries'}, {_size(sum(file.size for file in files))}"


def _size(count: int) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"
