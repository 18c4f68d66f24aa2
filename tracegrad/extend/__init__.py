"""Users' own operations and rewrite rules. Each name loads on first use."""

# ruff: noqa: F401
from typing import TYPE_CHECKING

from tracegrad.lazy import on_first_use

if TYPE_CHECKING:
    from tracegrad.extend.files import load_npy
    from tracegrad.extend.formulas import elementwise
    from tracegrad.extend.functions import as_op
    from tracegrad.extend.kernels import ptx_kernel
    from tracegrad.extend.rewrites import rewrite
    from tracegrad.extend.undefined import grad_not_implemented, grad_undefined

_HOMES = {
    "files": "load_npy",
    "formulas": "elementwise",
    "functions": "as_op",
    "kernels": "ptx_kernel",
    "rewrites": "rewrite",
    "undefined": "grad_not_implemented grad_undefined",
}
__all__, __getattr__, __dir__ = on_first_use(__name__, _HOMES)
