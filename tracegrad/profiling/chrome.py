"""A profile in the Trace Event Format: complete events, in microseconds, which nest by their times on one track."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Sequence
from typing import Any

from tracegrad.files import replacing
from tracegrad.profiling.readings import Span
from tracegrad.profiling.rows import KernelRow

_COMPILING, _RUNNING = 1, 2


def write_trace(
    path: str | os.PathLike[str],
    name: str,
    device: str,
    stages: Sequence[tuple[tuple[str, ...], Span]],
    kernels: Sequence[KernelRow],
) -> None:
    """The run starts where the compilation ends."""
    start = min(span.start for _, span in stages)
    events = [_slice(names[-1], "compile", _COMPILING, span, start, {}) for names, span in stages]
    compiled = max(span.start + span.seconds for _, span in stages) - start
    events += _kernel_events(kernels, min((span.start for row in kernels for span in row.spans), default=0) - compiled)
    events.sort(key=lambda event: (event["ts"], -event["dur"]))
    labels = [("process_name", 0, name), ("thread_name", _COMPILING, "compiling"), ("thread_name", _RUNNING, device)]
    names = [{"name": kind, "ph": "M", "pid": 1, "tid": track, "args": {"name": x}} for kind, track, x in labels]
    with replacing(path) as file:
        file.write(json.dumps({"traceEvents": [*names, *events], "displayTimeUnit": "ns"}).encode())


def _kernel_events(kernels: Sequence[KernelRow], zero: float) -> Iterator[dict[str, Any]]:
    for row in kernels:
        lines = [f"{line.file}:{line.line}  {line.text}" for line in row.lines]
        details = {"calls": row.calls, "seconds": row.seconds, "bytes": row.bytes, "flops": row.flops, "lines": lines}
        for number, span in enumerate(row.spans):
            launch = {"launch": span.launch} if span.launch else {}
            yield _slice(row.description, row.kind, _RUNNING, span, zero, launch if number else details | launch)


def _slice(name: str, category: str, track: int, span: Span, zero: float, details: dict[str, Any]) -> dict[str, Any]:
    # Both ends are rounded, so that an event stays inside the one around it.
    start, end = (round((moment - zero) * 1e6, 3) for moment in (span.start, span.start + span.seconds))
    times = {"ts": start, "dur": round(end - start, 3)}
    return {"name": name, "cat": category, "ph": "X", "pid": 1, "tid": track, **times, "args": details}
