"""A derivative that is applied more than once, as those of `vjp` and of Jacobians are."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from copy import copy as shallow_copy
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np

from tracegrad.ir import Constant, Graph
from tracegrad.ops import Linearized
from tracegrad.ops.nested import gives_ordered_results
from tracegrad.passes.effects import silenced
from tracegrad.trace import (
    Form,
    Tracer,
    Varying,
    active_trace,
    as_resident,
    call,
    record,
)
from tracegrad.trace.inspection import inspector
from tracegrad.transforms.derivative import Derivative, completed, joined, require_list_shapes, sizes_of


class ReusedDerivative(Derivative):
    def pullback(self) -> tuple[list[Any], Callable[[Sequence[Any]], list[Any]]]:
        """The results now, and a function that pulls cotangents back later, from saved residuals."""
        part = self._outline.derived((len(self.variables), self._wanted), self._linearize)
        if inspector.get() and active_trace() is None and not any(map(gives_ordered_results, part.primal.nodes)):
            return self._pullback_without_residuals(part)
        values = self._call(part.primal, lambda: part.primal, self.operands, [], self.forms)
        residuals = values[len(self.results) :]

        def pull(cotangents: Sequence[Any]) -> list[Any]:
            seeded, directions = self._seeds(cotangents)
            require_list_shapes(cotangents, values)
            graph = partial(self._transposed, part, seeded, directions)
            derived = self._call((part.linear, seeded), graph, residuals, directions, [])
            return self._logged(completed(derived, self.operands))

        return values[: len(self.results)], pull

    def _pullback_without_residuals(self, part: Linearized) -> tuple[list[Any], Callable[[Sequence[Any]], list[Any]]]:
        """For a debugging block, to which a residual would be a result with no history. Each pull starts afresh."""
        residents = [x if isinstance(x, Constant) else as_resident(x) for x in self.operands]
        operands, count = [x.copy() if isinstance(x, np.ndarray) else x for x in residents], len(self.results)
        values = call(Graph(part.primal.inputs, part.primal.nodes, part.results).pruned(), self.operands, self.forms)
        quiet = part._replace(primal=silenced(part.primal))

        def pull(cotangents: Sequence[Any]) -> list[Any]:
            seeded, directions = self._seeds(cotangents)
            require_list_shapes(cotangents, values)
            both = joined(quiet, self._transposed(quiet, seeded, directions), lambda results, derived: derived)
            graph = Graph(both.inputs, both.nodes, both.outputs[count:])
            return completed(
                call(graph, [*operands, *directions, *sizes_of(directions).values()], repeat(None)), operands
            )

        return values, pull

    def composed(self, role: Hashable, use: Callable[[ReusedDerivative], list[Tracer]]) -> list[Tracer]:
        """`use(self)`, inside a trace, and remembered as one graph. It must depend on nothing but its `role`."""

        def at(*operands: Tracer) -> list[Tracer]:
            moved = shallow_copy(self)
            moved.operands = list(operands)
            return use(moved)

        if self._outline.key is None or any(type.sizes for type in (*self._operand_types, *self.results)):
            return use(self)
        stand_ins = [Varying(type, Form.ARRAY) for type in self._operand_types]
        return self._call(role, lambda: record(at, stand_ins).graph, self.operands, [], self.forms)
