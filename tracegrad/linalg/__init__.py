"""Linear algebra beyond `numpy.linalg`, named as in `scipy.linalg`. Every function takes stacks of matrices."""

from tracegrad.linalg.blocks import block_diag
from tracegrad.linalg.factors import cho_factor, cholesky, lu, lu_factor
from tracegrad.linalg.solvers import cho_solve, det, inv, lu_solve, solve, solve_triangular

__all__ = [
    "block_diag",
    "cho_factor",
    "cho_solve",
    "cholesky",
    "det",
    "inv",
    "lu",
    "lu_factor",
    "lu_solve",
    "solve",
    "solve_triangular",
]
