"""`custom_jvp` and `custom_vjp`: functions whose derivative is given by a rule.

A rule is traced along with its function, while the values that it closes over are at hand. Only where a rule leads
back to itself is the tracing put off until a higher derivative asks for it.
"""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from types import BuiltinFunctionType, MappingProxyType
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

import numpy as np

from tracegrad import ops, tree
from tracegrad.errors import UnsupportedError
from tracegrad.ir import Graph, Origin
from tracegrad.ir.dtypes import is_differentiable
from tracegrad.passes.differentiate.custom_rules import from_jvp, linear_map
from tracegrad.passes.differentiate.linearity import transposed
from tracegrad.passes.differentiate.transpose import conjugated
from tracegrad.passes.stabilize import stabilize
from tracegrad.pickling import Wrapper, as_call
from tracegrad.trace import (
    Recording,
    Tracer,
    Varying,
    active_trace,
    current_trace,
    lift,
    record,
    split,
    user_errors,
    wrap,
)
from tracegrad.trace.recording import HOLE
from tracegrad.trace.source import user_line
from tracegrad.transforms.bodies import hole_paths
from tracegrad.transforms.closures import (
    Attempt,
    Closure,
    Slot,
    conformed,
    postponed,
    result_slots,
    stateless,
    traced,
    with_outer_sizes,
)
from tracegrad.transforms.markers import stop_gradient
from tracegrad.transforms.shared import Shared

if TYPE_CHECKING:
    from tracegrad.transforms.signatures import WithJvp, WithVjp

P = ParamSpec("P")
R = TypeVar("R")


@dataclass
class _OpenRule:
    """A rule that is being traced. Calls that lead back to it take its whole closure, which their rules may need."""

    closure: Closure
    is_reentered: bool = False


# By the rule's code, since a function that makes custom functions may be recursive too.
_open_rules: ContextVar[Mapping[Any, _OpenRule]] = ContextVar("open rules", default=MappingProxyType({}))


