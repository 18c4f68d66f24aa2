"""State that outlives a call. A trace records its reads as inputs and its writes as outputs."""

from __future__ import annotations

from typing import Any

import numpy as np

from tracegrad.ir import Dim


class Cell:
    """Holds one array. Inside a trace, `lift` reads it and `assign` writes it; its type stays the same there."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array

    def fork(self, count: Dim) -> Any:
        """For `vmap`: separate contents for `count` instances, as one tracer; or None if they all share the cell.

        What the instances write to a forked cell is dropped, so this is also where the cell moves on.
        """
        return None
