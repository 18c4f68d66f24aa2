"""Settings: attributes of `tg.config`, set in code, or else by `TRACEGRAD_<NAME>`, or else by a TOML file."""

from __future__ import annotations

import importlib
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

MODES = ("compile", "interpret", "debug")
FLOATS = ("float16", "float32", "float64")
CUDNN_MODES = ("auto", "require", "off")
LINALG_ERRORS = ("raise", "nan")
MAX_THREADS = 256
IMPORTED_AT = time.time_ns()
_UNITS = {"b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "kib": 1 << 10, "mib": 1 << 20, "gib": 1 << 30}
_FLAGS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)


def usable_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def available_cores() -> int:
    return min(len(usable_cores()), MAX_THREADS)


def limit_default_threads(count: int) -> None:
    """To this process's share of a machine. A number that the user chose stays."""
    _SETTINGS["threads"] = (_parse_threads, lambda: min(count, MAX_THREADS))
    if config._sources["threads"] == "default":
        config._assign("threads", min(count, MAX_THREADS), "default", label="threads")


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


def parse_names(value: Any) -> tuple[str, ...]:
    parts = value.split(",") if isinstance(value, str) else list(value) if isinstance(value, Iterable) else [value]
    if not all(isinstance(part, str) for part in parts):
        raise ValueError(f'must be names of passes, such as ("fusion", "hoist"), not {value!r}')
    return tuple(sorted({part.strip() for part in parts} - {""}))


def _parse_flag(value: Any) -> bool:
    if str(value).lower() not in _FLAGS:
        raise ValueError(f"must be True or False, not {value!r}")
    return _FLAGS[str(value).lower()]


def _parse_float64_check(value: Any) -> str | bool:
    if str(value).lower() in _FLAGS:
        return _parse_flag(value) and "warn"
    if value not in ("auto", "warn", "raise"):
        raise ValueError(f"must be 'auto', 'warn', 'raise' or False, not {value!r}")
    return value


def _user_cache() -> str:
    home = os.environ.get("XDG_CACHE_HOME", "")
    if not os.path.isabs(home):
        home = os.path.expanduser("~/Library/Caches" if sys.platform == "darwin" else "~/.cache")
    return os.path.join(home, "tracegrad") if os.path.isabs(home) else "off"


def _parse_cache(value: Any) -> str:
    """Words that look like a switch are one, and never a folder of that name."""
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if isinstance(text, str | bool) and str(text).lower() in _FLAGS:
        return _user_cache() if _parse_flag(text) else "off"
    if not isinstance(text, str) or not text or "\0" in text:
        raise ValueError(f'must be a folder or "off", not {value!r}')
    return os.path.abspath(os.path.expanduser(text))


def _parse_bytes(value: Any) -> int:
    text = str(value).lower()
    number = text.rstrip("bgikm")
    unit = _UNITS.get(text[len(number) :] or "b", 0)
    size = int(float(number) * unit) if number.strip().replace(".", "", 1).isdecimal() else 0
    if size < 1:
        raise ValueError(f'must be a positive number of bytes, or a size such as "500 MB" or "2 GiB", not {value!r}')
    return size


_SETTINGS: dict[str, tuple[Callable[[Any], Any], Callable[[], Any]]] = {
    "threads": (_parse_threads, available_cores),
    "mode": (parse_mode, lambda: "compile"),
    "default_float": (_parse_float, lambda: "float64"),
    "device": (parse_device, lambda: "cpu"),
    "deterministic": (_parse_flag, lambda: False),
    "allow_tf32": (_parse_flag, lambda: False),
    "cudnn": (_parse_cudnn, lambda: "auto"),
    "warn_float64": (_parse_float64_check, lambda: "auto"),
    "linalg_errors": (parse_linalg_errors, lambda: "raise"),
    "include_passes": (parse_names, tuple),
    "exclude_passes": (parse_names, tuple),
    "progress": (_parse_flag, lambda: True),
    "cache": (_parse_cache, _user_cache),
    "cache_size": (_parse_bytes, lambda: "500 MB"),
}
# The working folder may be somebody else's download, and the cache holds machine code that gets run.
_NOT_FROM_WORKING_FOLDER = ("cache", "cache_size")
_FOLDERS = ("cache",)  # in a file, these are relative to the file
# Called after every change, by the parts that keep a setting where native code can read it.
listeners: list[Callable[[], None]] = []


