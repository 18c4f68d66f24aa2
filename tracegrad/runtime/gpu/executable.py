"""Graph in, callable out, for a GPU."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from tracegrad.codegen_ptx.generate import generate
from tracegrad.codegen_ptx.plan import Plan
from tracegrad.configuration import config
from tracegrad.cuda.devices import Device
from tracegrad.errors import UnsupportedError
from tracegrad.ir import Graph, Node, Origin
from tracegrad.ir.dtypes import FLOAT64, HANDLE
from tracegrad.loops.steps import HostCall, all_steps
from tracegrad.passes.addresses import has_handles
from tracegrad.runtime.executable import compile_graph
from tracegrad.runtime.fingerprint import fingerprint
from tracegrad.runtime.gpu.program import Program
from tracegrad.runtime.pipeline import optimize_for_gpu
from tracegrad.runtime.residence import by_way_of_host

MOST_REMEMBERED = 128

_LISTS = "a function that uses tg.List runs on the CPU, so its arrays are copied from the GPU and back on every call"
_HOST_CALL = "this runs on the host, so every call waits for the GPU and copies its operands and results"
_FLOAT64 = (
    "this computes float64 arrays on the GPU, and most GPUs are far slower at that than at float32; convert with "
    ".astype(np.float32), or set tg.config.warn_float64 = False"
)
_shown: dict[str, dict[Any, Any]] = {}  # by file, for Python to show each warning once a line
_recent: dict[Hashable, Any] = {}  # the most recently used last


def plan_for(graph: Graph, fastmath: bool, deterministic: bool) -> Plan:
    if has_handles(graph):
        raise UnsupportedError("a function that uses tg.List runs on the CPU, and has no kernels for a GPU")
    return generate(optimize_for_gpu(graph, fastmath, deterministic))


class GpuExecutable:
    """A function from NumPy and device arrays to new device arrays. The graph must have been stabilised."""

    def __init__(self, graph: Graph, device: Device, fastmath: bool = False) -> None:
        self._graph, self._device, self._fastmath = graph, device, fastmath
        self._programs: dict[bool, Callable[[Sequence[Any]], list[Any]]] = {}  # by `config.deterministic`
        self._lock = threading.Lock()
        if has_handles(graph):
            _warn(_LISTS, next((node.origin for node in _nodes(graph) if _has_list(node)), Origin("", 0)))
            self._programs = dict.fromkeys((False, True), by_way_of_host(compile_graph(graph, fastmath), device))
            return
        if config.warn_float64 and (wide := next(filter(_is_wide, _nodes(graph)), None)):
            _warn(_FLOAT64, wide.origin)
        self._load(config.deterministic)

    def __call__(self, arrays: Sequence[Any]) -> list[Any]:
        deterministic = config.deterministic
        return (self._programs.get(deterministic) or self._load(deterministic))(arrays)

    def _load(self, deterministic: bool) -> Callable[[Sequence[Any]], list[Any]]:
        with self._lock:
            if deterministic not in self._programs:
                plan = plan_for(self._graph, self._fastmath, deterministic)
                trips = (step.node.origin for step in all_steps(plan.steps) if isinstance(step, HostCall))
                for origin in () if self._programs else dict.fromkeys(trips):
                    _warn(_HOST_CALL, origin)
                self._programs[deterministic] = Program(plan, self._device)
            return self._programs[deterministic]


def remembered(graph: Graph, device: Device) -> GpuExecutable:
    """For a transform that is called without `jit`, and so makes its graph anew each time."""
    key = (fingerprint(graph), device)
    executable = _recent[key] = _recent.pop(key, None) or GpuExecutable(graph, device)
    for oldest in list(_recent)[:-MOST_REMEMBERED]:
        _recent.pop(oldest, None)
    return executable


def _nodes(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        yield node
        for inner in node.graphs:
            yield from _nodes(inner)


def _has_list(node: Node) -> bool:
    return any(value.dtype == HANDLE for value in (*node.inputs, *node.outputs))


def _is_wide(node: Node) -> bool:
    return bool(node.origin.file) and any(value.dtype == FLOAT64 and value.shape for value in node.outputs)


def _warn(message: str, origin: Origin) -> None:
    warnings.warn_explicit(
        message, RuntimeWarning, origin.file, origin.line, registry=_shown.setdefault(origin.file, {})
    )
