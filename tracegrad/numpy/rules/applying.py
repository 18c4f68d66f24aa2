"""Calling a user's function along axes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tracegrad.numpy.rules.lengths import at_least
from tracegrad.numpy.rules.operands import array, integers, one_axis
from tracegrad.numpy.rules.registry import implements
from tracegrad.numpy.rules.shapes import moved
from tracegrad.numpy.rules.sizes import product
from tracegrad.trace import Form, wrap
from tracegrad.transforms.vmap import vmap


@implements(np.apply_along_axis)
def apply_along_axis(func1d: Callable[..., Any], axis: int, arr: Any, *args: Any, **kwargs: Any) -> Any:
    """`func1d` is traced once, under `vmap`."""
    x = array(arr)
    axis = one_axis(axis, x.ndim)
    x = x.move_axis(axis, x.ndim - 1)
    *others, length = x.shape
    at_least(product(others), 1, f"np.apply_along_axis has no vector to apply a function to in shape {x.shape}")
    vectors = wrap(x.reshape([product(others), length]))
    results = array(vmap(lambda vector: wrap(array(func1d(vector, *args, **kwargs))))(vectors))
    results = results.reshape([*others, *results.shape[1:]])
    new = range(len(others), results.ndim)
    return wrap(moved(results, new, range(axis, axis + len(new))), Form.ARRAY)


@implements(np.apply_over_axes)
def apply_over_axes(func: Callable[..., Any], a: Any, axes: Any) -> Any:
    for axis in integers(axes):
        rank, axis = a.ndim, one_axis(axis, a.ndim)
        a = func(a, axis)
        if np.ndim(a) not in (rank, rank - 1):
            raise ValueError(f"a function of {rank} axes must keep them all or drop one, but gave {np.ndim(a)}")
        a = a if np.ndim(a) == rank else np.expand_dims(a, axis)
    return a
