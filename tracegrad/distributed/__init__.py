"""Many processes, on one machine or many, that exchange arrays inside compiled and differentiated functions."""

from tracegrad.distributed.collectives import (
    all_gather,
    all_reduce,
    all_to_all,
    barrier,
    broadcast,
    recv,
    reduce_scatter,
    send,
)
from tracegrad.distributed.messages import Pending
from tracegrad.distributed.world import rank, size

__all__ = [
    "Pending",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "barrier",
    "broadcast",
    "rank",
    "recv",
    "reduce_scatter",
    "send",
    "size",
]
