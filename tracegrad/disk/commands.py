"""`python -m tracegrad cache list|clear`."""

from __future__ import annotations

import time
from collections.abc import Iterator

from tracegrad.configuration import config
from tracegrad.disk import store
from tracegrad.places import printable
from tracegrad.units import byte_size


def listing() -> Iterator[str]:
    files = _files()
    for file in files:
        entry = None if file.is_unfinished else store.read(file.name)
        title = entry.title if entry else "(unfinished)" if file.is_unfinished else "(damaged)"
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(file.used))
        yield f"{used}  {byte_size(file.size):>9}  {printable(title)}"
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
    if config.cache == "off":
        return "off"
    return f"{_count(files)} of at most {byte_size(config.cache_size)} in {config.cache}"


def _count(files: list[store.File]) -> str:
    return f"{len(files)} {'entry' if len(files) == 1 else 'entries'}, {byte_size(sum(file.size for file in files))}"
