"""`export` and `load_function`: one traced call of a function, as a file that needs none of its Python source."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable
from typing import Any

import numpy as np

from tracegrad.configuration import config
from tracegrad.errors import FileFormatError, TracerError
from tracegrad.exporting.describing import describe_call
from tracegrad.exporting.program import Program
from tracegrad.exporting.schema import Malformed
from tracegrad.exporting.versions import KIND, VERSION, upgrade
from tracegrad.pickling import as_call
from tracegrad.random import RandomStreams
from tracegrad.runtime.residence import named, on_host
from tracegrad.saving import container
from tracegrad.trace import Cell, active_trace, user_errors
from tracegrad.trace.cells import locked
from tracegrad.transforms.jit import Jitted, jit
from tracegrad.transforms.jit.arguments import BoundMethod
from tracegrad.transforms.jit.selection import Selection


class Exported(Jitted[..., Any]):
    """A jitted function whose body is a stored graph. `export` and `load_function` make one."""

    __slots__ = ("_arrays", "_placement", "_program", "_text")

    def __init__(self, program: Program, text: str, arrays: dict[str, np.ndarray], **placement: Any) -> None:
        def function(*args: Any, **kwargs: Any) -> Any:
            return program.trace(args, kwargs)

        function.__name__ = function.__qualname__ = program.name
        function.__signature__ = program.signature  # type: ignore[attr-defined]
        super().__init__(function, jit(function, **program.jit_options, **placement)._jit_cache.options)
        self._program, self._text, self._placement = program, text, placement
        cells = self._cells()
        self._arrays = {name: array for name, array in arrays.items() if name not in cells}

    def _cells(self) -> dict[str, Any]:
        """By the name of their array in a file."""
        return {f"capture{i}": x for i, x in enumerate(self._program.captures) if isinstance(x, Cell)}

    @property
    def state(self) -> dict[str, Any]:
        """Its own shared variables and random streams, by name. Where names repeat, they are numbered."""
        found: dict[str, Any] = {}
        for cell in self._cells().values():
            name = stem = "random" if isinstance(cell, RandomStreams) else cell.name or "shared"
            number = 0
            while name in found:
                name = f"{stem}_{(number := number + 1)}"
            found[name] = cell
        return found

    def save(self, path: container.FilePath) -> None:
        """Writes the function, with its state as it is now. An older file stays whole until the new one is."""
        _require_no_trace("save")
        cells = self._cells()
        with locked(cells.values()):
            self._program.require_state_fits()
            state = {name: on_host(cell.array) for name, cell in cells.items()}
        container.write(path, KIND, VERSION, json.loads(self._text), {**self._arrays, **state})

    def __reduce__(self) -> Any:
        return as_call("exporting:unpickled", self._text, self._arrays, self._cells(), **self._placement)


def unpickled(text: str, arrays: dict[str, np.ndarray], cells: dict[str, Any], **placement: Any) -> Exported:
    """Pickles call this by name, so it stays here. Their state stays one with whatever else was pickled with it."""
    return _built(json.loads(text), {**arrays, **cells}, **placement)


def _built(contents: Any, arrays: dict[str, Any], device: str | None, mode: str | None) -> Exported:
    upgrade(contents, arrays)
    return Exported(Program(contents, arrays, device), json.dumps(contents), arrays, device=device, mode=mode)


def _require_no_trace(name: str) -> None:
    if active_trace() is not None:
        raise TracerError(f"{name} cannot be called inside a traced function; call it outside")


def _as_jitted(function: Callable[..., Any]) -> Jitted:
    """The `self` of a method, and what a `partial` holds, become a part of the function."""
    if isinstance(function, Jitted):
        return function
    if not isinstance(function, BoundMethod) and type(function) is not functools.partial:
        return jit(function)
    cache, count = _as_jitted(function.func)._jit_cache, len(function.args)
    bound = functools.partial(cache.function, *function.args, **function.keywords)

    def shifted(selection: Selection) -> Selection:
        positions = (p if p < 0 else p - count for p in selection.positions if not 0 <= p < count)
        return selection._replace(positions=frozenset(positions))

    options, axes = cache.options, cache.options.dynamic
    axes = axes._replace(named=tuple((name, shifted(selection), chosen) for name, selection, chosen in axes.named))
    return Jitted(bound, options._replace(static=shifted(options.static), dynamic=axes))


def export(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Exported:
    """Traces `function(*args, **kwargs)`, without running it, into a function that `.save(path)` can write.

    It takes arguments like these, as far as the options of `jit` fix them. It has copies of the arrays, shared
    variables and random streams that `function` uses, as they are now.
    """
    if not callable(function):
        raise TypeError(f"export takes a function and then its arguments, not a {type(function).__name__}")
    _require_no_trace("export")
    with user_errors():
        cache = _as_jitted(function)._jit_cache
        contents, arrays = describe_call(cache, args, kwargs)
    # By way of the file's own form, so that it behaves as it will when it is loaded.
    return _built(json.loads(json.dumps(contents)), arrays, cache.options.device, cache.options.mode)


def load_function(path: container.FilePath, *, device: str | None = None, mode: str | None = None) -> Exported:
    """The function that `export(...).save(path)` wrote, with state of its own. `device` and `mode` are those of `jit`.

    The file is verified, and no Python code in it can run. It is a program all the same: load only what you trust.
    """
    _require_no_trace("load_function")
    jit(device=device, mode=mode)  # these are checked first, so that their faults are not laid to the file
    named(device or config.device)
    with container.opened(path) as file:
        contents = file.contents(KIND, VERSION)
        arrays = {name: file.read(name) for name in file.tensors}
        with file.parsing():
            try:
                return _built(contents, arrays, device, mode)
            except Malformed as error:
                raise FileFormatError(f"{file.path} is malformed: {error}") from None
