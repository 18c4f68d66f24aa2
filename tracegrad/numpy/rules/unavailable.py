"""NumPy's functions that have no rule, each with the reason or the way around it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from tracegrad.errors import UnsupportedError
from tracegrad.trace import FUNCTIONS, METHODS, PROPERTIES

_NO_MEMORY = "a traced array has no place in memory to ask about"
_NO_CONTENTS = "a traced array has no contents until the program runs; return it, and print or save the result"

_FUNCTIONS = {
    "array2string array_repr array_str save savetxt savez savez_compressed": _NO_CONTENTS,
    "may_share_memory shares_memory": _NO_MEMORY,
    "busday_count busday_offset datetime_as_string is_busday isnat": "dates and times are not traced",
    "min_scalar_type": "a dtype cannot depend on values",
}
_METHODS = {
    "dump dumps tobytes tofile": _NO_CONTENTS,
    "byteswap getfield setfield": "traced arrays have native byte order and no fields; use .view(np.uint8)",
    "resize": "an array cannot change its size in place; use np.resize or np.pad",
    "setflags": _NO_MEMORY,
}


@dataclass(frozen=True)
class Refusal:
    name: str
    reason: str
    error: type[Exception] = UnsupportedError

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise self.error(f"{self.name} cannot be traced: {self.reason}")


def _refuse(module: Any, names: list[str], reason: str) -> None:
    for name in names:
        function = getattr(module, name)
        if isinstance(function, np.ufunc | type(np.sum)):  # the others never reach a tracer
            FUNCTIONS.setdefault(function, Refusal(f"{module.__name__}.{name}", reason))


# A rule always wins over a refusal, whichever module loads first.
for _names, _reason in _FUNCTIONS.items():
    _refuse(np, _names.split(), _reason)
for _names, _reason in _METHODS.items():
    for _name in _names.split():
        METHODS.setdefault(_name, Refusal(f"ndarray.{_name}", _reason))
for _name in ("base", "ctypes", "data", "flags", "strides"):  # `hasattr` must say no to these
    PROPERTIES.setdefault(_name, Refusal(f"ndarray.{_name}", _NO_MEMORY, AttributeError))
