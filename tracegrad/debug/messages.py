"""`print` and `check`. All of a message that is not an array is formatted at once, and the rest when it runs."""

from __future__ import annotations

import itertools
import re
import string
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tracegrad import tree
from tracegrad.errors import UnsupportedError, locate
from tracegrad.ir.dtypes import BOOL, HANDLE, is_complex
from tracegrad.ops.messages import assertion, formatted, print_line, write_line
from tracegrad.trace import active_trace, as_array, describe, is_value, lift, user_errors
from tracegrad.trace.source import user_line

_FORMATTER = string.Formatter()
_TRACER = re.compile(r"\bTracer\(")
_FORMATTED_EARLY = (
    'this message was formatted while tracing, so it has no values; in place of f"x = {x}", pass "x = {}", x'
)


def print(fmt: Any, /, *values: Any, **named: Any) -> None:
    """Writes `fmt.format(*values, **named)` to `sys.stdout`, each time that the program gets here.

    A value may be a tree of arrays. A format spec, as in "{:.3f}", applies to every element. With no format
    string first, the values are written with spaces between them.
    """
    with user_errors():
        if not isinstance(fmt, str):
            fmt, values = " ".join(["{}"] * (1 + len(values))), (fmt, *values)
        if isinstance(named.get("ordered"), bool) and "{ordered" not in fmt:  # as in JAX; here prints always are
            del named["ordered"]
        message = _Message(fmt, values, named)
        if trace := active_trace():
            trace.apply(print_line, message.operands, {"template": message.template})
        else:
            write_line(*message.operands, template=message.template)


def check(ok: Any, message: str = "a check failed", *values: Any, **named: Any) -> None:
    """Raises AssertionError unless `ok` is true everywhere. The `message` is formatted as by `print`."""
    with user_errors():
        if not (type(ok) is bool or is_value(ok)) or describe(ok)[0].dtype != BOOL:
            found = describe(ok)[0].dtype if is_value(ok) else type(ok).__name__
            raise TypeError(f"check takes a bool or an array of bools, such as x > 0, not {found}")
        text = _Message(message, values, named)
        params = {"template": text.template, "instances": 0}
        if trace := active_trace():
            trace.apply(assertion, [lift(ok), *text.operands], params)
            return
    try:
        assertion.run([as_array(ok), *text.operands], params)
    except AssertionError as error:
        raise locate(error, "{}:{}".format(*user_line())) from None


class _Text(str):
    """A leaf that shows as it is inside a container."""

    def __repr__(self) -> str:
        return str(self)


def _escaped(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")


def _converted(value: Any, conversion: str | None) -> Any:
    return f"{{!{conversion}}}".format(value) if conversion else value


def _is_array(leaf: Any) -> bool:
    return is_value(leaf) and type(leaf) not in (int, float, complex)


class _Message:
    """A `template` of `ops.messages`, and its `operands`: values of the innermost trace, or else arrays."""

    def __init__(self, fmt: str, values: Sequence[Any], named: Mapping[str, Any]) -> None:
        if not isinstance(fmt, str):
            raise TypeError(f'the message must be a format string, such as "x = {{}}", not a {type(fmt).__name__}')
        if _TRACER.search(fmt):
            warnings.warn_explicit(_FORMATTED_EARLY, RuntimeWarning, *user_line())
        self.operands: list[Any] = []
        self._values, self._named, self._next = values, named, itertools.count()
        self._used: set[int | str] = set()
        self.template = self._fields(fmt) if values or named else _escaped(fmt)
        if unused := [key for key in (*range(len(values)), *named) if key not in self._used]:
            field = f"{{{unused[0]}}}" if isinstance(unused[0], str) else "{}"
            raise ValueError(f"{fmt!r} has no field for value {unused[0]!r}; add {field} to it")

    def _fields(self, fmt: str) -> str:
        pieces = []
        for text, field, spec, conversion in _FORMATTER.parse(fmt):
            pieces.append(_escaped(text))
            if field is not None:
                value = self._value(field)
                pieces.append(self._tree(value, self._spec(spec or ""), conversion))
        return "".join(pieces)

    def _value(self, field: str) -> Any:
        if field[:1] in ("", ".", "["):
            field = f"{next(self._next)}{field}"
        name = re.split(r"[.\[]", field)[0]
        if name.isdecimal() and int(name) >= len(self._values):
            raise IndexError(f"the message needs at least {int(name) + 1} values, but has {len(self._values)}")
        if not name.isdecimal() and name not in self._named:
            raise ValueError(f"the message has a field {{{name}}}, but there is no value of that name")
        value, key = _FORMATTER.get_field(field, self._values, self._named)
        self._used.add(key)
        return value

    def _spec(self, spec: str) -> str:
        """With its own fields filled in, as in "{:.{}f}"."""
        parts = _FORMATTER.parse(spec)
        return "".join(text + ("" if field is None else str(self._value(field))) for text, field, _, _ in parts)

    def _tree(self, value: Any, spec: str, conversion: str | None) -> str:
        leaves, structure = tree.flatten(value, sparse="whole")
        if not any(map(_is_array, leaves)):
            return _escaped(format(_converted(value, conversion), spec))
        fields = [self._field(x, spec, conversion) if _is_array(x) else None for x in leaves]
        if structure.kind is None:
            return str(fields[0])
        marks = [_Text(f"\0{i}\0") if field else leaves[i] for i, field in enumerate(fields)]
        pieces = _layout(structure, marks, sum(map(bool, fields))).split("\0")
        return "".join(str(fields[int(piece)]) if i % 2 else _escaped(piece) for i, piece in enumerate(pieces))

    def _field(self, leaf: Any, spec: str, conversion: str | None) -> str:
        x: Any = lift(leaf) if active_trace() else as_array(leaf)
        if x.dtype == HANDLE:
            raise UnsupportedError("a tg.List cannot be shown in a message; show its arrays, or xs.concatenate()")
        _converted("", conversion)  # a bad conversion or spec is refused now, and not when it runs
        formatted(np.zeros((), x.dtype), spec, conversion == "r")
        number, kind = len(self.operands), "!c" if is_complex(x.dtype) else "!r" if conversion == "r" else ""
        self.operands += [x.real, x.imag] if is_complex(x.dtype) else [x]
        return f"{{{number}{kind}{':' if spec else ''}{spec}}}"


def _layout(structure: tree.Structure, marks: list[Any], count: int) -> str:
    """A container's own text; or its leaves by their paths, if that would hide some or needs real arrays."""
    if not any(tree.sparse_parts(structure)):
        try:
            text = repr(tree.unflatten(structure, marks))
        except (TypeError, ValueError, AttributeError):
            text = ""
        if text.count("\0") == 2 * count:
            return text
    kind = "sparse" if structure.kind is tree.WholeSparse else getattr(structure.kind, "__name__", "")
    paths = (path.removeprefix(".") for path in tree.paths(structure))
    return f"{kind}({', '.join(f'{path}={mark!r}' for path, mark in zip(paths, marks, strict=True))})"
