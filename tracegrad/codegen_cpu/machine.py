"""The processor that code is generated for, and the steps from LLVM text to loaded machine code."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from tracegrad import disk
from tracegrad.loops.llvm import Module
from tracegrad.loops.llvm.backend import initialize, lock, parse
from tracegrad.stages import stage

_library_numbers = itertools.count()


class ObjectCode(NamedTuple):
    data: bytes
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
    def has_cheap_masks(self) -> bool:
        return self.vector_bytes == 64

    @property
    def identity(self) -> str:
        """All that its code depends on."""
        return repr((self.triple, self.cpu, sorted(self.features), l2_bytes()))

    def module(self) -> Module:
        bits = 8 * self.vector_bytes
        return Module(self.features, f'"prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}"')

    def assembly(self, module: Module) -> str:
        with lock:
            return _target_machine(self).emit_assembly(parse(module, _target_machine(self)))

    def object_code(self, module: Module) -> bytes:
        with stage("LLVM"), lock:
            return _target_machine(self).emit_object(parse(module, _target_machine(self)))

    def compiled(self, module: Module) -> ObjectCode:
        return ObjectCode(self.object_code(module), module.imports)

    def cached(self, title: str, write: Callable[[], Module], source: Module | None = None) -> ObjectCode:
        """By way of the disk cache. The `source`, or else the `title`, must decide what `write` gives."""

        def entry() -> disk.Entry:
            module = write()
            return disk.Entry(title, [self.object_code(module)], module.imports)

        found, is_from_disk = disk.remembered(disk.key_for(self.identity, source or title), entry)
        return ObjectCode(bytes(found.blobs[0]), found.facts, is_from_disk)

    def routine(self, name: str, write: Callable[[], Module]) -> ObjectCode:
        """A part of the runtime library."""
        with stage("runtime library"):
            return self.cached(f"runtime: {name}", write)


@cache
def l2_bytes() -> int:
    try:
        with open("/sys/devices/system/cpu/cpu0/cache/index2/size") as file:
            return int(file.read().strip().removesuffix("K")) << 10
    except (OSError, ValueError):
        return 512 << 10


@cache
def host() -> Machine:
    initialize()
    triple = llvm.get_process_triple()
    features = {name for name, present in llvm.get_host_cpu_features().items() if present}
    if triple.startswith(("aarch64", "arm64")):
        features |= {"neon"}
    return Machine(triple, llvm.get_host_cpu_name(), frozenset(features))


_X86_V2 = frozenset({"sse2", "ssse3", "sse4.1", "sse4.2", "popcnt"})
# Other instruction sets, for looking at the code they would get. An x86 host with AVX2 can run the first two.
SSE4 = Machine("x86_64-unknown-linux-gnu", "x86-64-v2", _X86_V2)
AVX2 = Machine("x86_64-unknown-linux-gnu", "x86-64-v3", _X86_V2 | {"avx", "avx2", "fma", "f16c", "bmi", "bmi2"})
AVX512 = Machine(AVX2.triple, "x86-64-v4", AVX2.features | {"avx512f", "avx512bw", "avx512dq", "avx512vl"})
NEON = Machine("aarch64-unknown-linux-gnu", "generic", frozenset({"neon"}))


@cache
def _target_machine(machine: Machine) -> Any:
    initialize()
    features = [f"+{name}" for name in sorted(machine.features)]
    if machine == host():
        # A virtual machine may hide features that the processor's name implies.
        features = [f"-{name}" for name, present in llvm.get_host_cpu_features().items() if not present] + features
    target = llvm.Target.from_triple(machine.triple)
    return target.create_target_machine(machine.cpu, ",".join(features), opt=2, reloc="pic", codemodel="small")


@cache
def _linker() -> Any:
    initialize()
    return llvm.create_lljit_compiler(use_jit_link=True)


class Library:
    """Loaded machine code, which stays mapped while this object lives. Indexing gives a symbol's address."""

    def __init__(self, code: bytes, exports: Iterable[str], imports: Mapping[str, int] | None = None) -> None:
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for name in exports:
            builder.export_symbol(name)
        for name, address in (imports or {}).items():
            builder.import_symbol(name, address)
        with lock:
            self._tracker = builder.link(_linker(), f"tracegrad{next(_library_numbers)}")

    def __getitem__(self, name: str) -> int:
        return self._tracker[name]
