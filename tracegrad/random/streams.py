"""`RandomStreams`: a generator with state, and with the methods of `numpy.random.Generator`."""

from __future__ import annotations

import os
from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.ir import Dim
from tracegrad.numpy.rules.operands import array
from tracegrad.pickling import as_call
from tracegrad.random import continuous, counts, derived, discrete, gammas, keys, shuffles
from tracegrad.random.arguments import sampler
from tracegrad.trace import Cell, Tracer, active_trace, assign, lift, wrap
from tracegrad.trace.tracer import operands
from tracegrad.transforms.shared import Shared


class RandomStreams(Cell):
    """A generator that moves on with each draw, and so with each call of a jitted function and each step of a loop.

    Its state is a key and the number of draws so far; draw number `i` uses `split(key, n)[i]`. With no seed, one is
    taken from the operating system. Methods that give floats also take a `dtype`.
    """

    is_array = False

    def __init__(self, seed: Any = None) -> None:
        super().__init__(np.zeros(3, keys.UINT64))
        if active_trace() is not None:
            raise TypeError(
                "a RandomStreams made inside a traced function would not be made afresh on later calls; "
                "make it outside, or use tg.random.key"
            )
        self.seed(seed)

    def __dir__(self) -> list[str]:
        return [name for name in super().__dir__() if name not in (*dir(Cell), "contents", "lock", "serial")]

    def __reduce_ex__(self, protocol: Any) -> Any:
        if type(self) is not RandomStreams:
            return super().__reduce_ex__(protocol)
        return *as_call("random.RandomStreams", 0), {**self.__getstate__(), "contents": np.array(self.contents)}

    def seed(self, seed: Any = None) -> None:
        """Starts again, as if newly made with this seed."""
        if seed is None and active_trace() is not None:
            raise TypeError("inside a traced function a seed from the operating system would be frozen; give a seed")
        key = keys.key(int.from_bytes(os.urandom(16)) if seed is None else seed)
        self.set_state(np.concatenate([key, np.zeros(1, keys.UINT64)]))

    def get_state(self) -> Any:
        """A snapshot of the stream for `set_state`, as a uint64 array of three elements."""
        return wrap(lift(self)) if active_trace() else np.array(self.array)

    def set_state(self, state: Any) -> None:
        """Goes on from a snapshot that `get_state` gave."""
        state = state if isinstance(state, Tracer) else np.array(state)
        if state.dtype != keys.UINT64 or state.shape != (3,):
            raise TypeError(
                f"a state from get_state() is uint64 of shape (3,), not {state.dtype} of shape {state.shape}"
            )
        assign(self, state)

    def next_key(self) -> Any:
        """A new key, for the functions of `tg.random`. It counts as a draw."""
        return self._draw(lambda key: key)

    def fork(self, count: Dim) -> Tracer:
        own_keys = keys.children(lift(self.next_key()), keys.SPLITS, keys.positions((count,)))
        return wrap(ops.pad_axis(own_keys, 1, 0, 3))

    def _draw(self, sample: Any, *args: Any, **kwargs: Any) -> Any:
        """The state moves on only if the draw succeeds."""
        args = operands(args)  # before the lock, since reading a shared variable takes another
        with self.lock:
            key, state = _advance(self.get_state())
            result = sample(key, *args, **kwargs)
            assign(self, state)
        return result

    def random(self, size: Any = None, dtype: Any = float) -> Any:
        """Uniform floats from 0 to below 1."""
        return self._draw(continuous.uniform, size, dtype)

    def uniform(self, low: Any = 0.0, high: Any = 1.0, size: Any = None, dtype: Any = float) -> Any:
        """Uniform floats from `low` to below `high`."""
        return self._draw(continuous.uniform, size, dtype, low, high)

    def standard_normal(self, size: Any = None, dtype: Any = float) -> Any:
        """Normal draws with mean 0 and standard deviation 1."""
        return self._draw(continuous.normal, size, dtype)

    def normal(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None, dtype: Any = float) -> Any:
        """Normal draws with mean `loc` and standard deviation `scale`."""
        return self._draw(continuous.normal, size, dtype, loc, scale)

    def standard_exponential(self, size: Any = None, dtype: Any = float) -> Any:
        """Exponential draws with mean 1."""
        return self._draw(continuous.exponential, size, dtype)

    def exponential(self, scale: Any = 1.0, size: Any = None, dtype: Any = float) -> Any:
        """Exponential draws with mean `scale`."""
        return self._draw(continuous.exponential, size, dtype, scale)

    def standard_gamma(self, shape: Any, size: Any = None, dtype: Any = float) -> Any:
        """Gamma draws with the shape parameter `shape` and scale 1."""
        return self._draw(gammas.gamma, shape, size, dtype)

    def gamma(self, shape: Any, scale: Any = 1.0, size: Any = None, dtype: Any = float) -> Any:
        """Gamma draws with the shape parameter `shape`, times `scale`."""
        return self._draw(gammas.gamma, shape, size, dtype, scale)

    def beta(self, a: Any, b: Any, size: Any = None, dtype: Any = float) -> Any:
        """Beta draws with the shape parameters `a` and `b`."""
        return self._draw(gammas.beta, a, b, size, dtype)

    def lognormal(self, mean: Any = 0.0, sigma: Any = 1.0, size: Any = None, dtype: Any = float) -> Any:
        """The exponentials of normal draws with this `mean` and standard deviation `sigma`."""
        return self._draw(derived.lognormal, size, dtype, mean, sigma)

    def laplace(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None, dtype: Any = float) -> Any:
        """Laplace draws about `loc`, whose distance from there has the mean `scale`."""
        return self._draw(derived.laplace, size, dtype, loc, scale)

    def logistic(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None, dtype: Any = float) -> Any:
        """Logistic draws with median `loc` and this `scale`."""
        return self._draw(derived.logistic, size, dtype, loc, scale)

    def gumbel(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None, dtype: Any = float) -> Any:
        """Gumbel draws with mode `loc` and this `scale`."""
        return self._draw(continuous.gumbel, size, dtype, loc, scale)

    def chisquare(self, df: Any, size: Any = None, dtype: Any = float) -> Any:
        """Chi-squared draws with `df` degrees of freedom."""
        return self._draw(derived.chisquare, df, size, dtype)

    def standard_t(self, df: Any, size: Any = None, dtype: Any = float) -> Any:
        """Draws of Student's t with `df` degrees of freedom."""
        return self._draw(derived.standard_t, df, size, dtype)

    def dirichlet(self, alpha: Any, size: Any = None, dtype: Any = float) -> Any:
        """Shares that add up to 1 along the last axis of `alpha`, which comes after `size`."""
        return self._draw(derived.dirichlet, alpha, size, dtype)

    def integers(self, low: Any, high: Any = None, size: Any = None, dtype: Any = int, endpoint: bool = False) -> Any:
        """Uniform integers from `low` to below `high`, or with `endpoint` up to it. A lone bound is the upper one."""
        low, high = (0, low) if high is None else (low, high)
        return self._draw(discrete.integers, size, low, high, dtype, endpoint=endpoint)

    def bernoulli(self, p: Any = 0.5, size: Any = None) -> Any:
        """Booleans that are true with probability `p`."""
        return self._draw(discrete.bernoulli, p, size)

    def categorical(self, logits: Any, axis: int = -1, size: Any = None) -> Any:
        """Indices along `axis`, with probabilities `softmax(logits, axis)`."""
        return self._draw(discrete.categorical, logits, axis, size)

    def poisson(self, lam: Any = 1.0, size: Any = None) -> Any:
        """Poisson counts with mean `lam`."""
        return self._draw(counts.poisson, lam, size)

    def binomial(self, n: Any, p: Any, size: Any = None) -> Any:
        """The successes in `n` trials, each with probability `p`."""
        return self._draw(counts.binomial, n, p, size)

    def multinomial(self, n: Any, pvals: Any, size: Any = None) -> Any:
        """How many of `n` trials fall in each category, along the last axis of `pvals`."""
        return self._draw(counts.multinomial, n, pvals, size)

    def choice(self, a: Any, size: Any = None, replace: bool = True, p: Any = None, axis: int = 0) -> Any:
        """Items of `a` along `axis`, or of `np.arange(a)`, with the weights `p`."""
        return self._draw(shuffles.choice, a, () if size is None else size, replace, p, axis)

    def permutation(self, x: Any, axis: int = 0) -> Any:
        """A copy of `x`, or `np.arange(x)`, in a random order along `axis`."""
        return self._draw(shuffles.permutation, x, axis)

    def shuffle(self, x: Any, axis: int = 0) -> None:
        """Reorders `x` in place, as `permutation` would. Outside a trace it may be a list too."""
        if isinstance(x, Shared):  # read and written outside the stream's lock
            x[...] = self.permutation(x, axis)
        else:
            self._draw(lambda key: shuffles.shuffle(key, x, axis))

    def permuted(self, x: Any, *, axis: int | None = None) -> Any:
        """Shuffles each slice along `axis` on its own; or, for None, all elements together."""
        if axis is None:
            return np.reshape(self.permutation(np.ravel(x)), np.shape(x))
        return self._draw(shuffles.permutation, x, axis, independent=True)

    def shuffle_row_elements(self, x: Any) -> Any:
        """A copy of `x` with each row, along the last axis, shuffled on its own."""
        return self._draw(shuffles.shuffle_row_elements, x)


@sampler()
def _advance(state: Any) -> tuple[Tracer, Tracer]:
    """The next key, and the next state."""
    words = array(state)
    key, draws = ops.slice_axis(words, 0, 0, 2), ops.slice_axis(words, 0, 2, 1)
    return wrap(keys.children(key, keys.SPLITS, draws.reshape(()))), wrap(ops.join([key, draws + 1], 0))
