"""Everything in the compiler that has a name to include or exclude it by."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterable
from functools import cache
from typing import NamedTuple

from tracegrad.passes import simplify
from tracegrad.passes.control import driver
from tracegrad.passes.running import rule_name
from tracegrad.passes.simplify import algebra, positions
from tracegrad.runtime.pipeline import OFF, ON, PASSES, REQUIRED


class Entry(NamedTuple):
    name: str
    status: str
    summary: str
    part_of: str | None = None
    target: str | None = None


_RULES = {
    "add_negative_zero": "x + -0.0 is x",
    "add_negated": "x + -y is x - y",
    "subtract_zero": "x - 0 is x",
    "subtract_itself": "x - x is 0, for integers",
    "subtract_negated": "x - -y is x + y",
    "equal_to_itself": "x == x, for integers",
    "and_true": "x & True is x",
    "check_that_holds": "drops a check that cannot fail",
    "double_negation": "--x is x",
    "multiply_by_one": "x * 1 is x, and x * -1 is -x",
    "divide_by_power_of_two": "x / 4 is x * 0.25",
    "select_known": "a where with a known condition, or equal sides",
    "select_again": "a where inside one with the same condition",
    "convert_back": "a float that is widened and narrowed again",
    "reshape_once": "joins reshapes",
    "reshape_repeated_scalar": "a reshaped fill is a fill",
    "transpose_once": "joins transposes",
    "transpose_unit_axes": "moving axes of length 1 is a reshape",
    "transpose_before_broadcast": "transposes first, and repeats afterwards",
    "broadcast_once": "joins broadcasts",
    "broadcast_unit_axes": "adding axes of length 1 is a reshape",
    "whole_window": "a slice or padding that changes nothing",
    "update_all_or_nothing": "an assignment to every element, or to none",
    "concatenate_one": "a concatenation of one array",
    "elementwise_before_broadcast": "computes first, and repeats afterwards",
    "reduction_before_broadcast": "reduces first, and repeats afterwards",
    "position_below": "arange(n) < n, so that such an index needs no check",
    "position_above": "0 <= arange(n)",
    "gather_by_position": "an index that is a constant arange needs no table",
    "scatter_as_selection": "the gradient of x[arange(n), labels] is a comparison with the labels",
    "add_any_zero": "x + 0 is x, even for -0.0",
    "cancel_factor": "x * y / y is x",
    "cancel_term": "x + y - y is x",
    "invert_repeated_divisor": "x / y is x * (1 / y), if y is repeated",
}


def _rules(table: algebra.Rules, status: str, part_of: str) -> list[Entry]:
    names = dict.fromkeys(rule_name(rule) for rules in table.values() for rule in rules)
    return [Entry(name, status, _RULES[name], part_of) for name in names]


@cache
def built_in() -> dict[str, Entry]:
    """In the order that they run, each followed by its parts."""
    parts = {
        "restructure_loops": [Entry(name, ON, x.summary, "restructure_loops") for name, x in driver.PASSES.items()],
        "simplify": _rules(simplify.RULES + positions.AFTER_LOOPS, ON, "simplify"),
        "lower_convolutions": [
            Entry("fft_convolution", ON, "by FFT, for large filters", "lower_convolutions", "cpu"),
            Entry("winograd", ON, "by Winograd's algorithm, for 3 x 3 filters", "lower_convolutions", "cpu"),
        ],
    }
    entries = [Entry("stabilize", ON, "rewrites formulas that overflow or cancel")]
    for each in PASSES:
        if each.name == "multiply_add":
            entries += [Entry("fastmath", OFF, "all the rules that alter rounding")]
            entries += [*_rules(algebra.FAST, OFF, "fastmath"), Entry(each.name, OFF, each.summary, "fastmath")]
        else:
            entries += [Entry(each.name, each.status, each.summary, None, each.target), *parts.get(each.name, ())]
    entries += [
        Entry("in_place", ON, "updates an array where it lies, if nothing needs the old one"),
        Entry("fusion", ON, "joins loops into kernels, and keeps what passes between them out of memory"),
    ]
    return {entry.name: entry for entry in entries}


def require_known(label: str, names: Iterable[str], users: Collection[str], excluding: bool) -> None:
    known = built_in()
    for name in names:
        if name not in known and name not in users:
            nearest = " or ".join(map(repr, difflib.get_close_matches(name, [*known, *users], cutoff=0.5)))
            advice = f"did you mean {nearest}? " if nearest else ""
            raise ValueError(f"{label} names {name!r}, but there is no such pass; {advice}tg.debug.passes() lists them")
        if excluding and name in known and known[name].status == REQUIRED:
            raise ValueError(f"{label} names {name!r}, which is required: it {known[name].summary}")
