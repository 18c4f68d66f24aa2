"""Messages between ranks. Every kind is `start` and then `wait`, and is a linear map of all the ranks' operands.

Each rank gives some blocks of one shape, stacked along a first axis, and gets some. `start` gives `wait` a ticket.
That is a float, so that it can have a tangent, which is the ticket of the tangents' message; transposing then swaps
the two operations, and what overlapped on the way forward overlaps on the way back.

The first operand and result of both is a token, which means nothing when they run: see `passes.differentiate.tokens`.
"""

from __future__ import annotations

import importlib
import math
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from tracegrad.errors import UnsupportedError
from tracegrad.ir import Effect, Node, Shape, Type, Value
from tracegrad.ir.dtypes import FLOAT64, INT64, DType, accumulator
from tracegrad.ops.builder import Builder, Expr
from tracegrad.ops.custom import custom
from tracegrad.ops.effects import External, ManyResults, check
from tracegrad.ops.index_maps import concatenate, slice_axis
from tracegrad.ops.nested import Control
from tracegrad.ops.primitive import Instances, Linear

TOKEN = TICKET = Type(FLOAT64)
DTYPES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
)
NAMED_AXES = 8  # in a header; later ones count as one


class Kind(IntEnum):
    """Reductions are sums."""

    ALL_REDUCE = 0
    ALL_GATHER = 1
    REDUCE_SCATTER = 2
    ALL_TO_ALL = 3
    BROADCAST = 4
    REDUCE = 5
    SEND = 6
    RECV = 7
    BARRIER = 8
    EXIT = 9


_PAIRS = {Kind.ALL_GATHER: Kind.REDUCE_SCATTER, Kind.BROADCAST: Kind.REDUCE, Kind.SEND: Kind.RECV}
_TRANSPOSED = _PAIRS | {second: first for first, second in _PAIRS.items()}


class Message(NamedTuple):
    kind: Kind
    gives: int  # blocks, on this rank
    gets: int
    peer: int = 0  # the root, the destination or the source
    tag: int = 0
    is_differentiable: bool = False
    is_derived: bool = False  # it carries tangents or cotangents

    @property
    def sums(self) -> bool:
        return self.kind in (Kind.ALL_REDUCE, Kind.REDUCE_SCATTER, Kind.REDUCE)

    def transposed(self) -> Message:
        return self._replace(kind=_TRANSPOSED.get(self.kind, self.kind), gives=self.gets, gets=self.gives)

    def __repr__(self) -> str:
        return self.kind.name.lower() + (f"({self.peer})" if Kind.BROADCAST <= self.kind <= Kind.RECV else "")


class Communication(ManyResults):
    """Ranks must run these in step. A batching rule also says which of its results are batched."""


def messages_in(node: Node) -> Iterator[Message]:
    """Those in its loops and branches too. What a custom rule sends is its author's business."""
    if isinstance(node.op, Communication):
        yield node.params["message"]
    elif isinstance(node.op, Control) and node.op is not custom:
        yield from (message for graph in node.graphs for inner in graph.nodes for message in messages_in(inner))


class Native(External):
    """What a `Communication` becomes on the CPU. `codegen_cpu.ranks` has the routines."""


def header(message: Message, dtype: DType, block: Sequence[Any], stamp: Any, by_nccl: bool = False) -> list[Any]:
    """The words that `codegen_cpu.ranks.layout.Request` starts with: numbers, or expressions if the sizes are."""
    dims = [*block[: NAMED_AXES - 1], math.prod(block[NAMED_AXES - 1 :]), *[1] * NAMED_AXES][:NAMED_AXES]
    agreed = [int(message.kind), message.peer, message.tag, DTYPES.index(dtype.name), stamp, int(by_nccl)]
    count = 0 if by_nccl else math.prod(block)  # of the elements that MPI moves
    return [*agreed, len(block), *dims, count, dtype.itemsize, message.gives, message.gets]


def _transport() -> Any:
    """By name, since it is in a layer above."""
    return importlib.import_module("tracegrad.distributed.transport")


class _Problem(Exception):
    """Makes the error that a failed `collect` describes, as `check` calls its error class."""

    def __new__(cls, code: str) -> Any:
        return _transport().problem(int(code))


def zero(builder: Builder, type: Type = TOKEN) -> Expr:
    return builder.full(type.shape, 0, type.dtype)


def _builder(directions: Sequence[Expr | None]) -> Builder:
    return next(x for x in directions if x is not None).builder


def _or_zero(builder: Builder, direction: Expr | None, type: Type = TOKEN) -> Expr:
    return zero(builder, type) if direction is None else direction


def _require_whole(ticket: Expr | None) -> Expr:
    if ticket is None:
        raise UnsupportedError("to be differentiated, a message must be started and awaited in the same function")
    return ticket


def _first(x: Expr, is_batched: bool) -> Expr:
    return slice_axis(x, 0, 0, 1).reshape(()) if is_batched else x


def _sizes(builder: Builder, shape: Shape) -> list[Any]:
    return [dim if isinstance(dim, int) else builder.size(dim) for dim in shape]


def _evaluate_start(token: np.ndarray, x: np.ndarray, stamp: np.ndarray, message: Message) -> list[Any]:
    return [token, _transport().post(header(message, x.dtype, x.shape[1:], int(stamp)), x)]


def _start_jvp(tangents: Sequence[Expr | None], _: Any, token: Expr, x: Expr, stamp: Expr, message: Message) -> Any:
    builder = x.builder
    operands = [_or_zero(builder, tangents[0]), _or_zero(builder, tangents[1], x.value.type), stamp]
    return builder.apply(start, operands, {"message": message._replace(is_derived=True)})


