"""Many processes, on one machine or many, that exchange arrays inside compiled and differentiated functions."""

from tracegrad.distributed import ending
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
from tracegrad.distributed.parallel import data_parallel
from tracegrad.distributed.replicas import replicate
from tracegrad.distributed.shards import shard
from tracegrad.distributed.world import local_rank, local_size, rank, size
from tracegrad.pickling import name_publicly

__all__ = [
    "Pending",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "barrier",
    "broadcast",
    "data_parallel",
    "local_rank",
    "local_size",
    "rank",
    "recv",
    "reduce_scatter",
    "replicate",
    "send",
    "shard",
    "size",
]
__dir__ = __all__.copy
name_publicly(globals())

ending.watch()
