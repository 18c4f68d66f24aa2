"""Gives a user's op its derivative rules, by way of `custom_jvp` and `custom_vjp`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

from tracegrad import tree
from tracegrad.pickling import Wrapper
from tracegrad.trace import Tracer, is_value, traceable, user_errors
from tracegrad.trace.signatures import signature_of, unless_it_takes
from tracegrad.transforms.bodies import require_no_lists
from tracegrad.transforms.custom import CustomCall, CustomJvp, CustomVjp

_JVP = (
    "jvp(primals, tangents) takes two tuples, even for one argument, and gives (result, tangent) or the tangent alone; "
    "for sin, it is `lambda primals, tangents: np.cos(primals[0]) * tangents[0]`"
)
_VJP = (
    "vjp(primals, cotangent) takes the tuple of arguments, even for one, and the result's cotangent, and gives a tuple "
    "with a cotangent for each argument; for sin, it is `lambda primals, g: (np.cos(primals[0]) * g,)`. It may also be "
    "a pair (fwd, bwd), as for tg.custom_vjp"
)


class Signature:
    """Puts keyword and default arguments in their positions, as rules take them."""

    def __init__(self, function: Any) -> None:
        self.parameters = signature_of(function)
        # The defaults of a library's function, such as `out` or `check_finite`, are no arguments of a rule.
        package = str(getattr(function, "__module__", None)).partition(".")[0]
        self._has_defaults = inspect.isfunction(getattr(function, "__func__", function))
        self._has_defaults &= package not in ("numpy", "scipy")

    def by_position(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Sequence[Any], Mapping[str, Any]]:
        if self.parameters is None or not (kwargs or self._has_defaults):
            return args, kwargs
        bound = self.parameters.bind(*args, **kwargs)
        if self._has_defaults:
            bound.apply_defaults()
        return bound.args, {name: kwargs[name] for name in bound.kwargs if name in kwargs}


def name_of(function: Any) -> str:
    return str(getattr(getattr(function, "func", function), "__name__", type(function).__name__))


def as_function(
    name: str, apply: Callable[..., Any], made_by: Callable[[], tuple[Any, ...]], like: Any = None
) -> Callable[..., Any]:
    """What users call, in a trace or outside. `made_by()` says how to pickle it.

    Its `__wrapped__` does not lead to `like`, or `jit` would watch what that reads.
    """

    def op(*args: Any, **kwargs: Any) -> Any:
        with user_errors():
            require_no_lists((args, kwargs), name)
            return traceable(apply)(*args, **kwargs)

    op.__name__ = op.__qualname__ = name
    if inspect.isfunction(like) and like.__name__ == name:  # the op may take its place in its module
        op.__module__, op.__qualname__, op.__doc__ = like.__module__, like.__qualname__, like.__doc__
    if parameters := signature_of(like):
        vars(op)["__signature__"] = parameters
    return Wrapper.of(op, op, made_by)


@dataclass(eq=False)
class Differentiable:
    """`apply`, with the user's rules. As a dataclass, it lets `jit` find them and watch what they read."""

    name: str
    apply: Callable[..., Any]
    signature: Signature
    jvp: Any
    vjp: Any

    def __post_init__(self) -> None:
        if self.jvp is not None:
            _require_arity(self.jvp, f"the jvp of {self.name}", _JVP)
        if isinstance(self.vjp, tuple | list) and len(self.vjp) == 2 and callable(self.vjp[0]):
            _require_arity(self.vjp[1], f"the bwd of {self.name}", "bwd(residuals, cotangent) gives a tuple")
        elif self.vjp is not None:
            _require_arity(self.vjp, f"the vjp of {self.name}", _VJP)

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.jvp is None and self.vjp is None:
            return self.apply(*args, **kwargs)
        primals, keywords = self.signature.by_position(args, kwargs)
        function = partial(self.apply, **keywords)
        vars(function)["__name__"] = self.name
        jvp = self.jvp and partial(self.jvp, **keywords)
        if self.vjp is None:
            return CustomCall(_Forward(function, [], (jvp,)), primals).emit()
        fwd, bwd = (None, self.vjp) if callable(self.vjp) else self.vjp
        rules = (fwd and partial(fwd, **keywords), partial(bwd, **keywords), jvp)
        return CustomCall(_Reverse(function, [], rules), primals).emit()


def _require_arity(rule: Any, role: str, convention: str) -> None:
    if not callable(rule):
        raise TypeError(f"{role} must be a function, not {rule!r}: {convention}")
    if parameters := unless_it_takes(rule, 2):
        raise TypeError(f"{role} takes {parameters}, but {convention}")


@contextmanager
def _explaining(convention: str) -> Iterator[None]:
    """A rule that was written for another convention fails in its own ways."""
    try:
        yield
    except (TypeError, ValueError, AttributeError, IndexError) as error:
        if convention not in getattr(error, "__notes__", ()):
            error.add_note(convention)
        raise


def _run_jvp(jvp: Any, call: CustomCall, primals: list[Tracer], tangents: list[Tracer]) -> tuple[Any, list[Tracer]]:
    """The result, or None if the rule gives the tangent alone; and the flat tangents."""
    with _explaining(_JVP):
        returned = jvp(call.arguments.fill(primals), call.arguments.fill(tangents))
        is_pair = isinstance(returned, tuple | list) and len(returned) == 2
        has_result = is_pair and sum(map(is_value, tree.leaves(returned))) == 2 * len(call.results)
        result, tangent = returned if has_result else (None, returned)
        if isinstance(tangent, tuple | list) and len(tangent) == 1 and call.primal.results.structure.kind is None:
            (tangent,) = tangent
        return result, call.like_results(tangent, "the tangent from its jvp")


class _Forward(CustomJvp):
    def derivative(self, call: CustomCall, primals: list[Tracer], tangents: list[Tracer]) -> list[Tracer]:
        result, derived = _run_jvp(self.rules[0], call, primals, tangents)
        if result is None:
            result = CustomCall(self, call.arguments.fill(primals)).emit()
        return [*call.like_results(result, "the result from its jvp"), *derived]


class _Reverse(CustomVjp):
    """Its rules are `fwd` or None, `bwd`, and `jvp` or None."""

    lacks = "has a vjp and no jvp, and so no forward derivative; use reverse mode, or give it a jvp"

    def run_fwd(self, args: Sequence[Any]) -> Any:
        return self.rules[0](*args) if self.rules[0] else (CustomCall(self, args).emit(), tuple(args))

    def run_bwd(self, call: CustomCall, residuals: Any, cotangent: Any) -> Any:
        returned = self.rules[1](residuals, cotangent)
        return (returned,) if is_value(returned) and len(call.arguments.structure.children) == 1 else returned

    def pull_back(self, call: CustomCall, residuals: Any, results: list[Tracer], *seeds: Tracer) -> list[Tracer]:
        with nullcontext() if self.rules[0] else _explaining(_VJP):
            return super().pull_back(call, residuals, results, *seeds)

    def pushforward(self, call: CustomCall, primals: list[Tracer]) -> Callable[[list[Tracer]], list[Tracer]] | None:
        return self.rules[2] and (lambda tangents: _run_jvp(self.rules[2], call, primals, tangents)[1])
