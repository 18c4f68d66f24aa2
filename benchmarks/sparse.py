"""Time sparse-dense products beside SciPy's and PyTorch's: python sparse.py [workload ...]

The options and the method are those of run.py. The matrix has 2 million stored entries, and would take 16 GB as a dense
one. tracegrad's time includes its check of the indices, which the peers do not make.
"""

from __future__ import annotations

import sys
from functools import partial

import numpy as np
import run
import scipy.sparse
from workloads import f64, workload


def product(format, columns, lib, d):
    shape, count = (d.size(100_000), d.size(20_000)), d.size(2_000_000)
    positions = tuple(d.rng.integers(size, size=count, dtype=np.int32) for size in shape)
    a = scipy.sparse.coo_array((d.normal(f64, count), positions), shape=shape).asformat(format)
    x = d.normal(f64, shape[1], columns) if columns > 1 else d.normal(f64, shape[1])
    if lib.xp is not np:
        arrays = map(lib.put, (a.indptr, a.indices, a.data))
        a = getattr(lib.xp, f"sparse_{format}_tensor")(*arrays, size=shape)
    return partial(lib.jit(lambda a, x: a @ x), a), (x,)


for _format in ("csr", "csc"):
    for _columns in (1, 8, 32, 128):
        _build = partial(product, _format, _columns)
        _build.__name__ = f"{_format}_by_{_columns}"
        workload("sparse", "numpy torch", compiles_itself=True)(_build)  # under "numpy", the product is SciPy's

if __name__ == "__main__":
    sys.exit(run.main(module="sparse", names=["sparse"]))
