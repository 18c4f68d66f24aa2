"""Users' own operations and rewrite rules. Each name loads on first use."""

# ruff: noqa: I001 (it would give each name an import of its own)
from typing import TYPE_CHECKING

from tracegrad.lazy import on_first_use

if TYPE_CHECKING:
    from tracegrad.extend.files import load_npy as load_npy
    from tracegrad.extend.formulas import elementwise as elementwise
    from tracegrad.extend.functions import as_op as as_op
    from tracegrad.extend.kernels import ptx_kernel as ptx_kernel
    from tracegrad.extend.rewrites import rewrite as rewrite
    from tracegrad.extend.undefined import (
        grad_not_implemented as grad_not_implemented,
        grad_undefined as grad_undefined,
    )

_HOMES = {
    "files": "load_npy",
    "formulas": "elementwise",
    "functions": "as_op",
    "kernels": "ptx_kernel",
    "rewrites": "rewrite",
    "undefined": "grad_not_implemented grad_undefined",
}
if not TYPE_CHECKING:
    __all__, __getattr__, __dir__ = on_first_use(__name__, _HOMES)
