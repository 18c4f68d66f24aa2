"""Write a function in ordinary NumPy, and get its derivatives and its machine code."""

# ruff: noqa: F401
import importlib
import os
from typing import TYPE_CHECKING

from tracegrad import tree
from tracegrad.configuration import config
from tracegrad.errors import (
    DisconnectedInputError,
    FileFormatError,
    GradientError,
    TracerError,
    UnsupportedError,
    VerificationError,
)
from tracegrad.lazy import on_first_use

if TYPE_CHECKING:
    from tracegrad import (
        cuda,
        debug,
        distributed,
        dnn,
        extend,
        linalg,
        nn,
        numpy,
        optim,
        random,
        sparse,
        special,
        stats,
    )
    from tracegrad.cuda.array import DeviceArray
    from tracegrad.debug.pp import pp
    from tracegrad.exporting import export, load_function
    from tracegrad.extend.functions import as_op
    from tracegrad.profiling import profile
    from tracegrad.saving.checkpoints import load, save
    from tracegrad.transforms.branches import cond, switch
    from tracegrad.transforms.checkpoint import checkpoint
    from tracegrad.transforms.custom import custom_jvp, custom_vjp
    from tracegrad.transforms.differentiate import grad, value_and_grad
    from tracegrad.transforms.directional import jvp, vjp
    from tracegrad.transforms.folds import foldl, foldr, map, taps
    from tracegrad.transforms.implicit import custom_linear_solve, custom_root
    from tracegrad.transforms.jacobian import hessian, hvp, jacfwd, jacobian, jacrev
    from tracegrad.transforms.jit import jit
    from tracegrad.transforms.lists import List
    from tracegrad.transforms.loops import fori_loop, scan, while_loop
    from tracegrad.transforms.markers import grad_clip, stop_gradient
    from tracegrad.transforms.placement import device_put, devices, prefetch
    from tracegrad.transforms.shared import givens, shared, shared_variables, update
    from tracegrad.transforms.symbolic import Lop, Rop, gradients, subgraph_grad
    from tracegrad.transforms.verify import verify_grad
    from tracegrad.transforms.vmap import vmap

__version__ = "0.1.0"

_HOMES = {
    "": "cuda debug distributed dnn extend linalg nn numpy optim random sparse special stats",
    "debug.pp": "pp",
    "exporting": "export load_function",
    "extend.functions": "as_op",
    "profiling": "profile",
    "saving.checkpoints": "load save",
    "transforms.branches": "cond switch",
    "transforms.checkpoint": "checkpoint",
    "transforms.custom": "custom_jvp custom_vjp",
    "transforms.differentiate": "grad value_and_grad",
    "transforms.directional": "jvp vjp",
    "transforms.folds": "foldl foldr map taps",
    "transforms.implicit": "custom_linear_solve custom_root",
    "transforms.jacobian": "hessian hvp jacfwd jacobian jacrev",
    "transforms.jit": "jit",
    "transforms.lists": "List",
    "transforms.loops": "fori_loop scan while_loop",
    "transforms.markers": "grad_clip stop_gradient",
    "transforms.placement": "DeviceArray device_put devices prefetch",
    "transforms.shared": "givens shared shared_variables update",
    "transforms.symbolic": "Lop Rop gradients subgraph_grad",
    "transforms.verify": "verify_grad",
    "transforms.vmap": "vmap",
}
__all__, __getattr__, __dir__ = on_first_use(__name__, _HOMES)
__all__ += [
    "DisconnectedInputError",
    "FileFormatError",
    "GradientError",
    "TracerError",
    "UnsupportedError",
    "VerificationError",
    "config",
    "tree",
]

if "PMI_FD" in os.environ:
    importlib.import_module("tracegrad.launchers").watch_for_early_failure()
