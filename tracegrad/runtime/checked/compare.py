"""Decides whether two runs differ by more than rounding can explain."""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tracegrad import ops
from tracegrad.errors import GuardFailed
from tracegrad.ir import Graph, interpret
from tracegrad.ir.dtypes import HANDLE, is_complex, short_name
from tracegrad.ir.maps import as_map, dims_of, elements_of
from tracegrad.lazy import computed_once
from tracegrad.runtime.checked.replay import Tape
from tracegrad.runtime.checked.rounding import Arrays, Noise, epsilon, instrumented, is_inexact, widened
from tracegrad.runtime.residence import on_host

Outcome: TypeAlias = list[np.ndarray] | Exception

_ULPS = (4, 1)  # of noise, in turn: the small one lets nearly equal numbers meet
_MARGIN = 8  # times the spread of the noisy runs
_PATIENCE = 24  # noisy runs in a row that explain nothing more. A tie falls either way in about half of them.
_PLAINLY_CLOSE = 2  # ulps


class Difference(NamedTuple):
    position: int | None  # of the result, if it is the graph's own
    text: str


class Reference:
    """A graph on given arrays, which other runs are held against."""

    def __init__(self, graph: Graph, arrays: Arrays, tape: Tape, is_real: bool = False) -> None:
        self.graph, self._arrays, self._tape = graph, arrays, tape
        self.results: list[np.ndarray] = []
        self.outcome = outcome_of(self._run, tape, is_real)

    def _run(self) -> list[np.ndarray]:
        self.results = interpret(self.graph, self._arrays)
        return self.results

    def difference(self, got: Outcome, may_improve: bool = False, other: Reference | None = None) -> Difference | None:
        """With `may_improve`, anything can replace an error, a NaN or an infinity.

        If `got` is the outcome of an `other` graph, its rounding counts too.
        """
        want = self.outcome
        if isinstance(want, Exception) and (may_improve or isinstance(got, Exception)):
            return None
        if _form(want) != _form(got):
            is_explained = any(_form(self._noisy(seed)) != _form(want) for seed in range(_PATIENCE))
            return None if is_explained else Difference(None, _contrast(want, got))
        assert isinstance(want, list) and isinstance(got, list)
        with np.errstate(all="ignore"):
            doubts = [_Doubt(position, *pair, may_improve) for position, pair in enumerate(zip(want, got, strict=True))]
            doubts = self._unexplained(doubts)
            if doubts and other and not other._unexplained([doubt.mirrored() for doubt in doubts]):
                return None
        if not doubts:
            return None
        position, count = doubts[0].position, len(self.graph.outputs)
        is_own = position < count and all(value.dtype != HANDLE for value in self.graph.outputs)
        subject = f"result {position}" if is_own else "a list, or an operand of an effect,"
        return Difference(position if is_own else None, f"{subject} {doubts[0]}")

    def _unexplained(self, doubts: list[_Doubt]) -> list[_Doubt]:
        seeds, idle, usable = itertools.count(), 0, 0
        while (doubts := [doubt for doubt in doubts if len(doubt.where)]) and idle < _PATIENCE:
            noisy, idle = self._noisy(next(seeds)), idle + 1
            if isinstance(noisy, list) and _form(noisy) == _form(self.outcome):
                usable += 1
                idle *= not sum(doubt.explain(noisy[doubt.position]) for doubt in doubts)
        return doubts if usable else []

    def _noisy(self, seed: int) -> Outcome:
        noise = Noise(seed, _ULPS[seed % len(_ULPS)])
        # A loop that runs until it converges may never do so with noise.
        return self._counted(noise, most=4 * self._steps + 1000)[0]

    @computed_once
    def _steps(self) -> int:
        has_loop = any(node.op is ops.scan for node in self.graph.all_nodes())
        plainly = lambda node, *args: node.op.run(*args)  # noqa: E731
        return self._counted(plainly)[1] if has_loop else sum(1 for _ in self.graph.all_nodes())

    def _counted(self, run: Callable[..., Arrays], most: float = math.inf) -> tuple[Outcome, int]:
        counter = itertools.count()

        def step(*args: Any) -> Arrays:
            if next(counter) > most:
                raise RuntimeError("a loop does not end")
            return run(*args)

        return outcome_of(lambda: interpret(instrumented(self.graph, step), self._arrays), self._tape), next(counter)


