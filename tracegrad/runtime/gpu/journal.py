"""Lets a call start over without repeating its effects."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from tracegrad.ir import Effect, Node
from tracegrad.ir.graph import Params
from tracegrad.ir.interpreter import run_on_host


class Journal:
    """What the ordered effects have returned during one call. Pure functions run again, perhaps in another order."""

    def __init__(self) -> None:
        self._entries: list[tuple[Params, Sequence[np.ndarray]]] = []
        self._messages: list[tuple[Hashable, Any]] = []
        self._position = self._sent = 0

    def rewind(self) -> None:
        self._position = self._sent = 0

    def send_once(self, key: Hashable, send: Callable[[], Any]) -> Any:
        if self._sent == len(self._messages):
            self._messages.append((key, send()))
        elif self._messages[self._sent][0] != key:
            raise RuntimeError(
                "this call started over without cuDNN, and now takes a branch with other messages than those that "
                'it has sent; set tg.config.cudnn = "off"'
            )
        self._sent += 1
        return self._messages[self._sent - 1][1]

    def run(self, node: Node, operands: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        if node.effect is not Effect.ORDERED:
            return run_on_host(node, operands)
        at = self._position
        if at == len(self._entries) or self._entries[at][0] != node.params:  # other rounding may take another branch
            self._entries[at:] = [(node.params, run_on_host(node, operands))]
        self._position += 1
        return self._entries[at][1]
