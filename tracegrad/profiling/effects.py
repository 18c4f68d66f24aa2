"""Lets a program run many times, while its effects happen once."""

from __future__ import annotations

import copy
import time
from collections.abc import Sequence

import numpy as np

from tracegrad.ir import Effect, Node, Op
from tracegrad.ir.graph import Params
from tracegrad.ir.interpreter import run_on_host


class Effects:
    """The first run makes the calls. Each later one gets the same results, after as long a wait."""

    def __init__(self) -> None:
        self._calls: list[tuple[list[np.ndarray], float]] = []
        self._position = 0

    def rewind(self) -> None:
        self._position = 0

    def once(self, node: Node) -> Node:
        """What the runtime should call in place of a host call's node."""
        if node.effect is not Effect.ORDERED:
            return node
        stand_in = copy.copy(node)
        stand_in.op, stand_in.params = _Once(self, node), {}  # with no language, a C function goes by way of Python too
        return stand_in

    def run(self, node: Node, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        start = time.perf_counter()
        if self._position == len(self._calls):
            results = [np.array(result) for result in run_on_host(node, arrays)]
            self._calls.append((results, time.perf_counter() - start))
        results, seconds = self._calls[self._position]
        self._position += 1
        while time.perf_counter() - start < seconds:  # sleeping is too coarse
            pass
        return results


class _Once(Op):
    def __init__(self, effects: Effects, node: Node) -> None:
        self._effects, self._node, self.name = effects, node, node.op.name

    def run(self, arrays: Sequence[np.ndarray], params: Params) -> Sequence[np.ndarray]:
        return self._effects.run(self._node, arrays)

    def effect(self, params: Params) -> Effect:
        return Effect.ORDERED
