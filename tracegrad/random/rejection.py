"""The loop of every rejection sampler."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tracegrad.ir import Shape
from tracegrad.ops import Expr
from tracegrad.random.keys import subkey
from tracegrad.trace import Tracer, lift, wrap
from tracegrad.transforms.loops import while_loop

Proposal = Callable[[Tracer, Shape], tuple[Any, Any]]


def first_accepted(key: Any, propose: Proposal, wanted: Any, otherwise: Expr) -> Any:
    """Calls `propose(key, shape) -> (candidates, accepted)` on new keys until each `wanted` element has accepted one.

    The shape is that of `otherwise`, with the run-time sizes of the loop's own trace.
    Elements with invalid parameters must not be wanted, so that the loop ends even if it runs before their check.
    """

    def attempt(state: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
        number, pending, values = state
        candidates, accepted = propose(subkey(key, number), lift(values).shape)
        return number + 1, pending & ~accepted, np.where(pending, candidates, values)

    start = (0, wrap(lift(wanted).broadcast_to(otherwise.shape)), wrap(otherwise))
    return while_loop(lambda state: np.any(state[1]), attempt, start)[2]
