"""The driver's functions for devices, streams, events, modules and graphs. Each takes the machine, then as in C."""

import ctypes
import re
import threading
from dataclasses import dataclass
from functools import lru_cache

from tests.gpu.driver.headers import constants
from tests.gpu.driver.machine import Capture, Gpu, Point, Refusal, Stream, UseAfterFree
from tests.gpu.simulator import Program

_PTX_VERSIONS = {12: (8, 0), 13: (9, 0)}  # the newest that the first driver of each CUDA takes
_program = lru_cache(maxsize=256)(Program)


@dataclass(eq=False)
class Event:
    gpu: Gpu
    timing: bool
    point: Point | None = None
    time: float = 0.0


@dataclass(eq=False)
class Module:
    gpu: Gpu
    ptx: str
    loaded: bool = True


@dataclass(eq=False)
class Function:
    module: Module
    name: str
    arity: int
    most_threads: int


@dataclass(eq=False)
class Graph:
    gpu: Gpu
    work: list


@dataclass(eq=False)
class Executable:
    graph: Graph
    last: Point | None = None


def put(pointer, value, kind=ctypes.c_uint64):
    kind.from_address(pointer).value = value


def require(condition, status="INVALID_VALUE"):
    if not condition:
        raise Refusal(status)


def _gpu(machine, index):
    require(0 <= index < len(machine.gpus), "INVALID_DEVICE")
    return machine.gpus[index]


def cuDriverGetVersion(machine, out):
    put(out, machine.version, ctypes.c_int)


def cuInit(machine, flags):
    require(flags == 0)
    require(machine.gpus, "NO_DEVICE")
    machine.started = True


def cuDeviceGetCount(machine, out):
    put(out, len(machine.gpus), ctypes.c_int)


def cuDeviceGet(machine, out, index):
    _gpu(machine, index)
    put(out, index, ctypes.c_int)


def cuDeviceGetName(machine, out, length, index):
    name = _gpu(machine, index).name.encode()[: length - 1] + b"\0"
    ctypes.memmove(out, name.ljust(length, b"?"), length)


def cuDeviceGetAttribute(machine, out, attribute, index):
    major, minor = _gpu(machine, index).capability
    known = {"COMPUTE_CAPABILITY_MAJOR": major, "COMPUTE_CAPABILITY_MINOR": minor, "MULTIPROCESSOR_COUNT": 4}
    values = {constants()[f"CU_DEVICE_ATTRIBUTE_{name}"]: value for name, value in known.items()}
    put(out, values[attribute], ctypes.c_int)


def cuDeviceTotalMem(machine, out, index):
    put(out, _gpu(machine, index).capacity)


def cuDeviceCanAccessPeer(machine, out, index, peer):
    put(out, _gpu(machine, index) is not _gpu(machine, peer), ctypes.c_int)


def cuDevicePrimaryCtxRetain(machine, out, index):
    gpu = _gpu(machine, index)
    if not gpu.context:
        gpu.context = machine.register(gpu)
        gpu.streams.append(Stream(gpu, blocking=True))
    put(out, gpu.context)


def cuCtxSetCurrent(machine, context):
    machine.thread.gpu = machine.find(context, Gpu) if context else None


def cuCtxEnablePeerAccess(machine, context, flags):
    gpu, peer = machine.current(), machine.find(context, Gpu)
    require(flags == 0 and peer is not gpu)
    require(peer not in gpu.peers, "PEER_ACCESS_ALREADY_ENABLED")
    gpu.peers.add(peer)


def cuCtxSynchronize(machine):
    streams = machine.current().streams
    machine.forbid([stream.capture for stream in streams if stream.capture])  # whatever the thread and the mode
    _synchronize(machine, *[stream.end() for stream in reversed(streams)])


def _synchronize(machine, *points):
    machine.unsafe()
    machine.counts["synchronizations"] += 1
    for point in points:
        machine.reach(point)


def cuStreamCreate(machine, out, flags):
    require(flags in (0, 1))
    stream = Stream(machine.current(), blocking=flags != constants()["CU_STREAM_NON_BLOCKING"])
    stream.gpu.streams.append(stream)
    put(out, machine.register(stream))


def cuStreamSynchronize(machine, handle):
    _synchronize(machine, machine.uncaptured(machine.stream(handle)).end())


def cuStreamQuery(machine, handle):
    machine.unsafe()
    machine.ask(machine.uncaptured(machine.stream(handle)).end())


def cuStreamWaitEvent(machine, handle, event, flags):
    require(flags == 0)
    stream, event = machine.uncaptured(machine.stream(handle)), machine.find(event, Event)
    if event.point:
        machine.enqueue(stream, event.point)


def cuEventCreate(machine, out, flags):
    require(flags < 4)
    put(out, machine.register(Event(machine.current(), not flags & constants()["CU_EVENT_DISABLE_TIMING"])))


def cuEventDestroy(machine, handle):
    machine.current()
    machine.destroy(handle, Event)


def cuEventRecord(machine, handle, stream):
    event, stream = machine.find(handle, Event), machine.uncaptured(machine.stream(stream))
    require(event.gpu is stream.gpu, "INVALID_HANDLE")

    def happen():
        event.gpu.clock -= 1  # a mark takes no time
        event.time = event.gpu.clock

    machine.enqueue(stream, happen)
    event.point = stream.end()


def cuEventQuery(machine, handle):
    machine.unsafe()
    if point := machine.find(handle, Event).point:
        machine.ask(point)


def cuEventSynchronize(machine, handle):
    _synchronize(machine, *filter(None, [machine.find(handle, Event).point]))


