"""The state of a simulated machine with two GPUs, and when its work runs: as late as the driver's rules allow."""

import bisect
import itertools
import threading
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import NamedTuple

from tests.gpu.simulator import Fault, Memory

_handles = itertools.count(0x1000, 16)  # shared by all machines, so that one from an earlier test is never valid
_PATIENCE = 100  # questions about unfinished work, after which it runs, so that polling ends


class Refusal(Exception):
    """A call returns this status, given without its prefix."""


class WrongDevice(Fault):
    """Work on one device touched another's memory."""


class UseAfterFree(Fault):
    """Queued work outlived its module or its pinned memory."""


@dataclass(eq=False)
class Gpu:
    """A device, and also its primary context."""

    name: str
    capability: tuple
    capacity: int = 1 << 30
    used: int = 0
    context: int = 0
    sticky: str | None = None  # what every call returns after a fault
    clock: float = 0.0  # a millisecond for each piece of work
    peers: set = field(default_factory=set)
    streams: list = field(default_factory=list)


@dataclass(eq=False)
class Capture:
    thread: int
    mode: int
    work: list = field(default_factory=list)
    spoilt: bool = False


@dataclass(eq=False)
class Stream:
    gpu: Gpu
    blocking: bool
    queue: deque = field(default_factory=deque)
    finished: int = 0
    questions: int = 0
    capture: Capture | None = None

    def end(self):
        return Point(self, self.finished + len(self.queue))


class Point(NamedTuple):
    stream: Stream
    count: int


class Ranges:
    """Allocations, found by any address within them."""

    def __init__(self):
        self.starts, self.entries = [], {}

    def add(self, start, nbytes, owner):
        bisect.insort(self.starts, start)
        self.entries[start] = nbytes, owner

    def remove(self, start):
        if start not in self.entries:
            raise Refusal("INVALID_VALUE")
        self.starts.remove(start)
        return self.entries.pop(start)

    def owner(self, address, nbytes=1):
        """That of the allocation which holds all these bytes, or None."""
        place = bisect.bisect(self.starts, address) - 1
        if place < 0:
            return None
        size, owner = self.entries[self.starts[place]]
        return owner if address + nbytes <= self.starts[place] + size else None


class _Thread(threading.local):
    gpu = None
    capture_mode = 0


class Machine:
    """What the fixture `gpu` gives. Tests may change `gpus` and `version` before their first call, and read:

    counts      "launches" (a graph's are counted once, at capture), "graph_launches", "copies" and its parts "uploads",
                "downloads", "device_copies" and "peer_copies", "memsets", "products", "synchronizations",
                "allocations", "frees", "pinned_allocations", "module_loads", "module_unloads"
    launched    the name, blocks and threads of each launch
    products    the arguments of each cuBLAS product
    convolved   the direction, algorithm, arithmetic and dtype of sums of each cuDNN convolution
    """

    simulated = True

    def __init__(self):
        self.gpus = [Gpu("Simulated H100", (9, 0)), Gpu("Simulated A100", (8, 0))]
        self.version = 13000
        self.counts, self.launched, self.products, self.convolved = Counter(), [], [], []
        self.memory, self.allocations, self.pinned = Memory(), Ranges(), Ranges()
        self.started = False
        self.objects, self.injected = {}, {}
        self.thread, self.lock = _Thread(), threading.RLock()
        self.raised = None  # a Fault, or a bug in the stand-in, on its way to the test

    def fail(self, call, status, times=1):
        """Makes the next calls of a function return a status, as in `fail("cuMemAlloc", "OUT_OF_MEMORY")`."""
        self.injected[call] = [status] * times

    def live(self, kind):
        """How many handles of a class, given by name, have not been destroyed."""
        return sum(type(thing).__name__ == kind for thing in self.objects.values())

    def register(self, thing):
        handle = next(_handles)
        self.objects[handle] = thing
        return handle

    def find(self, handle, kind):
        if not isinstance(thing := self.objects.get(handle), kind):
            raise Refusal("INVALID_CONTEXT" if kind is Gpu else "INVALID_HANDLE")
        return thing

    def destroy(self, handle, kind):
        thing = self.find(handle, kind)
        del self.objects[handle]
        return thing

    def current(self):
        if self.thread.gpu is None:
            raise Refusal("INVALID_CONTEXT")
        if self.thread.gpu.sticky:
            raise Refusal(self.thread.gpu.sticky)
        return self.thread.gpu

    def stream(self, handle):
        """A stream of the current context. The legacy one also stands for the per-thread ones."""
        gpu = self.current()
        stream = gpu.streams[0] if handle in (0, 1, 2) else self.find(handle, Stream)
        if stream.gpu is not gpu:
            raise Refusal("INVALID_HANDLE")
        return stream

    def captures(self):
        return [stream.capture for gpu in self.gpus for stream in gpu.streams if stream.capture]

    def forbid(self, captures):
        """Refuses the call, and spoils these captures, if there are any."""
        for capture in captures:
            capture.spoilt = True
        if captures:
            raise Refusal("STREAM_CAPTURE_UNSUPPORTED")

    def unsafe(self):
        """The rule for what the driver calls potentially unsafe. The modes are global, thread-local and relaxed."""
        mode, me = self.thread.capture_mode, threading.get_ident()
        if mode != 2:
            self.forbid([c for c in self.captures() if (c.mode != 2 if c.thread == me else c.mode == mode == 0)])

    def uncaptured(self, stream):
        self.forbid([stream.capture] if stream.capture else [])
        return stream

    def enqueue(self, stream, work):
        """`work` is a function, or a `Point` to wait for."""
        if stream.capture:
            if stream.capture.spoilt:
                raise Refusal("STREAM_CAPTURE_INVALIDATED")
            stream.capture.work.append(work)
            return
        legacy, *others = stream.gpu.streams
        if stream.blocking:
            ahead = [other for other in others if other.blocking] if stream is legacy else [legacy]
            stream.queue.extend(other.end() for other in ahead if other.queue)
        stream.queue.append(work)

    def reach(self, point):
        """Runs a stream up to a point, and of the other streams only what that waits for."""
        goals = [point]
        while goals:
            stream, count = goals[-1]
            if stream.gpu.sticky:
                raise Refusal(stream.gpu.sticky)
            if stream.finished >= count:
                goals.pop()
            elif isinstance(work := stream.queue[0], Point) and work.stream.finished < work.count:
                goals.append(work)
            else:
                stream.queue.popleft()
                stream.finished += 1
                if not isinstance(work, Point):
                    self._run(stream.gpu, work)

    def _run(self, gpu, work):
        gpu.clock += 1
        try:
            work()
        except Exception:
            gpu.sticky = "ILLEGAL_ADDRESS"
            raise

    def ask(self, point):
        point.stream.questions += point.stream.finished < point.count
        if point.stream.questions >= _PATIENCE:
            point.stream.questions = 0
            self.reach(point)
        if point.stream.finished < point.count:
            raise Refusal("NOT_READY")

    def finish(self):
        """Runs all that is queued, without counting as a synchronization."""
        with self.lock:
            for gpu in self.gpus:
                for stream in gpu.streams:
                    if not gpu.sticky:
                        self.reach(stream.end())

    def check_owner(self, gpu, address, what):
        if (owner := self.allocations.owner(address)) not in (None, gpu):
            raise WrongDevice(f"{what} on {gpu.name} was given {address:#x}, which is on {owner.name}")
