"""Sparse matrices. SciPy's CSR and CSC arrays and matrices pass in and out of every transform."""

from tracegrad.pickling import name_publicly
from tracegrad.sparse.functions import (
    csc_array,
    csc_matrix,
    csr_array,
    csr_matrix,
    diags_array,
    eye_array,
    find,
    hstack,
    issparse,
    sampled_dot,
    structured,
    tril,
    triu,
    vstack,
    with_data,
)
from tracegrad.sparse.gradients import Rows, by_rows, regular_grad
from tracegrad.sparse.methods import Compressed

__all__ = [
    "Compressed",
    "Rows",
    "by_rows",
    "csc_array",
    "csc_matrix",
    "csr_array",
    "csr_matrix",
    "diags_array",
    "eye_array",
    "find",
    "hstack",
    "issparse",
    "regular_grad",
    "sampled_dot",
    "structured",
    "tril",
    "triu",
    "vstack",
    "with_data",
]
__dir__ = __all__.copy
name_publicly(globals())
