"""From LLVM text to PTX."""

from __future__ import annotations

import re
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from tracegrad import disk
from tracegrad.errors import VerificationError
from tracegrad.loops.llvm import Module, backend
from tracegrad.stages import stage

# PTX for one of these runs on every later GPU, so a newer one gets the last.
_ARCHITECTURES = (75, 80, 86, 89, 90)
# LLVM ends the process on an intrinsic that it has no PTX for.
_INTRINSICS = re.compile(
    r"llvm\.(nvvm\..*|(sqrt|fma|fmuladd|fabs|copysign|floor|ceil|trunc|rint|ctlz|ctpop|fshl)\.v?\d*[fi]\d+)"
)


def new_module() -> Module:
    return Module(frozenset({"fma", "f16c"}))


def architecture(name: str) -> str:
    """The architecture that code is written for, given that of a GPU, such as "sm_86"."""
    match = re.fullmatch(r"sm_(\d{2,3})[af]?", name, re.ASCII) if isinstance(name, str) else None
    if not match or int(match[1]) < _ARCHITECTURES[0]:
        raise ValueError(f'arch must be "sm_75" or newer, such as "sm_90", not {name!r}')
    return f"sm_{max(known for known in _ARCHITECTURES if known <= int(match[1]))}"


def to_ptx(module: Module, arch: str) -> str:
    if unknown := [name for name in module.external_names if not _INTRINSICS.fullmatch(name)]:
        raise VerificationError(f"a kernel calls {unknown[0]}, which PTX does not have")
    with stage("LLVM"), backend.lock:
        target = _target_machine(architecture(arch))
        return target.emit_assembly(backend.parse(str(module), target))


def cached_ptx(module: Module, arch: str, title: str | None) -> tuple[str, bool]:
    """And whether the disk cache had it. The driver keeps its own cache of what it makes of PTX.

    With no `title`, the disk is left alone.
    """
    key = None if title is None else disk.key_for(architecture(arch), module)
    entry, is_from_disk = disk.remembered(
        key, lambda: disk.Entry(f"{title}, for {arch}", [to_ptx(module, arch).encode()])
    )
    return str(entry.blobs[0], "utf-8"), is_from_disk


@cache
def _target_machine(arch: str) -> Any:
    backend.initialize()
    return llvm.Target.from_triple("nvptx64-nvidia-cuda").create_target_machine(arch, "+ptx78", opt=2)
