"""Keys that tell immutable values apart by type and bit pattern, which `==` does not: 0.0 and -0.0, 1 and True, NaN."""

from __future__ import annotations

import struct
from typing import Any, TypeAlias

import numpy as np

Key: TypeAlias = object  # hashable
_EXACT = frozenset({type(None), type(...), bool, int, str, bytes})


def value_key(value: Any) -> Key | None:
    """None for anything that could change, or that is known only by its identity."""
    kind = type(value)
    if kind in _EXACT:
        return kind, value
    if kind is float or kind is complex:
        return kind, struct.pack("dd", value.real, value.imag)
    if kind is range or kind is slice:
        return _composite_key(kind, (value.start, value.stop, value.step))
    if kind is tuple or kind is frozenset:
        return _composite_key(kind, value)
    if issubclass(kind, np.dtype):
        return kind, value
    if issubclass(kind, np.generic) and kind is not np.void:
        return kind, value.dtype, value.tobytes()
    return None


def _composite_key(kind: type, parts: Any) -> Key | None:
    keys = tuple(map(value_key, parts))
    return None if None in keys else (kind, keys)


def contents_key(array: np.ndarray) -> Key:
    """What an array holds now."""
    import hashlib  # slow to import, and not always needed

    return array.dtype, array.shape, hashlib.sha256(np.asarray(array).tobytes()).digest()
