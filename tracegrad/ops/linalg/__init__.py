"""Factorisations of stacks of matrices, and what is computed from their factors."""

# ruff: noqa: F401
from tracegrad.ops.linalg import cholesky, cholesky_derivatives, determinants, factored, lu, triangular