def _of_cotangents(message: Message, dtype: DType) -> DType:
    """What was only moved on the way forward may be summed on the way back, and MPI cannot add half floats."""
    return accumulator(dtype) if message.transposed().sums else dtype


def _start_transpose(cotangents: Sequence[Expr | None], _: Any, x: Expr | Linear, stamp: Expr, message: Message) -> Any:
    builder = _builder(cotangents)
    operands = [_or_zero(builder, cotangents[0]), _require_whole(cotangents[1]), stamp]
    params = {"message": message.transposed(), "dtype": _of_cotangents(message, x.dtype), "shape": x.shape}
    token, cotangent, _ = builder.apply(wait, operands, params)
    return [token, cotangent.astype(x.dtype), None]


def _start_batch(instances: Instances, token: Expr, x: Expr, stamp: Expr, message: Message) -> Any:
    """One message serves all instances, with their axis last. Its ticket is batched, which tells `wait` so."""
    stacked = x if instances.batched[1] else instances.repeat(x)
    operands = [zero(x.builder), stacked.move_axis(0, stacked.ndim - 1), _first(stamp, instances.batched[2])]
    token, ticket = x.builder.apply(start, operands, {"message": message})
    return [token, instances.repeat(ticket)], [False, True]


def _start_decomposed(builder: Builder, token: Expr, x: Expr, stamp: Expr, message: Message) -> list[Expr]:
    words = header(message, x.dtype, _sizes(builder, x.shape[1:]), stamp)
    parts = [word.reshape((1,)) if isinstance(word, Expr) else builder.full((1,), word, INT64) for word in words]
    flat = x.reshape((builder.dim(lambda *dims: math.prod(dims), *x.shape),))
    return [zero(builder), *builder.apply(post, [concatenate(*parts, axis=0, shape=(len(parts),)), flat], {})]


def _evaluate_wait(token: np.ndarray, ticket: np.ndarray, _: Any, message: Message, dtype: DType, shape: Any) -> Any:
    serial, y = _transport().collect(ticket, dtype, shape)
    if serial < 0:
        raise _transport().problem(int(serial))
    return [token, y, serial]


def _wait_jvp(tangents: Sequence[Expr | None], results: Sequence[Expr], *_: Expr, message: Message, **like: Any) -> Any:
    builder, serial = _builder(tangents), results[2]
    operands = [_or_zero(builder, tangents[0]), _require_whole(tangents[1]), serial]
    return [*builder.apply(wait, operands, {"message": message._replace(is_derived=True), **like})[:2], None]


def _wait_transpose(cotangents: Sequence[Expr | None], *operands: Any, message: Message, **like: Any) -> Any:
    builder, stamp = _builder(cotangents), operands[2]
    cotangent = _or_zero(builder, cotangents[1], Type(**like)).astype(_of_cotangents(message, like["dtype"]))
    given = [_or_zero(builder, cotangents[0]), cotangent, stamp]
    return [*builder.apply(start, given, {"message": message.transposed()}), None]


def _wait_batch(instances: Instances, token: Expr, ticket: Expr, stamp: Expr, shape: Shape, **params: Any) -> Any:
    _, is_wide, has_stamps = instances.batched
    operands = [zero(ticket.builder), _first(ticket, is_wide), _first(stamp, has_stamps)]
    params["shape"] = (*shape, instances.size) if is_wide else shape
    token, y, serial = ticket.builder.apply(wait, operands, params)
    return [token, y.move_axis(len(shape), 0) if is_wide else y, serial], [False, is_wide, False]


def _wait_decomposed(builder: Builder, _: Expr, ticket: Expr, __: Expr, dtype: DType, shape: Shape, **___: Any) -> Any:
    count = builder.dim(lambda *dims: math.prod(dims), *shape)
    params = {"dtype": dtype, "shape": (count,)}
    serial, y = builder.apply(collect, [ticket, builder.size(count) * dtype.itemsize], params)
    return [zero(builder), y.reshape(shape), check(serial, serial >= 0, error=_Problem, message="{}")]


def _infer_wait(*_: Value, message: Message, dtype: DType, shape: Shape) -> list[Type]:
    return [TOKEN, Type(dtype, shape), Type(INT64)]


# (token, x, stamp) -> token, ticket. A message of cotangents has the serial number of the message that it answers as
# its `stamp`, and ranks that would answer different ones are told so. Any other has 0.
start: Communication = Communication(
    "start",
    lambda *operands, message: [TOKEN, TICKET],
    _evaluate_start,
    jvp=_start_jvp,
    transpose=_start_transpose,
    decompose=_start_decomposed,
    declared_effect=Effect.ORDERED,
    batch=_start_batch,
)
# (token, ticket, stamp) -> token, y, serial number. The `stamp` is only there for its transpose.
wait: Communication = Communication(
    "wait",
    _infer_wait,
    _evaluate_wait,
    jvp=_wait_jvp,
    transpose=_wait_transpose,
    decompose=_wait_decomposed,
    declared_effect=Effect.ORDERED,
    batch=_wait_batch,
)
# (header, elements) -> ticket
post = Native(
    "ranks_post", lambda *_: [TICKET], lambda *arrays: [_transport().post(*arrays)], declared_effect=Effect.ORDERED
)
# (ticket, bytes) -> the serial number or a problem's negative code, and the elements
collect = Native(
    "ranks_collect",
    lambda *_, dtype, shape: [Type(INT64), Type(dtype, shape)],
    lambda ticket, _, dtype, shape: _transport().collect(ticket, dtype, shape),
    declared_effect=Effect.ORDERED,
)