def cuEventElapsedTime(machine, out, start, end):
    start, end = machine.find(start, Event), machine.find(end, Event)
    require(start.timing and end.timing and start.point and end.point and start.gpu is end.gpu, "INVALID_HANDLE")
    machine.ask(start.point)
    machine.ask(end.point)
    put(out, end.time - start.time, ctypes.c_float)


def cuModuleLoadDataEx(machine, out, image, count, options, values):
    gpu, ptx = machine.current(), ctypes.string_at(image).decode()
    machine.unsafe()
    options, values = (ctypes.c_int * count).from_address(options), (ctypes.c_uint64 * count).from_address(values)
    given = dict(zip(options, values, strict=True))

    def refuse(status, why):
        room = given.get(constants()["CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES"], 0) & 0xFFFFFFFF
        log = f"ptxas application ptx input; fatal : {why}".encode()[: room - 1] + b"\0"
        if room:
            ctypes.memmove(given[constants()["CU_JIT_ERROR_LOG_BUFFER"]], log, len(log))
        raise Refusal(status)

    version, target = re.search(r"\.version (\d+)\.(\d+)", ptx), re.search(r"\.target sm_(\d+)(\d)", ptx)
    if not (version and target):
        refuse("INVALID_PTX", "Missing .version or .target directive")
    if tuple(map(int, version.groups())) > _PTX_VERSIONS[machine.version // 1000]:
        refuse("UNSUPPORTED_PTX_VERSION", f"Unsupported {version[0]}")
    if tuple(map(int, target.groups())) > gpu.capability:
        refuse("INVALID_PTX", "SM version specified by .target is higher than that of the device")
    machine.counts["module_loads"] += 1
    put(out, machine.register(Module(gpu, ptx)))


def cuModuleUnload(machine, handle):
    machine.unsafe()
    require(machine.find(handle, Module).gpu is machine.current(), "INVALID_CONTEXT")
    machine.destroy(handle, Module).loaded = False
    machine.counts["module_unloads"] += 1


def cuModuleGetFunction(machine, out, handle, name):
    module, name = machine.find(handle, Module), ctypes.string_at(name).decode()
    require(module.gpu is machine.current(), "INVALID_CONTEXT")
    machine.unsafe()  # this is when the driver loads the code
    entry = re.search(rf"\.entry\s+{re.escape(name)}\s*\(([^)]*)\)([^{{]*)", module.ptx)
    require(entry, "NOT_FOUND")
    bound = re.search(r"\.(?:max|req)ntid\s+(\d+)", entry[2])
    put(out, machine.register(Function(module, name, entry[1].count(".param"), int(bound[1]) if bound else 1024)))


def cuLaunchKernel(machine, handle, blocks, by, bz, threads, ty, tz, shared, stream, table, extra):
    function, stream = machine.find(handle, Function), machine.stream(stream)
    module, name = function.module, function.name
    require(module.loaded and module.gpu is stream.gpu, "INVALID_HANDLE")
    require(0 < blocks < 2**31 and 0 < by < 2**16 and 0 < bz < 2**16 and tz <= 64)
    axes, blocks, threads = ((blocks, by, bz), (threads, ty, tz)), blocks * by * bz, threads * ty * tz
    require(0 < threads <= function.most_threads)
    assert (shared, extra) == (0, 0), "dynamic shared memory is not simulated"
    pointers = (ctypes.c_uint64 * function.arity).from_address(table)
    arguments = [ctypes.c_int64.from_address(pointer).value for pointer in pointers]

    def run():
        if not module.loaded:
            raise UseAfterFree(f"the module of {name} was unloaded before it ran")
        for argument in arguments:
            machine.check_owner(module.gpu, argument, name)
        _program(module.ptx).launch(machine.memory, name, blocks, threads, arguments, axes=axes)

    machine.enqueue(stream, run)
    machine.counts["launches"] += 1
    machine.launched.append((name, blocks, threads))


def cuThreadExchangeStreamCaptureMode(machine, pointer):
    mode = ctypes.c_int.from_address(pointer)
    require(mode.value in (0, 1, 2))
    mode.value, machine.thread.capture_mode = machine.thread.capture_mode, mode.value


def cuStreamBeginCapture(machine, handle, mode):
    stream = machine.stream(handle)
    require(handle > 1, "STREAM_CAPTURE_UNSUPPORTED")
    require(not stream.capture, "ILLEGAL_STATE")
    stream.capture = Capture(threading.get_ident(), mode)


def cuStreamEndCapture(machine, handle, out):
    stream = machine.stream(handle)
    capture = stream.capture
    require(capture, "ILLEGAL_STATE")
    require(capture.mode == 2 or capture.thread == threading.get_ident(), "STREAM_CAPTURE_WRONG_THREAD")
    stream.capture = None
    require(not capture.spoilt, "STREAM_CAPTURE_INVALIDATED")
    put(out, machine.register(Graph(stream.gpu, capture.work)))


def cuGraphInstantiateWithFlags(machine, out, handle, flags):
    graph = machine.find(handle, Graph)
    require(flags == 0 and graph.gpu is machine.current())
    machine.unsafe()
    put(out, machine.register(Executable(graph)))


def cuGraphLaunch(machine, handle, stream):
    executable, stream = machine.find(handle, Executable), machine.uncaptured(machine.stream(stream))
    require(executable.graph.gpu is stream.gpu)
    for work in filter(None, [executable.last, *executable.graph.work]):  # a graph never overlaps itself
        machine.enqueue(stream, work)
    executable.last = stream.end()
    machine.counts["graph_launches"] += 1


def cuGraphDestroy(machine, handle):
    machine.destroy(handle, Graph)


def cuGraphExecDestroy(machine, handle):
    machine.current()
    machine.unsafe()
    machine.destroy(handle, Executable)
