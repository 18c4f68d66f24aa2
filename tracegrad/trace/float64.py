"""Finds float64 that the user may not have meant, for `tg.config.warn_float64`."""

from __future__ import annotations

import warnings
from typing import Any

from tracegrad.configuration import config
from tracegrad.errors import locate
from tracegrad.ir import Graph
from tracegrad.ir.dtypes import FLOAT64, real_dtype
from tracegrad.ir.graph import Node, Value

_shown: dict[str, dict[Any, Any]] = {}  # by file, for Python to show each warning once a line


def report_float64(graph: Graph) -> None:
    if (node := _first_wide(graph)) is None:
        return
    message = (
        f"this computes in float64, and tg.config.warn_float64 is {config.warn_float64!r}; "
        "convert arrays and NumPy scalars with .astype(np.float32), and set tg.config.default_float for new arrays"
    )
    file, line = node.origin.file, node.origin.line
    if config.warn_float64 == "raise":
        raise locate(TypeError(message), str(node.origin))
    warnings.warn_explicit(message, RuntimeWarning, file, line, registry=_shown.setdefault(file, {}))


def _first_wide(graph: Graph) -> Node | None:
    """Only what leaves its line counts: some functions work in float64 on the way to a narrower result.

    Python's own floats are float64 scalars, so a scalar counts only if it comes from an array.
    """
    users, results, wide = graph.users(), set(graph.outputs), set[Value]()
    for node in graph.nodes:
        for inner in node.graphs:
            if (found := _first_wide(inner)) and found.origin[:2] != node.origin[:2]:
                return found
        is_from_array = any(x in wide or (x.shape and _is_double(x)) for x in node.inputs)
        for value in node.outputs:
            if _is_double(value) and (value.shape or is_from_array):
                wide.add(value)
                if value in results or any(user.origin[:2] != node.origin[:2] for user in users.get(value, ())):
                    return node
    return None


def _is_double(value: Value) -> bool:
    return real_dtype(value.dtype) == FLOAT64
