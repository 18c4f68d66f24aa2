"""Linear algebra beyond `numpy.linalg`, named as in `scipy.linalg`. Every function takes stacks of matrices."""

from tracegrad.linalg.factors import cholesky

__all__ = [
    "cholesky",
]
