"""Makes the routine `i32 (ptr context, ptr arguments)` of a driver, which deals a stack's matrices out to the pool.

The arguments are the number of matrices, and then for each operand and result its address, rows and columns.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TypeVar

from tracegrad.codegen_cpu.abi import KERNEL_PARAMETERS, Status
from tracegrad.codegen_cpu.lapack import threads
from tracegrad.codegen_cpu.lapack.job import Array, Job
from tracegrad.codegen_cpu.lapack.symbols import Variant
from tracegrad.codegen_cpu.machine import Machine
from tracegrad.loops.llvm import I32, I64, PTR, UNOPTIMIZED, VOID, Module, Reg

Writer = TypeVar("Writer", bound=Callable[..., None])

PRODUCTS_PER_NANOSECOND = 8
_NANOSECONDS_PER_CALL = 200
_LONG = 1 << 30  # nanoseconds, or products, beyond which estimates need not grow
_SHARES_ITSELF = 1 << 24  # products in a matrix that has enough tasks of its own, if its driver makes any
_ONE_PANEL = 160
_WRITERS: dict[str, Callable[..., None]] = {}
_TAKE_EMPTY: set[str] = set()


def driver(name: str, takes_empty: bool = False) -> Callable[[Writer], Writer]:
    """Registers `write(job, *operands, *results, **params)`, which treats one matrix for the primitive of this name.

    It must write all of every result, and leave the operands as they are. Unless it `takes_empty` matrices, their
    results are zeros.
    """

    def register(write: Writer) -> Writer:
        _WRITERS[name] = write
        if takes_empty:
            _TAKE_EMPTY.add(name)
        return write

    return register


def panel_width(side: Reg) -> Reg:
    """For a factorisation that the pool shares. It depends on the size alone, and so do the bits of the result."""
    fn = side.fn
    return fn.select(side <= _ONE_PANEL, side, fn.minimum(fn.maximum(side // 256 * 16, 64), 192))


def generate(symbol: str, machine: Machine) -> Module:
    module, variant = machine.module(), Variant.named(symbol)
    with module.function("one_matrix", I32, KERNEL_PARAMETERS) as fn:
        _, arguments, number = fn.args
        job = Job(fn, variant.operands[0])
        arrays = [x._replace(address=x.at(x.rows * number)) for x in _stacks(arguments, variant)]
        with fn.when((arrays[0].size == 0) & (variant.name not in _TAKE_EMPTY)):
            for result in arrays[len(variant.operands) :]:
                job.clear(result.address, result.size, result.dtype)
            job.finish()
        _WRITERS[variant.name](job, *arrays, **variant.params)
        job.finish()

    with module.function(symbol, I32, (PTR, PTR), export=True) as fn:
        fn.attributes = UNOPTIMIZED
        context, arguments = fn.args
        count, stacks = fn.load(I64, arguments), [*_stacks(arguments, variant)]
        with fn.when((count == 0) | (sum(x.size for x in stacks[len(variant.operands) :]) == 0)):
            fn.ret(Status.OK)
        depth = fn.minimum(stacks[0].rows, stacks[0].columns)
        products = fn.minimum(sum(x.size for x in stacks[: len(variant.operands)]), _LONG) * fn.minimum(depth, _LONG)
        each = fn.minimum(products // PRODUCTS_PER_NANOSECOND + _NANOSECONDS_PER_CALL, _LONG)
        time = fn.minimum(count, _LONG) * each
        if "tg_parallel" in module.imports:  # the pool runs one job at a time, and takes none that needs no time
            time = fn.select((products > _SHARES_ITSELF) & (count * _SHARES_ITSELF < products), 0, time)
        fn.call(threads.ENTER, VOID)
        status = fn.call("tg_parallel", I32, context, fn.symbol("one_matrix"), arguments, count, time)
        fn.call(threads.LEAVE, VOID)
        fn.ret(status)
    return module


def _stacks(arguments: Reg, variant: Variant) -> Iterator[Array]:
    """The first matrix of each."""
    for i, dtype in enumerate([*variant.operands, *variant.results]):
        words = (arguments.fn.load(of, arguments.offset(3 * i + j, I64)) for j, of in enumerate((PTR, I64, I64), 1))
        yield Array(next(words), next(words), next(words), dtype)
