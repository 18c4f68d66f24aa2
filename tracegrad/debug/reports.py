"""Puts the cause of a NaN or an infinity into words."""

from __future__ import annotations

import linecache

import numpy as np

from tracegrad.debug.blame import Cause
from tracegrad.ops.communication import Communication


def report(cause: Cause, element: int, has_backward_pass: bool) -> FloatingPointError:
    value, node = cause.results[element], cause.source
    what = "a NaN" if np.isnan(value) else "an infinity"
    index = [int(i) for i in np.unravel_index(cause.places[element], cause.shape)]
    place = f" at index {index} of shape {cause.shape}" if index else ""
    if isinstance(node, str):
        return FloatingPointError(f"{what} came in with {node}{place}, and reaches a result")
    if isinstance(node.op, Communication):
        return FloatingPointError(f"{what} arrived by {node.params['message']} between ranks at {node.origin}")
    origin, name = node.origin, node.params.get("name", node.op.name)
    if origin.derivative_of or origin.backward:
        which = " in the backward pass," if has_backward_pass or origin.backward else ""
        of = f" for the derivative of {origin.derivative_of}" if origin.derivative_of else ""
        lines = [f"{name} made {what}{which}{of} at {origin}"]
    else:
        lines = [f"{name} made {what} at {origin}"]
    if source := linecache.getline(origin.file, origin.line).strip():
        lines.append(f"    {source}")
    operands = ", ".join(x if isinstance(x, str) else str(x[element]) for x in cause.operands)
    lines.append(f"  {name}({operands}) = {value}{place}")
    lines += [f"  in step {step.number} of the loop at {step.loop}" for step in reversed(cause.steps)]
    return FloatingPointError("\n".join(lines))
