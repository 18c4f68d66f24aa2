"""Optimisers and learning-rate schedules, for trees of arrays or of shared variables, inside `jit` or outside."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tracegrad import tree
from tracegrad.cuda.foreign import as_device_array, is_on_gpu
from tracegrad.ir.dtypes import FLOAT64, DType, accumulator, is_complex, is_inexact, real_dtype
from tracegrad.optim.schedules import cosine_decay, exponential_decay, linear_schedule, piecewise_constant, warmup
from tracegrad.pickling import Deferred, Wrapper, as_call, name_publicly
from tracegrad.trace import Skeleton, Tracer, active_trace, describe, is_value, lift, split, user_errors, wrap
from tracegrad.transforms.bodies import require_no_lists
from tracegrad.transforms.shared import Shared, shared, update

__all__ = [
    "Optimizer",
    "adam",
    "adamw",
    "clip_by_global_norm",
    "cosine_decay",
    "exponential_decay",
    "global_norm",
    "linear_schedule",
    "momentum",
    "piecewise_constant",
    "sgd",
    "warmup",
]
__dir__ = __all__.copy

Rule = Callable[..., tuple[Any, ...]]


@dataclass(frozen=True, eq=False)
class Optimizer:
    """An update rule that is applied to each leaf of the parameters, and keeps the named `moments` for each.

    `rule(rate, step, parameter, gradient, *moments)` gives `(parameter, *moments)`. `step` counts from 1, and the
    moments start as zeros. Those among the `real_moments` are real for a complex parameter too.
    """

    rule: Rule
    learning_rate: Any
    moments: tuple[str, ...] = ()
    real_moments: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        rate = self.learning_rate
        if not callable(rate) and not is_value(rate):
            raise TypeError(f"lr must be a number or a schedule, not a {type(rate).__name__}; parameters go to init()")
        if isinstance(rate, int | float) and not rate >= 0:
            raise ValueError(f"lr must not be negative, but is {rate}")

    def init(self, params: Any) -> dict[str, Any]:
        """The state: `"step"`, and a tree like `params` for each moment. That of shared variables is shared too."""
        with user_errors():
            leaves, skeleton = _trained(params)
            device = next((leaf.device for leaf in leaves if isinstance(leaf, Shared)), None)
            moments = {
                name: skeleton.fill(_new_moment(leaf, name in self.real_moments) for leaf in leaves)
                for name in self.moments
            }
            return {"step": shared(0, device=device) if device else np.int64(0), **moments}

    def update(self, grads: Any, state: dict[str, Any], params: Any) -> tuple[Any, dict[str, Any]]:
        """The new `(params, state)`. Shared leaves are updated in place, all at once, and come back as themselves."""
        with user_errors():
            leaves, skeleton = _trained(params)
            if not isinstance(state, Mapping) or set(state) != {"step", *self.moments}:
                raise TypeError("update takes (grads, state, params), with the state that this optimiser's init gave")
            rate = self.learning_rate(_array(state["step"])) if callable(self.learning_rate) else self.learning_rate
            step = _array(state["step"]) + 1
            olds = list(zip(leaves, *(skeleton.pick(state[name]) for name in self.moments), strict=True))
            updates: list[tuple[Shared, Any]] = []

            def replaced(old: Any, new: Any) -> Any:
                if isinstance(old, Shared):
                    updates.append((old, new))
                    return old
                return new

            rows = []
            for old, gradient in zip(olds, skeleton.pick(grads), strict=True):
                rows.append(list(map(replaced, old, self._apply(rate, step, gradient, *old))))
            new_params, *moments = (skeleton.fill(row[i] for row in rows) for i in range(1 + len(self.moments)))
            new_state = {"step": replaced(state["step"], step), **dict(zip(self.moments, moments, strict=True))}
            update(updates)
            return new_params, new_state

    def _apply(self, rate: Any, step: Any, gradient: Any, param: Any, *moments: Any) -> list[Any]:
        for role, x in (("a gradient", gradient), *(("a moment in the state", moment) for moment in moments)):
            if np.shape(x) != np.shape(param):
                raise ValueError(f"{role} has shape {np.shape(x)}, but its parameter has {np.shape(param)}")
        if np.ndim(rate):
            raise ValueError(f"the learning rate must be a scalar, but has shape {np.shape(rate)}")
        if is_complex(_dtype(gradient)) and not is_complex(_dtype(param)):
            raise TypeError(f"a gradient has dtype {_dtype(gradient)}, but its parameter has {_dtype(param)}")
        value, gradient = (_array(x).astype(_working_dtype(param)) for x in (param, gradient))
        rate = _array(rate).astype(real_dtype(value.dtype))
        news = self.rule(rate, step, value, gradient, *map(_array, moments))
        return [new.astype(_dtype(old)) for new, old in zip(news, (param, *moments), strict=True)]


def _dtype(leaf: Any) -> DType:
    return describe(leaf)[0].dtype


def _is_trained(leaf: Any) -> bool:
    return is_value(leaf) and is_inexact(_dtype(leaf))


def _trained(params: Any) -> tuple[list[Any], Skeleton]:
    require_no_lists(params, "an optimiser")
    leaves, skeleton = split(params, _is_trained)
    if skeleton.leaves and not leaves:
        raise TypeError("the parameters have no float array to train; for an object, pass tg.shared_variables(model)")
    variables = [leaf for leaf in leaves if isinstance(leaf, Shared)]
    if len(set(variables)) < len(variables):
        raise ValueError("a shared variable is among the parameters twice; tg.shared_variables(params) lists each once")
    return leaves, skeleton


def _working_dtype(leaf: Any) -> DType:
    """Half precision could hold neither a squared gradient nor Adam's epsilon."""
    return accumulator(_dtype(leaf))


