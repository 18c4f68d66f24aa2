"""What Python may know of a trace's values. Under `jit`, whatever it is told is guarded."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tracegrad import ops
from tracegrad.errors import TracerError
from tracegrad.ir import Dim, Value
from tracegrad.ir.graph import as_dim
from tracegrad.ops import Expr
from tracegrad.trace import dependence as on
from tracegrad.trace.cells import Cell
from tracegrad.trace.known import KnownValues
from tracegrad.trace.leaves import Varying, as_array
from tracegrad.trace.storage import Storage
from tracegrad.trace.tracer import Tracer

if TYPE_CHECKING:
    from tracegrad.trace.trace import Trace

MANY_VALUES = (
    "Python needs the value of a traced array here, and in a loop's body or under vmap it has many; "
    "use tg.cond, tg.while_loop, tg.fori_loop or np.where"
)
_AFTER_EFFECT = (
    "Python needs the value of a traced array here, but that comes from an operation with an effect, which runs only "
    "after the whole function has been traced; use tg.cond, tg.while_loop or np.where, or return the value and branch "
    "outside"
)


class Axis(int):
    """The source of an input that is the size of an argument's axis."""


class SizesDiffer(ValueError):
    """Two run-time sizes that must be equal are not, in the call that is being traced."""


class Knowledge:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._known = KnownValues(self._known_input)
        self._dependences = on.Dependences(trace.nodes, self._dependence_of_input)
        self._answers: dict[Value, np.ndarray] = {}
        self._comparisons: dict[frozenset[Dim], bool] = {}
        self.formulas: dict[tuple[Any, ...], Sequence[Value]] = {}  # the arithmetic that sizes have been through
        self.keeps_formulas = False  # rather than leave them to outer traces, and capture their results
        self.consulted: set[Cell | Storage] = set()

    def dependence(self, value: Value) -> int:
        return self._dependences.of(value)

    def can_know(self, value: Value) -> bool:
        return not self.dependence(value) & on.MANY

    def ask(self, x: Expr, question: str = "a value") -> np.ndarray:
        """The real array that `x` stands for in this call. Nobody may write to it."""
        if x.value not in self._answers:
            dependence, path = self.dependence(x.value), self._trace.path
            if dependence & on.MANY:
                raise TracerError(_AFTER_EFFECT if dependence & on.EFFECT else MANY_VALUES)
            known = self._known.evaluate(x.value)
            self._answers[x.value] = path.guard(x, known, question) if path and dependence else known
        return self._answers[x.value]

    def release(self) -> None:
        self._answers.clear()
        self._known.release()

    def _outer(self, value: Value) -> tuple[Knowledge, Value] | None:
        """Where an input comes from, if that is an enclosing trace."""
        source, parent = self._trace.sources.get(value), self._trace.parent
        if isinstance(source, Tracer):
            return source.owner.knowledge, source.value
        if parent and isinstance(source, Cell | Storage):
            self.consulted.add(source)
            holder, contents = (
                parent.holding(source) if isinstance(source, Storage) else (parent, parent.read(source).value)
            )
            return holder.knowledge, contents
        return None

    def _known_input(self, value: Value) -> np.ndarray:
        if outer := self._outer(value):
            return outer[0]._known.evaluate(outer[1])
        source = self._trace.sources[value]
        return as_array(int(source) if isinstance(source, Axis) else source)

    def _dependence_of_input(self, value: Value) -> int:
        trace, source = self._trace, self._trace.sources[value]
        if isinstance(source, Tracer):
            inherited = source.owner.knowledge.dependence(source.value)
            return inherited if trace.captured_values.get(source.value) is value else inherited | on.DERIVATIVE
        if isinstance(source, Varying) or (isinstance(source, Storage) and source in trace.carried):
            return on.MANY | on.DERIVATIVE
        if trace.parent and isinstance(source, Storage):
            holder, contents = trace.parent.holding(source)
            return holder.knowledge.dependence(contents)
        if trace.parent and isinstance(source, Cell):
            return trace.parent.knowledge.dependence(trace.parent.read(source).value) | on.DERIVATIVE
        if isinstance(source, Axis):
            return on.SIZE
        if any(captured.value is value for captured in reversed(trace.captured_arrays)):
            return on.CAPTURED
        return (on.ARRAY if value.shape or isinstance(source, Cell) else on.NUMBER) | on.DERIVATIVE

    # Run-time sizes that meet. A guard gives them NumPy's rules, by which either may be 1.

    def stretches(self, size: Value, other: Dim) -> bool:
        if (found := self._sizes(size, other)) is None:
            return False
        knowledge, (size_there, other_there) = found
        if knowledge._comparisons.get(frozenset((size_there, 1))):
            return True
        return knowledge._now(size_there) == 1 != knowledge._now(other_there) and knowledge._is_one(size_there)

    def has_value(self, size: Dim, number: int) -> bool:
        """For NumPy's special cases. A size that cannot be known is taken to be the general case."""
        if isinstance(size, int) or (found := self._sizes(size)) is None:
            return size == number
        knowledge, (size_there,) = found
        return knowledge._are_equal(size_there, number, f"whether a size is {number}")

    def settles(self, size: Dim, other: Dim, problem: str) -> bool:
        """Whether the two are certain to be equal wherever this trace's graph runs. Raises if they differ."""
        if (found := self._sizes(size, other)) is None:
            return False
        knowledge, (size, other) = found
        first, second = knowledge._now(size), knowledge._now(other)
        if not knowledge._are_equal(size, other, "whether two sizes are equal"):
            if self._trace.is_lazy:  # it fails if it runs, which is wrong for calls where either is 1
                knowledge._is_one(size)
                knowledge._is_one(other)
                return False
            raise SizesDiffer(f"{problem.replace('{}', str(first))}, where the sizes are {first} and {second}")
        return knowledge._trace.parent is None or self._trace.path is None

    def _sizes(self, *dims: Dim) -> tuple[Knowledge, list[Dim]] | None:
        """The outermost trace that has them all, and them in it; if they can be known, and that is harmless."""
        knowledge, found = self, list(dims)
        if self._trace.path:
            self._trace.path.meetings += 1
        while parent := knowledge._trace.parent:
            sources: list[Any] = [knowledge._trace.sources.get(dim) if isinstance(dim, Value) else dim for dim in found]
            if not all(isinstance(source, Tracer | int) for source in sources):
                break
            lifted = (parent.capture(x.owner, x.value) if isinstance(x, Tracer) else x for x in sources)
            knowledge, found = parent.knowledge, [*map(as_dim, lifted)]
        can_know = all(isinstance(dim, int) or knowledge.can_know(dim) for dim in found)
        return (knowledge, found) if can_know and not knowledge._trace.is_lazy else None

    def _now(self, dim: Dim) -> int:
        return dim if isinstance(dim, int) else int(self._known.evaluate(dim))

    def _is_one(self, size: Dim) -> bool:
        return size == 1 if isinstance(size, int) else self._are_equal(size, 1, "whether a size is 1")

    def _are_equal(self, first: Dim, second: Dim, question: str) -> bool:
        pair, trace = frozenset((first, second)), self._trace
        if pair not in self._comparisons:
            same = len(pair) == 1 or self.ask(ops.equal(trace.size(first), trace.size(second)), question)
            self._comparisons[pair] = bool(same)
        return self._comparisons[pair]