@dataclass(eq=False)
class _CustomFunction:
    """Users get a function with this in its closure, where `jit` finds the rules and watches what they read."""

    function: Callable[..., Any]
    nondiff_argnums: list[int]
    rules: tuple[Any, ...] = ()  # the user's functions

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", repr(self.function))

    def as_function(self, **methods: Callable[..., Any]) -> Any:
        def custom(*args: Any, **kwargs: Any) -> Any:
            return self.call(*args, **kwargs)

        wrapper = Wrapper.of(custom, self.function, self.reduce)
        vars(wrapper).update(methods)
        return wrapper

    def reduce(self) -> tuple[Any, ...]:
        """How the wrapper is pickled."""
        raise NotImplementedError

    def _made_by(self, maker: str, setter: str) -> tuple[Any, ...]:
        made = as_call(maker, self.function, nondiff_argnums=self.nondiff_argnums)
        return (*made, {setter: self.rules}) if self.rules else made

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        if active_trace() is None:
            return self.function(*args, **kwargs)
        with user_errors():
            return CustomCall(self, self._by_position(args, kwargs)).emit()

    def _by_position(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        # The defaults of NumPy's functions, such as `out`, are no arguments of a rule.
        if kwargs or not isinstance(self.function, np.ufunc | type(np.sum) | BuiltinFunctionType):
            bound = inspect.signature(self.function).bind(*args, **kwargs)
            bound.apply_defaults()
            args, kwargs = bound.args, {name: kwargs[name] for name in bound.kwargs if name in kwargs}
        if kwargs:
            raise TypeError(f"the rule of {self.name} takes arguments by position, and {list(kwargs)} have none")
        if not all(0 <= number < len(args) for number in self.nondiff_argnums):
            raise TypeError(f"nondiff_argnums is {self.nondiff_argnums}, but {self.name} has {len(args)} arguments")
        return args

    def merged(self, nondiff: Sequence[Any], primals: Sequence[Any]) -> list[Any]:
        """All arguments, in their places."""
        args = list(primals)
        for number, arg in zip(self.nondiff_argnums, nondiff, strict=True):
            args.insert(number, arg)
        return args

    def derivative(self, call: CustomCall, primals: list[Tracer], tangents: list[Tracer]) -> list[Tracer]:
        """Runs the rule on flat arguments. Gives the flat results, then a tangent for each."""
        raise NotImplementedError

    def completed(self, call: CustomCall, rule: ops.CustomRule) -> ops.CustomRule:
        return rule


class CustomCall:
    """One call of a custom function inside a trace."""

    def __init__(self, function: _CustomFunction, args: Sequence[Any]) -> None:
        self.function, self.name, self.line = function, function.name, Origin(*user_line())
        self.nondiff = [_held_fixed(args[number]) for number in function.nondiff_argnums]
        differentiable = tuple(arg for number, arg in enumerate(args) if number not in function.nondiff_argnums)
        self.leaves, self.arguments = traced(differentiable)
        self.primal = with_outer_sizes(record(self._run_function, self.leaves), self.leaves)
        self.results = result_slots(self.primal, self.leaves)
        self.closure = Closure(self.primal)
        self.closure.add(x for x in tree.leaves(self.nondiff) if isinstance(x, Tracer))
        self.is_inside_rule = bool(_open_rules.get())

    def _run_function(self, *primals: Tracer) -> Any:
        result = self.function.function(*self.function.merged(self.nondiff, self.arguments.fill(primals)))
        numbers, skeleton = split(result, lambda leaf: type(leaf) in (int, float, complex))
        return skeleton.fill(traced(numbers)[0])

    def like_results(self, values: Any, role: str) -> list[Tracer]:
        return conformed(values, self.primal.results, self.results, (f"{self.name}()", role))

    def emit(self) -> Any:
        rule = self._rule()
        closure, arguments = self.closure, [lift(leaf) for leaf in self.leaves]
        operands = [*closure.operands(), *arguments]
        body = closure.graph(self.primal, operands)

        @functools.cache
        def rule_graph() -> Graph:
            if not closure.covers(recording := rule()):
                raise UnsupportedError(
                    f"at a higher order, the derivative rule of {self.name} uses an array or a variable that it did "
                    "not use at the first; pass it as an argument"
                )
            return closure.graph(recording, [*operands, *arguments])

        count = self.primal.result_count
        derivative = self.function.completed(self, from_jvp(self.name, body, rule_graph, len(arguments), count))
        params = {"graphs": (body,), "rule": derivative}
        return closure.deliver(self.primal, current_trace().apply(ops.custom, operands, params))

    def _rule(self) -> Callable[[], Recording]:
        """What gives the rule's recording. The closure grows by what that needs."""
        code = tuple(getattr(getattr(rule, "func", rule), "__code__", type(rule)) for rule in self.function.rules)
        if outer := _open_rules.get().get(code):
            outer.is_reentered = True
            self.closure.add(outer.closure.captures.values(), outer.closure.writes)
            return postponed(lambda: self._record_rule(code, _OpenRule(self.closure)))
        own = _OpenRule(self.closure)
        rule = Attempt(lambda: self._record_rule(code, own))
        if rule.result and not self.closure.covers(rule.result):
            self.closure.add(rule.result.captures, rule.result.writes)
            if own.is_reentered:  # the calls inside have not been given all of it
                rule = Attempt(lambda: self._record_rule(code, own))
                self.closure.add(rule().captures, rule().writes)
        return rule

    def _record_rule(self, code: Any, open_rule: _OpenRule) -> Recording:
        def run(*tracers: Tracer) -> list[Tracer]:
            current_trace().knowledge.keeps_formulas = True  # a postponed rule can capture nothing new
            return self.function.derivative(self, list(tracers[:count]), list(tracers[count:]))

        count, tangents = len(self.leaves), [Varying(x.value.type, x.form) for x in self.leaves]
        token = _open_rules.set({**_open_rules.get(), code: open_rule})
        try:
            return record(run, [*self.leaves, *tangents])
        finally:
            _open_rules.reset(token)


def _held_fixed(argument: Any) -> Any:
    """An argument that has no derivative. One without tracers or shared variables stays the very same object."""
    tracers, skeleton = split(argument, lambda leaf: isinstance(leaf, Tracer | Shared))
    return skeleton.fill(stop_gradient(traced(tracers)[0])) if tracers else argument


def _pair(returned: Any, role: str, parts: str) -> Sequence[Any]:
    if not isinstance(returned, tuple | list) or len(returned) != 2:
        raise TypeError(f"{role} must return a pair, {parts}")
    return returned


def custom_jvp(function: Callable[P, R], nondiff_argnums: Sequence[int] = ()) -> WithJvp[P, R]:
    """`function`, with a forward derivative that its `.defjvp` or `.defjvps` gives. Reverse mode transposes that.

    The arguments at `nondiff_argnums` may be any objects. They have no derivative, and the rule takes them first.
    """
    custom = CustomJvp(function, sorted(map(operator.index, nondiff_argnums)))
    return custom.as_function(defjvp=custom.defjvp, defjvps=custom.defjvps)


def custom_vjp(function: Callable[P, R], nondiff_argnums: Sequence[int] = ()) -> WithVjp[P, R]:
    """`function`, with a reverse derivative that its `.defvjp` gives. It has no forward derivative.

    The arguments at `nondiff_argnums` may be any objects. They have no derivative, and `bwd` takes them first.
    """
    custom = CustomVjp(function, sorted(map(operator.index, nondiff_argnums)))
    return custom.as_function(defvjp=custom.defvjp)


class CustomJvp(_CustomFunction):
    is_by_argument = False

    def reduce(self) -> tuple[Any, ...]:
        return self._made_by("custom_jvp", "defjvps" if self.is_by_argument else "defjvp")

    def defjvp(self, jvp: Callable[..., Any]) -> Callable[..., Any]:
        """Sets the rule: `jvp(*nondiff, primals, tangents)` gives `(result, tangent)`. Also a decorator."""
        self.rules, self.is_by_argument = (jvp,), False
        return jvp

    def defjvps(self, *shares: Callable[..., Any] | None) -> None:
        """Sets the rule from one function an argument: `share(tangent, result, *primals)`, or None for zero."""
        if self.nondiff_argnums:
            raise TypeError("defjvps cannot be used with nondiff_argnums; give None for such arguments, or use defjvp")
        self.rules, self.is_by_argument = shares, True

    def _sum_of_shares(self, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        if len(self.rules) != len(primals):
            raise TypeError(f"defjvps was given {len(self.rules)} rules, but {self.name} has {len(primals)} arguments")
        result = self.call(*primals)
        terms = [share(t, result, *primals) for share, t in zip(self.rules, tangents, strict=True) if share]
        return result, tree.map(lambda x, *parts: sum(parts, Slot.of(x).zeros()), result, *terms)

    def derivative(self, call: CustomCall, primals: list[Tracer], tangents: list[Tracer]) -> list[Tracer]:
        if not self.rules:
            raise TypeError(f"{self.name} has no derivative yet; give it one with {self.name}.defjvp")
        jvp: Callable[..., Any] = self._sum_of_shares if self.is_by_argument else self.rules[0]
        returned = jvp(*call.nondiff, call.arguments.fill(primals), call.arguments.fill(tangents))
        result, tangent = _pair(returned, f"the jvp rule of {self.name}", "(result, tangent)")
        return [*call.like_results(result, "its rule's result"), *call.like_results(tangent, "its rule's tangent")]


class CustomVjp(_CustomFunction):
    lacks = "has a custom_vjp, and so no forward derivative; use reverse mode, or give it a custom_jvp"

    def reduce(self) -> tuple[Any, ...]:
        return self._made_by("custom_vjp", "defvjp")

    def defvjp(self, fwd: Callable[..., Any], bwd: Callable[..., Any]) -> None:
        """Sets the rule. `fwd(*args)` gives `(result, residuals)`, and `bwd(*nondiff, residuals, cotangent)` a tuple
        with a cotangent for each of the other arguments. None stands for zeros.
        """
        self.rules = fwd, bwd

    def run_fwd(self, args: Sequence[Any]) -> Any:
        return self.rules[0](*args)

    def run_bwd(self, call: CustomCall, residuals: Any, cotangent: Any) -> Any:
        return self.rules[1](*call.nondiff, residuals, cotangent)

    def pushforward(self, call: CustomCall, primals: list[Tracer]) -> Callable[[list[Tracer]], list[Tracer]] | None:
        """What gives the flat results' tangents from the flat arguments', if there is a rule for that too."""
        return None

    def derivative(self, call: CustomCall, primals: list[Tracer], tangents: list[Tracer]) -> list[Tracer]:
        if not self.rules:
            raise TypeError(f"{self.name} has no derivative yet; give it one with {self.name}.defvjp")
        returned = self.run_fwd(self.merged(call.nondiff, call.arguments.fill(primals)))
        result, residuals = _pair(returned, f"the fwd rule of {self.name}", "(result, residuals)")
        results = call.like_results(result, "the result of its fwd rule")
        moving = [t for t in tangents if is_differentiable(t.dtype)]
        derived = iter(self._linear_map(call, primals, residuals, results, moving))
        return [*results, *(next(derived) if _moves(slot) else slot.zeros() for slot in call.results)]

    def _linear_map(
        self, call: CustomCall, primals: list[Tracer], residuals: Any, results: list[Tracer], tangents: list[Tracer]
    ) -> list[Tracer]:
        """Applies the map whose transpose is `bwd`."""
        slots = [slot for slot in call.results if _moves(slot)]
        if not slots or not tangents:
            return [slot.zeros() for slot in slots]
        message, known = f"{self.name} {self.lacks} (it is called at {call.line})", self.pushforward(call, primals)

        def push(*directions: Tracer) -> list[Tracer]:
            if known:
                remaining = iter(directions)
                derived = known([next(remaining) if _moves(slot) else slot.zeros() for slot in map(Slot.of, primals)])
                return [x for x, slot in zip(derived, call.results, strict=True) if _moves(slot)]
            operands = [lift(x) for x in (*directions, *pulled.captures)]
            return [wrap(ops.undefined(lift(slot.zeros()), *operands, message=message)) for slot in slots]

        seeds = [slot.here() for slot in slots]
        pulled = record(functools.partial(self.pull_back, call, residuals, results), seeds)
        pushed = stateless(record(push, tangents), f"the jvp rule of {self.name}")
        closure = Closure(stateless(pulled, f"the bwd rule of {self.name}"), pushed)
        fixed, directions = closure.operands(), [lift(t) for t in tangents]
        backward = stabilize(closure.graph(pulled, [*fixed, *(lift(slot.zeros()) for slot in slots)]))
        backward = conjugated(backward, len(slots))  # `bwd` is the adjoint
        # A Hessian takes the forward derivative of `fwd` and `bwd`, and so of any such function that they call.
        forward = transposed(backward, len(slots)) if call.is_inside_rule and not known else None
        forward = forward or closure.graph(pushed, [*fixed, *directions])
        params = linear_map(f"{self.name}.bwd", forward, len(tangents), lambda: backward)
        return [wrap(x) for x in current_trace().apply(ops.custom, [*fixed, *directions], params)]

    def pull_back(self, call: CustomCall, residuals: Any, results: list[Tracer], *seeds: Tracer) -> list[Tracer]:
        remaining, (structure, leaves) = iter(seeds), call.arguments
        derived = (next(remaining) if _moves(slot) else slot.zeros() for slot in call.results)
        cotangent = call.primal.results.fill_derived(results, derived)
        returned = self.run_bwd(call, residuals, cotangent)
        if not isinstance(returned, tuple | list) or len(returned) != len(structure.children):
            raise TypeError(
                f"the bwd rule of {self.name} must return a tuple of {len(structure.children)} cotangents, "
                f"one for each argument{' that is not in nondiff_argnums' * bool(self.nondiff_argnums)}"
            )
        found = [x for x, leaf in zip(_leaves_or_none(structure, tuple(returned)), leaves, strict=True) if leaf is HOLE]
        return [
            slot.zeros() if x is None else slot.take(x, (f"args{path} of {self.name}", "its cotangent"))
            for x, slot, path in zip(found, map(Slot.of, call.leaves), hole_paths(call.arguments), strict=True)
            if _moves(slot)
        ]


def _moves(slot: Slot) -> bool:
    return is_differentiable(slot.type.dtype)


def _leaves_or_none(structure: tree.Structure, values: Any) -> Iterator[Any]:
    """What `values` has at each leaf of `structure`, where None may stand for a whole branch."""
    if values is None or structure.kind is None:
        yield from [values] * len(tree.paths(structure))
        return
    top = structure._replace(children=(tree.flatten(HOLE)[1],) * len(structure.children))
    for child, part in zip(structure.children, tree.flatten_like(top, values), strict=True):
        yield from _leaves_or_none(child, part)
