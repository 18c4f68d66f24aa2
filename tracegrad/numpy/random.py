"""`numpy.random`. Inside a trace its draws are made once, by NumPy, and are traced arrays with fixed contents."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from tracegrad.numpy.calls import REPLACEMENTS, by_numpy, call, replaces
from tracegrad.numpy.classes import stand_in
from tracegrad.numpy.mirror import module_hooks
from tracegrad.trace import Tracer, active_trace

if TYPE_CHECKING:
    from numpy.random import *  # noqa: F403

__getattr__, __dir__ = module_hooks(__name__)


def _shuffle(shuffle: Callable[..., None], x: Any, axis: int = 0) -> None:
    """Takes the same draws as NumPy does for an array of this shape."""
    if not isinstance(x, Tracer):
        return shuffle(x, axis) if axis else shuffle(x)
    order = np.arange(x.shape[axis])
    shuffle(order)
    x[...] = np.take(x, order, axis)


def _permutation(permutation: Callable[..., Any], x: Any, axis: int = 0) -> Any:
    if isinstance(x, Tracer) and x.ndim:
        return np.take(x, permutation(int(x.shape[axis])), axis)
    return by_numpy(permutation, (x, axis) if axis else (x,), {})


_REORDERINGS: dict[str, Callable[..., Any]] = {"shuffle": _shuffle, "permutation": _permutation}


@cache
def _with_traced_draws(kind: type) -> type:
    def method(name: str) -> Callable[..., Any]:
        def draw(self: Any, *args: Any, **kwargs: Any) -> Any:
            bound = getattr(kind, name).__get__(self)
            return (_REORDERINGS.get(name, call) if active_trace() else call)(bound, *args, **kwargs)

        return draw

    names = [name for name in dir(kind) if callable(getattr(kind, name)) and name[0] != "_" and "state" not in name]
    return type(kind.__name__, (kind,), {name: method(name) for name in names})


def _generator(kind: type, *args: Any, **kwargs: Any) -> Any:
    return (_with_traced_draws(kind) if active_trace() else kind)(*args, **kwargs)


@replaces(np.random.default_rng)
def _default_rng(seed: Any = None) -> Any:
    generator = np.random.default_rng(seed)
    return generator if generator is seed else _generator(np.random.Generator, generator.bit_generator)


for _name, _reordering in _REORDERINGS.items():
    REPLACEMENTS[getattr(np.random, _name)] = partial(_reordering, getattr(np.random, _name))
for _kind in (np.random.Generator, np.random.RandomState):
    globals()[_kind.__name__] = stand_in(_kind, __name__, partial(_generator, _kind))
