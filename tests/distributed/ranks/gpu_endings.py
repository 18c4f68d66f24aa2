"""Ways for a job of two ranks on simulated GPUs to end. The argument names one."""

import sys
import time

import numpy as np
import pytest

import tracegrad as tg
from tests.distributed.gpus import take_gpu
from tracegrad import distributed as dist
from tracegrad.distributed import transport

machine, nccl = take_gpu()
R = dist.rank()
X = tg.device_put(np.ones(3))


def connect():
    dist.all_reduce(X)
    transport.on_closing.append(
        lambda _: print(f"rank {R} destroyed {nccl.counts['ncclCommDestroy']} aborted {nccl.counts['ncclCommAbort']}")
    )


def one_leaves_early():
    connect()
    pending = dist.all_reduce(X, wait=False)
    if R == 0:
        assert np.asarray(pending.wait()).sum() == 6
        for message in (dist.recv, dist.send):  # a send that came first might be buffered
            with pytest.raises(RuntimeError, match="rank 1 has ended"):
                message(X, 1)
        with pytest.raises(ValueError, match="from cuda:0, and cannot also use cuda:1"):
            dist.all_reduce(X.to_device("cuda:1"))


def sends_outlast_their_rank():
    """Rank 1 receives only once rank 0 has ended. A message that waits for a rank keeps its sends short."""
    connect()
    dist.send(X, 1 - R, tag=7, wait=False)
    if R == 0:
        dist.send(X * 5, 1)
        dist.send(X, 0, tag=2)
    else:
        with pytest.raises(RuntimeError, match="rank 0 has ended"):
            dist.barrier()
        print("got", dist.recv(X, 0))


def one_raises():
    connect()
    if R == 1:
        raise KeyError("lost")
    dist.recv(X, 1)


def a_link_breaks():
    connect()
    if R == 1:
        nccl.error = "ncclRemoteError"
    time.sleep(200)


globals()[sys.argv[1]]()
