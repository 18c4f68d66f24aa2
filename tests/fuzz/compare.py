"""Runs a program in NumPy, in the interpreter and on one target, and raises if they disagree."""

import random
import re
import signal
import traceback
import warnings
from contextlib import nullcontext
from typing import NamedTuple

from tests.fuzz import generate, targets
from tests.fuzz.program import Program
from tests.fuzz.rounding import Reference
from tests.fuzz.slopes import slope_difference
from tests.fuzz.steps import library
from tests.fuzz.steps.elementwise import arithmetic
from tests.fuzz.targets import Fault
from tests.gpu.driver import simulate
from tracegrad.passes.stabilize import stabilize

TARGETS = [*targets.MACHINES, "gpu"]
_MOST_SECONDS = 60  # of processor time, for one program
_SUM_OF_NO_AXES = re.compile(r"\.(sum|mean)\(\(\)|\w\.sum\(\)")  # ours is the operand, and NumPy's adds +0 to it
_SCRIPT = """{source}
if __name__ == "__main__":
    from tests.fuzz.compare import Case, failure_of

    print(failure_of(Case(open(__file__).read(), {target!r}, {call!r}, {has_slope})))
"""


class Case(NamedTuple):
    source: str
    target: str
    call: str = "bare"  # the machine code itself, where that can be; or "jit"; or "dynamic", with every axis so
    has_slope: bool = False  # for finite differences to check

    def __str__(self):
        """A script that fails as this does."""
        return _SCRIPT.format(**self._asdict())


def case_for(seed, target=None):
    """Half are large, since most ways to make code fast start at some thousands of elements."""
    rng = random.Random(f"case {seed}")
    target = target or rng.choice(["host"] * 5 + ["sse4", "avx512", "avx512", "neon", "gpu"])
    flavour = rng.choice(
        [*[generate.EXACT] * 4, *[generate.WILD] * 3, generate.MIXED, generate.SMOOTH, generate.SINGLE]
    )
    room = rng.choice([30, 300, 1500, 5000] if target == "gpu" else [30, 300, 5000, 20_000, 70_000, 70_000, 150_000])
    call = rng.choices(["bare", "jit", "dynamic"], [7, 1, 2])[0]
    is_smooth = seed % 10 == 0 or (seed % 10 > 1 and flavour is generate.SMOOTH)
    source = _program(rng, seed, flavour, room, cost=5 if target == "gpu" else 1).source
    if call == "dynamic" and ".accumulate" in source and _derivatives(source):
        call = "jit"  # a running maximum shares a tie's gradient otherwise if its length is not fixed
    return Case(source, target, call, has_slope=is_smooth and room <= 5000 and _derivatives(source) <= 1)


def _derivatives(source):
    return source.count("tg.grad") + source.count("tg.Rop")


def _program(rng, seed, flavour, room, cost):
    if seed % 10 == 0:
        return generate.loops(seed, rng.randrange(3), min(room, 20_000), cost)
    if seed % 10 == 1:
        return generate.layers(
            seed, rng.choice([flavour, generate.SINGLE, generate.SINGLE]), rng.choice([0, 1, 1, 1]), room
        )
    calls = library.EXACT if flavour is generate.EXACT else library.EXACT + library.ROUNDED
    if rng.random() < 0.6:  # with few kinds of step, each meets the others often
        few = [*rng.sample(flavour.steps, rng.randint(3, 8)), *rng.sample(calls, rng.choice([0, 0, 0, 1, 2]))]
        flavour = flavour._replace(steps=[arithmetic, *few])
    plan = rng.choices(flavour.blocks, k=rng.choice([0, 0, 0, 0, 1, 1, 2, 3]))
    return generate.generate(seed, flavour, room, 3, plan, cost)


def check(case):
    program = Program(case.source)
    graph, arguments = program.traced()
    # Sums of derivatives have no order that would settle the sign of a zero.
    signed_zeros = not _derivatives(case.source)

    def require(name, found, reference, signed_zeros=signed_zeros):
        if difference := reference.difference(found, signed_zeros):
            raise Fault(f"{name}: {difference}")

    reference = Reference(graph, arguments)
    # `vmap` has stabilised its function already.
    as_written = reference.as_written() if "tg.vmap" in case.source else reference
    require("NumPy", program.in_numpy(), as_written, signed_zeros and not _SUM_OF_NO_AXES.search(case.source))
    if (stable := stabilize(graph)) is not graph:
        reference = Reference(stable, arguments)
    if case.has_slope and (difference := slope_difference(program)):
        raise Fault(difference)
    if case.target == "gpu":
        require(case.target, targets.on_gpu(program, case.call == "dynamic"), reference)
    else:
        require(case.target, targets.on_cpu(program, stable, arguments, case.target, case.call), reference)


def failure_of(case):
    """One line, or None. It ends the process if that takes too long."""
    signal.setitimer(signal.ITIMER_PROF, _MOST_SECONDS)
    try:
        with warnings.catch_warnings(action="ignore"), simulate() if case.target == "gpu" else nullcontext():
            check(case)
    except Fault as fault:
        return str(fault)
    except Exception as error:
        where = traceback.extract_tb(error.__traceback__)[-1]
        return f"{type(error).__name__} in {where.name}: {str(error).partition(chr(10))[0]}"
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return None
