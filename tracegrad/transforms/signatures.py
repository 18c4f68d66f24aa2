"""For type checkers alone: what `custom_jvp` and `custom_vjp` give, which are functions with methods."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, Protocol, Self, TypeVar, overload

P = ParamSpec("P")
Bound = ParamSpec("Bound")
R = TypeVar("R", covariant=True)
Rule = TypeVar("Rule", bound=Callable[..., Any])


class _Function(Protocol[P, R]):
    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R: ...
    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: _Function[Concatenate[Any, Bound], R], instance: Any, owner: type | None = None
    ) -> Callable[Bound, R]: ...


class WithJvp(_Function[P, R], Protocol[P, R]):
    def defjvp(self, jvp: Rule) -> Rule: ...
    def defjvps(self, *shares: Callable[..., Any] | None) -> None: ...


class WithVjp(_Function[P, R], Protocol[P, R]):
    def defvjp(self, fwd: Callable[..., Any], bwd: Callable[..., Any]) -> None: ...
