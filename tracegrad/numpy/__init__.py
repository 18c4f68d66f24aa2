"""A drop-in for `numpy`, and the Array API namespace of traced arrays.

Outside a trace it is NumPy. Inside one, what would be a new numeric ndarray is a traced array.
"""

# Every first trace passes through here on its way to `rules`, so names load only when they are asked for.
import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from numpy import *  # noqa: F403


def __getattr__(name: str) -> Any:
    from tracegrad.numpy.mirror import look_up

    if name == "special":  # with SCIPY_ARRAY_API=1, this is where scipy.special looks for its counterparts
        return importlib.import_module("tracegrad.special")
    return look_up(__name__, name)


def __dir__() -> list[str]:
    return sorted(__getattr__("__all__"))
