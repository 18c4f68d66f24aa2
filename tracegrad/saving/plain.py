"""Python's plain values as JSON, exactly. What JSON lacks is an object with one key, which names the type."""

from __future__ import annotations

import dataclasses
import enum
import json
import math
import sys
from collections.abc import Callable
from pathlib import Path, PosixPath
from types import ModuleType
from typing import Any

import numpy as np

from tracegrad.errors import UnsupportedError
from tracegrad.saving.tensors import dtype_name, dtype_named, require_text


def encode(value: Any, *, static: bool = False) -> Any:
    """static: the value is only ever compared, so functions, classes and the like may go by their names."""
    kind = type(value)

    def each(items: Any) -> list[Any]:
        return [encode(item, static=static) for item in items]

    if value is None or kind in (bool, str):
        return value
    if kind is int:
        return value if abs(value) < 2**53 else {"int": hex(value)}
    if kind is float:
        return value if math.isfinite(value) else {"float": str(value)}
    if kind is complex:
        return {"complex": each([value.real, value.imag])}
    if kind is bytes:
        return {"bytes": value.hex()}
    if kind is PosixPath:
        return {"path": str(value)}
    if kind in (tuple, list):
        return {kind.__name__: each(value)}
    if kind in (set, frozenset):
        return {kind.__name__: sorted(each(value), key=json.dumps)}
    if kind in (range, slice):
        return {kind.__name__: each([value.start, value.stop, value.step])}
    if kind is dict:
        return {"dict": [each(pair) for pair in value.items()]}
    if isinstance(value, np.dtype):
        return {"dtype": dtype_name(value)}
    if isinstance(value, np.generic):
        array = np.asarray(value)
        return {"scalar": [dtype_name(array.dtype), array.tobytes().hex()]}
    if static and (name := name_of(value)):
        return {"name": name}
    if static and (dataclasses.is_dataclass(value) or hasattr(kind, "_fields")):
        names = getattr(kind, "_fields", None) or [field.name for field in dataclasses.fields(value)]
        return encode({name: getattr(value, name) for name in names}, static=True)
    raise UnsupportedError(f"a {kind.__name__} is not an array, a tree or a plain value")


def name_of(value: Any) -> str | None:
    """For what belongs to the program and not to its data. It has no module, so code may move."""
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if isinstance(value, getattr(sys.modules.get("logging"), "Logger", ())):
        return "logger"  # whose attributes lead to every other
    name = getattr(value, "__name__", None) if callable(value) or isinstance(value, ModuleType) else None
    return name if isinstance(name, str) else None


def _scalar(name: str, digits: str) -> np.generic:
    (scalar,) = require_text(np.frombuffer(bytes.fromhex(digits), dtype_named(name)))
    return scalar


def _collection(build: Callable[[list[Any]], Any]) -> Callable[[Any], Any]:
    return lambda items: build([decode(item) for item in items])


_DECODERS: dict[str, Callable[[Any], Any]] = {
    "int": lambda text: int(text, 16),
    "float": float,
    "complex": _collection(lambda parts: complex(*parts)),
    "bytes": bytes.fromhex,
    "path": Path,
    **{kind.__name__: _collection(kind) for kind in (tuple, list, set, frozenset)},
    "range": _collection(lambda ends: range(*ends)),
    "slice": _collection(lambda ends: slice(*ends)),
    "dict": lambda pairs: {decode(key): decode(value) for key, value in pairs},
    "dtype": dtype_named,
    "scalar": lambda pair: _scalar(*pair),
    "name": str,
}


def decode(encoded: Any) -> Any:
    """What went by its name comes back as that string: nothing is ever imported or looked up."""
    if isinstance(encoded, list):
        raise ValueError("a list has no tag")
    if not isinstance(encoded, dict):
        return encoded
    ((tag, data),) = encoded.items()
    return _DECODERS[tag](data)
