"""Finds the address and the signature of a function from ctypes, cffi, SciPy or Numba."""

from __future__ import annotations

import ctypes
import re
import sys
from typing import Any, NamedTuple

import numpy as np

from tracegrad.errors import UnsupportedError
from tracegrad.ir.dtypes import DType

_NAMES: dict[str, Any] = {
    **{"double": "d", "float": "f", "_Bool": "?", "bool": "?", "char": "b", "signed char": "b", "unsigned char": "B"},
    **{"short": "h", "int": "i", "long": "l", "long long": "q", "unsigned": "I"},
    **{"unsigned short": "H", "unsigned int": "I", "unsigned long": "L", "unsigned long long": "Q"},
    **dict.fromkeys(("ssize_t", "intptr_t", "ptrdiff_t", "npy_intp", "Py_ssize_t"), np.intp),
    **dict.fromkeys(("size_t", "uintptr_t"), np.uintp),
    **{f"{kind}{bits}_t": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}
_CYTHON_FLAG = "int __pyx_skip_dispatch"
_NEEDS_GIL = 4  # ctypes' FUNCFLAG_PYTHONAPI


class Parameter(NamedTuple):
    dtype: DType | None  # None in `void *`
    is_pointer: bool


class CFunction(NamedTuple):
    owner: Any  # what keeps the code loaded
    name: str
    address: int
    parameters: tuple[Parameter, ...]
    returns: DType | None
    last: int | None = None  # the word for one more parameter that users never see, such as SciPy's `user_data`


def c_function(fn: Any) -> CFunction | None:
    """None for a Python function."""
    found = None
    if isinstance(fn, ctypes._CFuncPtr):  # type: ignore[attr-defined]
        found = _from_ctypes(fn)
    elif type(fn).__name__ == "CFunc" and hasattr(fn, "ctypes"):  # Numba's
        found = _from_ctypes(fn.ctypes)._replace(owner=fn, name=fn.__name__)
    elif type(fn).__module__ == "_cffi_backend":
        found = _from_cffi(fn)
    elif "scipy" in sys.modules and isinstance(fn, sys.modules["scipy"].LowLevelCallable):
        found = _from_scipy(fn)
    if found and not found.address:
        raise ValueError("as_op was given a null function pointer")
    return found


def _refusal(c_type: str) -> UnsupportedError:
    return UnsupportedError(
        f"as_op cannot pass the C type {c_type}; it takes integers, float, double and pointers to those, and returns "
        "no pointer. Call this function from a Python function instead"
    )


def _from_ctypes(fn: Any) -> CFunction:
    name = getattr(fn, "__name__", "c_function")
    if fn.argtypes is None:
        raise TypeError(
            f"the signature of {name} is unknown; set it first, as in "
            f"{name}.argtypes, {name}.restype = [ctypes.c_double], ctypes.c_double"
        )
    if fn._flags_ & _NEEDS_GIL:
        raise UnsupportedError(f"{name} needs the GIL, and as_op calls C without it; use CDLL or CFUNCTYPE")
    returns = None if fn.restype is None else _ctypes_number(fn.restype)
    address = ctypes.cast(fn, ctypes.c_void_p).value or 0
    return CFunction(fn, name, address, tuple(map(_ctypes_parameter, fn.argtypes)), returns)


def _ctypes_number(c_type: Any) -> DType:
    code = getattr(c_type, "_type_", None)
    if not isinstance(code, str) or code not in "?bBhHiIlLqQfd":
        raise _refusal(getattr(c_type, "__name__", repr(c_type)))
    return np.dtype(np.dtype(code).name)


def _ctypes_parameter(c_type: Any) -> Parameter:
    if isinstance(c_type, type) and issubclass(c_type, ctypes.c_void_p):
        return Parameter(getattr(c_type, "_dtype_", None), True)  # which `np.ctypeslib.ndpointer` sets
    if isinstance(c_type, type) and issubclass(c_type, ctypes._Pointer):
        return Parameter(_ctypes_number(c_type._type_), True)
    return Parameter(_ctypes_number(c_type), False)


def _from_cffi(fn: Any) -> CFunction:
    backend = sys.modules["_cffi_backend"]
    c_type = backend.typeof(fn)
    if c_type.kind != "function" or c_type.ellipsis:
        raise _refusal(c_type.cname)
    address = int(backend.cast(backend.new_primitive_type("uintptr_t"), fn))
    return _declared(fn, address, c_type.result.cname, [each.cname for each in c_type.args])


def _from_scipy(fn: Any) -> CFunction:
    capsule, name = tuple.__getitem__(fn, 0), fn.signature.encode()
    get = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = get(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name)
    returns, _, rest = fn.signature.partition("(")
    parameters, last = (
        [text for part in rest.rstrip(") ").split(",") if (text := part.strip()) not in ("", "void")],
        None,
    )
    if parameters[-1:] == [_CYTHON_FLAG]:
        last = 0
    elif parameters[-1:] == ["void *"]:
        get = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object)
        last = get(("PyCapsule_GetContext", ctypes.pythonapi))(capsule) or 0
    found = _declared(fn, address, returns.strip(), parameters if last is None else parameters[:-1])
    return found._replace(name=getattr(fn.function, "__name__", found.name), last=last)


def _declared(owner: Any, address: int, returns: str, parameters: list[str]) -> CFunction:
    result = None if returns == "void" else _parameter(returns)
    if result and result.is_pointer:
        raise _refusal(returns)
    return CFunction(owner, "c_function", address, tuple(map(_parameter, parameters)), result.dtype if result else None)


def _parameter(text: str) -> Parameter:
    bare = " ".join(re.sub(r"\bconst\b", "", text).split())
    name, is_pointer = bare.removesuffix("*").strip(), bare.endswith("*")
    if name == "void" and is_pointer:
        return Parameter(None, True)
    if name not in _NAMES:
        raise _refusal(text)
    return Parameter(np.dtype(np.dtype(_NAMES[name]).name), is_pointer)
