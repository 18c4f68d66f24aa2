"""The stack of open traces, and what is done in whichever is innermost."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar, Token
from typing import TYPE_CHECKING, Any, TypeVar

from tracegrad.errors import TracerError
from tracegrad.ops import Expr
from tracegrad.ops.loop_batching import for_threads
from tracegrad.trace.leaves import as_resident
from tracegrad.trace.tracer import Form, Tracer
from tracegrad.trace.write_back import Argument

if TYPE_CHECKING:
    from tracegrad.trace.trace import Trace

T = TypeVar("T")

innermost: ContextVar[Trace | None] = ContextVar("trace", default=None)
stabilizes = ContextVar("stabilize", default=True)
active_trace = innermost.get


def within(trace: Trace, work: Callable[..., T], *args: Any) -> T:
    """Calls `work(*args)` with the trace open. Ctrl-C could skip the end of a `with` block, and leave it so."""
    was_for_threads = for_threads.get()
    tokens: list[Token[Trace | None]] = []
    try:
        tokens.extend(map(innermost.set, [trace]))  # in C, where Ctrl-C cannot make us lose the token
        return work(*args)
    finally:
        trace.is_open = False
        for token in tokens:
            innermost.reset(token)
        if for_threads.get() != was_for_threads and innermost.get() is None:
            for_threads.set(was_for_threads)


@contextmanager
def stabilizing(enabled: bool) -> Iterator[None]:
    """With False, what is traced in the block stays as written, through every later transform."""
    token = stabilizes.set(enabled and stabilizes.get())
    try:
        yield
    finally:
        stabilizes.reset(token)


def current_trace() -> Trace:
    trace = innermost.get()
    if trace is None:
        raise TracerError("a traced value escaped: it was kept after its function returned; return it instead")
    return trace


def lift(leaf: Any) -> Expr:
    """A tracer, array or number as a value of the innermost trace."""
    return current_trace().lift(leaf)


def wrap(expr: Expr, form: Form | None = None) -> Tracer:
    """The tracer for a value of the innermost trace. Without a `form`, one of no axes is a NumPy scalar."""
    return current_trace().wrap(expr.value, Form.ARRAY if expr.ndim else form or Form.SCALAR)


def assign(target: Any, value: Any) -> None:
    """Writes a cell, a storage or an argument: in the innermost trace, or for real. A cell keeps the array."""
    trace = innermost.get()
    if isinstance(target, Argument):
        target.overwrite(trace, value)
    elif trace is None:
        target.array = target.kept(as_resident(value))
    else:
        trace.write(target, trace.lift(value))
