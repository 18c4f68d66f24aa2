"""Each setting's default, and how a value for it is checked."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable
from typing import Any

_FLOATS = ("float16", "float32", "float64")
MAX_THREADS = 256
_UNITS = {"b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12}
_UNITS |= {"kib": 1 << 10, "mib": 1 << 20, "gib": 1 << 30, "tib": 1 << 40}
FLAGS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)


def usable_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def available_cores() -> int:
    return min(len(usable_cores()), MAX_THREADS)


def _parse_threads(value: Any) -> int:
    if not str(value).isdecimal() or not 1 <= int(value) <= MAX_THREADS:
        raise ValueError(f"must be a whole number from 1 to {MAX_THREADS}, not {value!r}")
    return int(value)


def _one_of(*options: str) -> Callable[[Any], str]:
    """Its parser gives the option itself, which native code checks by identity."""

    def parse(value: Any) -> str:
        if not isinstance(value, str) or value not in options:
            raise ValueError(f"must be one of {', '.join(map(repr, options))}, not {value!r}")
        return options[options.index(value)]

    return parse


parse_mode = _one_of("compile", "interpret", "debug")
parse_linalg_errors = _one_of("raise", "nan")


def _parse_float(value: Any) -> str:
    """From a name, a dtype or a scalar type. It gives one of `_FLOATS` itself, which native code checks by identity."""
    name = getattr(value, "__name__", None) or str(value)
    if name not in _FLOATS:
        raise ValueError(f"must be one of {', '.join(_FLOATS)}, not {value!r}")
    return _FLOATS[_FLOATS.index(name)]


def parse_device(value: Any) -> str:
    """Whether there is such a GPU, or a context of that name, shows only when it is used."""
    name = str(value) if hasattr(type(value), "default_stream") else value
    if not isinstance(name, str) or not name:
        raise ValueError(f'must be "cpu", "cuda", "cuda:<number>" or the name of a context, not {value!r}')
    return sys.intern(str(name))


def parse_names(value: Any) -> tuple[str, ...]:
    is_collection = isinstance(value, Iterable) and not isinstance(value, dict)  # whose values would be ignored
    parts = value.split(",") if isinstance(value, str) else list(value) if is_collection else [value]
    if not all(isinstance(part, str) for part in parts):
        raise ValueError(f'must be names of passes, such as ("fusion", "hoist"), not {value!r}')
    return tuple(sorted({part.strip() for part in parts} - {""}))


def _parse_flag(value: Any) -> bool:
    if str(value).lower() not in FLAGS:
        raise ValueError(f"must be True or False, not {value!r}")
    return FLAGS[str(value).lower()]


def _parse_float64_check(value: Any) -> str | bool:
    if str(value).lower() in FLAGS:
        return _parse_flag(value) and "warn"
    if value not in ("auto", "warn", "raise"):
        raise ValueError(f"must be 'auto', 'warn', 'raise' or False, not {value!r}")
    return value


def user_folder(variable: str, usual: str) -> str | None:
    """Ours, inside the one that an XDG variable names, or else the `usual` one. None if the user has no home."""
    home = os.environ.get(variable, "")
    home = home if os.path.isabs(home) else os.path.expanduser(usual)
    return os.path.join(home, "tracegrad") if os.path.isabs(home) else None


def _user_cache() -> str:
    return user_folder("XDG_CACHE_HOME", "~/Library/Caches" if sys.platform == "darwin" else "~/.cache") or "off"


def _parse_cache(value: Any) -> str:
    """Words that look like a switch are one, and never a folder of that name."""
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if isinstance(text, str | bool) and str(text).lower() in FLAGS:
        return _user_cache() if _parse_flag(text) else "off"
    if not isinstance(text, str) or not text or "\0" in text:
        raise ValueError(f'must be a folder or "off", not {value!r}')
    return os.path.abspath(os.path.expanduser(text))


def _parse_bytes(value: Any) -> int:
    text = str(value).lower()
    number = text.rstrip("bgikmt")
    unit = _UNITS.get(text[len(number) :] or "b", 0)
    size = float(number) * unit if number.strip().replace(".", "", 1).isdecimal() else 0
    if not 1 <= size < 2**63:
        raise ValueError(f'must be a positive number of bytes, or a size such as "500 MB" or "2 GiB", not {value!r}')
    return int(size)


SETTINGS: dict[str, tuple[Callable[[Any], Any], Callable[[], Any]]] = {
    "threads": (_parse_threads, available_cores),
    "mode": (parse_mode, lambda: "compile"),
    "default_float": (_parse_float, lambda: "float64"),
    "device": (parse_device, lambda: "cpu"),
    "deterministic": (_parse_flag, lambda: False),
    "allow_tf32": (_parse_flag, lambda: False),
    "cudnn": (_one_of("auto", "require", "off"), lambda: "auto"),
    "warn_float64": (_parse_float64_check, lambda: "auto"),
    "linalg_errors": (parse_linalg_errors, lambda: "raise"),
    "include_passes": (parse_names, tuple),
    "exclude_passes": (parse_names, tuple),
    "progress": (_parse_flag, lambda: True),
    "cache": (_parse_cache, _user_cache),
    "cache_size": (_parse_bytes, lambda: "500 MB"),
}
