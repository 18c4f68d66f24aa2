"""Recurrent layers' parameters: `params[layer][direction]` is a dict of arrays, named and shaped as in PyTorch."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any

from tracegrad import random
from tracegrad.nn.arguments import require_choice
from tracegrad.nn.geometry import with_fixed
from tracegrad.nn.masks import drawn
from tracegrad.numpy.rules.operands import array, dims, scalar
from tracegrad.ops import Expr

GATES = {"rnn": 1, "gru": 3, "lstm": 4}
NAMES = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
Shapes = dict[str, tuple[int, ...]]


def init_recurrent(
    key: Any,
    cell: str,
    inputs: int,
    hidden: int,
    layers: int = 1,
    *,
    bidirectional: bool = False,
    skip_input: bool = False,
    bias: bool = True,
    dtype: Any = float,
) -> list[list[dict[str, Any]]]:
    """Parameters for the function that `cell` names, "rnn", "gru" or "lstm", uniform within `1 / sqrt(hidden)` of 0.

    With `skip_input` the first layer has no "weight_ih": its input is added to each gate as it is. `key` may be a
    `RandomStreams`.
    """
    stack = stack_shapes(cell, inputs, hidden, layers, 2 if bidirectional else 1, skip_input)
    keys, bound = iter(random.split(drawn(key), 2 * len(NAMES) * len(stack))), hidden**-0.5

    def uniform(shapes: Shapes) -> dict[str, Any]:
        wanted = (name for name in shapes if bias or name.startswith("weight"))
        return {name: random.uniform(next(keys), shapes[name], dtype, -bound, bound) for name in wanted}

    return [[uniform(shapes) for shapes in layer] for layer in stack]


def stack_shapes(
    cell: str, inputs: int, hidden: int, layers: int, directions: int, skip_input: bool
) -> list[list[Shapes]]:
    """The tree of parameters, with a shape in each array's place."""
    require_choice(cell, list(GATES), "cell")
    inputs, hidden, layers = map(operator.index, (inputs, hidden, layers))
    if inputs < 0 or hidden < 1 or layers < 1:
        raise ValueError(f"there cannot be {layers} recurrent layers of {hidden} hidden units on {inputs} inputs")
    if skip_input and inputs != hidden:
        raise ValueError(
            f"a first layer with no input matrix needs as many inputs as hidden units, not {inputs} and {hidden}"
        )
    rows = GATES[cell] * hidden

    def shapes(layer: int) -> Shapes:
        width = directions * hidden if layer else inputs
        every = zip(NAMES, [(rows, width), (rows, hidden), (rows,), (rows,)], strict=True)
        return {name: shape for name, shape in every if layer or not skip_input or name != "weight_ih"}

    return [[shapes(layer) for _ in range(directions)] for layer in range(layers)]


def checked(params: Any, cell: str, inputs: int) -> list[list[dict[str, Expr]]]:
    """`params` with fixed shapes, in the order of `NAMES`. A bias that is left out becomes zeros."""
    if not _is_list(params) or not all(_is_list(layer) and len(layer) == len(params[0]) <= 2 for layer in params):
        raise TypeError(
            "params must be a list of layers, each a list of one direction or, in every layer, of two: "
            "[[{'weight_ih': ..., 'weight_hh': ...}]] at the least. tg.nn.init_recurrent makes one"
        )
    given = [
        [_arrays(direction, f"params[{i}][{j}]") for j, direction in enumerate(layer)] for i, layer in enumerate(params)
    ]
    first = given[0][0]
    hidden, dtype = dims(first["weight_hh"])[1], first["weight_hh"].dtype
    stack = stack_shapes(cell, inputs, hidden, len(given), len(given[0]), "weight_ih" not in first)
    for i, layer in enumerate(stack):
        for j, shapes in enumerate(layer):
            found = given[i][j]
            for name in NAMES:
                if name.startswith("bias") and name not in found:
                    found[name] = scalar(0, dtype).broadcast_to(shapes[name])
                if (shape := found[name].shape if name in found else None) != shapes.get(name):
                    raise ValueError(
                        f"for {cell} with {inputs} inputs and {hidden} hidden units, params[{i}][{j}][{name!r}] must "
                        f"{f'have shape {shapes[name]}' if name in shapes else 'be left out, as in params[0][0]'}, "
                        f"but {'is missing' if shape is None else f'has shape {shape}'}"
                    )
            given[i][j] = {name: found[name] for name in shapes}
    return given


def _is_list(x: Any) -> bool:
    return isinstance(x, Sequence) and len(x) > 0


def _arrays(direction: Any, path: str) -> dict[str, Expr]:
    if not isinstance(direction, Mapping):
        raise TypeError(f"{path} must be a dict of arrays, not {type(direction).__name__}")
    if unknown := [name for name in direction if name not in NAMES]:
        raise ValueError(f"{path} may hold {', '.join(map(repr, NAMES))}, not {unknown[0]!r}")
    arrays = {name: array(x) for name, x in direction.items() if x is not None}
    if "weight_hh" not in arrays or arrays["weight_hh"].ndim != 2:
        raise ValueError(f"{path} needs 'weight_hh', a matrix (gates * hidden, hidden)")
    return {name: with_fixed(x, range(x.ndim)) for name, x in arrays.items()}
