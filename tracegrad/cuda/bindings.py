"""What the bindings of NVIDIA's libraries share: finding one, and calling functions that return a status."""

from __future__ import annotations

import ctypes
import importlib
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from tracegrad.cuda.driver import Unavailable

INSTALL = 'pip install "tracegrad[cuda13]", or "tracegrad[cuda12]" if nvidia-smi shows CUDA 12.'


class Bindings:
    """A subclass fills `functions` once it has checked the library's version."""

    title: ClassVar[str]  # in lower case it names the library, and starts each of its symbols
    prototypes: ClassVar[Mapping[str, tuple[Any, list[Any]]]]
    functions: dict[str, Callable[..., Any]]

    @classmethod
    def open(cls) -> ctypes.CDLL:
        try:
            found = importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib(cls.title.lower())
            return ctypes.CDLL(found.abs_path)
        except (ImportError, RuntimeError, OSError) as error:
            raise Unavailable(f"{cls.title} was not found: {INSTALL}") from error

    def __init__(self, dll: Any) -> None:
        self._dll = dll

    def _bind(self, name: str) -> Any:
        (result, parameters), symbol = self.prototypes[name], f"{self.title.lower()}{name}"
        try:
            return ctypes.cast(getattr(self._dll, symbol), ctypes.CFUNCTYPE(result, *parameters))
        except AttributeError as error:
            raise Unavailable(f"This {self.title} lacks {symbol}: {INSTALL}") from error

    def call(self, name: str, *arguments: Any) -> None:
        if status := self.functions[name](*arguments):
            raise self.failure(name, status)

    def failure(self, name: str, status: int) -> Exception:
        raise NotImplementedError
