"""What ranks can do together. Each function takes a tree of arrays, inside a traced function or outside.

wait: with False the message is only started, and the result is a `Pending`
differentiable: with False the result is a constant, and derivatives send nothing. All ranks must say the same.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tracegrad.codegen_cpu.ranks.layout import FAREWELL_TAG
from tracegrad.distributed.messages import ONLY_BLOCK, Finish, started
from tracegrad.distributed.world import rank, size
from tracegrad.ir.dtypes import BOOL, INT64, DType, accumulator, is_inexact
from tracegrad.ops.communication import Kind, Message
from tracegrad.trace import Tracer, lift, traceable, wrap

Prepared = tuple[Tracer, Finish]

_SUMS = ("sum", "mean")
# MPI's own lose NaN, and are not linear. So the ranks exchange their values, and each reduces them itself.
_OTHERS: dict[str, Callable[..., Any]] = {"max": np.max, "min": np.min, "prod": np.prod}


def all_reduce(x: Any, op: str = "sum", *, wait: bool = True, differentiable: bool = True) -> Any:
    """Gives every rank the elementwise "sum", "mean", "max", "min" or "prod" of all ranks' `x`."""
    message = Message(Kind.ALL_REDUCE, 1, 1) if _is_sum(op) else Message(Kind.ALL_GATHER, 1, size())
    return exchange(message, x, lambda x: _to_reduce(x[None], op), wait, differentiable)


def all_gather(x: Any, axis: int = 0, *, tiled: bool = False, wait: bool = True, differentiable: bool = True) -> Any:
    """Gives every rank all ranks' `x`, stacked along a new `axis`; or if `tiled`, joined along one that they have."""

    def prepare(x: Tracer) -> Prepared:
        return x[None], Finish(_assembled, (normalize_axis_index(axis, x.ndim + (not tiled)), tiled))

    return exchange(Message(Kind.ALL_GATHER, 1, size()), x, prepare, wait, differentiable)


def reduce_scatter(
    x: Any, op: str = "sum", axis: int = 0, *, tiled: bool = False, wait: bool = True, differentiable: bool = True
) -> Any:
    """Reduces like `all_reduce`, and gives rank `i` only entry `i` along `axis`; or if `tiled`, equal part `i`."""
    message = Message(Kind.REDUCE_SCATTER, size(), 1) if _is_sum(op) else Message(Kind.ALL_TO_ALL, size(), size())
    return exchange(message, x, lambda x: _to_reduce(_split(x, axis, tiled), op), wait, differentiable)


def all_to_all(
    x: Any,
    split_axis: int = 0,
    concat_axis: int = 0,
    *,
    tiled: bool = False,
    wait: bool = True,
    differentiable: bool = True,
) -> Any:
    """Sends entry `i` along `split_axis` to rank `i`, and stacks what arrives along `concat_axis`, in order of rank.

    If `tiled`, equal parts are sent, and joined.
    """

    def prepare(x: Tracer) -> Prepared:
        return _split(x, split_axis, tiled), Finish(_assembled, (normalize_axis_index(concat_axis, x.ndim), tiled))

    return exchange(Message(Kind.ALL_TO_ALL, size(), size()), x, prepare, wait, differentiable)


def broadcast(x: Any, root: int = 0, *, wait: bool = True, differentiable: bool = True) -> Any:
    """Gives every rank the `x` of rank `root`. On the others, `x` only says what shapes and dtypes to expect."""
    gives = int(_rank("root", root) == rank())
    message = Message(Kind.BROADCAST, gives, 1, _rank("root", root))
    return exchange(message, x, lambda x: (x[None][:gives], ONLY_BLOCK), wait, differentiable)


def send(x: Any, dest: int, tag: int = 0, *, wait: bool = True, differentiable: bool = True) -> Any:
    """Sends `x` to rank `dest`. The wait may last until that rank receives it, but never for good."""
    message = Message(Kind.SEND, 1, 0, _rank("dest", dest), _tag(tag))
    return exchange(message, x, lambda x: (x[None], Finish(_nothing)), wait, differentiable)


