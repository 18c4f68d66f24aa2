"""`custom_root` and `custom_linear_solve`: a solution has the derivative of its equation, whatever solver found it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tracegrad import ops, tree
from tracegrad.ir import Graph
from tracegrad.ir.dtypes import FLOAT64, complex_dtype, is_complex, is_inexact
from tracegrad.passes.differentiate.custom_rules import System, linear_solve, root
from tracegrad.passes.differentiate.linearity import degrees, dependences, transposed, why_not_linear
from tracegrad.passes.stabilize import stabilize
from tracegrad.trace import (
    Form,
    Recording,
    Skeleton,
    Tracer,
    active_trace,
    current_trace,
    lift,
    record,
    split,
    user_errors,
    wrap,
)
from tracegrad.transforms.closures import Attempt, Closure, Slot, conformed, result_slots, stateless, traced
from tracegrad.transforms.directional import jvp, vjp
from tracegrad.transforms.loops import fori_loop, while_loop
from tracegrad.transforms.vmap import vmap

Operator = Callable[[Any], Any]
Solver = Callable[[Operator, Any], Any]

_MOST_REFINEMENTS = 10


class _Unknowns:
    """The tree of float arrays that an equation is solved for."""

    def __init__(self, skeleton: Skeleton, slots: Sequence[Slot], name: str) -> None:
        self.skeleton, self.slots, self.name = skeleton, slots, name
        if not slots or not all(is_inexact(slot.type.dtype) for slot in slots):
            raise TypeError(f"{name} must be a float array, or a tree of them")

    def record(self, function: Callable[..., Any], role: str, arguments: int = 1) -> Recording:
        """Traces a function from such trees, at any value, to such a tree."""

        def flat(*tracers: Tracer) -> list[Tracer]:
            trees = [self.skeleton.fill(tracers[start:]) for start in range(0, len(tracers), len(self.slots))]
            return conformed(function(*trees), self.skeleton, self.slots, (self.name, f"{role}()"))

        return stateless(record(flat, [slot.here() for slot in self.slots] * arguments), role)

    def graph(self, closure: Closure, recording: Callable[[], Recording], arguments: int = 1) -> Callable[[], Graph]:
        """What makes the graph of such a recording, when it is needed."""
        operands = [*closure.operands(), *[lift(slot.zeros()) for slot in self.slots] * arguments]
        return functools.cache(lambda: stabilize(closure.graph(recording(), operands)))


def custom_root(f: Operator, x0: Any, solve: Solver, tangent_solve: Solver | None = None) -> Any:
    """`solve(f, x0)`, a root of `f`, whose derivatives by all that `f` closes over come from `f(x) = 0`.

    `f` maps a tree like `x0` to another. `tangent_solve(g, y)` solves `g(x) = y` for a linear `g`, the Jacobian of `f`
    at the root. By default it divides, for one unknown, and otherwise eliminates on the dense Jacobian.
    """
    if active_trace() is None:
        return solve(f, x0)
    with user_errors():
        guesses, guess = traced(x0)

        def run_solver(*tracers: Tracer) -> Any:
            leaves, skeleton = traced(solve(f, guess.fill(tracers)))
            return skeleton.fill(leaves)

        def solve_jacobian(x: Any, y: Any) -> Any:
            solver, transpose_solver = (tangent_solve, None) if tangent_solve else (_solve_densely, _solve_densely)
            return custom_linear_solve(lambda v: jvp(f, (x,), (v,))[1], y, solver, transpose_solver)

        solver = stateless(record(run_solver, guesses), "solve")
        unknowns = _Unknowns(solver.results, result_slots(solver, guesses), "the root")
        equation = unknowns.record(f, "f")
        inverse = Attempt(lambda: unknowns.record(solve_jacobian, "tangent_solve", arguments=2))
        closure = Closure(solver, equation, *filter(None, [inverse.result]))
        operands = [*closure.operands(), *map(lift, guesses)]
        graphs = unknowns.graph(closure, lambda: equation), unknowns.graph(closure, inverse, arguments=2)
        params = root(closure.graph(solver, operands), len(closure), *graphs)
        return closure.deliver(solver, current_trace().apply(ops.custom, operands, params))


def custom_linear_solve(matvec: Operator, b: Any, solve: Solver, transpose_solve: Solver | None = None) -> Any:
    """`solve(matvec, b)`, whose derivatives by `b` and by all that `matvec` closes over come from `matvec(x) = b`.

    `matvec` is linear, from a tree like `b` to another. Reverse mode calls `transpose_solve(vecmat, b)`, with the
    transposed operator. Without one, a `solve` that is linear in `b` is transposed. Any other is given `vecmat`, and
    its answer is refined and checked: a `ValueError` says that it does not solve the transposed system.
    """
    if active_trace() is None:
        return solve(matvec, b)
    with user_errors():
        sides, skeleton = traced(b)
        sides = _promoted(sides, record(lambda *v: matvec(skeleton.fill(v)), sides))
        unknowns = _Unknowns(skeleton, [Slot.of(side) for side in sides], "b")

        def vecmat(v: Any) -> Any:
            adjoint = vjp(matvec, skeleton.fill(slot.zeros() for slot in unknowns.slots))[1]
            return _conjugated(adjoint(_conjugated(v))[0])

        product = unknowns.record(matvec, "matvec")
        solver = unknowns.record(functools.partial(solve, matvec), "solve")
        attempts = [Attempt(lambda: unknowns.record(vecmat, "matvec"))]
        if transpose_solve or not _is_linear(solver, len(sides)):
            solve_back = functools.partial(transpose_solve or _refining(solve), vecmat)
            attempts.append(Attempt(lambda: unknowns.record(solve_back, "transpose_solve")))

        closure = Closure(product, solver, *filter(None, [attempt.result for attempt in attempts]))
        forward = System(unknowns.graph(closure, lambda: product), unknowns.graph(closure, lambda: solver))
        back = [unknowns.graph(closure, attempt) for attempt in attempts]
        backward = System(back[0], back[1] if back[1:] else lambda: _transposed_solver(forward.solver(), len(sides)))
        operands = [*closure.operands(), *map(lift, sides)]
        solution = current_trace().apply(ops.custom, operands, linear_solve(forward, backward, len(sides)))
        return skeleton.fill(wrap(x, side.form) for x, side in zip(solution, sides, strict=True))


def _conjugated(values: Any) -> Any:
    return tree.map(lambda x: np.conj(x) if np.iscomplexobj(x) else x, values)


def _promoted(sides: list[Tracer], product: Recording) -> list[Tracer]:
    """The right-hand side, in floats that are as wide as the operator's."""
    widest = [value.dtype for value in product.graph.outputs if is_inexact(value.dtype)] or [FLOAT64]
    if len(widest) != len(sides):
        widest = [np.result_type(*widest)] * len(sides)
    return [
        wrap(
            lift(side).astype(complex_dtype(dtype) if is_complex(side.dtype) else dtype),
            Form.SCALAR if side.form is Form.WEAK else side.form,
        )
        for side, dtype in zip(sides, widest, strict=True)
    ]


