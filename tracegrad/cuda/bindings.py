"""What the bindings of NVIDIA's libraries share: finding one, and calling functions that return a status."""

from __future__ import annotations

import ctypes
import importlib
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from tracegrad.cuda.devices import Device
from tracegrad.cuda.driver import INSTALL, Unavailable, outside_capture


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

    @property
    def path(self) -> str:
        return self._dll._name

    def _bind(self, name: str) -> Any:
        (result, parameters), symbol = self.prototypes[name], f"{self.title.lower()}{name}"
        try:
            return ctypes.cast(getattr(self._dll, symbol), ctypes.CFUNCTYPE(result, *parameters))
        except AttributeError as error:
            raise Unavailable(f"This {self.title} is too old, and lacks {symbol}: {INSTALL}") from error

    def call(self, name: str, *arguments: Any) -> None:
        if status := self.functions[name](*arguments):
            raise self.failure(name, status)

    def create_handle(self, name: str, device: Device) -> ctypes.c_void_p:
        """By the function of this `name`. A lack of memory has more than one status, so any failure is tried again."""
        handle = ctypes.c_void_p()
        device.activate()
        with outside_capture():
            if self.functions[name](ctypes.byref(handle)):
                device.pool.empty_cache()
                self.call(name, ctypes.byref(handle))
        return handle

    def failure(self, name: str, status: int) -> Exception:
        raise NotImplementedError
