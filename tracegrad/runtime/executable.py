"""Graph in, callable out."""

from __future__ import annotations

import ctypes
import itertools
import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from tracegrad.codegen_cpu import support
from tracegrad.codegen_cpu.abi import Context, Status
from tracegrad.codegen_cpu.entry import Register, Spare, TableWriter, host_table, make_entry, release_arenas
from tracegrad.codegen_cpu.entry import results as result_pool
from tracegrad.codegen_cpu.entry.cpython import word
from tracegrad.codegen_cpu.entry.hosts import NativeFunction
from tracegrad.codegen_cpu.entry.table import SMALLEST_POOLED
from tracegrad.codegen_cpu.machine import Library, Machine, ObjectCode, host
from tracegrad.codegen_cpu.program import ENTRY_SYMBOL, FORECAST_SYMBOL, Program
from tracegrad.errors import GuardFailed, locate
from tracegrad.ir import Graph, Node, Origin, Value
from tracegrad.ir.dtypes import HANDLE, DType
from tracegrad.ir.interpreter import run_on_host
from tracegrad.ir.maps import ArrayMap, as_map
from tracegrad.lazy import computed_once
from tracegrad.ops.effects import failure
from tracegrad.passes.running import DEFAULTS, CompileOptions, Transform
from tracegrad.stages import stage

# Dropping a program that needed more than this gives the spare arenas back to the system.
_LARGE_ARENA = 1 << 20

# Fills one input's slot: `bind(slot)`.
Binding = Callable[[int], None]


def compile_graph(graph: Graph, options: CompileOptions = DEFAULTS, machine: Machine | None = None) -> Executable:
    """Optimises, compiles and loads a graph. It is taken as it stands: stabilise it first."""
    return load(graph, program_for(graph, options, machine), machine)


def program_for(
    graph: Graph,
    options: CompileOptions,
    machine: Machine | None = None,
    prepare: Transform = lambda graph: graph,
    eager: bool = True,
) -> Program:
    """`eager` promises that its module will be compiled, and not looked up."""
    from tracegrad.codegen_cpu.generate import generate
    from tracegrad.runtime.pipeline import optimize

    machine = machine or host()
    support.prepare_for(graph.all_nodes(), machine)  # other threads compile these while this one runs the passes
    optimized = optimize(packed(prepare(graph)), options)
    support.prepare_for(optimized.all_nodes(), machine)
    program = generate(optimized, machine, options, eager=eager)
    if compilation := program.module.compilation:
        compilation.meanwhile = support.loaders(program.module, machine)
        if any(map(_is_pooled, optimized.outputs)) and not result_pool.is_loaded():
            compilation.meanwhile = [result_pool.prepare, *compilation.meanwhile, result_pool.allocator]
    return program


def anticipate(node: Node) -> None:
    """For a node of a function that is still being traced, and will be compiled for this processor."""
    support.prepare_for([node], host())


def _is_pooled(result: Value) -> bool:
    return bool(result.type.sizes) or math.prod(result.shape) * result.dtype.itemsize >= SMALLEST_POOLED  # type: ignore[arg-type]


def load(graph: Graph, program: Program, machine: Machine | None = None) -> Executable:
    plain = packed(graph)
    parts = (program, machine, plain.inputs)
    return Executable(*parts) if plain is graph else PackingExecutable(graph, *parts)


def packed(graph: Graph) -> Graph:
    if not any(value.dtype == HANDLE for value in (*graph.inputs, *graph.outputs)):
        return graph
    from tracegrad.passes.addresses import with_packed_lists

    return with_packed_lists(graph)


