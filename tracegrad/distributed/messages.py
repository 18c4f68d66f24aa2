"""Starts a message for each array of a tree, and waits for them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tracegrad import ops, tree
from tracegrad.distributed import transport, world
from tracegrad.ir.dtypes import HANDLE, is_inexact
from tracegrad.ops import Expr, communication
from tracegrad.ops.communication import Kind, Message
from tracegrad.trace import Tracer, current_trace, lift, traceable, wrap
from tracegrad.trace.leaves import is_value


class Finish(NamedTuple):
    """`function(blocks, *options)` makes a result of the blocks that a rank got. It is no closure, so it compares."""

    function: Callable[..., Any]
    options: tuple[Any, ...] = ()


def _only(blocks: Tracer) -> Tracer:
    return blocks[0]


ONLY_BLOCK = Finish(_only)


class Pending:
    """Messages on their way. It is a tree, so it can leave a jitted function or be a loop's carry."""

    def __init__(self, plans: tuple[Any, ...], parts: Sequence[Any]) -> None:
        self._plans, self._parts = plans, list(parts)

    def wait(self) -> Any:
        """The result, once it has arrived. Call this exactly once."""
        return _wait(self)

    def __repr__(self) -> str:
        return f"Pending({', '.join(repr(message) for message, _ in self._plans[1])})"


tree.register(Pending, lambda pending: (pending._parts, pending._plans), Pending)


def started(
    message: Message, x: Any, prepare: Callable[[Tracer], tuple[Tracer, Finish]], differentiable: bool
) -> Pending:
    """Inside a trace. `prepare` gives the blocks that this rank contributes for one array, and what to do after."""
    if x is None and message.kind in (Kind.BROADCAST, Kind.RECV):
        raise TypeError("None says nothing about what is to arrive; pass its like, such as np.empty(shape, dtype)")
    leaves, structure = tree.flatten(x, sparse="leaf")
    plans, parts = [], []
    for blocks, finish in [prepare(_as_array(leaf)) for leaf in leaves]:
        given = lift(blocks) if differentiable else _constant(lift(blocks))
        own = message._replace(is_differentiable=differentiable and is_inexact(given.dtype))
        plans.append((own, finish))
        parts.append((None, wrap(given)) if _stays_here(own) else _start(own, given))
    return Pending((structure, tuple(plans)), parts)


def _as_array(leaf: Any) -> Tracer:
    leaf = np.bool_(leaf) if isinstance(leaf, bool) else leaf
    if not is_value(leaf) or (x := lift(leaf)).dtype == HANDLE:
        raise TypeError(f"ranks can exchange trees of dense arrays and numbers, but not a {type(leaf).__name__}")
    return wrap(x)


def _constant(x: Expr) -> Expr:
    return ops.stop_gradient(x) if is_inexact(x.dtype) else x


def _stays_here(message: Message) -> bool:
    return world.size() == 1 and message.kind not in (Kind.SEND, Kind.RECV)


def _zeros() -> list[Expr]:
    return [communication.zero(current_trace()), current_trace().size(0)]


def _start(message: Message, blocks: Expr) -> tuple[Tracer, Tracer]:
    """The ticket, and an array of no blocks that keeps their type."""
    transport.connection()
    token, stamp = _zeros()
    like = wrap(blocks.builder.full((0, *blocks.shape[1:]), 0, blocks.dtype))
    return wrap(blocks.builder.apply(communication.start, [token, blocks, stamp], {"message": message})[1]), like


@traceable
def _wait(pending: Pending) -> Any:
    (structure, plans), results = pending._plans, []
    for (message, finish), (ticket, blocks) in zip(plans, pending._parts, strict=True):
        if ticket is not None:
            number, like, (token, stamp) = lift(ticket), lift(blocks), _zeros()
            if number.ndim:
                raise ValueError("a message that was started under vmap or as a loop's output must be awaited there")
            params = {"message": message, "dtype": like.dtype, "shape": (message.gets, *like.shape[1:])}
            got = current_trace().apply(communication.wait, [token, number, stamp], params)[1]
            blocks = wrap(got if message.is_differentiable else _constant(got))
        results.append(finish.function(blocks, *finish.options))
    return None if plans and plans[0][0].kind is Kind.SEND else tree.unflatten(structure, results)
