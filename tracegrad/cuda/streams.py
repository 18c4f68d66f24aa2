"""Streams, which run their work in order, and events, which mark a point in one."""

from __future__ import annotations

import threading
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from tracegrad.cuda.driver import CaptureError, cu
from tracegrad.surface import offers

if TYPE_CHECKING:
    from tracegrad.cuda.devices import Device
    from tracegrad.cuda.graphs import Graph

LEGACY_STREAM = 1  # the number of the one that other libraries use unless they are told otherwise
_NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING: no implicit waits for the legacy stream, nor of it for us
_UNTIMED = 2  # CU_EVENT_DISABLE_TIMING

# The stream that `with` has chosen for each device, and the pair that held before.
chosen_streams: ContextVar[tuple[dict[Device, Stream], Any]] = ContextVar("streams", default=({}, None))


def create_handle() -> Any:
    """A new stream of the driver's, on the active device."""
    return cu.cuStreamCreate(_NON_BLOCKING)


class Stream:
    """A queue of work on a device. Within `with stream:` it is `device.stream`.

    `int(stream)` is its number for other libraries, and `foreign` the number of one of theirs: 1 is the legacy default
    stream and 2 the per-thread one, as in DLPack. Use that only to wait and be waited for, since it may be destroyed
    while a pool still remembers it. Ours are recycled instead.
    """

    _owned = False
    __dir__ = offers("is_done record synchronize wait")

    def __init__(self, device: Device, foreign: int | None = None) -> None:
        self.device = device
        device.activate()
        try:
            self.handle = device.spare_streams.pop() if foreign is None else cu.CUstream(foreign)
        except IndexError:
            self.handle = create_handle()
        self._owned = foreign is None
        self.workspace: Any = None  # a library's scratch memory
        self.workspace_lock = threading.RLock()  # keeps other threads' work from between the kernels that share it

    def __del__(self) -> None:
        if self._owned:
            self.device.spare_streams.append(self.handle)

    def __int__(self) -> int:
        return int(self.handle)

    def __repr__(self) -> str:
        return f"<stream {int(self):#x} on {self.device}>"

    def __reduce__(self) -> tuple:
        raise TypeError("a CUDA stream cannot be copied or pickled")

    def __enter__(self) -> Stream:
        outer = chosen_streams.get()
        chosen_streams.set(({**outer[0], self.device: self}, outer))
        return self

    def __exit__(self, *error: object) -> None:
        chosen_streams.set(chosen_streams.get()[1])

    @property
    def capture(self) -> Graph | None:
        """The graph that is recording what this thread puts on this stream."""
        graph = self.device.capture
        return graph if graph is not None and graph.stream is self and graph.thread == threading.get_ident() else None

    def prepare(self, needed: object = None) -> Any:
        """Activates the device and returns the handle to put work on. A graph that records it keeps `needed` alive."""
        cu.cuCtxSetCurrent(self.device.context)
        if self.device.capture is None or (graph := self.capture) is None:
            return self.handle
        graph.keep(needed)
        return self.device.recorder

    def record(self, timing: bool = False) -> Event:
        """An event that happens when the work so far is done. With `timing`, it is a mark for `seconds_since`."""
        self.refuse_capture("an event")
        return Event(self, timing)

    def wait(self, other: Event | Stream) -> None:
        """Holds back later work, but not the host, until an event or a stream's work so far, on any device, is done."""
        if other is not self:
            self.refuse_capture("a wait for another stream")
            event = other.record() if isinstance(other, Stream) else other
            cu.cuStreamWaitEvent(self.prepare(), event.handle, 0)

    def is_done(self) -> bool:
        """Whether the work so far has ended. It does not wait."""
        self.refuse_capture("a question about progress")
        return cu.cuStreamQuery(self.prepare())

    def synchronize(self) -> None:
        """Holds back the host until the work so far is done."""
        self.refuse_capture("a wait by the host")
        cu.cuStreamSynchronize(self.prepare())

    def refuse_capture(self, what: str) -> None:
        if self.capture is not None:
            raise CaptureError(f"A CUDA graph cannot record {what}: do that before or after the capture.")


class Event:
    """The point that a stream had been filled to when this was made; see `Stream.record`."""

    handle: Any = None
    __dir__ = offers("is_done seconds_since synchronize")

    def __init__(self, stream: Stream, timing: bool = False) -> None:
        self.device, self.timing = stream.device, timing
        self.device.collect()
        self.handle = cu.cuEventCreate(0 if timing else _UNTIMED)
        cu.cuEventRecord(self.handle, stream.handle)

    def __del__(self) -> None:
        if self.handle is not None:
            self.device.discarded.append(("cuEventDestroy", self.handle))

    def __reduce__(self) -> tuple:
        raise TypeError("a CUDA event cannot be copied or pickled")

    def is_done(self) -> bool:
        """Whether the event has happened. It does not wait."""
        self.device.activate()
        return cu.cuEventQuery(self.handle)

    def synchronize(self) -> None:
        """Holds back the host until the event has happened."""
        self.device.activate()
        cu.cuEventSynchronize(self.handle)

    def seconds_since(self, start: Event) -> float:
        """The time on the device from `start` to this mark. It waits for both."""
        if not (self.timing and start.timing):
            raise ValueError("only events made by record(timing=True) have a time")
        if self.device is not start.device:
            raise ValueError(f"{start.device} and {self.device} have no clock in common")
        start.synchronize()
        self.synchronize()
        return cu.cuEventElapsedTime(start.handle, self.handle) / 1000
