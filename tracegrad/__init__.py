"""Write a function in ordinary NumPy, and get its derivatives and its machine code."""

# ruff: noqa: F401
import importlib
from typing import TYPE_CHECKING, Any

from tracegrad import tree
from tracegrad.configuration import config
from tracegrad.errors import DisconnectedInputError, GradientError, TracerError, UnsupportedError

if TYPE_CHECKING:
    from tracegrad import nn
    from tracegrad.transforms.differentiate import grad, jvp, value_and_grad, vjp
    from tracegrad.transforms.jit import jit
    from tracegrad.transforms.markers import grad_clip, stop_gradient
    from tracegrad.transforms.symbolic import Lop, Rop, gradients
    from tracegrad.transforms.verify import verify_grad

__version__ = "0.1.0"

# These load on first use.
_SUBMODULES = ("nn",)
_TRANSFORMS = {
    "differentiate": ("grad", "jvp", "value_and_grad", "vjp"),
    "jit": ("jit",),
    "markers": ("grad_clip", "stop_gradient"),
    "symbolic": ("Lop", "Rop", "gradients"),
    "verify": ("verify_grad",),
}
_HOME = {name: module for module, names in _TRANSFORMS.items() for name in names}

__all__ = ["DisconnectedInputError", "GradientError", "TracerError", "UnsupportedError", "config", "tree"]
__all__ += [*_SUBMODULES, *_HOME]


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"tracegrad.{name}")
    if name not in _HOME:
        raise AttributeError(f"module 'tracegrad' has no attribute {name!r}")
    return globals().setdefault(name, getattr(importlib.import_module(f"tracegrad.transforms.{_HOME[name]}"), name))


def __dir__() -> list[str]:
    return sorted(__all__)