def _is_linear(solver: Recording, count: int) -> bool:
    linear = [position < count for position in range(len(solver.graph.inputs))]
    return why_not_linear(dependences(stabilize(solver.graph), degrees(linear))) is None


def _transposed_solver(solver: Graph, count: int) -> Graph:
    graph = transposed(solver, count)
    assert graph is not None
    return graph


def _refining(solve: Solver) -> Solver:
    """A solver that uses `solve` until the residual is small, and raises if it stays large."""

    def largest(values: Any) -> Any:
        return functools.reduce(np.maximum, [np.max(np.abs(x), initial=0) for x in split(values)[0]])

    def refined(vecmat: Operator, b: Any) -> Any:
        def improve(state: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
            x, residual, steps = state
            scale = largest(residual)  # so that an absolute tolerance in `solve` does not end the progress
            change = solve(vecmat, tree.map(lambda r: (r / scale).astype(r.dtype), residual))
            x = tree.map(lambda old, step: (old + scale * step).astype(old.dtype), x, change)
            return x, tree.map(np.subtract, b, vecmat(x)), steps + 1

        tolerance = largest(b) * max(float(np.finfo(x.dtype).eps) for x in split(b)[0]) ** 0.5
        _, residual, steps = state = while_loop(
            lambda state: (largest(state[1]) > tolerance) & (state[2] < _MOST_REFINEMENTS),
            improve,
            (tree.map(np.zeros_like, b), b, 0),
        )
        message = "reverse mode needs the transposed system, which {} rounds of the solver did not solve; "
        message += "give custom_linear_solve a transpose_solve, or custom_root a tangent_solve that uses its operator"
        ops.check(lift(steps), ~lift(largest(residual) > tolerance), error=ValueError, message=message)
        return state[0]

    return refined


def _solve_for_parts(operator: Operator, b: Any) -> Any:
    """The operator may conjugate, and so be linear over the real numbers only."""

    def parts(values: Any) -> Any:
        return tree.map(lambda x: wrap(ops.as_pairs(lift(x))) if np.iscomplexobj(x) else x, values)

    def whole(values: Any) -> Any:
        return tree.map(lambda like, x: wrap(ops.from_pairs(lift(x))) if np.iscomplexobj(like) else x, b, values)

    return whole(_solve_densely(lambda v: parts(operator(whole(v))), parts(b)))


def _solve_densely(operator: Operator, b: Any) -> Any:
    if any(map(np.iscomplexobj, tree.leaves(b))):
        return _solve_for_parts(operator, b)
    vector, unravel = tree.ravel(b)

    def column(direction: Any) -> Any:
        return tree.ravel(operator(unravel(direction)))[0]

    (size,) = lift(vector).shape
    if size in (0, 1):
        return unravel(vector / column(np.ones_like(vector)))
    rows = wrap(current_trace().iota(size))
    matrix = vmap(column, out_axes=1)((rows[:, None] == rows).astype(vector.dtype))
    return unravel(_eliminate(np.concatenate([matrix, vector[:, None]], axis=1), rows))


def _eliminate(augmented: Any, rows: Any) -> Any:
    """Solves the system `[A | b]` by Gauss-Jordan elimination with partial pivoting. `rows` is 0, 1, 2..."""

    def clear_column(k: Any, system: Any) -> Any:
        pivot = np.argmax(np.where(rows >= k, np.abs(system[:, k]), -1))
        leading = system[pivot] / system[pivot, k]
        swapped = np.where((rows == pivot)[:, None], system[k], system)
        return np.where((rows == k)[:, None], leading, swapped - swapped[:, k, None] * leading)

    return fori_loop(0, rows.shape[0], clear_column, augmented)[:, -1]
