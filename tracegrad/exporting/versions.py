"""The versions of the format, and the way from each to the next."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tracegrad.exporting.schema import POSITIVE, Malformed, expect

KIND, VERSION = "function", 1

# MIGRATIONS[n] rewrites the JSON and the arrays of version n, in place, as those of version n + 1. So the reader knows
# only the newest. Each version keeps its sample in tests/exporting/samples/.
MIGRATIONS: dict[int, Callable[[dict[str, Any], dict[str, np.ndarray]], None]] = {}


def upgrade(contents: Any, arrays: dict[str, np.ndarray]) -> None:
    expect(type(contents) is dict and "version" in contents, "an object with a version", contents)
    version = POSITIVE.read(contents["version"], None)
    if version > VERSION:  # as in a newer release's pickle
        raise Malformed(
            f"the function has format version {version}, and this tracegrad reads up to {VERSION}; upgrade tracegrad"
        )
    for older in range(version, VERSION):
        MIGRATIONS[older](contents, arrays)
    contents["version"] = VERSION
