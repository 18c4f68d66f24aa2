"""The routines behind `ops.OnMatrices`: drivers that call SciPy's LAPACK and BLAS by pointer.

`driver` makes a routine of a few lines that treat one matrix, and `job` has what those lines are written in.
Importing a module of drivers enters them in the table.
"""

# ruff: noqa: F401
from tracegrad.codegen_cpu.lapack import cholesky, lu, spectral, triangular
