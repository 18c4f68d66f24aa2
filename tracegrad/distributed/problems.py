"""Says why a message failed, from the words of its request."""

from __future__ import annotations

from collections.abc import Sequence

from tracegrad.codegen_cpu.ranks import layout
from tracegrad.codegen_cpu.ranks.layout import Request
from tracegrad.ops.communication import DTYPES, NAMED_AXES, Kind

_SAME_ORDER = "all ranks must communicate in the same order"
_SAME_MAPPING = (
    ". Under vmap, only an array that depends on a mapped argument gets an axis for the instances, so it must on all "
    "ranks or on none, as must the `like` of a recv; adding 0 * x to a constant does that"
)
_SAME_BUCKETS = (
    ". Under data_parallel, results must have the same names, shapes and order of first use on all ranks, and so must "
    "the batch its length; ranks that load their own shards need sharded=True"
)


def describe(words: Sequence[int], rank: int) -> Exception:
    kind, peer = Kind(words[Request.KIND]), words[Request.PEER]
    own = "barrier" if kind is Kind.BARRIER else f"{kind.name.lower()} of {_type(words)}"
    if words[Request.PROBLEM] == layout.TOO_LARGE:
        return ValueError(f"{own}: a message may have at most 2**31 - 1 elements a rank; send it in parts")
    if words[Request.PROBLEM] == layout.PEER_ENDED:
        return has_ended(peer, rank, own)
    heard = words[Request.HEARD :]
    if kind is Kind.RECV:
        if words[Request.STAMP] != heard[Request.STAMP]:
            return _out_of_step(rank, peer)
        if words[Request.BY_NCCL] != heard[Request.BY_NCCL]:
            return _on_other_devices(kind, *((rank, peer) if words[Request.BY_NCCL] else (peer, rank)))
        hint = _SAME_MAPPING if words[Request.NDIM] != heard[Request.NDIM] else ""
        return ValueError(
            f"ranks disagree: rank {peer} sent {_type(heard)}, but rank {rank} expects {_type(words)}{hint}"
        )
    for word in (Request.KIND, Request.STAMP, *range(Request.DTYPE, Request.COUNT), Request.PEER, Request.TAG):
        extremes = (divmod(x, 1 << layout.RANK_BITS) for x in (heard[word], ~heard[word + Request.COUNT]))
        (first, by_first), (second, by_second) = sorted(extremes, key=lambda extreme: extreme[1])
        if first != second:
            break
    if word == Request.KIND and Kind.EXIT in (first, second) and kind is not Kind.EXIT:
        return has_ended(by_first if first == Kind.EXIT else by_second, rank, own)
    if word == Request.STAMP:
        return _out_of_step(by_first, by_second)
    if word == Request.BY_NCCL:
        return _on_other_devices(kind, *((by_first, by_second) if first else (by_second, by_first)))
    sides = f"rank {by_first} {_phrase(word, first)}, but rank {by_second} {_phrase(word, second)}"
    if word == Request.KIND:
        return RuntimeError(f"ranks are out of step: {sides}; {_SAME_ORDER}")
    subject = {Request.DTYPE: "dtype", Request.PEER: "root", Request.TAG: "contents"}.get(word, "shape")
    hint = _SAME_BUCKETS if words[Request.TAG] else ""  # of collectives, only buckets have tags
    hint = hint or (_SAME_MAPPING if word == Request.NDIM else "")
    return ValueError(
        f"ranks disagree on the {subject} in {kind.name.lower()}: {sides} (rank {rank}: {_type(words)}){hint}"
    )


def has_ended(peer: int, rank: int, own: str) -> Exception:
    return RuntimeError(f"rank {peer} has ended, while rank {rank} waits for it in {own}")


def _out_of_step(first: int, second: int) -> Exception:
    return RuntimeError(
        f"ranks {first} and {second} are at the derivatives of different messages; {_SAME_ORDER}, differentiate the "
        "same messages, and wait for those with one tag in the order that they were started in"
    )


def _on_other_devices(kind: Kind, on_gpu: int, on_host: int) -> Exception:
    return ValueError(
        f"ranks disagree on the device in {kind.name.lower()}: rank {on_gpu} is on a GPU with NCCL, but rank {on_host} "
        "is on the CPU or lacks NCCL; give the function the same kind of device, and the same mode, on every rank"
    )


def _type(words: Sequence[int]) -> str:
    ndim = words[Request.NDIM]
    dims = [str(dim) for dim in words[Request.DIMS : Request.DIMS + min(ndim, NAMED_AXES)]]
    if ndim > NAMED_AXES:
        dims[-1] = f"{dims[-1]} elements in {ndim - NAMED_AXES + 1} more axes"
    return f"{DTYPES[words[Request.DTYPE]]} with shape ({', '.join(dims)}{',' * (ndim == 1)})"


def _phrase(word: int, value: int) -> str:
    if word == Request.KIND:
        return f"calls {Kind(value).name.lower()}"
    if word == Request.DTYPE:
        return f"has {DTYPES[value]}"
    if word == Request.PEER:
        return f"names {value}"
    if word == Request.TAG:
        return f"has the arrays of checksum {value}"
    return f"has {value} axes" if word == Request.NDIM else f"has {value} along axis {word - Request.DIMS}"
