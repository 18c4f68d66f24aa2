"""A device's cuDNN handle, and what has been worked out with it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from tracegrad.cuda.devices import Device
from tracegrad.cuda.driver import INSTALL, CudaError, Unavailable
from tracegrad.cuda.streams import Stream
from tracegrad.cudnn import api

MOST_REMEMBERED = 1024

T = TypeVar("T")


class Handle:
    """One thread at a time points it at a stream. Its lock is held for one call, and no other is taken meanwhile."""

    def __init__(self, device: Device, library: api.Library) -> None:
        self.device, self.library = device, library
        self._lock, self._pointer = threading.Lock(), library.create_handle("Create", device)
        self._recent: dict[Hashable, Any] = {}  # the most recently used last

    def queue(self, stream: Stream, name: str, *arguments: Any) -> None:
        target = int(stream.prepare())
        with self._lock:
            self.library.call("SetStream", self._pointer, target)
            self.library.call(name, self._pointer, *arguments)

    def ask(self, name: str, *arguments: Any) -> None:
        """For a call that computes nothing. The handle must not be left on a stream that another thread records."""
        self.queue(self.device.stream, name, *arguments)

    def set_no_dropout(self, descriptor: Any) -> None:
        self.device.activate()
        with self._lock:
            self.library.call("SetDropoutDescriptor", descriptor, self._pointer, 0, None, 0, 0)

    def remembered(self, key: Hashable, make: Callable[[], T]) -> T:
        found = self.recall(key)
        return self.remember(key, make()) if found is None else found

    def recall(self, key: Hashable) -> Any:
        with self._lock:
            if key in self._recent:
                self._recent[key] = self._recent.pop(key)
            return self._recent.get(key)

    def remember(self, key: Hashable, value: T) -> T:
        with self._lock:
            self._recent[key] = value
            if len(self._recent) > MOST_REMEMBERED:
                del self._recent[next(iter(self._recent))]
        return value

    def spare_bytes(self) -> int:
        """What a workspace may take: half of the free memory, since the program's own arrays are still to come."""
        return (self.device.free_memory + self.device.pool.statistics().cached) // 2


def handle_for(device: Device) -> Handle:
    """Raises `Unavailable` if cuDNN is absent, or cannot start there."""
    library = api.library()
    if "cudnn" not in device.libraries:
        with device.capture_lock:  # starting waits for the device
            if "cudnn" not in device.libraries:
                try:
                    device.libraries["cudnn"] = Handle(device, library)
                except CudaError as error:
                    raise Unavailable(
                        f"cuDNN could not start on {device}: {error} If it is for another CUDA, {INSTALL}",
                        error.status,
                    ) from None
    return device.libraries["cudnn"]
