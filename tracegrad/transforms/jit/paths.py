"""Finds the compiled path that suits a call, by running paths until the guards of one hold."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from tracegrad.errors import GuardFailed
from tracegrad.trace import Path
from tracegrad.trace.guards import DATA_SIZE, DYNAMIC_SIZE, MOST_GUARDS, Answer, Refutation
from tracegrad.transforms.jit.specialisation import Specialisation

MOST_PATHS = 32  # for one kind of arguments

_UNCOMPILED = (
    "so such calls now run uncompiled, and slowly; to compile them, branch with tg.cond or np.where, and loop with "
    "tg.while_loop or tg.fori_loop"
)
_UNCOMPILED_SIZE = (
    "one for each size, so such calls now run uncompiled, and slowly; in place of len(x[mask]), which must be a "
    "number, write x[mask].size, x[mask].shape[0] or mask.any(), and loop with tg.scan"
)
_FIXED_SIZE = (
    "Python takes the size of a dynamic axis as a number here, so each size compiles on its own; write x.shape[0] for "
    "len(x), and loop with tg.fori_loop or tg.scan"
)


class Advice(NamedTuple):
    kind: str  # each is given once
    message: str
    file: str
    line: int


class Search:
    """One call's search, with what its failed guards have shown."""

    def __init__(self) -> None:
        self.refutations: list[Refutation] = []
        self._paths = 0
        self._unsettled = False

    def refute(self, answers: Sequence[Answer], failure: GuardFailed) -> None:
        refutation = Refutation.of(answers, failure)
        # Only a fresh trace can fail so again: compiled code rounds otherwise, or another thread changes the data.
        self._unsettled |= refutation in self.refutations or len(self.refutations) > 4 * MOST_PATHS
        self.refutations.append(refutation)

    def next_among(self, held: Sequence[Specialisation]) -> tuple[Specialisation, list[Any]] | None:
        """A valid specialisation that may suit, and the watched objects, which keep its captured memory alive."""
        self._paths = 0
        for specialisation in sorted(held, key=self._promise, reverse=True) if len(held) > 1 else held:
            if (watched := specialisation.check()) is not None:
                if not any(refutation.rules_out(specialisation.answers) for refutation in self.refutations):
                    return specialisation, watched
                self._paths += 1
        return None

    def _promise(self, specialisation: Specialisation) -> tuple[bool, int]:
        goes_on = bool(self.refutations) and self.refutations[-1].is_reached_by(specialisation.answers)
        return goes_on, specialisation.last_used

    @property
    def is_exhausted(self) -> bool:
        return self._paths >= MOST_PATHS or self._unsettled

    def advice(self, path: Path) -> Advice | None:
        """For a function that has just been traced again."""
        if self.is_exhausted:
            message = f"what Python does with a traced value here has led along too many paths ({MOST_PATHS} are kept)"
            answer = self.refutations[-1].answers[-1]
            remedy = _UNCOMPILED_SIZE if answer.question == DATA_SIZE else _UNCOMPILED
            return Advice("uncompiled", f"{message}, {remedy}", *answer.where)
        if not path.is_guarded:
            ((where, _),) = Counter(answer.where for answer in path.answers).most_common(1)
            message = f"Python asks for more than {MOST_GUARDS} traced values in one call, most of them here"
            return Advice("uncompiled", f"{message}, {_UNCOMPILED}", *where)
        if self.refutations and (answer := self.refutations[-1].answers[-1]).question == DYNAMIC_SIZE:
            return Advice("size", _FIXED_SIZE, *answer.where)
        return None