def recv(like: Any, source: int, tag: int = 0, *, wait: bool = True, differentiable: bool = True) -> Any:
    """Gives what rank `source` sends with this `tag`, which must have the shapes and dtypes of the tree `like`."""
    message = Message(Kind.RECV, 0, 1, _rank("source", source), _tag(tag))
    return exchange(message, like, lambda x: (x[None][:0], ONLY_BLOCK), wait, differentiable)


def barrier() -> None:
    """Returns once every rank has called it."""
    exchange(Message(Kind.BARRIER, 0, 0), 0, lambda x: (x[None][:0], Finish(_nothing)), True, False)


@traceable
def exchange(message: Message, x: Any, prepare: Callable[[Tracer], Prepared], wait: bool, differentiable: bool) -> Any:
    pending = started(message, x, prepare, bool(differentiable))
    return pending.wait() if wait else pending


def _is_sum(op: str) -> bool:
    if not isinstance(op, str) or op not in (*_SUMS, *_OTHERS):
        raise ValueError(f"op must be one of {', '.join(map(repr, (*_SUMS, *_OTHERS)))}, not {op!r}")
    return op in _SUMS


def _rank(name: str, number: Any) -> int:
    if not 0 <= operator.index(number) < size():
        raise ValueError(f"{name} must be a rank from 0 to {size() - 1}, not {number}")
    return operator.index(number)


def _tag(tag: Any) -> int:
    if not 0 <= operator.index(tag) < FAREWELL_TAG:
        raise ValueError(f"tag must be from 0 to {FAREWELL_TAG - 1}, not {tag}")
    return operator.index(tag)


def _split(x: Tracer, axis: int, tiled: bool) -> Tracer:
    """A block for each rank."""
    whole, axis, count = lift(x), normalize_axis_index(axis, x.ndim), size()
    length = whole.shape[axis]
    if isinstance(length, int) and (length % count if tiled else length != count):
        wanted = f"a multiple of {count}" if tiled else f"{count}, or a multiple of it with tiled=True"
        raise ValueError(f"with {count} ranks, axis {axis} of shape {whole.shape} must have a length of {wanted}")
    parts = (count, x.shape[axis] // count) if tiled else (count,)
    return wrap(lift(x.reshape(*x.shape[:axis], *parts, *x.shape[axis + 1 :])).move_axis(axis, 0))


def _assembled(blocks: Tracer, axis: int, tiled: bool) -> Tracer:
    stacked = wrap(lift(blocks).move_axis(0, axis))
    shape = stacked.shape
    return stacked.reshape(*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :]) if tiled else stacked


def _to_reduce(blocks: Tracer, op: str) -> Prepared:
    """Half floats are summed in float32, and booleans are counted. A mean of integers is a float64."""
    dtype = blocks.dtype
    if op == "mean" and not is_inexact(dtype):
        dtype = np.dtype(float)
    elif op in ("sum", "prod") and dtype == BOOL:
        dtype = INT64
    return blocks.astype(summed_as(dtype) if op in _SUMS else dtype), Finish(_reduced, (op, dtype))


def summed_as(dtype: DType) -> DType:
    """Open MPI's sums of short integers saturate where NumPy's wrap, and NCCL has none of 16 bits."""
    return np.dtype(np.int32) if dtype.kind in "iu" and dtype.itemsize < 4 else accumulator(dtype)


def _reduced(blocks: Tracer, op: str, dtype: DType) -> Tracer:
    reduced = _OTHERS[op](blocks, axis=0) if op in _OTHERS else blocks[0]
    return (reduced / size() if op == "mean" else reduced).astype(dtype)


def _nothing(blocks: Tracer) -> None:
    return None
