"""An entry in the tracer's tables that only says why its function cannot be traced."""

from __future__ import annotations

from typing import Any, NoReturn

from tracegrad.errors import UnsupportedError


class Refusal:
    def __init__(self, message: str) -> None:
        self.message = message

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedError(self.message)
