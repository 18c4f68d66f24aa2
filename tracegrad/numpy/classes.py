"""NumPy's classes, in versions that know traced arrays: `float32(t)`, `isinstance(t, ndarray)`, `finfo(t)`."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tracegrad.numpy.calls import call, leaves, replaces
from tracegrad.trace import Cell, Form, Tracer, active_trace

_ABSTRACT = (
    "generic",
    "number",
    "integer",
    "signedinteger",
    "unsignedinteger",
    "inexact",
    "floating",
    "complexfloating",
)
_SCALARS = {np.dtype(code).type for code in "?bBhHiIlLqQefdFD"}


class StandIn(type):
    """A subclass that passes for its base: it is equal to it, has the same instances, and gives way to it as a base."""

    _original: type
    _construct: Callable[..., Any]

    def __new__(cls, name: str, bases: tuple[type, ...], namespace: dict[str, Any], **keywords: Any) -> Any:
        return type(name, tuple(map(unmasked, bases)), namespace, **keywords)

    def __call__(cls, /, *args: Any, **kwargs: Any) -> Any:
        return cls._construct(*args, **kwargs)

    def __instancecheck__(cls, x: Any) -> bool:
        if isinstance(x, Tracer) and x.form is not Form.WEAK:
            return issubclass(np.ndarray if x.form is Form.ARRAY else x.dtype.type, cls._original)
        return isinstance(x, cls._original)

    def __subclasscheck__(cls, other: type) -> bool:
        return issubclass(other, cls._original)

    def __eq__(cls, other: object) -> Any:
        return cls._original == unmasked(other)

    def __ne__(cls, other: object) -> Any:
        return cls._original != unmasked(other)

    def __hash__(cls) -> int:
        return hash(cls._original)

    def __repr__(cls) -> str:
        return repr(cls._original)


def unmasked(x: Any) -> Any:
    return x._original if isinstance(x, StandIn) else x


def stand_in(original: type, module: str, construct: Callable[..., Any]) -> type:
    namespace: dict[str, Any] = {"__module__": module, "__doc__": inspect.getdoc(original), "__slots__": ()}
    namespace |= {"_original": original, "_construct": construct}
    return type.__new__(StandIn, original.__name__, (original,), namespace)


def _scalar(kind: type, *args: Any) -> Any:
    """A scalar type, as a function. It makes an array of anything with axes."""
    if active_trace() is None or len(args) != 1:
        return kind(*args)
    if not any(isinstance(leaf, Tracer | Cell) for leaf in leaves(args)) and not np.ndim(args[0]):
        return kind(*args)
    result = call(np.asarray, args[0], kind)
    return result if result.ndim else result[()]


def _limits(kind: type, x: Any = None, /, **keywords: Any) -> Any:
    return kind(**keywords) if keywords else kind(x.dtype if isinstance(x, Tracer | np.ndarray) else x)


def _ndarray(*args: Any, **kwargs: Any) -> Any:
    plain = np.ndarray(*args, **kwargs)
    return call(np.empty, plain.shape, plain.dtype) if active_trace() and plain.base is None else plain


def _ndenumerate(arr: Any) -> Any:
    if not isinstance(arr, Tracer):
        return np.ndenumerate(arr)
    return ((index, arr[index]) for index in np.ndindex(*arr.shape))


@replaces(np.isscalar)
def isscalar(element: Any) -> bool:
    return element.form is not Form.ARRAY if isinstance(element, Tracer) else np.isscalar(element)


_CONSTRUCTORS: dict[type, Callable[..., Any]] = {
    **{getattr(np, name): getattr(np, name) for name in _ABSTRACT},
    **{kind: partial(_scalar, kind) for kind in _SCALARS},
    **{kind: partial(_limits, kind) for kind in (np.finfo, np.iinfo)},
    np.ndarray: _ndarray,
    np.ndenumerate: _ndenumerate,
}
_STAND_INS = {kind: stand_in(kind, __package__, construct) for kind, construct in _CONSTRUCTORS.items()}
CLASSES = {name: _STAND_INS[x] for name, x in vars(np).items() if isinstance(x, type) and x in _STAND_INS}
