"""The processor that code is generated for, and the steps from LLVM text to loaded machine code."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from tracegrad import disk
from tracegrad.configuration import config
from tracegrad.loops.llvm import Module
from tracegrad.loops.llvm.backend import initialize, lock, parse
from tracegrad.loops.llvm.compilation import Compilation
from tracegrad.loops.llvm.emission import Emitter
from tracegrad.loops.llvm.interrupts import uninterrupted
from tracegrad.stages import stage

_MOST_THREADS = 8  # that compile
_LIBRARIES_PER_LINKER = 64
_library_numbers = itertools.count()


class ObjectCode(NamedTuple):
    pieces: list[bytes]
    imports: list[str]  # the symbols that must be supplied when it is loaded
    is_from_disk: bool = False


@dataclass(frozen=True)
class Machine:
    triple: str
    cpu: str
    features: frozenset[str]

    @property
    def vector_bytes(self) -> int:
        return 64 if "avx512bw" in self.features else 32 if "avx2" in self.features else 16

    @property
    def vector_registers(self) -> int:
        return 32 if self.vector_bytes == 64 or "neon" in self.features else 16

    @property
    def panel_vectors(self) -> int:
        """The width of a product's full tile, whose sums take three quarters of the registers."""
        return self.vector_registers // 8

    @property
    def has_cheap_masks(self) -> bool:
        return self.vector_bytes == 64

    @property
    def identity(self) -> str:
        """All that its code depends on."""
        return repr((self.triple, self.cpu, sorted(self.features), l2_bytes()))

    def module(self, eager: bool = False) -> Module:
        """An `eager` one is sure to be compiled, so that may begin while it is written."""
        bits = 8 * self.vector_bytes
        module = Module(self.features, f'"prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}"')
        module.compilation = self._compilation() if eager else None
        return module

    def assembly(self, module: Module) -> str:
        with lock:
            target = _new_target_machine(self)
            return target.emit_assembly(parse(str(module), target))

    def object_code(self, module: Module) -> list[bytes]:
        with stage("LLVM"):
            return self._start(module, is_awaited=True)()

    def compiled(self, module: Module) -> ObjectCode:
        return ObjectCode(self.object_code(module), module.imports)

    def cached(self, title: str, module: Module) -> ObjectCode:
        """By way of the disk cache, with the text as the key."""
        key = disk.key_for(self.identity, module)
        return _fetched(key) or _kept(key, title, self.compiled(module))

    def routine(self, name: str, write: Callable[[], Module]) -> ObjectCode:
        """A part of the runtime library, whose `name` must decide what `write` gives."""
        with lock, stage("runtime library"):
            finish, _begun[self, name] = _begun.get((self, name)), None
            return (finish or self._begin(name, write, is_awaited=True))()

    def begin_routine(self, name: str, write: Callable[[], Module]) -> None:
        """Lets other threads compile what `routine` will be asked for, unless it has been."""
        with lock:
            if config.threads > 1 and (self, name) not in _begun:
                _begun[self, name] = stage("runtime library")(self._begin)(name, write, is_awaited=False)

    def _begin(self, name: str, write: Callable[[], Module], is_awaited: bool) -> Callable[[], ObjectCode]:
        title = f"runtime: {name}"
        key = disk.key_for(self.identity, title)
        if found := _fetched(key):
            return lambda: found
        module = write()
        finish = self._start(module, is_awaited)
        return lambda: _kept(key, title, ObjectCode(stage("LLVM")(finish)(), module.imports))

    def _start(self, module: Module, is_awaited: bool) -> Callable[[], list[bytes]]:
        begun, module.compilation = module.compilation, None
        return (begun or self._compilation()).finish(module, is_awaited)

    def _compilation(self) -> Compilation:
        return Compilation(_emitter(self), min(config.threads, _MOST_THREADS))


_begun: dict[tuple[Machine, str], Callable[[], ObjectCode] | None] = {}  # None once it has been asked for


