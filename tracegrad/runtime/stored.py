"""Compiled programs in the disk cache, by the graph that they were traced as. A hit runs no pass and writes no LLVM."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tracegrad import disk
from tracegrad.codegen_cpu.machine import ObjectCode, host, keep_unused_routines
from tracegrad.codegen_cpu.program import Checking, Program
from tracegrad.configuration import config
from tracegrad.ir import Graph, Origin, Type, Value
from tracegrad.ir.dtypes import short_name
from tracegrad.ir.graph import FIRST_RESULT, UNKNOWN, Params
from tracegrad.passes.running import CompileOptions
from tracegrad.passes.stabilize import stabilize
from tracegrad.runtime.executable import Executable, load, program_for
from tracegrad.runtime.fingerprint import Fingerprint, class_named, name_of
from tracegrad.stages import stage

Lines = Sequence[tuple[str, int]]

_PLAIN_FIELDS = ("arena_bytes", "nanoseconds", "overwritable", "foreseen", "nanoseconds_to_miss")
_TITLED_INPUTS = 4


class _Check(NamedTuple):
    params: Params
    origin: Origin


def compile_or_fetch(graph: Graph, identity: Fingerprint, options: CompileOptions, title: str) -> Executable:
    """Stabilises and compiles a graph, unless the disk has the result. No user's code may have a say in that."""
    machine, lines = host(), (*identity.lines, UNKNOWN[:2])
    with stage("disk cache"):
        key = disk.key_for(machine.identity, options, identity.structure) if identity.is_portable else None
        entry = disk.fetch(key)
    if entry:
        return load(graph, _from_entry(entry, lines))
    program = program_for(graph, options, prepare=stabilize, eager=identity.is_portable)
    module = program.module
    if key and _is_storable(program, lines):
        program = replace(program, module=machine.compiled(module))
        with stage("disk cache"):
            disk.keep(key, _to_entry(program, lines, title))
    else:
        # A Python function has no name that another process would know it by. The machine code can still be shared.
        program = replace(program, module=machine.cached(title, module))
    executable = load(graph, program)
    if config.cache != "off":
        keep_unused_routines()
    return executable


def title_of(function: Any, graph: Graph) -> str:
    """For the list of entries, as in "loss(f32[3, 4], i64[?]) in train.py"."""
    types = [f"{short_name(x.dtype)}{list(x.shape)}" for x in graph.inputs[:_TITLED_INPUTS]]
    title = f"{getattr(function, '__name__', type(function).__name__)}({', '.join(types)}"
    title += ", ...)" if len(graph.inputs) > _TITLED_INPUTS else ")"
    return f"{title} in {os.path.basename(graph.nodes[0].origin.file)}" if graph.nodes else title


def _is_storable(program: Program, lines: Lines) -> bool:
    known = set(lines)

    def is_plain(check: Checking) -> bool:
        params = check.params
        return check.origin[:2] in known and {*params} == {"error", "message"} and bool(name_of(params["error"]))

    return not program.host_calls and all(map(is_plain, program.checks))


def _to_entry(program: Program[ObjectCode], lines: Lines, title: str) -> disk.Entry:
    """Source lines are kept by position, so that code which has moved is still found, and errors name its new place."""
    positions = {line: position for position, line in enumerate(lines)}
    facts = {
        "imports": program.module.imports,
        "constants": [_describe(Type(array.dtype, array.shape)) for array in program.constants],
        "outputs": [*map(_describe, program.outputs)],
        "checks": [(name_of(x.params["error"]), x.params["message"], positions[x.origin[:2]]) for x in program.checks],
        **{name: getattr(program, name) for name in _PLAIN_FIELDS},
    }
    constants = [np.ravel(array).view(np.uint8).data for array in program.constants]
    return disk.Entry(title, [*constants, *program.module.pieces], facts)


def _from_entry(entry: disk.Entry, lines: Lines) -> Program:
    facts, count = entry.facts, len(entry.facts["constants"])
    constants, code = entry.blobs[:count], entry.blobs[count:]
    return Program(
        ObjectCode([*map(bytes, code)], facts["imports"], is_from_disk=True),
        inputs=[],
        constants=[
            np.frombuffer(data, dtype).reshape(shape)
            for data, (dtype, shape) in zip(constants, facts["constants"], strict=True)
        ],
        outputs=[
            Type(np.dtype(dtype), tuple(FIRST_RESULT if dim is None else dim for dim in shape))
            for dtype, shape in facts["outputs"]
        ],
        checks=[
            _Check({"error": class_named(error), "message": message}, Origin(*lines[line]))
            for error, message, line in facts["checks"]
        ],
        host_calls=[],
        **{name: facts[name] for name in _PLAIN_FIELDS},
    )


def _describe(type: Type) -> tuple[str, list[int | None]]:
    return type.dtype.name, [None if isinstance(dim, Value) else dim for dim in type.shape]
