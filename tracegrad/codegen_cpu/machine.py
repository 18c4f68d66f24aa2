"""The processor that code is generated for, and the steps from LLVM text to loaded machine code."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from tracegrad.loops.llvm import Module
from tracegrad.loops.llvm.backend import initialize, lock, parse

_library_numbers = itertools.count()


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

    def module(self) -> Module:
        bits = 8 * self.vector_bytes
        return Module(self.features, f'"prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}"')

    def assembly(self, module: Module) -> str:
        with lock:
            return _target_machine(self).emit_assembly(parse(module, _target_machine(self)))

    def object_code(self, module: Module) -> bytes:
        with lock:
            return _target_machine(self).emit_object(parse(module, _target_machine(self)))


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
