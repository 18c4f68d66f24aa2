"""Graph in, callable out, for a GPU."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, TypeAlias

from tracegrad.codegen_ptx.generate import generate
from tracegrad.codegen_ptx.plan import Plan
from tracegrad.configuration import config
from tracegrad.cuda.devices import Device
from tracegrad.cuda.driver import Unavailable
from tracegrad.cudnn.claims import Policy, claimed
from tracegrad.display.progress import progress
from tracegrad.errors import UnsupportedError
from tracegrad.ir import Graph, Node, Origin
from tracegrad.ir.dtypes import FLOAT64, HANDLE, real_dtype
from tracegrad.loops.steps import HostCall, all_steps
from tracegrad.ops.communication import Communication
from tracegrad.passes.addresses import has_handles
from tracegrad.passes.running import DEFAULTS, CompileOptions
from tracegrad.runtime.executable import compile_graph
from tracegrad.runtime.fingerprint import fingerprint
from tracegrad.runtime.gpu.journal import Journal
from tracegrad.runtime.gpu.library_calls import Declined
from tracegrad.runtime.gpu.program import Program
from tracegrad.runtime.pipeline import optimize_for_gpu
from tracegrad.runtime.residence import by_way_of_host

MOST_REMEMBERED = 128

Settings: TypeAlias = tuple[str, bool]  # `config.cudnn` and `config.deterministic`
Claims: TypeAlias = frozenset[Hashable]
_NONE: Claims = frozenset()

_LISTS = "a function that uses tg.List runs on the CPU, so its arrays are copied from the GPU and back on every call"
_HOST_CALL = "this runs on the host, so every call waits for the GPU and copies its operands and results"
_FLOAT64 = (
    "this computes float64 arrays on the GPU, and most GPUs are far slower at that than at float32; convert with "
    ".astype(np.float32), or set tg.config.warn_float64 = False"
)
_shown: dict[str, dict[Any, Any]] = {}  # by file, for Python to show each warning once a line
_recent: dict[Hashable, Any] = {}  # the most recently used last


def plan_for(graph: Graph, options: CompileOptions, deterministic: bool, cudnn: str = "off") -> Plan:
    """For no GPU in particular."""
    if has_handles(graph):
        raise UnsupportedError("a function that uses tg.List runs on the CPU, and has no kernels for a GPU")
    return _plan(graph, options, Policy(cudnn, deterministic))


def _plan(graph: Graph, options: CompileOptions, policy: Policy, sources: dict[Any, Any] | None = None) -> Plan:
    has_nccl = partial(_has_nccl, graph) if policy.device else lambda: True
    optimized = optimize_for_gpu(graph, options, policy.deterministic, partial(claimed, policy=policy), has_nccl)
    return generate(optimized, options, sources)


def _has_nccl(graph: Graph) -> bool:
    from tracegrad.runtime.gpu.messages import ranks

    try:
        ranks().require_nccl()
    except Unavailable as error:
        origin = next(node.origin for node in graph.all_nodes() if isinstance(node.op, Communication))
        _warn(f"messages between ranks are copied to the host and back. {error}", origin)
        return False
    return True


class GpuExecutable:
    """A function from NumPy and device arrays to new device arrays. The graph must have been stabilised."""

    _sources: dict[Any, Any] | None = None  # for a profile: see `generate`

    def __init__(
        self, graph: Graph, device: Device, options: CompileOptions = DEFAULTS, title: str | None = "kernels"
    ) -> None:
        self._graph, self._device, self._options = graph, device, options
        self._programs: dict[tuple[Settings, Claims], Program] = {}
        self._refused: dict[Hashable, Claims] = {}  # by settings and shapes, since cuDNN may take other sizes
        self._lock = threading.Lock()
        self._on_host, self._title, self.is_from_disk = None, title, False
        if has_handles(graph):
            _warn(_LISTS, next((node.origin for node in graph.all_nodes() if _has_list(node)), Origin("", 0)))
            self._on_host = by_way_of_host(compile_graph(graph, options), device)
            return
        if config.warn_float64 == "auto" and (wide := next(filter(_is_wide, graph.all_nodes()), None)):
            _warn(_FLOAT64, wide.origin)
        self.is_from_disk = self._program((config.cudnn, config.deterministic), _NONE).is_from_disk

    def __call__(self, arrays: Sequence[Any]) -> list[Any]:
        if self._on_host:
            return self._on_host(arrays)
        settings = config.cudnn, config.deterministic
        program = self._program(settings, _NONE)
        return self._with_fallback(settings, arrays) if program.library_calls.steps else program(arrays)

    def _with_fallback(self, settings: Settings, arrays: Sequence[Any]) -> list[Any]:
        """Some refusals show only when cuDNN is called. The arguments are unchanged then, so the call starts over."""
        case, journal = (settings, *(array.shape for array in arrays)), Journal()
        refused = self._refused.get(case, _NONE)
        while True:
            try:
                return self._program(settings, refused)(arrays, journal)
            except Declined as declined:
                assert not declined.claims <= refused
                refused = self._refused[case] = refused | declined.claims
            for oldest in list(self._refused)[:-MOST_REMEMBERED]:
                self._refused.pop(oldest, None)
            journal.rewind()

    def _program(self, settings: Settings, refused: Claims) -> Program:
        if program := self._programs.get((settings, refused)):
            return program
        with self._lock:
            if (settings, refused) not in self._programs:
                plan = _plan(self._graph, self._options, Policy(*settings, self._device, refused), self._sources)
                trips = (Origin(*step.node.origin[:2]) for step in all_steps(plan.steps) if type(step) is HostCall)
                for origin in () if self._programs else dict.fromkeys(trips):
                    _warn(_HOST_CALL, origin)
                self._programs[settings, refused] = self._load(plan, settings[0])
            return self._programs[settings, refused]

    def _load(self, plan: Plan, cudnn: str) -> Program:
        return Program(plan, self._device, cudnn, self._title)


def remembered(graph: Graph, device: Device) -> GpuExecutable:
    """For a transform that is called without `jit`, and so makes its graph anew each time."""
    key = (fingerprint(graph), device)
    if (executable := _recent.pop(key, None)) is None:
        with progress(f"for {device}"):
            executable = GpuExecutable(graph, device)
    _recent[key] = executable
    for oldest in list(_recent)[:-MOST_REMEMBERED]:
        _recent.pop(oldest, None)
    return executable


def _has_list(node: Node) -> bool:
    return any(value.dtype == HANDLE for value in (*node.inputs, *node.outputs))


def _is_wide(node: Node) -> bool:
    return bool(node.origin.file) and any(real_dtype(value.dtype) == FLOAT64 and value.shape for value in node.outputs)


def _warn(message: str, origin: Origin) -> None:
    warnings.warn_explicit(
        message, RuntimeWarning, origin.file, origin.line, registry=_shown.setdefault(origin.file, {})
    )
