"""Entries as files. Each is put in place by a rename, so processes share the folder with no lock."""

from __future__ import annotations

import os
import re
import stat
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from tracegrad.configuration import config
from tracegrad.disk.entries import Entry, decode, encode
from tracegrad.disk.keys import is_as_imported
from tracegrad.files import replacing

MOST_ENTRIES = 4096  # so that looking through them stays quick
# A process looks again at what the folder holds once it has added this share of either limit. It leaves as much free.
_SHARE = 1 / 16
_ABANDONED_AFTER = 3600  # seconds
_NAME = re.compile(r"[0-9a-f]{64}|\.[0-9a-f]+\.[0-9a-f]+\.tmp")

_added: dict[tuple[str, int], float] = {}  # by folder and limit: that share so far


class File(NamedTuple):
    used: float
    size: int
    name: str

    @property
    def is_unfinished(self) -> bool:
        return self.name.endswith(".tmp")


def folder(create: bool = False) -> str:
    """This user's folder in the cache. What it holds will be run, so nobody else may be able to write there."""
    path = os.path.join(config.cache, f"user-{os.geteuid()}")
    if create:
        os.makedirs(config.cache, 0o700, exist_ok=True)
        os.makedirs(path, 0o700, exist_ok=True)
    found = os.lstat(path)
    if not stat.S_ISDIR(found.st_mode) or not _is_ours(found):
        raise PermissionError(f"{path} is not a folder that only this user can write to")
    return path


def _is_ours(found: os.stat_result) -> bool:
    return found.st_uid == os.geteuid() and not found.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _is_private_file(found: os.stat_result) -> bool:
    return stat.S_ISREG(found.st_mode) and _is_ours(found)


def read(key: str) -> Entry | None:
    """None if it is missing or damaged."""
    with suppress(OSError), open(os.path.join(folder(), key), "rb", opener=_open_at_once) as file:
        found = os.fstat(file.fileno())
        if _is_private_file(found) and found.st_size <= config.cache_size:
            return decode(key, file.read())
    return None


def _open_at_once(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK | os.O_NOFOLLOW)


def fetch(key: str | None) -> Entry | None:
    """Reads an entry, and marks it as used."""
    if key is None or (entry := read(key)) is None:
        return None
    with suppress(OSError):
        os.utime(os.path.join(folder(), key))
    return entry


def keep(key: str | None, entry: Entry) -> None:
    """Stores an entry if it can."""
    if key is None or config.cache == "off" or sum(map(len, entry.blobs)) > config.cache_size // 2:
        return
    data = encode(key, entry)
    if len(data) > config.cache_size // 2 or not is_as_imported():
        return
    with suppress(OSError):
        path = os.path.join(folder(create=True), key)
        _make_room(len(data))
        with suppress(FileNotFoundError):
            if not _is_private_file(os.lstat(path)):
                os.unlink(path)  # it must not pass on its permissions, or be followed as a link
        with replacing(path, durable=False, mode=0o600) as file:
            file.write(data)


def remembered(key: str | None, make: Callable[[], Entry]) -> tuple[Entry, bool]:
    """The entry, and whether it came from the disk."""
    if entry := fetch(key):
        return entry, True
    entry = make()
    keep(key, entry)
    return entry, False


def files() -> list[File]:
    """Those that we wrote, the most recently used first."""
    found = []
    with os.scandir(folder()) as listing:
        for item in listing:
            with suppress(FileNotFoundError):  # another process removed it
                if _NAME.fullmatch(item.name) and item.is_file(follow_symlinks=False):
                    found.append(File(item.stat().st_mtime, item.stat().st_size, item.name))
    return sorted(found, reverse=True)


def remove(file: File) -> None:
    with suppress(FileNotFoundError):
        os.unlink(os.path.join(folder(), file.name))


def _make_room(size: int) -> None:
    place = (config.cache, config.cache_size)
    _added[place] = _added.get(place, _SHARE) + max(size / config.cache_size, 1 / MOST_ENTRIES)
    if _added[place] <= _SHARE:
        return
    _added[place] = 0
    for count, file in enumerate(files(), 2):
        size += file.size
        if file.is_unfinished:
            if file.used < time.time() - _ABANDONED_AFTER:
                remove(file)
        elif max(size / config.cache_size, count / MOST_ENTRIES) > 1 - _SHARE:
            remove(file)
