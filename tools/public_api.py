"""The public names and their signatures. `python -m tools.public_api` prints them, for the record of a release."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

import tracegrad as tg
from tracegrad.distributed import Pending
from tracegrad.exporting import Exported
from tracegrad.extend.rewrites import Rewrite
from tracegrad.profiling.report import Profile
from tracegrad.transforms.jit.lowered import Lowered

# Users get these from functions, and never call the classes.
RESULTS = {
    "jitted": tg.Jitted,
    "lowered": Lowered,
    "shared": tg.Shared,
    "device_array": tg.DeviceArray,
    "exported": Exported,
    "profile": Profile,
    "rewrite": Rewrite,
    "stream": tg.cuda.Stream,
    "event": tg.cuda.Event,
    "pending": Pending,
}
_OPAQUE = (*RESULTS.values(), tg.tree.Structure, tg.sparse.Compressed)
# Users call these classes too.
MADE = {
    "list": tg.List,
    "streams": tg.random.RandomStreams,
    "optimizer": tg.optim.Optimizer,
    "block": tg.dnn.RNNBlock,
}


class Name(NamedTuple):
    owner: str  # a module such as "tg.nn", or an instance such as "jitted"
    name: str
    value: Any
    signature: inspect.Signature | None

    def __str__(self) -> str:
        return f"{self.owner}.{self.name}{'' if self.signature is None else self.signature}"


class _Text(str):
    __repr__ = str.__str__


def _default(value: Any) -> Any:
    """A literal, the name of a type, or `...` for a marker that stands for no value."""
    if value is inspect.Parameter.empty or value is None or type(value) in (bool, int, float, str, tuple):
        return value
    if isinstance(value, type):
        return _Text(f"np.{value.__name__}" if issubclass(value, np.generic) else value.__name__)
    return _Text("...")


def _signature(value: Any, is_method: bool = False) -> inspect.Signature | None:
    is_error = isinstance(value, type) and issubclass(value, Exception)
    if not callable(value) or is_error or value in _OPAQUE or value is tg.config:
        return None
    parameters = list(inspect.signature(value).parameters.values())[is_method:]
    return inspect.Signature([x.replace(annotation=x.empty, default=_default(x.default)) for x in parameters])


def _in_module(owner: str, module: ModuleType) -> Iterator[Name]:
    values = {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}
    yield from (Name(owner, name, value, _signature(value)) for name, value in values.items())
    for name, value in values.items():
        if isinstance(value, ModuleType) and value is not tg.numpy:  # whose names are NumPy's
            yield from _in_module(f"{owner}.{name}", value)


def _in_class(owner: str, kind: type) -> Iterator[Name]:
    for name in dir(object.__new__(kind)):
        if not name.startswith("_"):
            value = inspect.getattr_static(kind, name, None)
            yield Name(owner, name, value, _signature(value, is_method=True))


def public_names() -> list[Name]:
    members = (name for owner, kind in (RESULTS | MADE).items() for name in _in_class(owner, kind))
    return [*_in_module("tg", tg), *members]


if __name__ == "__main__":
    print(*public_names(), sep="\n")