def _array(x: Any) -> Any:
    """Inside a trace always a tracer, so that no arithmetic on a captured array is frozen."""
    if active_trace() is not None:
        return wrap(lift(x))
    x = x.as_operand() if isinstance(x, Shared) else x
    return x if isinstance(x, Tracer) else as_device_array(x) if is_on_gpu(x) else np.asarray(x)


def _new_moment(leaf: Any, is_real: bool) -> Any:
    dtype = real_dtype(_working_dtype(leaf)) if is_real else _working_dtype(leaf)
    if isinstance(leaf, Shared):
        return shared(np.zeros(leaf.shape, dtype), borrow=True, device=leaf.device)
    return np.zeros_like(leaf, dtype)


def _require_fractions(**numbers: Any) -> None:
    for name, number in numbers.items():
        if isinstance(number, int | float) and not 0 <= number < 1:
            raise ValueError(f"{name} must be at least 0 and less than 1, not {number}")


def _picklable(rule: Rule, maker: str, **options: Any) -> Rule:
    """It comes back as the rule of a new optimiser with these options."""
    return Wrapper.of(rule, rule, lambda: (getattr, (Deferred(as_call(f"optim.{maker}", 0.0, **options)), "rule")))


def sgd(lr: Any) -> Optimizer:
    """`p -= lr * g`. In every optimiser, `lr` is a number, a traced value, a shared variable or a schedule."""
    return Optimizer(_picklable(lambda rate, step, param, gradient: (param - rate * gradient,), "sgd"), lr)


def momentum(lr: Any, beta: Any = 0.9, *, nesterov: bool = False) -> Optimizer:
    """`v = beta * v + g`, then `p -= lr * v`; or, with `nesterov`, `p -= lr * (g + beta * v)`."""
    _require_fractions(beta=beta)

    def rule(rate: Any, step: Any, param: Any, gradient: Any, velocity: Any) -> tuple[Any, ...]:
        velocity = beta * velocity + gradient
        return param - rate * (gradient + beta * velocity if nesterov else velocity), velocity

    return Optimizer(_picklable(rule, "momentum", beta=beta, nesterov=nesterov), lr, ("velocity",))


def adam(lr: Any = 1e-3, b1: Any = 0.9, b2: Any = 0.999, eps: Any = 1e-8) -> Optimizer:
    """Adam: `p -= lr * m / (sqrt(v) + eps)`, where `m` and `v` are unbiased running means of `g` and `abs(g)**2`."""
    return adamw(lr, b1, b2, eps, weight_decay=None)


def adamw(lr: Any = 1e-3, b1: Any = 0.9, b2: Any = 0.999, eps: Any = 1e-8, weight_decay: Any = 1e-2) -> Optimizer:
    """Adam with decoupled weight decay: each update also takes `lr * weight_decay * p` from `p`."""
    _require_fractions(b1=b1, b2=b2)

    def rule(rate: Any, step: Any, param: Any, gradient: Any, mean: Any, square: Any) -> tuple[Any, ...]:
        mean = b1 * mean + (1 - b1) * gradient
        square = b2 * square + (1 - b2) * (gradient * gradient.conj()).real
        # The corrections for the zero start go into scalars, which leaves one division for each element.
        first, second = ((1 / (1 - b ** step.astype(FLOAT64))).astype(rate.dtype) for b in (b1, b2))
        size = np.where(square > 0, np.sqrt(square * second), square)  # the root's slope at 0 would make a NaN
        change = (rate * first) * mean / (size + eps)
        return param - (change if weight_decay is None else change + (rate * weight_decay) * param), mean, square

    options = {"b1": b1, "b2": b2, "eps": eps, "weight_decay": weight_decay}
    return Optimizer(_picklable(rule, "adamw", **options), lr, ("mean", "square"), ("square",))


def global_norm(grads: Any) -> Any:
    """The Euclidean norm of all the leaves together. It is summed in float64, where float32 cannot overflow."""
    require_no_lists(grads, "global_norm")
    leaves = [
        _array(leaf).astype(np.promote_types(_working_dtype(leaf), FLOAT64)) for leaf in split(grads, _is_trained)[0]
    ]
    return np.linalg.norm(np.stack([np.linalg.norm(np.ravel(leaf)) for leaf in leaves])) if leaves else np.float64(0)


def clip_by_global_norm(grads: Any, max_norm: Any) -> Any:
    """The tree `grads`, scaled down if need be so that its `global_norm` is at most `max_norm`."""
    if isinstance(max_norm, int | float) and not max_norm > 0:
        raise ValueError(f"max_norm must be positive, not {max_norm}")
    scale = 1 / np.maximum(global_norm(grads) / max_norm, 1)

    def scaled(leaf: Any) -> Any:
        return (_array(leaf) * scale.astype(_working_dtype(leaf))).astype(_dtype(leaf)) if _is_trained(leaf) else leaf

    return tree.map(scaled, grads)


name_publicly(globals())
