"""What the Array API standard asks for and NumPy lacks, or would answer wrongly for traced arrays."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tracegrad.errors import UnsupportedError
from tracegrad.numpy.calls import REPLACEMENTS, call, float_or, unreplaced
from tracegrad.numpy.classes import unmasked
from tracegrad.trace import Tracer, active_trace
from tracegrad.trace.tracer import API_VERSIONS, require_device


def require_host(device: Any = None, like: Any = None) -> None:
    """Checks the two keywords that could ask a constructor for another kind of array."""
    if device is not None:
        require_device(device)
    if like is not None and not isinstance(like, Tracer | np.ndarray):
        raise UnsupportedError(f"an array like a {type(like).__name__} cannot be traced")


def _register_with_device(function: Callable[..., Any]) -> None:
    def on_device(*args: Any, device: Any = None, **kwargs: Any) -> Any:
        require_host(device)
        return unreplaced(function, args, kwargs)

    REPLACEMENTS[function] = on_device


for _name in ("astype", "empty_like", "full_like", "ones_like", "zeros_like"):
    _register_with_device(getattr(np, _name))


def sort(a: Any, axis: Any = -1, *args: Any, descending: bool = False, **kwargs: Any) -> Any:
    if not descending:
        return call(np.sort, a, axis, *args, **kwargs)
    # Flipped before as well as after, so that equal elements keep their order.
    ascending = call(np.sort, call(np.flip, a, axis), axis, *args, **_stable(args, kwargs))
    return np.flip(ascending, axis).copy()


def argsort(a: Any, axis: Any = -1, *args: Any, descending: bool = False, **kwargs: Any) -> Any:
    if not descending:
        return call(np.argsort, a, axis, *args, **kwargs)
    order = call(np.argsort, call(np.flip, a, axis), axis, *args, **_stable(args, kwargs))
    return order.shape[axis or 0] - 1 - np.flip(order, axis)


def _stable(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return kwargs if args or "kind" in kwargs else {"stable": True, **kwargs}


class Info:
    """What `__array_namespace_info__()` gives inside a trace."""

    def capabilities(self) -> dict[str, Any]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": 64}

    def default_device(self) -> str:
        return "cpu"

    def devices(self) -> list[str]:
        return ["cpu"]

    def default_dtypes(self, *, device: Any = None) -> dict[str, Any]:
        require_host(device)
        real, integral = float_or(None), np.dtype(np.int64)
        complex_ = np.result_type(real, np.complex64)
        return {"real floating": real, "complex floating": complex_, "integral": integral, "indexing": integral}

    def dtypes(self, *, device: Any = None, kind: Any = None) -> dict[str, Any]:
        return np.__array_namespace_info__().dtypes(device=device, kind=kind)


def isdtype(dtype: Any, kind: Any) -> bool:
    """NumPy 2.6 knows its scalar types by identity, and so would refuse ours."""
    return np.isdtype(unmasked(dtype), tuple(map(unmasked, kind)) if isinstance(kind, tuple) else unmasked(kind))


def namespace_info() -> Any:
    return Info() if active_trace() else np.__array_namespace_info__()


# Used outside a trace too, in place of NumPy's.
EXTENDED: dict[Any, Callable[..., Any]] = {np.sort: sort, np.argsort: argsort, np.isdtype: isdtype}
STANDARD_NAMES = {"__array_api_version__": API_VERSIONS[-1], "__array_namespace_info__": namespace_info}
