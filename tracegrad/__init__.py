"""Write a function in ordinary NumPy, and get its derivatives and its machine code."""

# ruff: noqa: I001 (it would give each name an import of its own)
import importlib
import os
import sys
from typing import TYPE_CHECKING

if os.name != "posix" or sys.implementation.name != "cpython":
    raise ImportError("tracegrad needs CPython on Linux or another POSIX system; on Windows, use WSL")

from tracegrad.configuration import config as config
from tracegrad.lazy import on_first_use

if TYPE_CHECKING:
    from tracegrad import (
        cuda as cuda,
        debug as debug,
        distributed as distributed,
        dnn as dnn,
        extend as extend,
        linalg as linalg,
        nn as nn,
        numpy as numpy,
        optim as optim,
        random as random,
        sparse as sparse,
        special as special,
        stats as stats,
        tree as tree,
    )
    from tracegrad.cuda.array import DeviceArray as DeviceArray
    from tracegrad.debug.pp import pp as pp
    from tracegrad.errors import (
        DisconnectedInputError as DisconnectedInputError,
        FileFormatError as FileFormatError,
        GradientError as GradientError,
        TracerError as TracerError,
        UnsupportedError as UnsupportedError,
        VerificationError as VerificationError,
    )
    from tracegrad.exporting import export as export, load_function as load_function
    from tracegrad.extend.functions import as_op as as_op
    from tracegrad.profiling import profile as profile
    from tracegrad.saving.checkpoints import load as load, save as save
    from tracegrad.transforms.branches import cond as cond, switch as switch
    from tracegrad.transforms.checkpoint import checkpoint as checkpoint
    from tracegrad.transforms.custom import custom_jvp as custom_jvp, custom_vjp as custom_vjp
    from tracegrad.transforms.differentiate import grad as grad, value_and_grad as value_and_grad
    from tracegrad.transforms.directional import jvp as jvp, vjp as vjp
    from tracegrad.transforms.folds import foldl as foldl, foldr as foldr, map as map, taps as taps
    from tracegrad.transforms.holders import shared_variables as shared_variables
    from tracegrad.transforms.implicit import custom_linear_solve as custom_linear_solve, custom_root as custom_root
    from tracegrad.transforms.jacobian import (
        hessian as hessian,
        hvp as hvp,
        jacfwd as jacfwd,
        jacobian as jacobian,
        jacrev as jacrev,
    )
    from tracegrad.transforms.jit import Jitted as Jitted, jit as jit
    from tracegrad.transforms.lists import List as List
    from tracegrad.transforms.loops import fori_loop as fori_loop, scan as scan, while_loop as while_loop
    from tracegrad.transforms.markers import grad_clip as grad_clip, stop_gradient as stop_gradient
    from tracegrad.transforms.placement import device_put as device_put, devices as devices, prefetch as prefetch
    from tracegrad.transforms.shared import (
        Shared as Shared,
        givens as givens,
        shared as shared,
        update as update,
    )
    from tracegrad.transforms.symbolic import (
        Lop as Lop,
        Rop as Rop,
        gradients as gradients,
        subgraph_grad as subgraph_grad,
    )
    from tracegrad.transforms.verify import verify_grad as verify_grad
    from tracegrad.transforms.vmap import vmap as vmap

__version__ = "0.1.0"

_HOMES = {
    "": "cuda debug distributed dnn extend linalg nn numpy optim random sparse special stats tree",
    "configuration": "config",
    "errors": "DisconnectedInputError FileFormatError GradientError TracerError UnsupportedError VerificationError",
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
    "transforms.holders": "shared_variables",
    "transforms.implicit": "custom_linear_solve custom_root",
    "transforms.jacobian": "hessian hvp jacfwd jacobian jacrev",
    "transforms.jit": "Jitted jit",
    "transforms.lists": "List",
    "transforms.loops": "fori_loop scan while_loop",
    "transforms.markers": "grad_clip stop_gradient",
    "transforms.placement": "DeviceArray device_put devices prefetch",
    "transforms.shared": "Shared givens shared update",
    "transforms.symbolic": "Lop Rop gradients subgraph_grad",
    "transforms.verify": "verify_grad",
    "transforms.vmap": "vmap",
}
if not TYPE_CHECKING:
    __all__, __getattr__, __dir__ = on_first_use(__name__, _HOMES)

if "PMI_FD" in os.environ:
    importlib.import_module("tracegrad.launchers").watch_for_early_failure()
