"""What moves to between a message's start and its wait. A send to oneself is a real message on one rank."""

import numpy as np

import tracegrad as tg
from tracegrad import distributed as dist


def test_only_work_after_the_last_product_that_a_start_needs_is_put_off():
    def f(x, w):
        h = np.tanh(x)
        residual = np.cos(h)
        first = h @ w
        later = np.sin(residual)
        sending = dist.send(np.exp(first), 0, wait=False)
        got = dist.recv(x, 0, tag=0, wait=False)
        return later, got.wait(), sending.wait()

    x = np.eye(64)
    names = [node.op.name for node in tg.jit(f).lower(x, x).optimized.nodes]
    places = [names.index(name) for name in ("cos", "dot", "ranks_post", "sin", "ranks_collect")]
    assert places == sorted(places)
