"""Learning-rate schedules: functions from the number of updates made so far to a rate."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tracegrad.pickling import gives_picklable

Schedule = Callable[[Any], Any]


def _require_steps(steps: int) -> None:
    if not steps > 0:
        raise ValueError(f"steps must be positive, not {steps}")


def _progress(steps: int) -> Schedule:
    """Goes from 0 to 1 in this many steps, and stays there."""
    _require_steps(steps)
    return lambda step: np.minimum(step / steps, 1.0)


@gives_picklable
def linear_schedule(start: float, end: float, steps: int) -> Schedule:
    """A straight line from `start` to `end`, where it stays after `steps`."""
    progress = _progress(steps)
    return lambda step: start + (end - start) * progress(step)


@gives_picklable
def cosine_decay(start: float, steps: int, end: float = 0.0) -> Schedule:
    """Half a cosine wave from `start` to `end`, where it stays after `steps`."""
    progress = _progress(steps)
    return lambda step: end + (start - end) * (1 + np.cos(np.pi * progress(step))) / 2


@gives_picklable
def exponential_decay(start: float, steps: int, factor: float) -> Schedule:
    """`start`, smoothly multiplied by `factor` every `steps`."""
    _require_steps(steps)
    return lambda step: start * factor ** (step / steps)


@gives_picklable
def piecewise_constant(boundaries: Sequence[int], rates: Sequence[float]) -> Schedule:
    """`rates[0]` at first, and `rates[i + 1]` from step `boundaries[i]` on."""
    if len(rates) != len(boundaries) + 1 or list(boundaries) != sorted(boundaries):
        raise ValueError("piecewise_constant takes increasing boundaries, and one more rate than boundaries")

    def schedule(step: Any) -> Any:
        rate: Any = rates[0]
        for boundary, later in zip(boundaries, rates[1:], strict=True):
            rate = np.where(step >= boundary, later, rate)
        return rate

    return schedule


@gives_picklable
def warmup(then: float | Schedule, steps: int) -> Schedule:
    """Rises in a straight line over `steps` to the start of `then`, a rate or a schedule, and goes on with that."""
    progress = _progress(steps)
    return lambda step: progress(step + 1) * (then(np.maximum(step - steps, 0)) if callable(then) else then)
