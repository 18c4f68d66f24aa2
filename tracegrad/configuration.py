"""Settings: attributes of `tg.config`, with defaults from `TRACEGRAD_<NAME>` in the environment."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

MODES = ("compile", "interpret")
FLOATS = ("float16", "float32", "float64")
CUDNN_MODES = ("auto", "require", "off")
LINALG_ERRORS = ("raise", "nan")
MAX_THREADS = 256


def _available_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, MAX_THREADS)


def _parse_threads(value: Any) -> int:
    if not str(value).isdecimal() or not 1 <= int(value) <= MAX_THREADS:
        raise ValueError(f"must be a whole number from 1 to {MAX_THREADS}, not {value!r}")
    return int(value)


def parse_mode(value: Any) -> str:
    if value not in MODES:
        raise ValueError(f"must be one of {', '.join(map(repr, MODES))}, not {value!r}")
    return value


def _parse_cudnn(value: Any) -> str:
    if value not in CUDNN_MODES:
        raise ValueError(f"must be one of {', '.join(map(repr, CUDNN_MODES))}, not {value!r}")
    return value


def parse_linalg_errors(value: Any) -> str:
    """Gives one of `LINALG_ERRORS` itself, which native code checks by identity."""
    if value not in LINALG_ERRORS:
        raise ValueError(f"must be one of {', '.join(map(repr, LINALG_ERRORS))}, not {value!r}")
    return LINALG_ERRORS[LINALG_ERRORS.index(value)]


def _parse_float(value: Any) -> str:
    """From a name, a dtype or a scalar type. It gives one of `FLOATS` itself, which native code checks by identity."""
    name = getattr(value, "__name__", None) or str(value)
    if name not in FLOATS:
        raise ValueError(f"must be one of {', '.join(FLOATS)}, not {value!r}")
    return FLOATS[FLOATS.index(name)]


def parse_device(value: Any) -> str:
    """Whether there is such a GPU, or a context of that name, shows only when it is used."""
    name = str(value) if hasattr(type(value), "default_stream") else value
    if not isinstance(name, str) or not name:
        raise ValueError(f'must be "cpu", "cuda", "cuda:<number>" or the name of a context, not {value!r}')
    return sys.intern(str(name))


def _parse_flag(value: Any) -> bool:
    if str(value).lower() not in ("0", "1", "false", "true"):
        raise ValueError(f"must be True or False, not {value!r}")
    return str(value).lower() in ("1", "true")


_SETTINGS: dict[str, tuple[Callable[[Any], Any], Callable[[], Any]]] = {
    "threads": (_parse_threads, _available_cores),
    "mode": (parse_mode, lambda: "compile"),
    "default_float": (_parse_float, lambda: "float64"),
    "device": (parse_device, lambda: "cpu"),
    "deterministic": (_parse_flag, lambda: False),
    "allow_tf32": (_parse_flag, lambda: False),
    "cudnn": (_parse_cudnn, lambda: "auto"),
    "warn_float64": (_parse_flag, lambda: True),
    "linalg_errors": (parse_linalg_errors, lambda: "raise"),
}
# Called after every change, by the parts that keep a setting where native code can read it.
listeners: list[Callable[[], None]] = []


class Config:
    """The process's settings. Assign to one, or change some for a block: `with tg.config(threads=1): ...`."""

    threads: int
    mode: str
    default_float: str
    device: str  # for jitted functions that have no array on a GPU, and for new shared variables
    deterministic: bool
    allow_tf32: bool
    cudnn: str
    warn_float64: bool
    linalg_errors: str  # outside `jit`, and for jitted functions that make no choice of their own

    def __init__(self) -> None:
        for name, (_, default) in _SETTINGS.items():
            variable = f"TRACEGRAD_{name.upper()}"
            text = os.environ.get(variable, "").strip()
            self._assign(name, text or default(), label=variable)

    def _assign(self, name: str, value: Any, label: str) -> None:
        if name not in _SETTINGS:
            raise AttributeError(f"there is no setting {name!r}; the settings are {', '.join(_SETTINGS)}")
        try:
            vars(self)[name] = _SETTINGS[name][0](value)
        except ValueError as error:
            raise ValueError(f"{label} {error}") from None
        for listener in listeners:
            listener()

    def __setattr__(self, name: str, value: Any) -> None:
        self._assign(name, value, label=f"config.{name}")

    @contextmanager
    def __call__(self, **settings: Any) -> Iterator[None]:
        before = {name: value for name, value in vars(self).items() if name in settings}
        try:
            for name, value in settings.items():
                setattr(self, name, value)
            yield
        finally:
            for name, value in before.items():
                setattr(self, name, value)

    def __repr__(self) -> str:
        return f"config({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"


config = Config()
