"""Settings: attributes of `tg.config`, set in code, or else by `TRACEGRAD_<NAME>`, or else by a TOML file."""

from __future__ import annotations

import importlib
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, TypeVar

from tracegrad.configuration.sources import advice_for, chosen_values
from tracegrad.configuration.values import MAX_THREADS, SETTINGS, usable_cores

__all__ = ["IMPORTED_AT", "Config", "config", "limit_default_threads", "listeners", "usable_cores"]

F = TypeVar("F", bound=Callable[..., Any])

IMPORTED_AT = time.time_ns()
# Called after every change, by the parts that keep a setting where native code can read it.
listeners: list[Callable[[], None]] = []


def limit_default_threads(count: int) -> None:
    """To this process's share of a machine. A number that the user chose stays."""
    SETTINGS["threads"] = (SETTINGS["threads"][0], lambda: min(count, MAX_THREADS))
    if config._sources["threads"] == "default":
        config._assign("threads", min(count, MAX_THREADS), "default", label="threads")


class _Block:
    """As a statement, `tg.config(threads=1)` looks like a switch, so one that is never used warns."""

    def __init__(self, context: Any, where: tuple[str, int]) -> None:
        self._context = context
        self._unused_at: tuple[str, int] | None = where

    def __call__(self, function: F) -> F:
        self._unused_at = None
        return self._context(function)

    def __enter__(self) -> None:
        self._unused_at = None
        self._context.__enter__()

    def __exit__(self, *error: object) -> None:
        self._context.__exit__(*error)

    def __del__(self) -> None:
        if self._unused_at:
            message = "this has changed no setting; write `with tg.config(...):`, or assign to an attribute"
            warnings.warn_explicit(message, RuntimeWarning, *self._unused_at)


class Config:
    """The process's settings. Assign to one, or change some for a block: `with tg.config(threads=1): ...`.

    Printing it shows where each value came from.
    """

    __slots__ = ("__dict__", "_sources")  # the dict holds just the settings, and native code reads it
    _sources: dict[str, str]

    threads: int
    mode: str
    default_float: str
    device: str  # for jitted functions that have no array on a GPU, and for new shared variables
    deterministic: bool
    allow_tf32: bool
    cudnn: str
    warn_float64: str | bool  # "auto" warns only on a GPU
    linalg_errors: str  # outside `jit`, and for jitted functions that make no choice of their own
    include_passes: tuple[str, ...]
    exclude_passes: tuple[str, ...]
    progress: bool  # whether a long compilation shows itself, in a notebook or on a terminal
    cache: str  # a folder for compiled code, or "off"
    cache_size: int  # bytes

    def __init__(self) -> None:
        object.__setattr__(self, "_sources", {})
        for name, (_, default) in SETTINGS.items():
            self._assign(name, default(), "default", label=name)
        for chosen in chosen_values():
            self._assign(*chosen)

    def _assign(self, name: str, value: Any, source: str, label: str) -> None:
        if name not in SETTINGS:
            raise AttributeError(f"there is no setting {name!r}; {advice_for(name, SETTINGS)}")
        try:
            value = SETTINGS[name][0](value)
        except ValueError as error:
            raise ValueError(f"{label} {error}") from None
        # Only a higher layer knows the passes. Names from elsewhere wait for a call, by when users' rules exist too.
        if name.endswith("_passes") and source == "code" and value:
            importlib.import_module("tracegrad.transforms.jit.settings").require_known(label, value)
        vars(self)[name] = value
        self._sources[name] = source
        for listener in listeners:
            listener()

    def __setattr__(self, name: str, value: Any) -> None:
        self._assign(name, value, "code", label=f"config.{name}")

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"config.{name} cannot be deleted; to change it for a while, use `with tg.config(...)`")

    def __call__(self, **settings: Any) -> _Block:
        """Changes these settings for a `with` block, or for each call of a function that it decorates."""
        caller = sys._getframe(1)
        return _Block(self._changed(settings), (caller.f_code.co_filename, caller.f_lineno))

    @contextmanager
    def _changed(self, settings: dict[str, Any]) -> Iterator[None]:
        before = [(name, value, self._sources[name]) for name, value in vars(self).items() if name in settings]
        try:
            for name, value in settings.items():
                setattr(self, name, value)
            yield
        finally:
            for name, value, source in before:
                is_default_threads = (name, source) == ("threads", "default")  # which joining a job changes
                self._assign(name, SETTINGS[name][1]() if is_default_threads else value, source, label=name)

    def __getstate__(self) -> tuple[dict[str, Any], dict[str, str]]:
        return dict(vars(self)), dict(self._sources)

    def __setstate__(self, state: tuple[dict[str, Any], dict[str, str]]) -> None:
        vars(self).update(state[0])
        object.__setattr__(self, "_sources", state[1])

    def __repr__(self) -> str:
        return f"config({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"

    def __str__(self) -> str:
        names = max(map(len, vars(self)))
        return "\n".join(f"{name:{names}}  {value!r:12}  ({self._sources[name]})" for name, value in vars(self).items())


try:
    config = Config()
except ValueError as error:
    # `python -m tracegrad` imports the package before any code of the command's own could catch this.
    if sys.argv[:1] == ["-m"] and sys.orig_argv[-len(sys.argv)].removeprefix("-m") == "tracegrad":
        sys.exit(f"tracegrad: {error}")
    raise
