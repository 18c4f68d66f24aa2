"""Sums many arrays over the ranks in few messages, each of which starts as soon as its arrays are ready."""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from tracegrad import ops
from tracegrad.distributed.collectives import exchange
from tracegrad.distributed.messages import ONLY_BLOCK
from tracegrad.ir.dtypes import DType
from tracegrad.ops import Expr
from tracegrad.ops.communication import Kind, Message
from tracegrad.trace import lift, wrap
from tracegrad.transforms.bodies import type_name


class Term(NamedTuple):
    name: str  # ranks must agree on it, and on the value's type
    value: Expr


def summed(terms: Sequence[Term], bucket_bytes: int, context: str = "") -> list[Expr]:
    """The terms come in the order that they are computed in. Ranks must agree on the `context` too."""
    buckets = _buckets([term.value for term in terms], bucket_bytes)
    pending = [_start([terms[i] for i in bucket], context) for bucket in buckets]
    sums: dict[int, Expr] = {}
    for bucket, started in zip(buckets, pending, strict=True):
        sums.update(zip(bucket, _parts(lift(started.wait()), [terms[i].value for i in bucket]), strict=True))
    return [sums[i] for i in range(len(terms))]


def _buckets(values: Sequence[Expr], bucket_bytes: int) -> list[list[int]]:
    """In the order that they fill up. An array that fills one by itself goes alone, which saves a copy."""
    full: list[list[int]] = []
    filling: dict[DType, tuple[list[int], int]] = {}
    for i, x in enumerate(values):
        length = bucket_bytes if x.value.type.sizes else _count(x) * x.dtype.itemsize
        if length >= bucket_bytes:
            full.append([i])
            continue
        members, held = filling.pop(x.dtype, ([], 0))
        members.append(i)
        if held + length >= bucket_bytes:
            full.append(members)
        else:
            filling[x.dtype] = members, held + length
    return full + [members for members, _ in filling.values()]


def _count(x: Expr) -> int:
    return math.prod(x.shape)  # type: ignore[arg-type]


def message_for(terms: Sequence[Term], context: str = "") -> Message:
    """Its tag is a checksum of what it holds, which the ranks compare."""
    contents = ascii([context, *((name, type_name(x.value.type)) for name, x in terms)])
    return Message(Kind.ALL_REDUCE, 1, 1, tag=zlib.crc32(contents.encode()) % 2**31 or 1)


def _start(terms: Sequence[Term], context: str) -> Any:
    whole = terms[0].value if len(terms) == 1 else ops.join([x.reshape((_count(x),)) for _, x in terms], 0)
    return exchange(message_for(terms, context), wrap(whole), lambda x: (x[None], ONLY_BLOCK), False, True)


def _parts(whole: Expr, likes: Sequence[Expr]) -> list[Expr]:
    if len(likes) == 1:
        return [whole]
    parts, start = [], 0
    for like in likes:
        parts.append(ops.slice_axis(whole, 0, start, _count(like)).reshape(like.shape))
        start += _count(like)
    return parts
