"""Reads a kernel's parameters from a user's PTX."""

from __future__ import annotations

import re
from typing import NamedTuple

import numpy as np

from tracegrad.errors import UnsupportedError
from tracegrad.ir.dtypes import DType

_COMMENT_OR_STRING = re.compile(r'//[^\n]*|/\*.*?\*/|"[^"\n]*"', re.DOTALL)
_ENTRY = re.compile(r"\.entry\s+([\w$%]+)\s*\(([^)]*)\)[^{]*\{")
_PARAMETER = re.compile(r"\.param\s+\.([busf])(8|16|32|64)\s*(?:\.ptr[\w\s.]*?\s)?\s*([\w$%]+)")
# Once a check has failed, what earlier kernels should have written is undefined, and may be an index.
_STOP_AFTER_FAILURE = (
    " { .reg .b64 %tracegrad_word; .reg .pred %tracegrad_failed; ld.param.u64 %tracegrad_word, [tracegrad_record];"
    " ld.u64 %tracegrad_word, [%tracegrad_word]; setp.ne.u64 %tracegrad_failed, %tracegrad_word, 0;"
    " @%tracegrad_failed ret; }"
)


class Parameter(NamedTuple):
    name: str
    dtype: DType
    is_untyped: bool  # LLVM declares floats and integers alike as bits


class Entry(NamedTuple):
    name: str
    parameters: list[Parameter]
    ptx: str  # in which the kernel takes the error record last, on the same lines as before


def read_entry(ptx: str, name: str) -> Entry:
    text = _COMMENT_OR_STRING.sub(
        lambda match: match[0] if match[0][0] == '"' else "\n" * match[0].count("\n") or " ", ptx
    )
    entries = {match[1]: match for match in _ENTRY.finditer(text)}
    if name not in entries:
        raise ValueError(f"the PTX has no kernel called {name!r}; it has {', '.join(entries) or 'none'}")
    if re.search(r"\.extern\s+\.shared", text):
        raise UnsupportedError("a kernel is launched with no dynamic shared memory; give its .shared arrays a size")
    entry = entries[name]
    parameters = [_parameter(part.strip(), name) for part in entry[2].split(",") if part.strip()]
    record = f"{', ' if parameters else ''}.param .u64 tracegrad_record"
    parts = text[: entry.end(2)], record, text[entry.end(2) : entry.end()], _STOP_AFTER_FAILURE, text[entry.end() :]
    return Entry(name, parameters, "".join(parts))


def _parameter(text: str, kernel: str) -> Parameter:
    match = _PARAMETER.fullmatch(text)
    if not match or match[1] + match[2] == "f8":
        raise UnsupportedError(f"the kernel {kernel} has the parameter `{text}`; only addresses and numbers are passed")
    kind = {"s": "i", "b": "u"}.get(match[1], match[1])
    return Parameter(match[3], np.dtype(f"{kind}{int(match[2]) // 8}"), match[1] == "b")
