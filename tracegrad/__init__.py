"""Write a function in ordinary NumPy, and get its derivatives and its machine code."""

# ruff: noqa: F401
import importlib
import os
from typing import TYPE_CHECKING, Any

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
    from tracegrad.transforms.differentiate import grad, jvp, value_and_grad, vjp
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

# These load on first use.
_SUBMODULES = (
    "cuda",
    "debug",
    "distributed",
    "dnn",
    "extend",
    "linalg",
    "nn",
    "numpy",
    "optim",
    "random",
    "sparse",
    "special",
    "stats",
)
_TRANSFORMS = {
    "branches": ("cond", "switch"),
    "checkpoint": ("checkpoint",),
    "custom": ("custom_jvp", "custom_vjp"),
    "differentiate": ("grad", "jvp", "value_and_grad", "vjp"),
    "folds": ("foldl", "foldr", "map", "taps"),
    "implicit": ("custom_linear_solve", "custom_root"),
    "jacobian": ("hessian", "hvp", "jacfwd", "jacobian", "jacrev"),
    "jit": ("jit",),
    "lists": ("List",),
    "loops": ("fori_loop", "scan", "while_loop"),
    "markers": ("grad_clip", "stop_gradient"),
    "placement": ("DeviceArray", "device_put", "devices", "prefetch"),
    "shared": ("givens", "shared", "shared_variables", "update"),
    "symbolic": ("Lop", "Rop", "gradients", "subgraph_grad"),
    "verify": ("verify_grad",),
    "vmap": ("vmap",),
}
_HOME = {name: f"transforms.{module}" for module, names in _TRANSFORMS.items() for name in names}
_HOME["as_op"] = "extend.functions"
_HOME["pp"] = "debug.pp"
_HOME["export"] = _HOME["load_function"] = "exporting"
_HOME["profile"] = "profiling"
_HOME["load"] = _HOME["save"] = "saving.checkpoints"

__all__ = [
    "DisconnectedInputError",
    "FileFormatError",
    "GradientError",
    "TracerError",
    "UnsupportedError",
    "VerificationError",
    "config",
    "tree",
]
__all__ += [*_SUBMODULES, *_HOME]

if "PMI_FD" in os.environ:
    importlib.import_module("tracegrad.launchers").watch_for_early_failure()


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"tracegrad.{name}")
    if name not in _HOME:
        raise AttributeError(f"module 'tracegrad' has no attribute {name!r}")
    return globals().setdefault(name, getattr(importlib.import_module(f"tracegrad.{_HOME[name]}"), name))


def __dir__() -> list[str]:
    return sorted(__all__)
