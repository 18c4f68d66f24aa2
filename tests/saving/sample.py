"""What `version1.safetensors` holds. That file is never written again: later versions must read it as it is."""

import dataclasses
from collections import OrderedDict, deque
from functools import partial
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import scipy.sparse

import tracegrad as tg


class Pair(NamedTuple):
    w: Any
    b: Any


@dataclasses.dataclass(frozen=True)
class Layer:
    w: Any
    heads: Any = tg.tree.static(default=2)  # noqa: RUF009
    activation: Any = tg.tree.static(default=np.tanh)  # noqa: RUF009


class Box:
    def __init__(self, item, label="box"):
        self.item, self.label = item, label


tg.tree.register(Box, lambda box: ([box.item], box.label), lambda label, items: Box(*items, label))


class Part:
    __slots__ = ("owner", "w")

    def __init__(self, owner, w):
        self.owner, self.w = owner, w


class Model:
    def __init__(self, start):
        self.w = tg.shared(np.full(2, float(start)), "w")
        self.parts = [Part(self, self.w), Part(self, tg.shared(np.float32([start])))]
        self.stream, self.generator = tg.random.RandomStreams(start), np.random.default_rng(start)
        self.steps, self.losses, self.mean = start, [np.float64(0.5)] * start, np.full(1, start)
        self.activation, self.compiled, self.bound = np.tanh, tg.jit(self.forward), partial(np.add, self.w)

    def forward(self, x):
        return self.activation(x @ self.w) + self.mean


def sample(n):
    return {
        "arrays": [np.full((1, 2), n, ml_dtypes.bfloat16), np.array(n * 1j), np.int8(n), np.array([str(n)])],
        "plain": (None, True, n, n * 2**70, n / 4, n * 1j, "é" * n, b"x" * n, {n}, deque([n], 3)),
        "classes": OrderedDict({1: Pair(np.ones(1) * n, None), (2, "b"): Layer(np.ones(1) * n), None: Box(n)}),
        "sparse": scipy.sparse.csc_array(np.eye(2) * n),
        "list": tg.List([np.ones(n), np.zeros(1)]),
        "legacy": np.random.RandomState(np.random.SFC64(n)),
        "model": Model(n),
    }
