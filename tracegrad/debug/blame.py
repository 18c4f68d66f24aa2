"""Follows each NaN and infinity from the operation that made it.

Every such element is marked with the number of its cause, and causes are numbered in the order they happen. An infinity
that the program was given, as a constant or an input, has no mark: it is taken to be meant, until it leads to a NaN.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tracegrad import ops
from tracegrad.debug.walk import UNMARKED, Held, Step
from tracegrad.ir import Effect, Node
from tracegrad.ir.dtypes import HANDLE, is_complex, is_inexact, short_name
from tracegrad.ir.interpreter import Arrays

_MOST_TRIALS = 16  # of one operation, to learn which causes reach which of its results
# Each element of the result is one element of an operand, or zero.
_MOVES = {ops.broadcast, ops.transpose, ops.reshape, ops.slice, ops.pad, ops.concatenate, ops.gather, ops.update}


class Cause(NamedTuple):
    """The elements of one array that became NaN or infinite at one time."""

    source: Node | str  # or words for an input
    steps: tuple[Step, ...]
    shape: tuple[int, ...]
    places: np.ndarray  # flat
    results: np.ndarray
    operands: Sequence[np.ndarray | str]  # the elements at those places, or words for the whole


def is_bad(array: np.ndarray) -> np.ndarray:
    return np.asarray(~np.isfinite(array)) if is_inexact(array.dtype) else np.zeros(array.shape, bool)


def has_bad(array: np.ndarray) -> bool:
    return is_inexact(array.dtype) and not np.isfinite(array).all()


def earliest(values: Iterable[Held]) -> int:
    return min((int(x.marks.min(initial=UNMARKED)) for x in values if x.marks is not None), default=UNMARKED)


class Blame:
    def __init__(self) -> None:
        self.causes: list[Cause] = []
        self._starts = [0]  # the first mark of each cause, and of the next

    def cause_of(self, mark: int) -> tuple[Cause, int]:
        """And which of its elements."""
        number = bisect.bisect_right(self._starts, mark) - 1
        return self.causes[number], mark - self._starts[number]

    def input(self, array: np.ndarray, words: str) -> Held:
        if not (has_bad(array) and (places := np.flatnonzero(np.isnan(array))).size):
            return Held(array)
        marks = np.full(array.shape, UNMARKED)
        self._add(Cause(words, (), array.shape, places, array.ravel()[places], ()), marks)
        return Held(array, marks)

    def _add(self, cause: Cause, marks: np.ndarray) -> None:
        self.causes.append(cause)
        self._starts.append(self._starts[-1] + cause.places.size)
        np.put(marks, cause.places, np.arange(*self._starts[-2:]))

    def result(
        self, node: Node, operands: list[Held], sizes: Arrays, position: int, array: np.ndarray, steps: Sequence[Step]
    ) -> Held:
        if array.dtype == HANDLE:  # a list has one mark for all that it holds
            return Held(array, np.full(array.shape, earliest(operands)))
        if not has_bad(array):
            return Held(array)
        if isinstance(node.op, ops.Elementwise):
            marks, is_new = _by_element(node, operands, array)
        elif node.op in _MOVES:
            marks, is_new = _moved(node, operands, sizes), np.isnan(array)
        else:
            marks, is_new = _by_trials(node, operands, sizes, position, array)
        marks = np.where(is_bad(array), marks, UNMARKED)
        if (places := np.flatnonzero(is_new & (marks == UNMARKED))).size:
            is_elementwise = isinstance(node.op, ops.Elementwise)
            shown = [x.array.ravel()[places] if is_elementwise else _summary(x.array) for x in operands]
            self._add(Cause(node, tuple(steps), array.shape, places, array.ravel()[places], shown), marks)
        return Held(array, marks)


def _marks(x: Held) -> np.ndarray:
    return np.broadcast_to(UNMARKED, x.array.shape) if x.marks is None else x.marks


def _by_element(node: Node, operands: list[Held], array: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The marks that the result inherits, and where it needs a new one if it inherits none."""
    if node.op is ops.select:
        return np.where(operands[0].array, *map(_marks, operands[1:])), np.isnan(array)
    was_bad = np.logical_or.reduce([is_bad(x.array) for x in operands])
    return np.minimum.reduce([*map(_marks, operands)]), np.isnan(array) | (is_bad(array) & ~was_bad)


def _moved(node: Node, operands: list[Held], sizes: Arrays) -> np.ndarray:
    stand_ins = [_marks(x) if is_inexact(x.array.dtype) else x.array for x in operands]
    return np.asarray(node.op.run(stand_ins, node.params_with(sizes))[0])


def _by_trials(
    node: Node, operands: list[Held], sizes: Arrays, position: int, array: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For any operation: runs it again with ones for the bad elements, but for those of the earliest causes."""
    bad, marks = is_bad(array), np.full(array.shape, UNMARKED)
    has_lists = any(x.array.dtype == HANDLE for x in operands)
    if not has_lists and not any(has_bad(x.array) for x in operands):
        return marks, bad
    if has_lists or node.effect is Effect.ORDERED or isinstance(node.op, ops.InPython):  # no trial is possible
        return np.full(array.shape, earliest(operands)), np.isnan(array)
    given = np.unique(np.concatenate([_marks(x).ravel() for x in operands]))
    given = given[given != UNMARKED]

    def spoiled_by(latest: int) -> np.ndarray:
        trial = [
            np.where(is_bad(x.array) & (_marks(x) > latest), np.ones((), x.array.dtype), x.array) for x in operands
        ]
        try:
            return bad & is_bad(np.asarray(node.op.run(trial, node.params_with(sizes))[position]))
        except (ArithmeticError, ValueError):  # the ones have made a matrix singular, say
            return bad if latest >= 0 else np.zeros_like(bad)

    with np.errstate(all="ignore"):
        if not given.size:
            return marks, np.isnan(array) | spoiled_by(-1)
        if isinstance(node.op, ops.Reduction):
            return _marks(operands[0]).min(axis=node.params["axes"]), np.isnan(array) | spoiled_by(-1)
        left, start = spoiled_by(given[-1]), 0
        for _ in range(_MOST_TRIALS):
            if not left.any():
                break
            start = bisect.bisect_left(given, True, start, len(given) - 1, key=lambda m: (left & spoiled_by(m)).any())
            reached = left & spoiled_by(given[start])
            marks[reached], left = given[start], left & ~reached
        marks[left] = given[min(start + 1, len(given) - 1)]
    return marks, np.isnan(array)


def _summary(array: np.ndarray) -> str:
    if array.size <= 4:
        return " ".join(str(array).split())
    kind = f"{short_name(array.dtype)}{list(array.shape)}"
    with np.errstate(all="ignore"):
        return kind if is_complex(array.dtype) else f"{kind} from {array.min()} to {array.max()}"
