"""Under `jit`, each value that Python asks for becomes a guard: the program checks it again on every call."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tracegrad import ops
from tracegrad.errors import GuardFailed
from tracegrad.ir import Node
from tracegrad.ir.dtypes import INT64, is_complex, is_float, is_inexact
from tracegrad.ops import Expr
from tracegrad.trace.source import user_line

MOST_GUARDS = 1000
DYNAMIC_SIZE = "the size of a dynamic axis"
DATA_SIZE = "a size that depends on the data"


class Answer(NamedTuple):
    """What Python was told: an integer, or the digest of an array or a float."""

    question: str
    where: tuple[str, int]
    meetings: int  # of run-time sizes so far. Not each is guarded, so this tells apart two questions on one line
    value: int | bytes


class Refutation(NamedTuple):
    """In this call, the last of these answers is wrong if the others are right. An integer is known to be `found`."""

    answers: tuple[Answer, ...]
    found: int | None

    @classmethod
    def of(cls, answers: Sequence[Answer], failure: GuardFailed) -> Refutation:
        is_integer = isinstance(answers[failure.guard].value, int)
        return cls(tuple(answers[: failure.guard + 1]), failure.found if is_integer else None)

    def is_reached_by(self, answers: Sequence[Answer]) -> bool:
        *before, last = self.answers
        count = len(before)
        return len(answers) > count and answers[count][:-1] == last[:-1] and list(answers[:count]) == before

    def rules_out(self, answers: Sequence[Answer]) -> bool:
        if not self.is_reached_by(answers):
            return False
        given = answers[len(self.answers) - 1].value
        return given == self.answers[-1].value if self.found is None else given != self.found


class Path:
    """The answers of one trace. Compiled rounding may differ from the interpreter's, so `refutations` have the say."""

    def __init__(self, refutations: Sequence[Refutation] = (), is_guarded: bool = True, dynamic: bool = False) -> None:
        self.dynamic = dynamic  # whether a shape that an integer argument gives stays a run-time size
        self.answers: list[Answer] = []
        self.is_guarded = is_guarded  # if not, the graph is right for this call alone
        self.meetings = 0
        self.matrices: list[Any] = []  # SciPy's sparse ones that were read
        self.has_frozen_arrays = False  # that plain NumPy or SciPy computed, and that are now constants
        self.returned: set[int] = set()  # the serial numbers of the cells among the results
        self.on_product: Callable[[Node], None] | None = None  # told of each matrix product as it is traced
        self._refutations = refutations

    def guard(self, x: Expr, known: np.ndarray, question: str) -> np.ndarray:
        """The answer to give for `x`, which the interpreter found to be `known`."""
        self.is_guarded &= len(self.answers) < MOST_GUARDS
        if not self.is_guarded:
            return known
        number, where = len(self.answers), user_line()
        if x.ndim or is_inexact(x.dtype):
            digest = hashlib.sha256(repr(known.shape).encode() + known.tobytes()).digest()
            self.answers.append(Answer(question, where, self.meetings, digest))
            _check(number, x.builder.size(0), _has_bits_of(x, known))
            return known
        self.answers.append(Answer(question, where, self.meetings, int(known.astype(INT64))))
        for refutation in self._refutations:
            if len(refutation.answers) == number + 1 and refutation.is_reached_by(self.answers):
                assert refutation.found is not None
                self.answers[-1] = self.answers[-1]._replace(value=refutation.found)
        actual, answer = x.astype(INT64), self.answers[-1].value
        _check(number, actual, ops.equal(actual, answer))
        return np.array(answer, INT64).astype(x.dtype)


def _has_bits_of(x: Expr, known: np.ndarray) -> Expr:
    if is_complex(x.dtype):
        return _has_bits_of(x.real, known.real) & _has_bits_of(x.imag, known.imag)
    expected = x.builder.constant(np.array(known))
    same = ops.equal(x, expected)
    if is_float(x.dtype):
        same = (same & ops.equal(ops.signbit(x), ops.signbit(expected))) | (ops.isnan(x) & ops.isnan(expected))
    return ops.reduce_min(same, axes=tuple(range(same.ndim))) if same.ndim else same


def _check(number: int, shown: Expr, holds: Expr) -> None:
    ops.check(shown, holds, error=GuardFailed, message=f"{number} {{}}")
