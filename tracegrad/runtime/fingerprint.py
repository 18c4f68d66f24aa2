"""A key that graphs share only if they are the same program, so that tracing again need not mean compiling again."""

from __future__ import annotations

import dataclasses
import sys
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from tracegrad.ir import Constant, Graph, Value
from tracegrad.ir.dtypes import HANDLE
from tracegrad.ops.custom import CustomRule
from tracegrad.runtime.values import Key, contents_key, value_key


class Fingerprint(NamedTuple):
    structure: Key  # it names source lines by their positions in `lines`
    lines: tuple[tuple[str, int], ...]
    is_portable: bool  # whether the structure's `repr` says what compiling it gives, in any process


class _ByIdentity:
    def __init__(self, target: Any, text: str | None) -> None:
        self.target, self.text = target, text

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other.target is self.target

    def __hash__(self) -> int:
        return id(self.target)

    def __repr__(self) -> str:
        return str(self.text)


def fingerprint(graph: Graph) -> Fingerprint:
    reader = _Reader()
    return Fingerprint(reader.graph(graph), tuple(reader.lines), reader.is_portable)


def name_of(kind: type) -> str | None:
    """The name by which `class_named` finds it again."""
    name = f"{kind.__module__}:{kind.__qualname__}"
    return name if class_named(name) is kind else None


def class_named(name: str) -> Any:
    """Among the modules that are loaded."""
    module, _, attribute = name.partition(":")
    return getattr(sys.modules.get(module), attribute, None)


class _Names(dict[Value, Key]):
    """A constant is named by what it holds."""

    def __missing__(self, constant: Value) -> Key:
        assert isinstance(constant, Constant)
        data = constant.data
        # The one constant of lists is an object, whose address means nothing to another process.
        held = "no lists" if data.dtype == HANDLE else contents_key(data) if data.ndim else (data.dtype, data.tobytes())
        return self.setdefault(constant, (constant.shape, held))


class _Reader:
    def __init__(self) -> None:
        self.lines: dict[tuple[str, int], int] = {}
        self.is_portable = True

    def graph(self, graph: Graph) -> Key:
        names = _Names({value: number for number, value in enumerate(graph.inputs)})

        def key(part: Any) -> Key:
            if type(part) is int:
                return part
            if isinstance(part, Value):
                return Value, names[part]
            if isinstance(part, (tuple, list)):
                return tuple(map(key, part))
            if isinstance(part, np.ndarray):
                return contents_key(part)
            if isinstance(part, Graph):
                return self.graph(part)
            if (plain := value_key(part)) is not None:
                return plain
            return (type(part), key([*vars(part).values()])) if _is_our_record(part) else self._identity(part)

        nodes = []
        for node in graph.nodes:
            origin = self.lines.setdefault(node.origin[:2], len(self.lines)), node.origin[2:]
            inputs = tuple(map(names.__getitem__, node.inputs))
            params = (tuple(node.params), key(tuple(node.params.values()))) if node.params else ()
            nodes.append((node.op, origin, inputs, params))
            for value in node.outputs:
                names[value] = len(names)
        return key([value.type for value in graph.inputs]), tuple(nodes), key(graph.outputs)

    def _identity(self, part: Any) -> Key:
        text = None
        if isinstance(part, CustomRule):
            text = "rule"  # only differentiation reads it
        elif isinstance(part, Enum) and _is_ours(part):
            text = repr(part)
        elif isinstance(part, type) and issubclass(part, BaseException):
            text = name_of(part)
        self.is_portable &= text is not None
        return _ByIdentity(part, text)


def _is_ours(part: Any) -> bool:
    return type(part).__module__.startswith("tracegrad.")


def _is_our_record(part: Any) -> bool:
    """One that is compared by its fields, which never change."""
    is_dataclass = dataclasses.is_dataclass(type(part)) and _is_ours(part)
    return is_dataclass and part.__dataclass_params__.frozen and part.__dataclass_params__.eq
