"""A unit of compilation: its functions, data and imports."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from tracegrad.loops.llvm.function import Function
from tracegrad.loops.llvm.values import PTR, Reg, Ty, literal

if TYPE_CHECKING:
    from tracegrad.loops.llvm.compilation import Compilation

_SYMBOL = re.compile(r"[A-Za-z_][\w.]*", re.ASCII)


class Module:
    """`str()` gives its text. `features` names what the target's instruction set has."""

    def __init__(self, features: frozenset[str] = frozenset(), attributes: str = "") -> None:
        self.features = features
        self._attributes = f"nounwind {attributes}"
        self.definitions: dict[str, str] = {}
        self.declarations: dict[str, str] = {}
        self._names_by_text: dict[tuple[str, str], str] = {}
        self.compilation: Compilation | None = None  # if it is being compiled as it is written

    def __str__(self) -> str:
        declarations = (text for name, text in self.declarations.items() if name not in self.definitions)
        return "\n\n".join([*self.definitions.values(), "\n".join(declarations)]) + "\n"

    def defines(self, name: str) -> bool:
        return name in self.definitions

    @property
    def external_names(self) -> list[str]:
        return [name for name in self.declarations if name not in self.definitions]

    @property
    def imports(self) -> list[str]:
        """The symbols that must be supplied when the module is loaded."""
        return [name for name in self.external_names if not name.startswith("llvm.")]

    def declare(self, name: str, result: Ty, parameters: Sequence[Ty]) -> None:
        if name not in self.declarations:
            self.declarations[_checked(name)] = f"declare {result.text} @{name}({', '.join(map(str, parameters))})"

    def declare_data(self, name: str) -> None:
        self.declarations[_checked(name)] = f"@{name} = external global i8"

    def zeroed_data(self, name: str, size: int) -> None:
        self.definitions[_checked(name)] = f"@{name} = global [{size} x i8] zeroinitializer, align 128"

    def unset_data(self, fn: Function, name: str, size: int, space: int) -> Reg:
        """Bytes in another address space, and their address in `fn`."""
        array = f"addrspace({space}) global [{size} x i8] undef"
        self.definitions[_checked(name)] = f"@{name} = internal {array}, align 16"
        return Reg(fn, PTR, f"addrspacecast (ptr addrspace({space}) @{name} to ptr)")

    def table(self, name: str, element: Ty, values: Sequence[float]) -> None:
        items = ", ".join(f"{element.text} {literal(element, value)}" for value in values)
        array = f"[{len(values)} x {element.text}] [{items}]"
        self.definitions[_checked(name)] = f"@{name} = private constant {array}, align 64"

    @contextmanager
    def function(self, name: str, result: Ty, parameters: Sequence[Ty], export: bool = False) -> Iterator[Function]:
        self.definitions[_checked(name)] = ""  # claimed now, so that the body may call itself
        fn = Function(self, result, parameters)
        yield fn
        self._define(name, fn, fn.body(), "" if export else "internal ")

    def add_unique(self, prefix: str, fn: Function, convention: str = "") -> str:
        """Adds a finished function, unless an identical one is there already, and returns the name to call.

        One with a calling `convention` is exported.
        """
        body = fn.body()
        if (key := (" ".join([*map(str, fn.args), fn.attributes]), body)) not in self._names_by_text:
            name = self._names_by_text[key] = _checked(f"{prefix}{len(self._names_by_text)}")
            self._define(name, fn, body, f"{convention} " if convention else "internal ")
        return self._names_by_text[key]

    def _define(self, name: str, fn: Function, body: str, linkage: str) -> None:
        signature = f"{fn.result.text} @{name}({', '.join(map(str, fn.args))})"
        self.definitions[name] = f"define {linkage}{signature} {self._attributes} {fn.attributes} {body}"
        if self.compilation:
            self.compilation.offer(self, name)


def _checked(name: str) -> str:
    if not _SYMBOL.fullmatch(name):
        raise ValueError(f"{name!r} is not a plain symbol name")
    return name
