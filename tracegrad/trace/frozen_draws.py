"""Warns of `numpy.random` in a function that is traced once and run many times, where a draw would be frozen.

Nothing is patched. The generators that the function can reach are compared before and after it runs.
"""

from __future__ import annotations

import dis
import functools
import sys
import sysconfig
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from itertools import chain, islice
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from tracegrad.trace.source import _is_library, user_line

_MESSAGE = (
    "numpy.random is used while this function is traced, so its draw is frozen: every call or step gets the same "
    "numbers; use tg.random, or pass the numbers as an argument"
)
_MOST_OBJECTS, _MOST_ITEMS = 1000, 32
_CONSTRUCTORS = frozenset(("default_rng", "RandomState", "PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64"))
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))

Line = tuple[str, int]
# The lines that have had their warning since the outermost watch began.
_warned: ContextVar[set[Line] | None] = ContextVar("warned", default=None)


@contextmanager
def warning_of_draws(function: Callable[..., Any]) -> Iterator[None]:
    reach = _Reach(function)
    before = {generator: _state(generator) for generator in reach.generators}
    warned = _warned.get()
    warned = set() if warned is None else warned
    token = _warned.set(warned)
    try:
        yield
    finally:
        _warned.reset(token)
    if warned or "numpy.random" not in sys.modules:
        return
    used = [reach.generators[generator] for generator, state in before.items() if _state(generator) != state]
    if line := reach.first_use(set().union(*used)) if used else reach.unseeded_draw(was_imported=bool(before)):
        warned.add(line)
        warnings.warn_explicit(_MESSAGE, RuntimeWarning, *line)


def _state(generator: Any) -> Any:
    """A `RandomState` makes normal numbers in pairs, and gives the second without asking its bit generator."""
    legacy = sys.modules["numpy.random"].RandomState
    return _comparable(legacy.get_state(generator, False) if issubclass(type(generator), legacy) else generator.state)


def _comparable(state: Any) -> Any:
    if isinstance(state, dict):
        return [*map(_comparable, state.values())]
    return state.tobytes() if isinstance(state, np.ndarray) else state


def _is_users(file: str | None) -> bool:
    return not (file and (_is_library(file) or file.startswith(_INSTALLED)))


def _entries(mapping: dict[Any, Any], most: int | None = None) -> list[tuple[Any, Any]]:
    """Neither a thread nor the collector can change the dict during a pass, which runs in C and allocates no object.

    `chain` puts off the start of the pass until the list and the slice exist.
    """
    keys, values = (list(islice(chain(view(mapping)), most)) for view in (dict.keys, dict.values))
    return list(zip(keys, values, strict=False))


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


class _Reach:
    """The user's code that a function leads to, nearest first, and the generators, with the names they go by."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.codes: list[CodeType] = []
        self.names: set[str] = set()
        self.generators: dict[Any, set[str]] = {}
        if random := sys.modules.get("numpy.random"):
            self.generators[random.random.__self__] = {"random"}
        pending = deque([("", function)])
        seen: dict[int, Any] = {}
        while pending and len(seen) < _MOST_OBJECTS:
            name, value = pending.popleft()
            if generator := random and _generator(random, value):
                self.generators.setdefault(generator, set()).add(name)
            elif id(value) not in seen:
                seen[id(value)] = value
                pending.extend(self._parts(name, value))

    def _parts(self, name: str, value: Any) -> list[tuple[str, Any]]:
        """It goes by `type`, not `isinstance`, and reads no property, so that none of the user's code runs."""
        kind = type(value)
        if kind is FunctionType:
            return self._variables(value)
        if kind is MethodType:
            return [(name, value.__func__), (name, value.__self__)]
        if kind.__module__ == "tracegrad.numpy.mirror":
            return [(name, value._function)]
        if issubclass(kind, functools.partial):
            return [*((name, part) for part in (value.func, *value.args)), *value.keywords.items()]
        if issubclass(kind, list | tuple):
            return [
                (name, item)
                for item in (list if issubclass(kind, list) else tuple).__getitem__(value, slice(_MOST_ITEMS))
            ]
        if issubclass(kind, dict):
            return [(key if type(key) is str else name, item) for key, item in _entries(value, _MOST_ITEMS)]
        if kind is ModuleType:
            return self._mentioned(vars(value)) if _is_users(vars(value).get("__file__", _INSTALLED[0])) else []
        if issubclass(kind, type):
            home = getattr(sys.modules.get(value.__module__), "__file__", None)
            is_ours = value.__module__ != "builtins" and _is_users(home)
            return [*vars(value).copy().items(), *((name, base) for base in value.__bases__)] if is_ours else []
        try:
            return [*_entries(object.__getattribute__(value, "__dict__")), (name, kind)]
        except (AttributeError, TypeError):
            return []

    def _mentioned(self, variables: dict[str, Any]) -> list[tuple[str, Any]]:
        return [(name, variables[name]) for name in sorted(self.names & variables.keys())]

    def _variables(self, function: FunctionType) -> list[tuple[str, Any]]:
        code, variables = function.__code__, dict(function.__kwdefaults__ or {})
        variables.update(
            zip(reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ()), strict=False)
        )
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # not assigned yet
                variables[name] = cell.cell_contents
        if _is_users(code.co_filename):
            self.codes += _nested(code)
            names = dict.fromkeys(name for part in _nested(code) for name in part.co_names)
            self.names.update(names)
            variables.update((name, function.__globals__[name]) for name in names if name in function.__globals__)
        return list(variables.items())

    def first_use(self, names: set[str]) -> Line:
        """Where a generator is named; failing that, where a method of one may be called."""
        methods = {name for name in dir(sys.modules["numpy.random"].Generator) if not name.startswith("_")}
        return self._first_mention(names) or self._first_mention(methods) or user_line()

    def _first_mention(self, names: set[str]) -> Line | None:
        for code in self.codes:
            for instruction in dis.get_instructions(code):
                if (
                    instruction.opname.startswith("LOAD")
                    and type(instruction.argval) is str
                    and instruction.argval in names
                ):
                    return _line(code, instruction)
        return None

    def unseeded_draw(self, was_imported: bool) -> Line | None:
        """Where there is no earlier state to compare with, the code itself is the evidence."""
        for code in self.codes:
            if _CONSTRUCTORS.isdisjoint(code.co_names) and (was_imported or "random" not in code.co_names):
                continue
            steps = [step for step in dis.get_instructions(code) if step.opname not in ("PRECALL", "PUSH_NULL")]
            for owner, first, second in zip(steps, steps[1:], steps[2:], strict=False):
                is_unseeded = first.argval in tuple(_CONSTRUCTORS) and (second.opname, second.arg) == ("CALL", 0)
                is_global = not was_imported and _is_global_draw(owner.argval, first.argval, second.argval)
                if is_unseeded or is_global:
                    return _line(code, first)
        return None


def _line(code: CodeType, instruction: dis.Instruction) -> Line:
    return code.co_filename, (instruction.positions and instruction.positions.lineno) or code.co_firstlineno


def _is_global_draw(package: Any, module: Any, name: Any) -> bool:
    return (
        package in ("np", "numpy", "tnp")
        and module == "random"
        and hasattr(sys.modules["numpy.random"].RandomState, str(name))
    )


def _generator(random: ModuleType, value: Any) -> Any:
    """What holds the state of a generator, or of one of its bound methods."""
    if type(value) in (MethodType, BuiltinMethodType):
        value = value.__self__
    if issubclass(type(value), random.Generator):
        return value._bit_generator
    return value if issubclass(type(value), random.BitGenerator | random.RandomState) else None
