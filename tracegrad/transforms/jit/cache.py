"""The specialisations of one jitted function, and the Python way to them: for first calls and unusual arguments."""

from __future__ import annotations

import itertools
import warnings
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from tracegrad import tree
from tracegrad.configuration import config
from tracegrad.cuda.devices import Device
from tracegrad.cuda.foreign import is_on_gpu
from tracegrad.display.progress import progress
from tracegrad.errors import GuardFailed
from tracegrad.ir import Graph, Node, Type
from tracegrad.locks import new_lock
from tracegrad.ops.loop_batching import for_threads
from tracegrad.passes.effects import guards_first
from tracegrad.passes.running import CompileOptions
from tracegrad.passes.stabilize import stabilize
from tracegrad.runtime import captures
from tracegrad.runtime.collector import collecting_rarely
from tracegrad.runtime.fingerprint import Fingerprint, fingerprint
from tracegrad.runtime.residence import gpu_for, home_of
from tracegrad.runtime.values import Key
from tracegrad.runtime.watches import global_that_died
from tracegrad.stages import stage
from tracegrad.trace import (
    Cell,
    Path,
    Recording,
    Resizable,
    active_trace,
    as_resident,
    record,
    stabilizing,
    user_errors,
)
from tracegrad.trace.cells import next_serial
from tracegrad.trace.guards import Refutation
from tracegrad.trace.inspection import Subject, inspector
from tracegrad.trace.knowledge import SizesDiffer
from tracegrad.trace.linalg_errors import handled_by
from tracegrad.trace.recording import is_placed
from tracegrad.trace.source import user_line
from tracegrad.trace.write_back import left_alone
from tracegrad.transforms.jit import settings
from tracegrad.transforms.jit.arguments import Arguments
from tracegrad.transforms.jit.lost import ReturnedVariables, warn_of_state
from tracegrad.transforms.jit.names import input_words
from tracegrad.transforms.jit.paths import Search
from tracegrad.transforms.jit.reasons import Call, name_of, why_traced
from tracegrad.transforms.jit.selection import DynamicAxes, Selection
from tracegrad.transforms.jit.sparse_watches import sparse_watches
from tracegrad.transforms.jit.specialisation import Specialisation
from tracegrad.transforms.jit.state import State, StateChanged

if TYPE_CHECKING:
    from tracegrad.codegen_cpu.entry import Table
    from tracegrad.runtime.executable import Executable
    from tracegrad.runtime.gpu.executable import GpuExecutable

MOST_SPECIALISATIONS = 128
MOST_TABLES = 16  # the specialisations that the native entry tries
MOST_EXECUTABLES = 16  # kept for a trace that gives a graph seen before
_QUICK = 20_000  # nanoseconds

_TOO_MUCH_TO_WATCH = (
    "this jitted function can read too many Python objects to watch them all, so changes to the farthest will go "
    "unseen until clear_cache(); pass what changes as arguments"
)
CallKey = tuple[str, tuple[str, Key]]  # the mode, the settings and the arguments
_clock = itertools.count()


class Options(NamedTuple):
    static: Selection
    donated: Selection
    dynamic: DynamicAxes
    fastmath: bool
    stabilize: bool
    mode: str | None
    device: str | None = None
    linalg_errors: str | None = None
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()


class CacheInfo(NamedTuple):
    """Counts since the function's cache was last cleared, and why it last had to be traced.

    Code that came from the disk cache counts among `disk_hits`, and not among `compiles`.
    """

    traces: int = 0
    compiles: int = 0
    disk_hits: int = 0
    last_retrace: str | None = None


