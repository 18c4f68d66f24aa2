"""An entry's key covers what was compiled, and everything that compiled it."""

from __future__ import annotations

import hashlib
import os
import sys
import time
from functools import cache

from tracegrad import configuration
from tracegrad.configuration import config

_PACKAGE = os.path.dirname(os.path.dirname(__file__))


def key_for(*parts: object) -> str | None:
    """None if there is no cache to use. The parts count by their `str`, and must name the processor or the GPU."""
    if config.cache == "off" or (compiler := _compiler()) is None:
        return None
    digest = hashlib.sha256(compiler)
    for part in parts:
        digest.update(hashlib.sha256(str(part).encode(errors="backslashreplace")).digest())
    return digest.hexdigest()


def is_as_imported() -> bool:
    """Whether our source files are those that this process runs. After an upgrade or an edit they may not be."""
    try:
        changes = [os.stat(path).st_ctime_ns for path in _sources()]
    except OSError:
        return False
    now = time.time_ns()  # a file server's clock may be ahead
    return not any(configuration.IMPORTED_AT < change <= now for change in changes)


@cache
def _sources() -> list[str]:
    found = []
    for folder, inner, names in os.walk(_PACKAGE):
        inner[:] = set(inner) - {"__pycache__"}
        found += [os.path.join(folder, name) for name in names if name.endswith(".py")]
    return sorted(found)


@cache
def _compiler() -> bytes | None:
    import llvmlite.binding
    import numpy

    versions = (sys.version, numpy.__version__, llvmlite.__version__, llvmlite.binding.llvm_version_info)
    digest = hashlib.sha256(repr(versions).encode())
    try:
        for path in _sources():
            with open(path, "rb", buffering=0) as file:
                digest.update(os.fsencode(path[len(_PACKAGE) :]) + b"\0" + file.read() + b"\0")
    except OSError:
        return None
    return digest.digest() if _sources() and is_as_imported() else None
