"""A function that writes to its argument changes the caller's array, once it has run without an error."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from tracegrad.cuda import writes
from tracegrad.cuda.array import overlap
from tracegrad.cuda.foreign import as_device_array, is_on_gpu
from tracegrad.errors import TracerError
from tracegrad.ir import Value
from tracegrad.trace.leaves import Varying, is_array_like
from tracegrad.trace.tracer import Tracer

if TYPE_CHECKING:
    from tracegrad.trace.trace import Trace

_OVERLAP = (
    "the function writes to an array that shares memory with one of its arguments, and tracing takes the two to be "
    "apart; pass a copy of one"
)
_MOST_WORK = 100_000  # for NumPy's exact test, which can take exponential time


class Argument:
    """One that was written to, by its position among the graph's inputs."""

    def __init__(self, leaf: Tracer | np.ndarray, position: int) -> None:
        self.leaf, self.position = leaf, position

    def overwrite(self, trace: Trace | None, value: Any) -> None:
        if isinstance(self.leaf, Tracer):
            assert trace
            trace.store(self.leaf, trace.lift(value))
        elif trace:
            raise TracerError(
                "inside a traced function, a plain NumPy array was passed to a function that writes to it; make it "
                "with `import tracegrad.numpy as np`, or pass it to the outer function as an argument"
            )
        else:
            (as_device_array(self.leaf) if is_on_gpu(self.leaf) else self.leaf)[...] = value


def written_arguments(trace: Trace, positions: Mapping[Value, int], captures: Iterable[Any]) -> dict[Argument, Value]:
    given = [(leaf, storage) for leaf, storage in trace.arguments if not isinstance(leaf, Varying)]
    written = {}
    for leaf, storage in given:
        is_written = storage.value is not storage.first
        if isinstance(leaf, Tracer):
            shared = is_written and sum(isinstance(x, Tracer) and x.storage is leaf.storage for x, _ in given) > 1
            if shared or leaf.storage in (trace.outer_storages if is_written else trace.writes):
                raise ValueError(_OVERLAP)
        elif is_written:
            require_writable(leaf, [*(other for other, own in given if own is not storage), *captures])
        if is_written:
            written[Argument(leaf, positions[storage.first])] = storage.value
    return written


def require_writable(target: Any, others: Iterable[Any]) -> None:
    """An argument can take its new contents all at once only if nothing else that the function read can see them."""
    if is_on_gpu(target):
        writes.require_writable(target := as_device_array(target))
        if any(overlap(target, as_device_array(x)) for x in others if is_on_gpu(x)):
            raise ValueError(_OVERLAP)
        return
    if not isinstance(target, np.ndarray):
        raise ValueError(f"the function writes to an argument that is a {type(target).__name__}; pass an ndarray")
    if not target.flags.writeable:
        raise ValueError("assignment destination is read-only: the function writes to an argument that is; pass a copy")
    if _overlaps_itself(target) or any(_overlap(target, x) for x in others if is_array_like(x) and not is_on_gpu(x)):
        raise ValueError(_OVERLAP)


class left_alone:
    """A `with` block that traces a function of `arguments`, which must not write to them through the plain `others`."""

    def __init__(self, arguments: Iterable[Any], others: Iterable[Any]) -> None:
        reached = {_owner(x) for x in others if issubclass(type(x), np.ndarray)}
        self._before = [(x, x.tobytes()) for x in arguments if isinstance(x, np.ndarray) and _owner(x) in reached]

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if error is None and any(x.tobytes() != contents for x, contents in self._before):
            raise ValueError(_OVERLAP)


def _owner(array: Any) -> int:
    while isinstance(array, np.ndarray) and array.base is not None:
        array = array.base
    return id(array)


def _overlap(a: np.ndarray, b: np.ndarray) -> bool:
    try:
        return np.shares_memory(a, b, max_work=_MOST_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _overlaps_itself(array: np.ndarray) -> bool:
    if array.flags.c_contiguous:
        return False
    reach = array.itemsize
    for stride, size in sorted((abs(stride), size) for stride, size in zip(array.strides, array.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += stride * (size - 1)
    return False
