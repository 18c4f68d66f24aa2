"""Where settings come from besides code: `TRACEGRAD_<NAME>` in the environment, and TOML files."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from tracegrad.configuration.values import FLAGS, SETTINGS, user_folder

# The working folder may be somebody else's download, and the cache holds machine code that gets run.
_NOT_FROM_WORKING_FOLDER = ("cache", "cache_size")
_FOLDERS = ("cache",)  # in a file, these are relative to the file


def chosen_values() -> Iterator[tuple[str, Any, str, str]]:
    """The weakest first: the setting, its value, its source, and what an error calls it."""
    for path, is_trusted in config_files().items():
        for name, value in _settings_in(path, is_trusted) if os.path.isfile(path) else ():
            yield name, value, path, f"{path}: {name}"
    for name in SETTINGS:
        if text := os.environ.get(_variable(name), "").strip():
            yield name, text, _variable(name), _variable(name)
    _warn_of_unknown_variables()


def _variable(name: str) -> str:
    return f"TRACEGRAD_{name.upper()}"


def advice_for(wrong: str, names: Iterable[str]) -> str:
    import difflib

    known = {name.lower().removeprefix("tracegrad_"): name for name in names}
    nearest = difflib.get_close_matches(wrong.lower().removeprefix("tracegrad_"), known, n=1)
    return f"did you mean {known[nearest[0]]}?" if nearest else f"the settings are {', '.join(known.values())}"


def _warn_of_unknown_variables() -> None:
    known = [*map(_variable, dict.fromkeys([*SETTINGS, "config"]))]
    for variable in os.environ:
        if variable.startswith("TRACEGRAD_") and not variable.startswith("TRACEGRAD_TEST_") and variable not in known:
            warnings.warn(f"{variable} is not a setting, and is ignored; {advice_for(variable, known)}", stacklevel=4)


def config_files() -> dict[str, bool]:
    """The files that are read if they exist, the weakest first; and for each, whether the user chose it."""
    named = os.environ.get("TRACEGRAD_CONFIG", "").strip()
    if named == "off":
        return {}
    folder = user_folder("XDG_CONFIG_HOME", "~/.config")
    files = {os.path.join(folder, "config.toml"): True} if folder else {}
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
    except (ValueError, RecursionError) as error:  # Python's limits on digits and on nesting are not tomllib's errors
        raise ValueError(
            f'{path} is not valid TOML: {error}; write lines like cudnn = "off", allow_tf32 = true'
        ) from None
    for name, value in table.items():
        if name in _NOT_FROM_WORKING_FOLDER and not is_trusted:
            raise ValueError(
                f"{path}: {name} cannot be set from the working folder; set {_variable(name)}, "
                "or trust this file with TRACEGRAD_CONFIG=tracegrad.toml"
            )
        if name not in SETTINGS:
            advice = f"remove the heading [{name}]" if isinstance(value, dict) else advice_for(name, SETTINGS)
            raise ValueError(f"{path}: there is no setting {name!r}; {advice}")
        if name in _FOLDERS and isinstance(value, str) and value.lower() not in ("", *FLAGS) and "\0" not in value:
            value = os.path.join(os.path.dirname(path), os.path.expanduser(value))
        yield name, value
