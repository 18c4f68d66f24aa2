"""`np.einsum`: reads the subscripts, then contracts the operands two at a time."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from itertools import combinations
from typing import Any

import numpy as np

from tracegrad.ir import Dim
from tracegrad.ir.dtypes import canonical
from tracegrad.numpy.rules.aliasing import view
from tracegrad.numpy.rules.contraction import Factor, Labels, contract
from tracegrad.numpy.rules.diagonals import diagonal_of
from tracegrad.numpy.rules.operands import array, common_dtype, dims, integer, require_castable
from tracegrad.numpy.rules.registry import implements
from tracegrad.ops import Expr, common_shape
from tracegrad.ops.index_maps import without
from tracegrad.trace import Tracer

# Subscripts are strings, with one "." for an ellipsis. The axes that it stands for are labelled ..., -2, -1.
_LETTERS = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"
_TYPICAL_SIZE = 100  # stands for a run-time size when the order of products is chosen


def _as_text(sublist: Sequence[Any]) -> str:
    if not all(item is Ellipsis or 0 <= integer(item) < len(_LETTERS) for item in sublist):
        raise ValueError(f"einsum subscripts must be in the range [0, {len(_LETTERS)}), not {sublist}")
    return "".join("..." if item is Ellipsis else _LETTERS[item] for item in sublist)


def _subscripts_and_operands(args: Sequence[Any]) -> tuple[str, Sequence[Any]]:
    if isinstance(args[0], str):
        return args[0].replace(" ", ""), args[1:]
    inputs = ",".join(map(_as_text, args[1::2]))
    return (f"{inputs}->{_as_text(args[-1])}", args[:-1:2]) if len(args) % 2 else (inputs, args[::2])


def _labels(term: str, ellipsis_rank: int) -> list[Hashable]:
    before, ellipsis, after = term.partition("...")
    if not set(before + after) <= set(_LETTERS):
        raise ValueError(f"einsum subscripts must be letters and at most one '...', not {term!r}")
    return [*before, *(range(-ellipsis_rank, 0) if ellipsis else ()), *after]


def _factor(term: str, x: Expr) -> Factor:
    labels = _labels(term, x.ndim - len(term.replace("...", "")))
    if len(labels) != x.ndim:
        raise ValueError(f"einsum subscripts {term!r} do not fit an operand of shape {x.shape}")
    while repeated := [label for label in labels if labels.count(label) > 1]:
        axes = [axis for axis, label in enumerate(labels) if label == repeated[0]][:2]
        side = common_shape(*((x.shape[axis],) for axis in axes))
        if side is None:
            raise ValueError(f"einsum subscripts {term!r} repeat a letter over unequal axes of shape {x.shape}")
        square = x.fitted(tuple(side[0] if axis in axes else size for axis, size in enumerate(x.shape)))
        x, labels = diagonal_of(square, *axes), [*without(labels, axes), repeated[0]]
    return Factor(x, labels)


def _sizes(factors: Sequence[Factor], subscripts: str) -> dict[Hashable, Dim]:
    sizes: dict[Hashable, Dim] = {}
    for factor in factors:
        for label, size in factor.sizes.items():
            stretches = factor.value.builder.stretches
            if stretches(sizes.get(label, 1), size):
                sizes[label] = size
            elif stretches(size, sizes[label]):
                continue
            elif common := common_shape((sizes[label],), (size,)):
                (sizes[label],) = common
            else:
                shapes = " ".join(str(each.value.shape) for each in factors)
                raise ValueError(f"einsum {subscripts!r}: shapes {shapes} are not aligned")
    return sizes


def _result_labels(subscripts: str, sizes: dict[Hashable, Dim]) -> list[Hashable]:
    inputs, arrow, term = subscripts.partition("->")
    if not arrow:
        term = "..." + "".join(letter for letter in _LETTERS if inputs.count(letter) == 1)
    ellipsis_rank = sum(isinstance(label, int) for label in sizes)
    labels = _labels(term, ellipsis_rank)
    if len(set(labels)) < len(labels) or not set(labels) <= set(sizes):
        raise ValueError(f"einsum {subscripts!r}: each letter of the output must occur once there, and in an input")
    if ellipsis_rank and "..." not in term:
        raise ValueError(f"einsum {subscripts!r}: the output needs a '...' for the broadcast axes")
    return labels


def _contract_best_pair(factors: list[Factor], result: Labels, sizes: dict[Hashable, Dim]) -> list[Factor]:
    """Greedily: the pair whose product frees the most memory, and in a tie the one with the least arithmetic."""
    uses = Counter(label for labels in (result, *(factor.labels for factor in factors)) for label in labels)

    def size(labels: Any) -> int:
        return math.prod(dim if isinstance(dim := sizes[label], int) else _TYPICAL_SIZE for label in labels)

    def needed_later(a: Factor, b: Factor) -> set[Hashable]:
        return {label for label, count in Counter([*a.labels, *b.labels]).items() if uses[label] > count}

    def cost(pair: tuple[int, int]) -> tuple[int, int]:
        a, b = (factors[i] for i in pair)
        return size(needed_later(a, b)) - size(a.labels) - size(b.labels), size({*a.labels, *b.labels})

    first, second = min(combinations(range(len(factors)), 2), key=cost)
    product = contract(factors[first], factors[second], needed_later(factors[first], factors[second]))
    return [product if i == first else factor for i, factor in enumerate(factors) if i != second]


@implements(np.einsum)
def einsum(*args: Any, dtype: Any = None, casting: str = "safe", optimize: Any = False) -> Any:
    """`optimize` only permits reordering, and we always reorder."""
    subscripts, operands = _subscripts_and_operands(args)
    terms, arrays = subscripts.partition("->")[0].split(","), [array(x) for x in operands]
    if len(terms) != len(arrays):
        raise ValueError(f"einsum {subscripts!r} names {len(terms)} operands, but was given {len(arrays)}")
    dtype = common_dtype(*(x.dtype for x in arrays)) if dtype is None else canonical(dtype)
    for x in arrays:
        require_castable(x.dtype, dtype, casting)
    factors = [_factor(term, x.astype(dtype)) for term, x in zip(terms, arrays, strict=True)]
    sizes = _sizes(factors, subscripts)
    result = _result_labels(subscripts, sizes)
    factors = [factor.without_broadcast_axes(sizes) for factor in factors]
    while len(factors) > 1:
        factors = _contract_best_pair(factors, result, sizes)
    value = factors[0].summed_to(result).ordered(result)
    return view(operands[0], value) if len(operands) == 1 and 0 < len(result) == len(sizes) else value


@implements(np.einsum_path)
def einsum_path(*args: Any, optimize: Any = "greedy") -> Any:
    """NumPy's own plan, which depends on shapes alone. `einsum` accepts it, and keeps to its own."""
    stand_ins = (np.broadcast_to(0.0, dims(array(arg))) if isinstance(arg, Tracer) else arg for arg in args)
    return np.einsum_path(*stand_ins, optimize=optimize)
