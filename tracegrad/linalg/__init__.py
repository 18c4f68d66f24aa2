"""Linear algebra beyond `numpy.linalg`, named as in `scipy.linalg`. Every function takes stacks of matrices."""

from tracegrad.linalg.blocks import block_diag
from tracegrad.linalg.factors import cho_factor, cholesky, lu, lu_factor
from tracegrad.linalg.functions import expm, sqrtm
from tracegrad.linalg.solvers import cho_solve, det, inv, lu_solve, solve, solve_triangular
from tracegrad.linalg.spectra import eig, eigh, eigvals, eigvalsh, lstsq, pinv, qr, svd, svdvals
from tracegrad.pickling import name_publicly

__all__ = [
    "block_diag",
    "cho_factor",
    "cho_solve",
    "cholesky",
    "det",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "expm",
    "inv",
    "lstsq",
    "lu",
    "lu_factor",
    "lu_solve",
    "pinv",
    "qr",
    "solve",
    "solve_triangular",
    "sqrtm",
    "svd",
    "svdvals",
]
__dir__ = __all__.copy
name_publicly(globals())
