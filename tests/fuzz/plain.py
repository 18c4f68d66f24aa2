"""Stands in for `tracegrad`, with Python's own loops and NumPy. Derivatives, and all inside them, are its own.

So are random numbers, from the interpreter.
"""

import functools
from types import SimpleNamespace

import numpy as np
from scipy import special  # noqa: F401

import tracegrad as tg
from tracegrad import Rop, checkpoint, grad, stop_gradient  # noqa: F401
from tracegrad.trace import Tracer, active_trace


def _instead_of(real):
    def decorate(function):
        return functools.wraps(function)(lambda *args, **kw: (real if active_trace() else function)(*args, **kw))

    return decorate


def _stacked(rows, count, axis=0):
    """There is a row even if `count` is 0, for its shapes."""
    return [np.moveaxis(np.stack(column)[:count], 0, axis) for column in zip(*rows, strict=True)]


def _row(x, i, axis=0):
    return x.take(i, axis) if x.shape[axis] else np.zeros(np.delete(x.shape, axis), x.dtype)[()]


@_instead_of(tg.scan)
def scan(f, carry, xs, length, reverse=False, until=None, **_):
    rows = []
    for i in range(length)[:: -1 if reverse else 1]:
        carry, ys = f(carry, [x[i] for x in xs])
        rows.append(ys)
        if until and until(carry):
            break
    return carry, _stacked(rows[:: -1 if reverse else 1] or [f(carry, [_row(x, 0) for x in xs])[1]], len(rows))


@_instead_of(tg.fori_loop)
def fori_loop(low, high, body, state):
    for i in range(low, high):
        state = body(i, state)
    return state


@_instead_of(tg.while_loop)
def while_loop(goes_on, body, state):
    while goes_on(state):
        state = body(state)
    return state


@_instead_of(tg.switch)
def switch(index, branches):
    return branches[min(max(int(index), 0), len(branches) - 1)]()


def cond(condition, if_true, if_false):
    if isinstance(condition, Tracer):  # otherwise NumPy itself may run, and fail in, the side that is not taken
        return tg.cond(condition, if_true, if_false)
    return if_true() if condition else if_false()


@_instead_of(tg.vmap)
def vmap(f, in_axes, out_axes):
    def mapped(*xs):
        count = xs[0].shape[in_axes[0]]
        rows = [f(*(_row(x, i, axis) for x, axis in zip(xs, in_axes, strict=True))) for i in range(count or 1)]
        return _stacked(rows, count, out_axes)

    return mapped


def _windows(x, window, stride, padding, dilation, filling=0):
    """(..., *positions, *window)"""
    rank = len(window)
    x = np.pad(x, [(0, 0)] * (x.ndim - rank) + list(padding), constant_values=filling)
    reach = [(size - 1) * step + 1 for size, step in zip(window, dilation, strict=True)]
    every = np.lib.stride_tricks.sliding_window_view(x, reach, tuple(range(-rank, 0)))
    return every[..., *(slice(None, None, step) for step in (*stride, *dilation))]


@_instead_of(tg.nn.conv)
def _conv(x, w, stride, padding, dilation, groups, algo):
    windows, rank = _windows(x, w.shape[2:], stride, padding, dilation), x.ndim - 2
    summed = [1, *range(2 + rank, 2 + 2 * rank)], range(1, w.ndim)
    pairs = zip(np.split(windows, groups, 1), np.split(w, groups), strict=True)
    return np.moveaxis(np.concatenate([np.tensordot(a, b, summed) for a, b in pairs], -1), -1, 1)


@_instead_of(tg.nn.pool)
def _pool(x, window, stride, padding, mode):
    windows = _windows(x, window, stride, padding, [1] * len(window), -np.inf if mode == "max" else 0)
    return {"max": np.max, "sum": np.sum, "average_inc_pad": np.mean}[mode](windows, tuple(range(-len(window), 0)))


def _interpreted(name):
    def draw(*args):
        with tg.config(mode="interpret"):
            return getattr(tg.random, name)(*args)

    return draw


_SAMPLERS = "key fold_in bits integers bernoulli permutation uniform normal exponential"
nn = SimpleNamespace(conv=_conv, pool=_pool)
random = SimpleNamespace(**{name: _interpreted(name) for name in _SAMPLERS.split()})
