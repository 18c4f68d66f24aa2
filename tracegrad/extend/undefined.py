"""Functions that have no derivative by some of their arguments, and say why."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

from tracegrad import ops, tree
from tracegrad.extend.rules import Signature, name_of
from tracegrad.ir.dtypes import is_inexact
from tracegrad.pickling import wraps
from tracegrad.trace import Tracer, active_trace, is_value, lift, user_errors, wrap
from tracegrad.transforms.bodies import require_no_lists
from tracegrad.transforms.closures import traced
from tracegrad.transforms.markers import stop_gradient
from tracegrad.transforms.shared import Shared

P = ParamSpec("P")
R = TypeVar("R")
Chosen = int | str | Sequence[int | str] | None


def grad_undefined(
    function: Callable[P, R], reason: str, *, arguments: Chosen = None, results: Chosen = None
) -> Callable[P, R]:
    """`function`, whose derivative by the `arguments` (positions or names; all by default) does not exist.

    A derivative that needs it raises `UnsupportedError` with the `reason`. If `results` gives indices or keys of some
    of the results, the others are declared not to depend on those arguments.
    """
    return _without_derivative("grad_undefined", function, reason, arguments, results)


def grad_not_implemented(
    function: Callable[P, R], reason: str, *, arguments: Chosen = None, results: Chosen = None
) -> Callable[P, R]:
    """As `grad_undefined`, for a derivative that exists but has not been written."""
    return _without_derivative("grad_not_implemented", function, reason, arguments, results)


def _listed(chosen: Any) -> list[Any]:
    return list(chosen) if isinstance(chosen, tuple | list) else [chosen]


def _without_derivative(maker: str, function: Any, reason: str, arguments: Chosen, results: Chosen) -> Any:
    if not callable(function) or not isinstance(reason, str):
        raise TypeError(f"a function and then a reason are needed, not {function!r} and {reason!r}")
    name, parameters = name_of(function), Signature(function).parameters
    known = list(parameters.parameters.values()) if parameters else []
    in_order = [each.name for each in known if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    # Each argument's position, and its keyword, lead to what messages call it.
    labels: dict[int | str, str] = {}
    for chosen in () if arguments is None else _listed(arguments):
        position = in_order.index(chosen) if chosen in in_order else chosen
        if isinstance(position, int) and 0 <= position < len(in_order):
            labels |= dict.fromkeys((position, in_order[position]), in_order[position])
        elif not parameters or any(_can_take(each, chosen) for each in known):
            labels[chosen] = chosen if isinstance(chosen, str) else f"argument {chosen}"
        else:
            raise ValueError(f"{name}{parameters} has no argument {chosen!r}")

    verdict = maker.removeprefix("grad_").replace("_", " ")

    @wraps(function, f"extend.{maker}", reason=reason, arguments=arguments, results=results)
    def restricted(*args: Any, **kwargs: Any) -> Any:
        if active_trace() is None:
            return function(*args, **kwargs)
        with user_errors():
            given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
            causes: dict[str, list[ops.Expr]] = {}
            for key, value in given.items():
                if (arguments is None or key in labels) and (floats := _floats(value, name)):
                    by = f" by {labels[key]}" if labels else ""
                    causes.setdefault(f"the derivative of {name}{by} is {verdict}: {reason}", []).extend(floats)
                    given[key] = stop_gradient(value)
            returned = function(*(given[i] for i in range(len(args))), **{key: given[key] for key in kwargs})
            return _marked(returned, results, causes, name)

    return restricted


def _can_take(parameter: Any, chosen: int | str) -> bool:
    if isinstance(chosen, int):
        return chosen >= 0 and parameter.kind is parameter.VAR_POSITIONAL
    return parameter.kind is parameter.VAR_KEYWORD or parameter.name == chosen


def _floats(value: Any, name: str) -> list[ops.Expr]:
    require_no_lists(value, name)
    return [lift(x) for x in tree.leaves(value) if isinstance(x, Tracer | Shared) and is_inexact(x.dtype)]


def _marked(returned: Any, results: Chosen, causes: dict[str, list[ops.Expr]], name: str) -> Any:
    def mark(leaf: Any) -> Any:
        if not causes or not is_value(leaf) or not is_inexact(lift(leaf).dtype):
            return leaf
        ((tracer,), _), x = traced(leaf), lift(leaf)
        for message, floats in causes.items():
            x = ops.no_derivative(x, *floats, message=message)
        return wrap(x, tracer.form)

    require_no_lists(returned, name)
    if results is None:
        return tree.map(mark, returned)
    is_dict = isinstance(returned, dict)
    parts = dict(returned) if is_dict else dict(enumerate(returned)) if isinstance(returned, tuple | list) else {}
    for key in _listed(results):
        if key not in parts:
            raise ValueError(f"{name} has no result {key!r}; it gives a {tree.flatten(returned)[1]}")
        parts[key] = tree.map(mark, parts[key])
    changed = [parts[key] for key in (tree.leaf_order(list(parts)) if is_dict else parts)]
    return tree.unflatten(tree.flatten(returned)[1], tree.leaves(changed))
