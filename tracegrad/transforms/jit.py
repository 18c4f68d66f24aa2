"""`jit`: trace once for each kind of arguments, compile, and reuse."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tracegrad.passes.stabilize import stabilize as stabilized
from tracegrad.trace import active_trace, call, record, split, stabilizing, user_errors


def jit(f: Callable[..., Any], *, stabilize: bool = True, mode: str | None = None) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        with user_errors(), stabilizing(stabilize):
            if active_trace() is not None:
                return f(*args, **kwargs)
            leaves, skeleton = split((args, kwargs))

            def flat(*tracers: Any) -> Any:
                traced_args, traced_kwargs = skeleton.fill(tracers)
                return f(*traced_args, **traced_kwargs)

            graph, captures, results, forms = record(flat, leaves, eager=False)
            return results.fill(call(stabilized(graph), [*leaves, *captures], forms))

    return run
