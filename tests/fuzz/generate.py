"""Makes a program from a seed. Its flavour decides which dtypes, values and steps it may have."""

import random

from tests.fuzz.program import Program
from tests.fuzz.scope import Draft, Flavour, Scope
from tests.fuzz.steps import arranging as moves
from tests.fuzz.steps import blocks, elementwise, products, reducing, windows

_WINDOWS = [windows.convolution, windows.depthwise_convolution, windows.wide_convolution, windows.pooling]
_ANYWHERE = [
    *_WINDOWS,
    *[elementwise.arithmetic] * 5,
    *[elementwise.choice, reducing.total, moves.transposed, products.matrix_product] * 3,
    *[moves.padded, moves.joined, moves.sliced, moves.gathered, reducing.running_total] * 2,
    *[reducing.extremum, reducing.centred, reducing.several_totals, reducing.table_of_pairs],
    *[reducing.centred_many_times, reducing.product_of_factors, products.contraction],
    *[moves.reshaped, moves.stencil, moves.sliding, moves.repeated, moves.triangle, moves.rolled, moves.selected],
    *[moves.gathered_along, moves.written, moves.written_through_a_view, moves.written_under_a_mask, moves.scattered],
]
_DISCRETE = [
    *[reducing.position, reducing.position, reducing.vote, reducing.running_extremum, reducing.ordering],
    *[moves.gathered_by_itself, moves.counted, elementwise.conversion],
]
_ROUNDED = [*[elementwise.bounded_function] * 6, reducing.moments, reducing.moments]
_UNBOUNDED = [
    *[elementwise.any_function, elementwise.any_pair, elementwise.bits, elementwise.conversion] * 3,
    *[elementwise.comparison, elementwise.real_part] * 2,
    moves.filtered,
]
_RECURRENT = [
    *[products.matrix_product, products.matrix_product, elementwise.arithmetic, moves.sliced] * 2,
    *[moves.transposed, moves.repeated, moves.gathered, moves.selected, moves.written, reducing.total],
]
_CONTROL = [blocks.scan, blocks.scan, blocks.counted_loop, blocks.open_loop, blocks.branch]
_BLOCKS = [*_CONTROL, blocks.guarded_power, *[blocks.mapped] * 3, *[blocks.derivative] * 6]
_WHOLE_DTYPES = ["float32"] * 5 + ["float64"] * 3 + ["int64", "int32", "int16", "uint8"]
_ALL_DTYPES = [*elementwise.REAL_DTYPES, "complex64", "complex128", *["float32", "float64"] * 3]

# Small whole numbers, so that any order of summation gives the same bits.
EXACT = Flavour(_WHOLE_DTYPES, ["whole"], [*_ANYWHERE, *_DISCRETE, elementwise.through_half], _BLOCKS)
# Bounded values and slopes.
SMOOTH = Flavour(["float64"], ["normal"], _ANYWHERE + _ROUNDED, _BLOCKS)
SINGLE = SMOOTH._replace(dtypes=["float32"])
# What the passes over loops look for: products with shared matrices, sums of them, and reads and writes by step.
LOOPS = SMOOTH._replace(steps=[*_RECURRENT, elementwise.bounded_function], blocks=_CONTROL)
# Every dtype, with infinities, NaN, subnormals and integers that wrap.
WILD = Flavour(_ALL_DTYPES, ["whole", "normal", "special"], _ANYWHERE + _DISCRETE + _ROUNDED + _UNBOUNDED, _BLOCKS)
# Every dtype, but finite, and so with derivatives.
MIXED = Flavour(_ALL_DTYPES, ["whole", "normal"], [*_ANYWHERE, *_DISCRETE, *_ROUNDED, elementwise.real_part], _BLOCKS)

_SOURCE = """\
import {numpy} as np
import tracegrad as tg
from tests.fuzz.arrays import array

def f({parameters}):
    {body}
    return [{results}]

arguments = [{arguments}]
"""


def generate(seed, flavour, room=2000, depth=0, plan=(), cost=1):
    """Arrays have up to about `room` elements, and functions nest `depth` deep. It begins with the nest in `plan`.

    Loops are shorter by the factor `cost`, for a target that is slow to run each step.
    """
    rng = random.Random(seed)
    draft = Draft(rng, flavour, rng.choice(flavour.dtypes))
    scope = Scope(draft, room, depth, cost)
    while not scope.own:
        scope.outer, scope.plan = [scope.argument(scope.shape(), draft.dtype)], plan
        scope.grow(rng.randint(1, 3) if plan else rng.randint(2, 9))
    # What nothing reads is a result, so that no step is wasted.
    results = dict.fromkeys([*(x for x in scope.own if scope.chance(0.15)), *scope.unread(), scope.own[-1]])
    arguments = scope.reads(draft.arguments)
    return Program(
        _SOURCE.format(
            numpy=rng.choice(["numpy", "tracegrad.numpy", "tracegrad.numpy"]),
            parameters=", ".join(map(str, arguments)),
            body="\n    ".join(scope.lines),
            results=", ".join(map(str, results)),
            arguments=", ".join(draft.arguments[x] for x in arguments),
        )
    )


def loops(seed, derivatives=0, room=200, cost=1):
    """A program of nested loops and branches, under so many derivatives."""
    plan = [*[blocks.derivative] * derivatives, blocks.scan, *_CONTROL[seed % 8 :][:1]]
    return generate(seed, LOOPS, room, depth=derivatives + 2, plan=plan, cost=cost)


def layers(seed, flavour, derivatives, room):
    """Convolutions and pooling, with little in between."""
    steps = [*_WINDOWS, elementwise.arithmetic, elementwise.choice, moves.joined, reducing.total]
    plan = [*[blocks.derivative] * derivatives, random.Random(seed).choice([*_WINDOWS, windows.wide_convolution])]
    return generate(seed, flavour._replace(steps=steps, blocks=[]), room, plan=plan)
