"""Write a function in ordinary NumPy, and get its derivatives and its machine code."""

import importlib
from typing import TYPE_CHECKING, Any

from tracegrad import numpy as _numpy  # noqa: F401  (fills the tracer's tables)
from tracegrad import tree
from tracegrad.configuration import config
from tracegrad.errors import DisconnectedInputError, GradientError, TracerError, UnsupportedError
from tracegrad.transforms.differentiate import grad, jvp, value_and_grad, vjp
from tracegrad.transforms.jit import jit
from tracegrad.transforms.markers import grad_clip, stop_gradient
from tracegrad.transforms.symbolic import Lop, Rop, gradients
from tracegrad.transforms.verify import verify_grad

if TYPE_CHECKING:
    from tracegrad import nn

__version__ = "0.1.0"
__all__ = [
    "DisconnectedInputError",
    "GradientError",
    "Lop",
    "Rop",
    "TracerError",
    "UnsupportedError",
    "config",
    "grad",
    "grad_clip",
    "gradients",
    "jit",
    "jvp",
    "nn",
    "stop_gradient",
    "tree",
    "value_and_grad",
    "verify_grad",
    "vjp",
]
_LOADED_ON_FIRST_USE = ("nn",)


def __getattr__(name: str) -> Any:
    if name in _LOADED_ON_FIRST_USE:
        return importlib.import_module(f"tracegrad.{name}")
    raise AttributeError(f"module 'tracegrad' has no attribute {name!r}")
