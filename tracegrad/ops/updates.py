"""Changes to a few elements of a large array. They appear after differentiation, for loops to do in place."""

from __future__ import annotations

import numpy as np

from tracegrad.ir import Type, Value
from tracegrad.ops.indexing import scatter_add
from tracegrad.ops.primitive import Primitive, require


def _infer(base: Value, updates: Value, *indices: Value) -> Type:
    require(scatter_add.infer(updates, *indices, shape=base.shape) == base.type, "updates differ in dtype")
    return base.type


def _evaluate(base: np.ndarray, updates: np.ndarray, *indices: np.ndarray) -> np.ndarray:
    total = np.array(base)
    np.add.at(total, indices, updates)
    return total


# (base, updates, *indices): `base + scatter_add(updates, *indices)`, touching only the elements that are indexed.
scatter_onto = Primitive("scatter_onto", _infer, _evaluate)
