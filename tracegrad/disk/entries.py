"""An entry as bytes: a checksum, one line of JSON, and the blobs. The checksum covers the key too."""

from __future__ import annotations

import hashlib
import itertools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

_CHECKSUM_BYTES = 32


class Entry(NamedTuple):
    title: str  # for people
    blobs: Sequence[bytes | memoryview]
    facts: Any = None  # whatever JSON can hold


def encode(key: str, entry: Entry) -> bytes:
    header = json.dumps([entry.title, [*map(len, entry.blobs)], entry.facts]).encode()
    body = b"".join([header, b"\n", *entry.blobs])
    return _checksum(key, body) + body


def decode(key: str, data: bytes) -> Entry | None:
    """None unless `data` is what `encode` gave for this key."""
    body = data[_CHECKSUM_BYTES:]
    if data[:_CHECKSUM_BYTES] != _checksum(key, body):
        return None
    start = body.index(b"\n") + 1
    title, sizes, facts = json.loads(body[:start])
    edges = itertools.accumulate(sizes, initial=start)
    return Entry(title, [body[low:high] for low, high in itertools.pairwise(edges)], facts)


def _checksum(key: str, body: bytes) -> bytes:
    digest = hashlib.sha256(key.encode())
    digest.update(body)
    return digest.digest()
