"""Eigenvalues, singular values and QR, and the functions of matrices that have rules of their own."""

# ruff: noqa: F401
from tracegrad.ops.spectral.eigen import eig, eigh
from tracegrad.ops.spectral.functions import characteristic, least_squares, polynomial_roots, pseudoinverse, square_root
from tracegrad.ops.spectral.orthogonal import qr, reflectors
from tracegrad.ops.spectral.refusal import unresolved, unresolved_together
from tracegrad.ops.spectral.singular import svd