def _variable(name: str) -> str:
    return f"TRACEGRAD_{name.upper()}"


def _advice(wrong: str, names: Iterable[str]) -> str:
    import difflib

    known = {name.lower().removeprefix("tracegrad_"): name for name in names}
    nearest = difflib.get_close_matches(wrong.lower().removeprefix("tracegrad_"), known, n=1)
    return f"did you mean {known[nearest[0]]}?" if nearest else f"the settings are {', '.join(known.values())}"


def _warn_of_unknown_variables() -> None:
    known = [*map(_variable, dict.fromkeys([*_SETTINGS, "config"]))]
    for variable in os.environ:
        if variable.startswith("TRACEGRAD_") and not variable.startswith("TRACEGRAD_TEST_") and variable not in known:
            warnings.warn(f"{variable} is not a setting, and is ignored; {_advice(variable, known)}", stacklevel=3)


def config_files() -> dict[str, bool]:
    """The files that are read if they exist, the weakest first; and for each, whether the user chose it."""
    named = os.environ.get("TRACEGRAD_CONFIG", "").strip()
    if named == "off":
        return {}
    home = os.environ.get("XDG_CONFIG_HOME", "")
    home = home if os.path.isabs(home) else os.path.expanduser("~/.config")
    files = {os.path.join(home, "tracegrad", "config.toml"): True} if os.path.isabs(home) else {}
    if os.path.isfile("tracegrad.toml"):
        files[os.path.abspath("tracegrad.toml")] = False
    if named:
        path = os.path.abspath(os.path.expanduser(named))
        if not os.path.isfile(path):
            raise ValueError(f'TRACEGRAD_CONFIG must be the path of a file, or "off"; there is no file {path}')
        files.pop(path, None)
        files[path] = True
    return files


def _settings_in(path: str, is_trusted: bool) -> Iterator[tuple[str, Any]]:
    import tomllib

    try:
        with open(path, encoding="utf-8-sig") as file:
            table = tomllib.loads(file.read())
    except OSError as error:
        raise ValueError(f"{path} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it in that encoding") from None
    except tomllib.TOMLDecodeError as error:
        raise ValueError(
            f'{path} is not valid TOML: {error}; write lines like cudnn = "off", allow_tf32 = true'
        ) from None
    for name, value in table.items():
        if name in _NOT_FROM_WORKING_FOLDER and not is_trusted:
            raise ValueError(
                f"{path}: {name} cannot be set from the working folder; set {_variable(name)}, "
                "or trust this file with TRACEGRAD_CONFIG=tracegrad.toml"
            )
        if name not in _SETTINGS:
            advice = f"remove the heading [{name}]" if isinstance(value, dict) else _advice(name, _SETTINGS)
            raise ValueError(f"{path}: there is no setting {name!r}; {advice}")
        if name in _FOLDERS and isinstance(value, str) and value.lower() not in ("", *_FLAGS):
            value = os.path.join(os.path.dirname(path), os.path.expanduser(value))
        yield name, value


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
        for name, (_, default) in _SETTINGS.items():
            self._assign(name, default(), "default", label=name)
        for path, is_trusted in config_files().items():
            for name, value in _settings_in(path, is_trusted) if os.path.isfile(path) else ():
                self._assign(name, value, path, label=f"{path}: {name}")
        for name in _SETTINGS:
            if text := os.environ.get(_variable(name), "").strip():
                self._assign(name, text, _variable(name), label=_variable(name))
        _warn_of_unknown_variables()

    def _assign(self, name: str, value: Any, source: str, label: str) -> None:
        if name not in _SETTINGS:
            raise AttributeError(f"there is no setting {name!r}; {_advice(name, _SETTINGS)}")
        try:
            value = _SETTINGS[name][0](value)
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

    @contextmanager
    def __call__(self, **settings: Any) -> Iterator[None]:
        before = [(name, value, self._sources[name]) for name, value in vars(self).items() if name in settings]
        try:
            for name, value in settings.items():
                setattr(self, name, value)
            yield
        finally:
            for name, value, source in before:
                is_default_threads = (name, source) == ("threads", "default")  # which joining a job changes
                self._assign(name, _SETTINGS[name][1]() if is_default_threads else value, source, label=name)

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
