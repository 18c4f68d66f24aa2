"""`profile`: where a compiled function spends its time and memory, and what compiling it took."""

from __future__ import annotations

import inspect
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from tracegrad.configuration import config
from tracegrad.errors import TracerError
from tracegrad.profiling.readings import Run
from tracegrad.profiling.report import Profile
from tracegrad.profiling.session import Session
from tracegrad.trace import active_trace
from tracegrad.trace.inspection import inspector
from tracegrad.transforms.jit import Jitted, jit
from tracegrad.transforms.jit.reasons import name_of

_FEWEST_RUNS, _MOST_RUNS = 2, 25
_SECONDS = 0.3  # for the runs of each build


def profile(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Profile:
    """Compiles `f` afresh for these arguments, runs it several times, and reports by kernel and by source line.

    `f` is a jitted function or method, whose options apply, or a plain function. Shared variables, random streams and
    arguments end as they began. Effects, such as `debug.print`, happen once.
    """
    if not callable(f):
        raise TypeError(f"profile takes a function and then its arguments, not a {type(f).__name__}")
    if active_trace() is not None:
        raise TracerError("profile cannot run inside jit, grad or another transform; profile the outermost function")
    if inspector.get():
        raise ValueError("profile cannot run inside a tg.debug block, which changes how calls run; call it outside")
    jitted, args, kwargs = _unbound(f, args, kwargs)
    function, options = jitted._jit_cache.function, jitted._jit_cache.options
    if (mode := options.mode or config.mode) != "compile":
        raise ValueError(f'profile measures compiled code, but the mode is {mode!r}; use jit(f, mode="compile")')
    with Session(function, options, args, kwargs) as session:
        session.run()  # the first call of a program is made from Python, into cold memory
        seconds = min(session.run() for _ in _repeats())
        instrument = session.instrument()
        runs: list[tuple[float, Run]] = []
        session.run()
        for _ in _repeats():
            instrument.reset()
            runs.append((session.run(), instrument.read()))
    runs.sort(key=lambda pair: pair[0])
    return Profile(name_of(function), str(session.device or "cpu"), seconds, [x for _, x in runs], session.stopwatch)


def _unbound(f: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Jitted, tuple[Any, ...], dict[str, Any]]:
    if isinstance(f, Jitted):
        return f, args, kwargs
    if isinstance(f, partial) and isinstance(f.func, Jitted | partial):
        return _unbound(f.func, (*f.args, *args), {**f.keywords, **kwargs})
    if isinstance(method := inspect.getattr_static(type(f), "__call__", None), Jitted):
        return method, (f, *args), kwargs
    return jit(f), args, kwargs


def _repeats() -> Iterator[int]:
    deadline = time.perf_counter() + _SECONDS
    for run in range(_MOST_RUNS):
        if run >= _FEWEST_RUNS and time.perf_counter() > deadline:
            return
        yield run