def keep_unused_routines() -> None:
    """Stores those that were begun on a wrong guess. Otherwise each later process would compile them again."""
    with lock:
        for routine, finish in list(_begun.items()):
            if finish:
                _begun[routine] = partial(ObjectCode, *finish())


def _fetched(key: str | None) -> ObjectCode | None:
    entry = disk.fetch(key)
    return entry and ObjectCode([*map(bytes, entry.blobs)], entry.facts, is_from_disk=True)


def _kept(key: str | None, title: str, code: ObjectCode) -> ObjectCode:
    disk.keep(key, disk.Entry(title, code.pieces, code.imports))
    return code


@cache
def l2_bytes() -> int:
    try:
        with open("/sys/devices/system/cpu/cpu0/cache/index2/size") as file:
            return int(file.read().strip().removesuffix("K")) << 10
    except (OSError, ValueError):
        return 512 << 10


@cache
def host() -> Machine:
    with lock:
        initialize()
        triple, cpu = llvm.get_process_triple(), llvm.get_host_cpu_name()
        features = {name for name, present in llvm.get_host_cpu_features().items() if present}
    if triple.startswith(("aarch64", "arm64")):
        features |= {"neon"}
    elif not triple.startswith("x86_64"):
        raise RuntimeError(f"tracegrad compiles for x86-64 and aarch64, not {triple}; mode='interpret' works anywhere")
    return Machine(triple, cpu, frozenset(features))


_X86_V2 = frozenset({"sse2", "ssse3", "sse4.1", "sse4.2", "popcnt"})
# Other instruction sets, for looking at the code they would get. An x86 host with AVX2 can run the first two.
SSE4 = Machine("x86_64-unknown-linux-gnu", "x86-64-v2", _X86_V2)
AVX2 = Machine("x86_64-unknown-linux-gnu", "x86-64-v3", _X86_V2 | {"avx", "avx2", "fma", "f16c", "bmi", "bmi2"})
AVX512 = Machine(AVX2.triple, "x86-64-v4", AVX2.features | {"avx512f", "avx512bw", "avx512dq", "avx512vl"})
NEON = Machine("aarch64-unknown-linux-gnu", "generic", frozenset({"neon"}))


@cache
def _emitter(machine: Machine) -> Emitter:
    return Emitter(partial(_new_target_machine, machine))


def _new_target_machine(machine: Machine, optimizes: bool = True) -> Any:
    initialize()
    features = [f"+{name}" for name in sorted(machine.features)]
    if machine == host():
        # A virtual machine may hide features that the processor's name implies.
        features = [f"-{name}" for name, present in llvm.get_host_cpu_features().items() if not present] + features
    target = llvm.Target.from_triple(machine.triple)
    level = 1 if optimizes else 0  # 2 only adds a second scheduling, of no use to a core that reorders
    return target.create_target_machine(machine.cpu, ",".join(features), opt=level, reloc="pic", codemodel="small")


@lru_cache(maxsize=1)
def _linker(generation: int) -> Any:
    """A linker keeps 12 KB for each library that it has ever had. So each serves only a few, and goes with the last."""
    initialize()
    return llvm.create_lljit_compiler(use_jit_link=True)


class Library:
    """Loaded machine code, which stays mapped while this object lives. Indexing gives a symbol's address."""

    def __init__(self, code: Iterable[bytes], exports: Iterable[str], imports: Mapping[str, int] | None = None) -> None:
        builder = llvm.JITLibraryBuilder().add_current_process()
        for piece in code:
            builder.add_object_img(piece)
        for name in exports:
            builder.export_symbol(name)
        for name, address in (imports or {}).items():
            builder.import_symbol(name, address)
        with lock:
            number = next(_library_numbers)
            linker = _linker(number // _LIBRARIES_PER_LINKER)
            self._tracker = builder.link(linker, f"tracegrad{number}")
            weakref.finalize(self, _unload, self._tracker, linker).atexit = False  # daemon threads may still run it

    def __getitem__(self, name: str) -> int:
        return self._tracker[name]


def _unload(tracker: Any, linker: Any) -> None:
    with uninterrupted:
        tracker.close()
