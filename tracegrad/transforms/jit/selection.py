"""Which of a function's parameters, and which of their axes, an option of `jit` names."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tracegrad import tree
from tracegrad.trace import describe, is_dynamic


class Selection(NamedTuple):
    """Some of a function's parameters."""

    positions: frozenset[int]
    names: frozenset[str]

    @classmethod
    def of(
        cls, f: Callable[..., Any], argnums: int | Iterable[int], argnames: str | Iterable[str], role: str
    ) -> Selection:
        """A parameter is selected whether it is given by position or by name. `role` starts the options' names."""
        positions = set(map(operator.index, argnums if isinstance(argnums, Iterable) else [argnums]))
        names = {argnames} if isinstance(argnames, str) else set(argnames)
        try:
            parameters = list(inspect.signature(f).parameters.values()) if positions or names else []
        except (TypeError, ValueError):
            return cls(frozenset(positions), frozenset(names))
        kinds = {parameter.kind for parameter in parameters}
        ordered = [parameter.name for parameter in parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD]
        if inspect.Parameter.VAR_KEYWORD not in kinds and (unknown := names - {p.name for p in parameters}):
            option = role if role == "dynamic" else f"{role}_argnames"
            raise ValueError(f"{option} has {min(unknown)!r}, but the function has no such parameter")
        if inspect.Parameter.VAR_POSITIONAL not in kinds:
            if not all(-len(ordered) <= position < len(ordered) for position in positions):
                raise ValueError(
                    f"{role}_argnums is {sorted(positions)}, but the function has {len(ordered)} positional parameters"
                )
            positions = {position % len(ordered) for position in positions}
        names |= {name for position, name in enumerate(ordered) if position in positions}
        positions |= {position for position, name in enumerate(ordered) if name in names}
        return cls(frozenset(positions), frozenset(names))

    def mask(self, positional: int, keywords: Iterable[str]) -> list[bool]:
        """Whether each argument of a call is selected."""
        chosen = {position + positional if position < 0 else position for position in self.positions}
        return [*(position in chosen for position in range(positional)), *(name in self.names for name in keywords)]

    def marked(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """All the arguments in one tuple, the selected ones as static leaves."""
        arguments = (*args, *kwargs.values())
        if not self.positions and not self.names:
            return arguments
        pairs = zip(arguments, self.mask(len(args), kwargs), strict=True)
        return tuple(Static(argument) if is_selected else argument for argument, is_selected in pairs)


class DynamicAxes(NamedTuple):
    """The axes that have a run-time size: all, or those of some parameters."""

    everywhere: bool
    named: tuple[tuple[str, Selection, tuple[int, ...]], ...] = ()

    @classmethod
    def of(cls, f: Callable[..., Any], dynamic: Any) -> DynamicAxes:
        if isinstance(dynamic, bool | np.bool_):
            return cls(bool(dynamic))
        if not isinstance(dynamic, Mapping):
            raise TypeError(f'dynamic must be True, False or a dict such as {{"x": (0,)}}, not {dynamic!r}')
        axes = [_named_axes(name, given) for name, given in dynamic.items()]
        return cls(False, tuple(zip(dynamic, (Selection.of(f, (), x, "dynamic") for x in dynamic), axes, strict=True)))

    def __bool__(self) -> bool:
        return self.everywhere or bool(self.named)

    def of_leaves(self, leaves: list[Any], trees: Sequence[tree.Structure], keywords: Sequence[str]) -> list[Any]:
        """For each leaf, whether each of its axes is dynamic. In a tree, a leaf need not have all that are named."""
        ranks = [len(describe(leaf)[0].shape) if is_dynamic(leaf) else 0 for leaf in leaves]
        flags = [[self.everywhere] * rank for rank in ranks]
        owners = [position for position, structure in enumerate(trees) for _ in range(count_leaves(structure))]
        for name, selection, axes in self.named:
            is_selected = selection.mask(len(trees) - len(keywords), keywords)
            for flag, owner in zip(flags, owners, strict=True):
                for axis in axes if is_selected[owner] else ():
                    if -len(flag) <= axis < len(flag):
                        flag[axis] = True
                    elif trees[owner].kind is None:
                        raise ValueError(f"dynamic names axis {axis} of {name!r}, which has {len(flag)} axes")
        return [tuple(flag) for flag in flags]


def _named_axes(name: Any, given: Any) -> tuple[int, ...]:
    if not isinstance(name, str):
        raise TypeError(f"the keys of dynamic must be names of parameters, not {name!r}")
    axes = tuple(given) if isinstance(given, Iterable) else (given,)
    if not all(isinstance(axis, int | np.integer) and not isinstance(axis, bool) for axis in axes):
        raise TypeError(f"dynamic must give the axes of {name!r} as an integer or a tuple of them, not {given!r}")
    return tuple(map(int, axes))


class Static:
    """Makes a whole argument one static leaf."""

    def __init__(self, value: Any) -> None:
        self.value = value


def count_leaves(structure: tree.Structure) -> int:
    return 1 if structure.kind is None else sum(map(count_leaves, structure.children))