class Cache:
    """Reading needs no lock, and neither does discarding, which the garbage collector may do at any moment.

    `on_first_table(tables, call)` is called when there is something for a native entry to try.
    """

    def __init__(self, function: Callable[..., Any], options: Options, on_first_table: Callable[..., None]) -> None:
        self.function, self.options = function, options
        self.info = CacheInfo()
        self._on_first_table: Callable[..., None] | None = on_first_table
        self._specialisations: dict[Key, dict[object, Specialisation]] = {}  # by key, then by ticket
        self._tables: list[Table] = []  # the most recent first
        self._executables: dict[Key, Executable | GpuExecutable] = {}  # by fingerprint, the most recent last
        self.latest: Call | None = None  # that was traced
        self._rebound: str | None = None  # a global whose old value has died since
        self._warnings: set[str] = set()
        self._returned = ReturnedVariables()
        self._lock = new_lock()

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        with user_errors():
            if active_trace() is not None:
                with stabilizing(self.options.stabilize), handled_by(self.options.linalg_errors):
                    return self.function(*args, **kwargs)
            arguments = self.arguments(args, kwargs)
            key = (self.options.mode or config.mode, (settings.current["key"], arguments.key))
            while True:
                with suppress(StateChanged):
                    return self._run(key, arguments)

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        return Arguments(args, kwargs, self.options.static, self.options.dynamic)

    def passes(self) -> settings.Passes:
        return settings.Passes.chosen(self.options.fastmath, self.options.include, self.options.exclude)

    def new_path(self, refutations: Sequence[Refutation] = (), is_guarded: bool = True) -> Path:
        return Path(refutations, is_guarded, bool(self.options.dynamic))

    def _run(self, key: CallKey, arguments: Arguments) -> Any:
        search = Search()
        while True:
            found = search.next_among(self._held(key))
            if found is None:
                with self._lock, progress(name_of(self.function)), collecting_rarely():
                    found = search.next_among(self._held(key))  # another thread may have made it meanwhile
                    # In a context of its own, so that Ctrl-C can leave no variable of the compiler's set.
                    found = found or copy_context().run(self._specialise, key, arguments, search)
            specialisation, _kept_alive = found
            specialisation.last_used = next(_clock)
            self._offer_natively(key, specialisation, arguments)
            try:
                return specialisation.run(arguments.values)
            except GuardFailed as failure:
                search.refute(specialisation.answers, failure)

    def trace(self, arguments: Arguments, path: Path, for_gpu: bool = False) -> Recording:
        token = for_threads.set(for_gpu or (self.options.device or config.device) != "cpu")
        try:
            return self._trace(arguments, path)
        finally:
            for_threads.reset(token)

    def _trace(self, arguments: Arguments, path: Path) -> Recording:
        stabilizes = self.options.stabilize and self.passes().stabilizes
        with stage("trace"), stabilizing(stabilizes), handled_by(self.options.linalg_errors):
            function = partial(arguments.call, self.function)
            try:
                recording = record(function, arguments.stand_ins, path)
                return recording._replace(graph=guards_first(recording.graph)) if path.answers else recording
            except SizesDiffer as error:
                mismatch = ValueError(*error.args).with_traceback(error.__traceback__)
            if path.dynamic:  # with fixed sizes, the operation that failed names the real shapes
                record(function, [x.array if isinstance(x, Resizable) else x for x in arguments.stand_ins], Path())
            raise mismatch

    def clear(self) -> None:
        with self._lock:
            self._tables.clear()
            self._specialisations.clear()
            self._executables.clear()
            self._warnings.clear()
            self.info, self.latest = CacheInfo(), None

    def _held(self, key: Key) -> list[Specialisation]:
        held = list(self._specialisations.get(key, {}).values())
        return [x for x in held if x.subject] if inspector.get() else held

    def _specialise(self, key: CallKey, arguments: Arguments, search: Search) -> tuple[Specialisation, list[Any]]:
        from tracegrad.transforms.jit.watch import Walk  # on first use, to keep `import tracegrad` quick

        call = Call(key, [*map(tree.paths, arguments.structure.children)], arguments.keywords, arguments.leaf_keys)
        reason = why_traced(self.function, call, self.latest, self._held(key), search.refutations, self._rebound)
        if inspector.get() and not self._held(key) and key in self._specialisations:
            reason = "a tg.debug block needs its graph"
        passes, settings_key = self.passes(), key[1][0]
        roots, ticket = [self.function, *arguments.objects], object()
        on_death = partial(_discard_from, weakref.ref(self), key, ticket)
        path = self.new_path(search.refutations, not search.is_exhausted)
        before, first_new_cell = Walk(roots) if path.is_guarded else None, next_serial()
        if key[0] == "compile" and before and not _any_on_gpu(arguments.values, before.found):
            path.on_product = _anticipate
        with left_alone(arguments.values, before.found if before else arguments.objects):
            recording = self.trace(arguments, path)
        graph, views, cells = _with_cells_last(recording)
        placed = (as_resident(x) for x in (*arguments.values, *views, *cells) if is_placed(x))
        device = gpu_for(placed, self.options.device, config.device)
        self.info = self.info._replace(traces=self.info.traces + 1, last_retrace=reason)
        self.latest, self._rebound = call, None
        earlier, self._returned = self._returned, ReturnedVariables(arguments.objects, recording.writes, path.returned)
        earlier.warn_if_replaced(arguments.values, [*arguments.objects, *recording.writes])
        if (advice := search.advice(path)) and advice.kind not in self._warnings:
            self._warnings.add(advice.kind)
            warnings.warn_explicit(advice.message, RuntimeWarning, advice.file, advice.line)
        subject = inspector.get() and Subject(
            passes.prepare(graph), input_words(self.function, arguments, views, cells)
        )
        if before is None or not path.is_guarded:
            state, captured = State(cells, recording.writes, None), captures.capture(views, ())
            program = passes.prepare(graph)
            once = Specialisation(program, device, settings_key, recording, path, [], captured, state)
            once.subject = subject
            return once, [*cells]

        warn_of_state(before.watches, before.found)
        own_state, disturbed = before.changes()
        after = Walk(roots, own_state, on_death)
        if not after.is_complete:
            warnings.warn_explicit(_TOO_MUCH_TO_WATCH, RuntimeWarning, *user_line())
        program = self._program(key[0], graph, device, passes)
        state, captured = State(cells, recording.writes, on_death), captures.capture(views, after.found)
        watches = after.watches + sparse_watches(after, path, views)
        specialisation = Specialisation(program, device, settings_key, recording, path, watches, captured, state)
        specialisation.subject = subject
        # If another thread changed a variable meanwhile, nobody knows which value the trace saw. And a cell that the
        # function made itself may be one that it would make afresh on the next call.
        if not disturbed and all(cell.serial < first_new_cell for cell in cells):
            self._make_room()
            self._specialisations.setdefault(key, {})[ticket] = specialisation
            specialisation.last_used = next(_clock)
        return specialisation, [*after.found, *cells]

    def _program(self, mode: str, graph: Graph, device: Device | None, passes: settings.Passes) -> Any:
        if mode == "interpret":
            return passes.prepare(graph)
        if mode == "debug":
            from tracegrad.runtime.checked import CheckedProgram

            self.info = self.info._replace(compiles=self.info.compiles + 1)
            return CheckedProgram(graph, passes.rewritten, device, passes.options)
        return self._compile(passes.rewritten(graph), device, passes.options)

    def _compile(self, graph: Graph, device: Device | None, options: CompileOptions) -> Executable | GpuExecutable:
        identity = (fingerprint(graph), device, options)
        executable = self._executables.pop(identity, None)
        if executable is None:
            executable = _compiled(self.function, graph, *identity)
            count = "disk_hits" if executable.is_from_disk else "compiles"
            self.info = self.info._replace(**{count: getattr(self.info, count) + 1})
        self._executables[identity] = executable
        if len(self._executables) > MOST_EXECUTABLES:
            del self._executables[next(iter(self._executables))]
        return executable

    def _offer_natively(self, key: CallKey, specialisation: Specialisation, arguments: Arguments) -> None:
        program, table = specialisation.program, specialisation.table
        if key[0] != "compile" or isinstance(program, Graph) or table in self._tables:
            return
        any_mode = self.options.mode is not None
        # The native entry tries paths blindly, which costs little only if they are few or short, and on the CPU.
        if specialisation.device:
            if specialisation.answers:
                return
            write = partial(specialisation.write_gpu_table, arguments, any_mode)
        else:
            executable = cast("Executable", program)
            if not executable.joins_tables or (self.options.device == "cpu" and specialisation.reads_gpu(arguments)):
                return
            if executable.nanoseconds_to_miss > _QUICK and len(self._held(key)) > 1:
                return
            write = partial(specialisation.write_table, executable, arguments, self.options.donated, any_mode)
        with self._lock:
            table = specialisation.table = specialisation.table or write()
            if table not in self._tables and specialisation in self._held(key):
                self._tables.insert(0, table)
                del self._tables[MOST_TABLES:]
                if self._on_first_table:
                    self._on_first_table(self._tables, self.call)
                    self._on_first_table = None

    def _make_room(self) -> None:
        groups = list(self._specialisations.items())
        entries = [(key, ticket, held) for key, group in groups for ticket, held in list(group.items())]
        if len(entries) >= MOST_SPECIALISATIONS:
            # Native calls leave no mark, so having a table on offer counts as recent use.
            key, ticket, _ = min(entries, key=lambda entry: (entry[2].table in self._tables, entry[2].last_used))
            self.discard(key, ticket)

    def discard(self, key: Key, ticket: object) -> None:
        group = self._specialisations.get(key, {})
        specialisation = group.pop(ticket, None)
        if specialisation:
            self._rebound = global_that_died(specialisation.watches) or self._rebound
        if not group:
            self._specialisations.pop(key, None)
        if specialisation and specialisation.table:
            with suppress(ValueError):
                self._tables.remove(specialisation.table)


