"""Calls a function again and again as `jit` would, from the same state, in an ordinary build or an instrumented one."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np

from tracegrad import tree
from tracegrad.codegen_cpu.entry import make_entry
from tracegrad.cuda.devices import Device
from tracegrad.ir import Graph
from tracegrad.passes.addresses import has_handles
from tracegrad.passes.running import CompileOptions
from tracegrad.passes.stabilize import stabilize
from tracegrad.profiling.compiling import Stopwatch
from tracegrad.profiling.cpu import CpuBuilds
from tracegrad.profiling.effects import Effects
from tracegrad.profiling.readings import Builds, Instrument
from tracegrad.runtime.fingerprint import fingerprint
from tracegrad.stages import observed_by
from tracegrad.trace import Cell
from tracegrad.trace.cells import locked
from tracegrad.transforms.jit.arguments import Arguments
from tracegrad.transforms.jit.cache import Cache, Options
from tracegrad.transforms.jit.specialisation import Specialisation

_UNCOMPILED = (
    "this call runs uncompiled, since Python asks for too many traced values, so it has no kernels to profile; "
    "branch with tg.cond or np.where, and loop with tg.while_loop or tg.fori_loop"
)
_UNSTEADY = "this function is a new program on each call, so it cannot be profiled; pass what changes as arguments"


class Session(Cache):
    """A cache of its own, so that calls take the native path, and overwrite donated arguments and shared variables.

    Until its `with` block ends, other threads wait for the function's shared variables.
    """

    def __init__(self, function: Callable[..., Any], options: Options, args: Any, kwargs: dict[str, Any]) -> None:
        super().__init__(function, options, self._take_entry)
        self.stopwatch = Stopwatch()
        self.device: Device | None = None
        self._args, self._kwargs, self._entry = args, kwargs, self.call
        self._effects, self._locks_held, self._has_run = Effects(), ExitStack(), False
        self._identity: Any = None
        self._build: Any = None
        self._cells: dict[Cell, Any] = {}
        self._arrays: dict[int, tuple[Any, Any]] = {}  # the arguments that a call may change, each with a copy

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *error: object) -> None:
        with self._locks_held:
            self._restore(lambda array: array)
        self.clear()
        del self._entry, self._on_first_table  # cycles, which would keep the code and the arguments for a while

    def _take_entry(self, tables: list[Any], otherwise: Callable[..., Any]) -> None:
        self._entry = make_entry(tables, otherwise)

    def run(self) -> float:
        """One call, in seconds."""
        # Only an array that nothing else refers to is updated in place.
        self._restore(lambda array: array.copy() if type(array) is np.ndarray else array)
        self._effects.rewind()
        self._wait()
        entry, args, kwargs = self._entry, self._args, self._kwargs
        start = time.perf_counter()
        _results = entry(*args, **kwargs)
        if self.device:
            self._wait()
        seconds, self._has_run = time.perf_counter() - start, True
        return seconds

    def _wait(self) -> None:
        if self.device:
            self.device.stream.synchronize()

    def _restore(self, contents_from: Callable[[Any], Any]) -> None:
        for cell, array in self._cells.items():
            cell.array = contents_from(array)
        for array, saved in self._arrays.values():
            array[...] = saved

    def instrument(self) -> Instrument:
        """Later calls run a build that measures itself."""
        instrument, ordinary = self._builds.instrumented(), self._build
        self._build = instrument.program
        self._tables.clear()
        for specialisation in (x for key in list(self._specialisations) for x in self._held(key)):
            if specialisation.program is ordinary:
                specialisation.program, specialisation.table = self._build, None
        return instrument

    def _specialise(self, key: Any, arguments: Arguments, search: Any) -> tuple[Specialisation, list[Any]]:
        stopwatch = Stopwatch() if self._has_run else self.stopwatch
        with observed_by(stopwatch), stopwatch("compile"):
            specialisation, alive = super()._specialise(key, arguments, search)
        if isinstance(specialisation.program, Graph):
            raise ValueError(_UNCOMPILED)
        if not self._has_run:
            self._save(specialisation, arguments)
        return specialisation, alive

    def _save(self, specialisation: Specialisation, arguments: Arguments) -> None:
        cells = specialisation.state.cells() or []
        self._locks_held.enter_context(locked(cells))
        for position in specialisation.state.written if cells else ():
            self._cells.setdefault(cells[position], cells[position].array)
        given = (*self._args, *self._kwargs.values())
        donated = zip(given, self.options.donated.mask(len(self._args), self._kwargs), strict=True)
        gifts = tree.flatten([argument for argument, is_donated in donated if is_donated], sparse="whole")[0]
        written = (arguments.values[position] for position in specialisation.changes.positions)
        for array in (*(x for x in gifts if isinstance(x, np.ndarray)), *written):
            if not isinstance(array, np.ndarray) or array.flags.writeable:
                self._arrays.setdefault(id(array), (array, array.copy()))

    def _compile(self, graph: Graph, device: Device | None, options: CompileOptions) -> Any:
        identity = (fingerprint(graph), device)
        if identity != self._identity:
            if self._has_run:
                raise ValueError(_UNSTEADY)
            self._identity, self.device = identity, device
            self._builds = self._builds_for(stabilize(graph), device, options)
            self._build = self._builds.ordinary()
        return self._build

    def _builds_for(self, graph: Graph, device: Device | None, options: CompileOptions) -> Builds:
        if device is None or has_handles(graph):
            return CpuBuilds(graph, device, options, self._effects)
        from tracegrad.profiling.gpu import GpuBuilds

        return GpuBuilds(graph, device, options, self._effects)