def outcome_of(program: Callable[[], Sequence[Any]], tape: Tape, is_real: bool = False) -> Outcome:
    try:
        return [part for x in tape.run(lambda: [*program()], is_real) for part in _parts(on_host(x))]
    except Exception as error:
        return error


def is_failed_check(error: Exception) -> bool:
    """Or else the error of a user's own function. Those are the ones that get a source line."""
    return getattr(error, "_located", False) and not isinstance(error, GuardFailed)


def _parts(x: np.ndarray) -> list[np.ndarray]:
    if x.dtype != HANDLE:
        return [x]
    entries = (entry for each in x.flat for entry in as_map(each).entries())
    return [part for entry in entries for part in (dims_of(entry), elements_of(entry).view(np.float64))]


def _form(outcome: Outcome) -> list[str] | None:
    return None if isinstance(outcome, Exception) else [f"{short_name(x.dtype)}{list(x.shape)}" for x in outcome]


def _contrast(want: Outcome, got: Outcome) -> str:
    def told(outcome: Outcome) -> str:
        form = _form(outcome)
        return f"raises {outcome!r}" if form is None else f"gives {', '.join(form[:8])}{', ...' * (len(form) > 8)}"

    return f"it {told(got)}, where the interpreter {told(want)}"


class _Doubt:
    """The elements of one result whose difference nothing has explained so far."""

    def __init__(self, position: int, want: np.ndarray, got: np.ndarray, may_improve: bool) -> None:
        self.position, self._want, self._got = position, want, got
        is_right = _same(want, got)
        if is_inexact(want) and not is_right.all():
            near = np.abs(widened(got) - widened(want)) <= _PLAINLY_CLOSE * epsilon(want) * np.abs(widened(want))
            is_right |= np.where(np.isfinite(want), near, may_improve)
        self.where = np.flatnonzero(~is_right)
        self._spread = np.zeros(len(self.where))

    def mirrored(self) -> _Doubt:
        twin = copy.copy(self)
        twin._want, twin._got, twin._spread = self._got, self._want, np.zeros(len(self.where))
        return twin

    def explain(self, noisy: np.ndarray) -> bool:
        """Whether this run accounts for any more of them."""
        want, got, noisy = (x.flat[self.where] for x in (self._want, self._got, noisy))
        is_explained = ~_same(want, noisy)
        if is_inexact(want):
            want, got, noisy = map(widened, (want, got, noisy))
            self._spread = np.fmax(self._spread, np.where(is_explained, np.abs(noisy - want), 0))
            is_explained &= ~np.isfinite(want) | ~np.isfinite(noisy)
            is_explained |= np.abs(got - want) <= _MARGIN * self._spread
            # With no digit to trust, a divisor or a logarithm's operand may have been zero.
            is_explained |= np.isinf(got) & (self._spread > np.abs(want))
        self.where, self._spread = self.where[~is_explained], self._spread[~is_explained]
        return bool(is_explained.any())

    def __str__(self) -> str:
        first, shape = self.where[0], self._want.shape
        place = f"at {[int(i) for i in np.unravel_index(first, shape)]} " if shape else ""
        allowed = f" (rounding explains {_MARGIN * self._spread[0]:.1e})" if is_inexact(self._want) else ""
        return (
            f"is wrong in {len(self.where)} of {self._want.size} elements: {place}it is {self._got.flat[first]!s}, "
            f"where the interpreter has {self._want.flat[first]!s}{allowed}"
        )


def _same(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if is_complex(a.dtype):  # libraries disagree on the parts of a complex infinity
        return np.asarray((a == b) | ~(np.isfinite(a) | np.isfinite(b)))
    return np.asarray((a == b) | ((a != a) & (b != b)))