def _any_on_gpu(arguments: Sequence[Any], reachable: Sequence[Any]) -> bool:
    """Whether they are likely to take the call there, as far as can be told before it is traced."""
    held = (x.contents if issubclass(type(x), Cell) else x for x in (*arguments, *reachable))
    return any(map(home_of, held)) or any(map(is_on_gpu, arguments))


def _anticipate(product: Node) -> None:
    """Lets another thread compile the product's routine while this one goes on tracing."""
    from tracegrad.runtime.executable import anticipate

    if not for_threads.get():
        anticipate(product)


def _compiled(
    function: Any, graph: Graph, identity: Fingerprint, device: Device | None, options: CompileOptions
) -> Executable | GpuExecutable:
    """Users' own rewrites must be over before the graph's `identity` is taken, since the disk cache is keyed by it."""
    from tracegrad.runtime.stored import compile_or_fetch, title_of

    if device:
        from tracegrad.runtime.gpu.executable import GpuExecutable

        return GpuExecutable(stabilize(graph), device, options, title_of(function, graph))
    return compile_or_fetch(graph, identity, options, title_of(function, graph))


def _with_cells_last(recording: Recording) -> tuple[Graph, list[np.ndarray], dict[Cell, Type]]:
    """The graph, whose inputs now are the arguments, the captured arrays and the cells; and those arrays and cells."""
    graph, count = recording.graph, len(recording.graph.inputs) - len(recording.captures)
    sources = dict(zip(graph.inputs[count:], recording.captures, strict=True))
    cells = {value: source for value, source in sources.items() if isinstance(source, Cell)}
    views = {value: source for value, source in sources.items() if value not in cells}
    ordered = Graph([*graph.inputs[:count], *views, *cells], graph.nodes, graph.outputs)
    return ordered, list(views.values()), {cell: value.type for value, cell in cells.items()}


def _discard_from(cache: weakref.ref[Cache], key: Key, ticket: object, dead: object) -> None:
    """Something that a specialisation relied on is gone, so it can never be used again."""
    if alive := cache():
        alive.discard(key, ticket)