class Executable:
    """A loaded program: a function from a list of arrays to a list of new arrays. Dropping it unloads the code.

    `inputs` are those of the graph before it was optimised, when each run-time size still had a name of its own.
    """

    joins_tables = True  # whether a caller's native entry can run it, with `write_call`

    def __init__(self, program: Program, machine: Machine | None = None, inputs: Sequence[Value] = ()) -> None:
        machine = machine or host()
        code = program.module if isinstance(program.module, ObjectCode) else machine.compiled(program.module)
        exports = [ENTRY_SYMBOL] if program.foreseen is None else [ENTRY_SYMBOL, FORECAST_SYMBOL]
        imports = support.imports(code, machine)
        with stage("load"):
            library = Library(code.pieces, exports, imports)
        self.is_from_disk = code.is_from_disk
        self.inputs, self.outputs = [value.type for value in inputs] or program.inputs, program.outputs
        self.overwritable, self.nanoseconds_to_miss = program.overwritable, program.nanoseconds_to_miss
        self._forecast = None if program.foreseen is None else library[FORECAST_SYMBOL]
        self._foreseen = program.foreseen or []
        self._positions = {value: position for position, value in enumerate(inputs)}
        self._has_sizes = any(type.sizes for type in self.inputs)
        self._constants = [np.require(constant, requirements=["C", "A"]) for constant in program.constants]
        host_functions = [*map(_host_function, program.host_calls)]
        self._launch = (
            library[ENTRY_SYMBOL],
            program.arena_bytes,
            0 if self._forecast else program.nanoseconds,
            host_table(host_functions) if host_functions else None,
        )
        self._checks = [(node.params, node.origin) for node in program.checks]
        self._resources = (library, host_functions, self._constants)
        if program.arena_bytes > _LARGE_ARENA:
            weakref.finalize(library, release_arenas)

    def __call__(self, arrays: Sequence[Any]) -> list[np.ndarray]:
        results = None if self._has_sizes else self._entry(*arrays)
        return self._entry(*self._conformed(arrays)) if results is None else results

    @computed_once
    def _entry(self) -> Callable[..., Any]:
        """Gives None for arrays that the program cannot read as they are."""
        table = TableWriter(len(self.inputs))
        for argument, type in zip(table.arguments, self.inputs, strict=True):
            if not type.sizes:
                table.require_type(argument, np.ndarray)
                table.require_layout(argument, type.dtype, type.shape)  # type: ignore[arg-type]
        bindings = [partial(table.bind_array, source=argument) for argument in table.arguments]
        results = self.write_call(table, bindings, as_scalar=[False] * len(self.outputs))
        return make_entry([table.finish(table.sequence(list, results))], lambda *arrays: None)

    def _conformed(self, arrays: Sequence[Any]) -> list[np.ndarray]:
        """Checks the arrays against the input types, and puts them in native byte order."""
        if len(arrays) != len(self.inputs):
            raise TypeError(f"the program takes {len(self.inputs)} arrays, but was given {len(arrays)}")
        conformed: list[np.ndarray] = []
        for position, (array, (dtype, dims)) in enumerate(zip(map(np.asarray, arrays), self.inputs, strict=True)):
            shape = tuple(int(conformed[self._positions[dim]]) if isinstance(dim, Value) else dim for dim in dims)
            if array.dtype != dtype and array.dtype.newbyteorder() != dtype:
                raise TypeError(f"input {position} has dtype {array.dtype}, but the program takes {dtype}")
            if array.shape != shape:
                raise ValueError(f"input {position} has shape {array.shape}, but the program takes {shape}")
            conformed.append(array.astype(dtype, copy=False))
        return conformed

    def write_call(
        self,
        table: TableWriter,
        bindings: Sequence[Binding],
        as_scalar: Sequence[bool],
        spares: Mapping[int, Spare] | None = None,
        misses: bool = False,
    ) -> list[Register]:
        """Adds the steps that run the program, and gives the outputs: arrays or, where asked for, NumPy scalars.

        `spares` are by output, and must be `overwritable` by it. With `misses`, a failed guard leads to the next table.
        """
        # An output whose size depends on the data is allocated last, which must not fail once an input is overwritten.
        spares = {} if self._has_sizes or any(type.sizes for type in self.outputs) else spares or {}
        input_bytes = [math.prod(shape) * dtype.itemsize for dtype, shape in self.inputs] if spares else []  # type: ignore[arg-type]
        first_output = len(self.inputs) + len(self._constants)
        table.keep(self._resources)
        table.open_slots(first_output + len(self.outputs))
        for slot, bind in enumerate(bindings):
            bind(slot)
        for slot, constant in enumerate(self._constants, len(self.inputs)):
            table.bind_address(slot, constant.ctypes.data)

        described: dict[int, tuple[int, DType, int]] = {}
        foreseen: dict[int, Register] = {}

        def prepare(slot: int, dtype: DType, shape: Any, is_scalar: bool) -> Callable[[], Register]:
            if is_scalar:
                return partial(table.scalar_in, table.bind_words(slot, -(-dtype.itemsize // 8)), dtype)
            if any(isinstance(dim, Value) for dim in shape):
                words = described[slot - first_output] = (table.bind_words(slot, 1 + len(shape)), dtype, len(shape))
                return lambda: foreseen.get(slot - first_output) or table.array_described_by(*words)
            array = table.bind_result(slot, dtype, shape, spares.get(slot - first_output), input_bytes)
            return lambda: array

        outputs = enumerate(zip(self.outputs, as_scalar, strict=True), first_output)
        collectors = [prepare(slot, *type, is_scalar) for slot, (type, is_scalar) in outputs]
        if self._forecast:
            table.forecast(self._forecast)
            foreseen.update({output: table.foreseen_array(*described[output]) for output in self._foreseen})
        table.run(*self._launch, partial(_failure, self._checks, misses))
        return [collect() for collect in collectors]


class PackingExecutable(Executable):
    """For a `graph` that takes or gives lists, which Python packs and unpacks around each call."""

    joins_tables = False

    def __init__(self, graph: Graph, *parts: Any) -> None:
        super().__init__(*parts)
        self._takes, self._gives = ([x.dtype == HANDLE for x in side] for side in (graph.inputs, graph.outputs))

    def __call__(self, arrays: Sequence[Any]) -> list[np.ndarray]:
        plain = []
        for array, is_list in zip(arrays, self._takes, strict=True):
            words = as_map(array.item()).packed() if is_list else None
            plain += [array] if words is None else [np.int64(len(words)), words]
        results = zip(super().__call__(plain), self._gives, strict=True)
        return [np.array(ArrayMap.unpacked(x)) if is_list else x for x, is_list in results]


def _failure(checks: Sequence[tuple[Any, Origin]], misses: bool, status: int, context: int) -> BaseException | None:
    if status == Status.CHECK_FAILED:
        params, where = checks[word(context, Context.FAILED_CHECK) - 1]
        if misses and params["error"] is GuardFailed:
            return None
        return locate(failure(word(context, Context.FAILED_VALUE), **params), str(where))
    if status == Status.OUT_OF_MEMORY:
        return MemoryError("compiled code could not allocate an array")
    if status == Status.TOO_LARGE:
        return ValueError("a matrix is too large for LAPACK, whose sides and workspaces must be shorter than 2**31")
    if status == Status.INTERRUPTED:
        return KeyboardInterrupt()
    return SystemError(f"compiled code ended with status {status}")


def _host_function(node: Node) -> Callable[[int], None] | NativeFunction:
    if node.params.get("language") == "c":
        return node.params["function"].native([len(value.shape) for value in node.inputs])
    return partial(_call_host, node)


def _call_host(node: Node, arguments: int) -> None:
    words = (word(arguments, index) for index in itertools.count())

    def view(address: int, dtype: DType, shape: Any) -> np.ndarray:
        memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address or arguments)
        return np.ndarray(shape, dtype, memoryview(memory))

    # These are the program's own memory. The operation hands copies to Python.
    operands = [view(next(words), value.dtype, [next(words) for _ in value.shape]) for value in node.inputs]
    for value, result in zip(node.outputs, run_on_host(node, operands), strict=True):
        view(next(words), value.dtype, result.shape)[...] = result
