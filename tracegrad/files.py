"""Writing a file so that readers see the old one or the new one, and never a part."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO


@contextmanager
def replacing(path: str | os.PathLike[str], *, durable: bool = True, mode: int | None = None) -> Iterator[BinaryIO]:
    """A new file beside `path`, which takes its place if the block ends without an exception. A link is followed.

    durable: the file is on the disk when the block ends, so that it survives a power cut too
    mode: the permissions, less the umask's, if there is no old file to take them from
    """
    target = os.path.realpath(path)
    folder, name = os.path.split(target)
    # The name is cut so that a long one still fits the file system's limit.
    temporary = os.path.join(folder, f".{name[:48]}.{os.urandom(6).hex()}.tmp")
    kept = _permissions(target, path)
    first = kept if kept is not None else 0o666 if mode is None else mode
    try:
        file = open(temporary, "xb", opener=lambda file, flags: os.open(file, flags, first))  # noqa: SIM115
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    try:
        with file:
            if kept is not None:
                with suppress(OSError):  # some file systems have no permissions
                    os.chmod(temporary, kept)
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(temporary, target)
    except BaseException:
        with suppress(OSError):
            os.unlink(temporary)
        raise
    if durable:
        _sync_folder(folder)


def _permissions(target: str, path: str | os.PathLike[str]) -> int | None:
    try:
        found = os.stat(target).st_mode
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(found):
        kind = IsADirectoryError if stat.S_ISDIR(found) else OSError
        raise kind(f"{os.fspath(path)!r} is not a regular file, so it cannot be replaced by one")
    return stat.S_IMODE(found)


def _sync_folder(folder: str) -> None:
    with suppress(OSError):  # Windows and some network file systems cannot sync a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
