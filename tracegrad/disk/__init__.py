"""The disk cache: compiled code that outlives its process. Whatever is wrong with it costs time, never a result."""

from tracegrad.disk.entries import Entry
from tracegrad.disk.keys import key_for
from tracegrad.disk.store import fetch, keep, remembered

__all__ = ["Entry", "fetch", "keep", "key_for", "remembered"]
