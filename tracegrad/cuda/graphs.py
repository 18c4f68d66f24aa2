"""CUDA graphs: a stream's launches, copies and cuBLAS calls, recorded once and replayed by one call."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from tracegrad.cuda.devices import Device
from tracegrad.cuda.driver import CaptureError, CudaError, cu
from tracegrad.cuda.streams import Stream


class Graph:
    """Recorded work, with its addresses and arguments fixed; see `capture`.

    It keeps alive its kernels, the blocks that were allocated for its stream or `used_on` it during the capture, and
    what is given to `keep`. Other memory that it uses must outlive it.
    """

    handle: Any = None

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.thread = threading.get_ident()
        self._kept: dict[int, object] = {}

    def __del__(self) -> None:
        if self.handle is not None:
            self.stream.device.discarded.append(("cuGraphExecDestroy", self.handle))

    def __reduce__(self) -> tuple:
        raise TypeError("a CUDA graph cannot be copied or pickled")

    def keep(self, needed: object) -> None:
        self._kept[id(needed)] = needed

    def launch(self, stream: Stream | None = None) -> None:
        """Queues the work, on the stream that it was captured on or in the order of another."""
        if self.handle is None:
            raise CaptureError("This CUDA graph cannot be launched: its capture has not ended, or it failed.")
        home = self.stream
        home.refuse_capture("the launch of another graph")
        if stream is None or stream is home:
            handle = home.prepare()
            with home.workspace_lock:
                cu.cuGraphLaunch(self.handle, handle)
        else:  # its blocks and its workspace are safe only in the order of its own stream
            home.wait(stream)
            self.launch()
            stream.wait(home)


@contextmanager
def capture(stream: Stream) -> Iterator[Graph]:
    """`with capture(stream) as graph:` records what this thread puts on the stream, instead of running it.

    Allocating, loading modules and collecting garbage are allowed meanwhile; no block is reused within the graph.
    Waits and events raise `CaptureError`. An exception abandons the capture, and leaves the stream as it was.
    """
    device = stream.device
    graph = Graph(stream)
    device.collect()
    with device.capture_lock:
        if device.capture is not None:
            raise CaptureError(f"A CUDA graph is already being captured on {device}: end that capture first.")
        try:
            cu.cuStreamBeginCapture(device.recorder, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
            device.capture = graph
            yield graph
        except BaseException:
            with suppress(CudaError):
                cu.cuGraphDestroy(_end(device))
            raise
        recording = _end(device)
    try:
        graph.handle = device.pool.with_room(cu.cuGraphInstantiate, recording, 0)
    finally:
        cu.cuGraphDestroy(recording)


def _end(device: Device) -> Any:
    try:
        device.activate()
        return cu.cuStreamEndCapture(device.recorder)
    finally:
        device.capture = None
