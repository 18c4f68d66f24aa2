"""The objects that users call: their signatures, frozen parameters, and the dtype of a result."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tracegrad import tree
from tracegrad.ir.dtypes import FLOAT64, DType, accumulator, is_float
from tracegrad.numpy.rules.operands import cast, common_dtype, operand, promotable
from tracegrad.pickling import as_name
from tracegrad.trace import traceable, wrap
from tracegrad.trace.tracer import operands

Formula = Callable[..., Any]
REQUIRED = inspect.Parameter.empty


def as_floats(*values: Any) -> tuple[DType, list[Any]]:
    """The dtype of the result, and the values as tracers of the one to compute in."""
    values = tuple(map(operand, operands(values)))
    dtype = common_dtype(*dict.fromkeys(map(promotable, values)))
    if dtype.kind == "c":
        raise TypeError(f"a distribution takes real numbers, not {dtype}")
    dtype = dtype if is_float(dtype) else FLOAT64
    return dtype, [wrap(cast(x, accumulator(dtype))) for x in values]


def where(condition: Any, chosen: Any, other: Any) -> Any:
    return np.where(condition, chosen, other)[()]


class Distribution:
    """A distribution, with a function for each of its `methods`. Calling it fixes the parameters, as in SciPy."""

    def __init__(self, name: str, parameters: dict[str, Any], methods: dict[str, Formula], point: str = "x") -> None:
        """`parameters` are names with their defaults, or with `REQUIRED`."""
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        listed = [inspect.Parameter(name, kind, default=default) for name, default in parameters.items()]
        self.name, self.__signature__ = name, inspect.Signature(listed)
        signature = inspect.Signature([inspect.Parameter(point, kind), *listed])
        self.__doc__ = f"The distribution that `scipy.stats.{name}` is, with {', '.join(f'`{x}`' for x in methods)}."
        self._methods = {key: _method(f"{name}.{key}", signature, formula) for key, formula in methods.items()}

    def __getattr__(self, method: str) -> Callable[..., Any]:
        if method.startswith("_"):
            raise AttributeError(method)
        if method not in self._methods:
            raise AttributeError(f"{self!r} has no {method}; it has {', '.join(self._methods)}")
        return self._methods[method]

    def __dir__(self) -> list[str]:
        return ["name", *self._methods]

    def __repr__(self) -> str:
        return f"tracegrad.stats.{self.name}"

    def __reduce__(self) -> tuple[Any, ...]:
        return as_name(f"stats.{self.name}")

    def __call__(self, *args: Any, **kwargs: Any) -> Frozen:
        _bound(self.name, self.__signature__, args, kwargs)
        return Frozen(dict(self.__signature__.bind(*args, **kwargs).arguments), self)


@dataclass(frozen=True, eq=False)
class Frozen:
    """A distribution with the parameters that were given, which are its leaves as a tree."""

    parameters: dict[str, Any]
    distribution: Distribution = tree.static()  # noqa: RUF009 (it makes a field)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.call, (partial(self.distribution, **self.parameters),)

    def __getattr__(self, method: str) -> Callable[[Any], Any]:
        if method.startswith("_"):
            raise AttributeError(method)
        return partial(getattr(self.distribution, method), **self.parameters)


def _bound(name: str, signature: inspect.Signature, args: Sequence[Any], kwargs: dict[str, Any]) -> Sequence[Any]:
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"{name}{signature}: {error}") from None
    bound.apply_defaults()
    return bound.args


def _method(name: str, signature: inspect.Signature, formula: Formula) -> Callable[..., Any]:
    anywhere = traceable(formula)

    def method(*args: Any, **kwargs: Any) -> Any:
        return anywhere(*_bound(name, signature, args, kwargs))

    method.__name__ = method.__qualname__ = name
    method.__module__ = "tracegrad.stats"  # where pickles find it
    method.__doc__ = f"As `scipy.stats.{name}`, with derivatives by the point and the parameters."
    method.__signature__ = signature  # type: ignore[attr-defined]
    return method
