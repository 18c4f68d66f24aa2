"""The table of instructions that only compute. A pattern must match a whole opcode, so no modifier is overlooked."""

import re
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import ml_dtypes
import numpy as np

TYPES = {
    **{f"{kind}{8 * n}": np.dtype(f"{'i' if kind == 's' else 'u'}{n}") for kind in "bus" for n in (1, 2, 4, 8)},
    **{f"f{8 * n}": np.dtype(f"f{n}") for n in (2, 4, 8)},
    **{"bf16": np.dtype(ml_dtypes.bfloat16), "pred": np.dtype(bool)},
    **{"f16x2": np.dtype("u4"), "bf16x2": np.dtype("u4"), "f32x2": np.dtype("u8")},
}
_CLASSES = {"INT": "([us](?:16|32|64))", "BITS": "(b(?:16|32|64))", "FLOAT": "(b?f16|f32|f64)", "ANY": r"(\w+)"}
_RULES = {}


class Operation(NamedTuple):
    """`function` takes arrays of the `sources` types, any of which may hold one element for all threads."""

    function: Callable
    results: list
    sources: list


def rule(stems, modifiers):
    """Registers a function from the stem and the groups of `modifiers` to an `Operation`."""
    pattern = re.compile(re.sub("|".join(_CLASSES), lambda name: _CLASSES[name[0]], modifiers))

    def register(make):
        for stem in stems.split():
            _RULES.setdefault(stem, []).append((pattern, make))
        return make

    return register


@cache
def operation(opcode):
    stem, _, modifiers = opcode.partition(".")
    for pattern, make in _RULES.get(stem, ()):
        if match := pattern.fullmatch(modifiers):
            return make(stem, *match.groups())
    raise NotImplementedError(f"the instruction {opcode}")


def unsigned(x):
    return x.view(f"u{x.itemsize}")


def pack(*parts):
    """The first part goes in the lowest bits."""
    return np.stack(np.broadcast_arrays(*parts), axis=1).view(f"u{len(parts) * parts[0].itemsize}")[:, 0]


def unpack(x, dtype):
    return tuple(np.ascontiguousarray(x).view(dtype).reshape(len(x), -1).T)
