"""`vectorize`, which inside a trace is `vmap`; or a Python loop, for a function that branches on its arguments."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from tracegrad import tree
from tracegrad.errors import TracerError
from tracegrad.numpy.calls import by_numpy, can_fold
from tracegrad.numpy.conversion import array
from tracegrad.trace import active_trace
from tracegrad.trace.tracer import operands
from tracegrad.transforms.vmap import vmap


class vectorize(np.vectorize):
    __doc__ = np.vectorize.__doc__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if active_trace() is None or self.pyfunc is np._NoValue:
            return super().__call__(*args, **kwargs)
        args, kwargs = operands(args), {name: operands(value) for name, value in kwargs.items()}
        if can_fold(self, args, kwargs):
            try:
                return by_numpy(super().__call__, args, kwargs)
            except (TracerError, ValueError) as error:
                holds_traced_values = isinstance(error.__cause__ or error, TracerError)  # the function itself does
                if not holds_traced_values:
                    raise
        return self._traced({**dict(enumerate(args)), **kwargs})

    def _traced(self, given: dict[Any, Any]) -> Any:
        """`given` has the arguments, by position or by name."""
        mapped = {key: array(x, copy=None) for key, x in given.items() if key not in self.excluded}
        ranks = self._core_ranks(len(mapped))
        outer = [x[(..., *(0,) * rank)] for x, rank in zip(mapped.values(), ranks, strict=True)]
        shape = np.broadcast_arrays(*outer)[0].shape
        cores = [x.shape[x.ndim - rank :] for x, rank in zip(mapped.values(), ranks, strict=True)]
        spread = [np.broadcast_to(x, shape + core) for x, core in zip(mapped.values(), cores, strict=True)]

        def once(*items: Any) -> Any:
            every = given | dict(zip(mapped, items, strict=True))
            keywords = {key: every.pop(key) for key in given if isinstance(key, str)}
            result = self.pyfunc(*every.values(), **keywords)
            return tuple(map(array, result)) if isinstance(result, tuple) else array(result)

        try:
            results = _over_axes(vmap, once, len(shape))(*spread)
        except TracerError:
            results = _over_axes(_looped, once, len(shape))(*spread)
        if self.otypes is None:
            return results
        if isinstance(results, tuple):
            return tuple(x.astype(dtype) for x, dtype in zip(results, self.otypes, strict=True))
        return results.astype(self.otypes[0])

    def _core_ranks(self, count: int) -> list[int]:
        if self.signature is None:
            return [0] * count
        cores = re.findall(r"\((.*?)\)", self.signature.partition("->")[0])
        if len(cores) != count:
            raise TypeError(f"the signature {self.signature!r} has {len(cores)} arguments, but {count} were given")
        return [len(re.findall(r"\w+", core)) for core in cores]


def _over_axes(over_one: Callable[..., Any], function: Callable[..., Any], rank: int) -> Callable[..., Any]:
    return _over_axes(over_one, over_one(function), rank - 1) if rank else function


def _looped(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arrays: tree.map(lambda *parts: np.stack(parts), *map(function, *arrays))
