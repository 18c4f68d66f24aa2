"""Moves trees of arrays between devices."""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np

from tracegrad import tree
from tracegrad.cuda import devices as gpus
from tracegrad.cuda.array import DeviceArray, moved
from tracegrad.cuda.streams import Stream
from tracegrad.errors import TracerError
from tracegrad.ir.dtypes import HANDLE
from tracegrad.trace import Tracer, as_resident, is_dynamic, user_errors


def devices() -> list[str]:
    """The CPU, and then each GPU that can be used: `["cpu", "cuda:0", ...]`."""
    return ["cpu", *map(str, gpus.devices())]


def device_put(values: Any, device: str | None = None) -> Any:
    """The tree `values`, with its arrays on `device`; by default that of `tg.config`, or if that is the CPU, "cuda".

    An array that is there already is not copied, even if it is another library's. Python's numbers and shared variables
    stay as they are.
    """
    with user_errors():
        return _put(values, _chosen(device))


def _chosen(device: str | None) -> gpus.Device | None:
    return None if device == "cpu" else gpus.gpu_or_default(device)


def _put(values: Any, device: gpus.Device | None) -> Any:
    def put(leaf: Any) -> Any:
        if isinstance(leaf, Tracer):
            raise TracerError("a traced function runs on one device; use device_put outside it, or jit(device=...)")
        if type(leaf) in (int, float, complex) or not is_dynamic(leaf) or (array := as_resident(leaf)).dtype == HANDLE:
            return leaf
        return moved(leaf if isinstance(leaf, np.generic) else array, device)

    leaves, structure = tree.flatten(values, sparse="whole")
    return tree.unflatten(structure, map(put, leaves))


def prefetch(batches: Iterable[Any], device: str | None = None, size: int = 2) -> Iterator[Any]:
    """Each tree of `batches`, as `device_put` gives it. The next `size` are copied while the GPU works on this one."""
    if operator.index(size) < 1:
        raise ValueError(f"size must be at least 1, not {size}")
    gpu = _chosen(device)
    return (_put(batch, None) for batch in batches) if gpu is None else _ahead(iter(batches), Stream(gpu), size)


def _ahead(batches: Iterator[Any], copies: Stream, size: int) -> Iterator[Any]:
    def sent(batch: Any) -> Any:
        with user_errors(), copies:
            batch = _put(batch, copies.device)
        arrived = copies.record()
        for leaf in tree.flatten(batch, sparse="whole")[0]:
            if type(leaf) is DeviceArray and leaf.contents.stream is copies:
                leaf.contents.ready = arrived  # so that its user does not wait for the batches after it
        return batch

    on_the_way: deque[Any] = deque()
    try:
        while True:
            on_the_way.extend(map(sent, islice(batches, size + 1 - len(on_the_way))))
            if not on_the_way:
                return
            yield on_the_way.popleft()
    except Exception:
        yield from on_the_way  # the error belongs after them
        raise
