"""The products in which each row of the pattern has results of its own, so that any cut gives the same bits."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from tracegrad.codegen_cpu.abi import KERNEL_PARAMETERS, Status
from tracegrad.codegen_cpu.machine import Machine
from tracegrad.codegen_cpu.sparse.problem import Panel, Problem, lane_sum, multiply_add
from tracegrad.loops.llvm import I32, PTR, Module, Reg, Ty

NANOSECONDS_PER_TASK = 32_768
_STEP = 8  # entries, when there is one dense column
_AHEAD = 12  # entries, whose dense rows are fetched early


def _define(
    write: Callable[[Problem, Reg, Reg], None], element: Ty, index: Ty, machine: Machine, module: Module, name: str
) -> None:
    def tasks(problem: Problem) -> Reg:
        return problem.nanoseconds() // NANOSECONDS_PER_TASK + 1

    with module.function("rows", I32, KERNEL_PARAMETERS) as fn:
        _, arguments, task = fn.args
        problem = Problem(arguments, element, index, machine)
        write(problem, *problem.share(task, tasks(problem)))
        fn.ret(Status.OK)

    with module.function(name, I32, (PTR, PTR), export=True) as fn:
        context, arguments = fn.args
        problem = Problem(arguments, element, index, machine)
        fn.ret(
            fn.call("tg_parallel", I32, context, fn.symbol("rows"), arguments, tasks(problem), problem.nanoseconds())
        )


def _times_vector(p: Problem, first: Reg, last: Reg) -> None:
    """A row ends with a masked step that reads on into the next, which costs less than a mispredicted branch."""
    fn, vector = p.fn, p.element.vector(_STEP)

    def picked(columns: list[Reg]) -> Reg:
        x = fn.const(vector, 0)
        for lane, column in enumerate(columns):
            x = x.with_lane(lane, fn.load(p.element, p.b.offset(column, p.element)))
        return x

    def factors(entry: Reg) -> tuple[Reg, Reg]:
        return fn.load(vector, p.a.offset(entry, p.element)), picked(p.columns(entry, _STEP))

    with fn.loop(first, last) as row:
        start, stop = p.pointer(row), p.pointer(row + 1)
        total, rest = fn.variable(vector, 0), start + ((stop - start) & -_STEP)
        with fn.loop(start, rest, _STEP) as entry:
            total.set(multiply_add(*factors(entry), total.get()))

        def masked() -> None:
            is_own = fn.constants(I32, range(_STEP)) < (stop - rest).to(I32)
            total.set(fn.select(is_own, multiply_add(*factors(rest), total.get()), total.get()))

        def singly() -> None:
            with fn.loop(rest, stop) as entry:
                x = fn.load(p.element, p.b.offset(p.column(entry), p.element))
                total.set(total.get().with_lane(0, multiply_add(p.value(entry), x, total.get().lane(0))))

        fn.choose(rest + _STEP <= p.entries, masked, singly)
        fn.store(lane_sum(total.get()), p.result.offset(row, p.element))


def _times_panel(p: Problem, first: Reg, last: Reg, panel: Panel) -> None:
    fn = p.fn
    with fn.loop(first, last) as row:
        totals = [fn.variable(panel.vector, 0) for _ in range(panel.vectors)]
        with fn.loop(p.pointer(row), p.pointer(row + 1)) as entry:
            for address in panel.addresses(p.row(p.b, p.column(fn.minimum(entry + _AHEAD, p.entries - 1)))):
                fn.prefetch(address)
            value = p.value(entry)
            for total, x in zip(totals, panel.load(p.row(p.b, p.column(entry))), strict=True):
                total.set(multiply_add(x, value, total.get()))
        panel.store([total.get() for total in totals], p.row(p.result, row))


def _product(p: Problem, first: Reg, last: Reg) -> None:
    in_panels = partial(p.for_panels, partial(_times_panel, p, first, last))
    p.fn.choose(p.width == 1, partial(_times_vector, p, first, last), in_panels)


def _sampled_outer(p: Problem, first: Reg, last: Reg) -> None:
    fn = p.fn
    with fn.loop(first, last) as row:
        y = fn.load(p.element, p.a.offset(row, p.element))
        with fn.loop(p.pointer(row), p.pointer(row + 1)) as entry:
            x = fn.load(p.element, p.b.offset(p.column(entry), p.element))
            fn.store(y * x, p.result.offset(entry, p.element))


def _sampled_panel(p: Problem, first: Reg, last: Reg, panel: Panel) -> None:
    fn = p.fn
    with fn.loop(first, last) as row:
        ys = panel.load(p.row(p.a, row))
        with fn.loop(p.pointer(row), p.pointer(row + 1)) as entry:
            total, place = fn.const(panel.vector, 0), p.result.offset(entry, p.element)
            for x, y in zip(panel.load(p.row(p.b, p.column(entry))), ys, strict=True):
                total = multiply_add(x, y, total)
            fn.store(fn.load(p.element, place) + lane_sum(total), place)


def _sampled(p: Problem, first: Reg, last: Reg) -> None:
    def in_panels() -> None:
        start = p.pointer(first)
        size = (p.pointer(last) - start) * p.element.bytes
        p.fn.call("memset", PTR, p.result.offset(start, p.element), p.fn.const(I32, 0), size)
        p.for_panels(partial(_sampled_panel, p, first, last))

    p.fn.choose(p.width == 1, partial(_sampled_outer, p, first, last), in_panels)


define_product, define_sampled = partial(_define, _product), partial(_define, _sampled)
