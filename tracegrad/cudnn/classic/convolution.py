"""Convolution and its two gradients, whose calls differ only in their names and in which array is the result."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from tracegrad.cuda import transfers
from tracegrad.cuda.driver import CudaError
from tracegrad.cuda.streams import Stream
from tracegrad.cudnn.api import Constant, Performance, Refused
from tracegrad.cudnn.classic.algorithms import DIRECTIONS, WITHOUT_TRANSFORMS
from tracegrad.cudnn.descriptors import (
    DATA_TYPES,
    Descriptor,
    factor,
    ints,
    math_type,
    planar,
    require_indexable,
    tensor,
)
from tracegrad.cudnn.handles import Handle
from tracegrad.cudnn.routines import Convolve, Plan, Request
from tracegrad.ir.dtypes import accumulator
from tracegrad.ops.convolution import CONVOLUTIONS, FILTERS, OUTPUT

_MODEST_WORKSPACE = 1 << 30
_MOST_RESULTS = 16  # each of at most 8 algorithms may come with tensor cores and without


class _Choice(NamedTuple):
    algo: int
    math: int


def plan(handle: Handle, request: Request) -> Plan:
    routine, dtype = request.routine, request.arrays[0].dtype
    if routine.role == OUTPUT and routine.sliding.precision == dtype == "float16":
        # Few algorithms can sum in float16, and the gradients' long sums would overflow.
        with suppress(Refused):
            return _Planner(handle, request, Constant.DATA_HALF).plan()
    planner = _Planner(handle, request, DATA_TYPES[accumulator(dtype).name])
    try:
        return planner.plan()
    except Refused as refusal:
        raise planner.explained(refusal) from None


class _Planner:
    def __init__(self, handle: Handle, request: Request, sum_type: int) -> None:
        self._handle = handle
        self._routine: Convolve = request.routine
        role, sliding, library = self._routine.role, self._routine.sliding, handle.library
        self._direction, self._name = DIRECTIONS[role], sliding.algos[role] or "guess_on_shape_change"
        self._dtype, rank = request.arrays[0].dtype, len(sliding.strides)
        self._math = math_type(self._dtype, request.allow_tf32)
        *operands, result = (array.shape for array in request.arrays)
        self._shapes = CONVOLUTIONS[role].by_role(operands, result)
        described = [self._describe(i == FILTERS, planar(shape, rank)) for i, shape in enumerate(self._shapes)]
        self._result = described.pop(role)
        self._a, self._b = described
        steps = planar(sliding.padding, rank, 0), planar(sliding.strides, rank), planar(sliding.dilations, rank)
        self._sliding = Descriptor(library, "Convolution").set(
            "SetConvolutionNdDescriptor", max(rank, 2), *map(ints, steps), Constant.CROSS_CORRELATION, sum_type
        )
        self._sliding.set("SetConvolutionGroupCount", sliding.groups)
        self._problem = (self._a, self._b, self._sliding, self._result)
        self._spare = handle.spare_bytes()
        self._sizes = [math.prod(shape) * dtype.itemsize for dtype, shape in request.arrays]
        if sliding.algos[role] is None:  # room for cuDNN to change the arrays' layout, but not to hog the device
            self._spare = min(self._spare, max(_MODEST_WORKSPACE, 2 * sum(self._sizes)))
        self._once = (self._routine, self._dtype, self._shapes[FILTERS], sum_type, self._math)

    def _describe(self, is_filters: bool, shape: Sequence[int]) -> Descriptor:
        if not is_filters:
            return tensor(self._handle.library, self._dtype, shape)
        require_indexable(shape)
        settings = DATA_TYPES[self._dtype.name], Constant.TENSOR_NCHW, len(shape), ints(shape)
        return Descriptor(self._handle.library, "Filter").set("SetFilterNdDescriptor", *settings)

    def plan(self) -> Plan:
        refusal = Refused("No algorithm takes it.")
        for choice in self._candidates():
            try:
                nbytes = self._workspace_bytes(choice)
            except Refused as error:
                refusal = error
                continue
            if self._name.endswith("_once") and not self._handle.recall(self._once):
                self._handle.remember(self._once, choice)
            return self._with(choice.algo, nbytes)
        raise refusal

    def _with(self, algo: int, nbytes: int) -> Plan:
        handle, name, (a, b, sliding, result) = self._handle, f"Convolution{self._direction.call}", self._problem
        one, zero = factor(self._dtype, 1), factor(self._dtype, 0)
        explained = self.explained

        def run(stream: Stream, at: Sequence[int], workspace: int) -> None:
            scratch = (workspace if nbytes else None, nbytes)
            try:
                handle.queue(stream, name, one, a, at[0], b, at[1], sliding, algo, *scratch, zero, result, at[2])
            except Refused as refusal:
                raise explained(refusal) from None

        return Plan(run, nbytes)

    def explained(self, refusal: Refused) -> CudaError:
        """An algorithm that was asked for by name has no substitute."""
        if self._name not in self._direction.named:
            return refusal
        (images, filters, _), sliding = self._shapes, self._routine.sliding
        return CudaError(
            f"cuDNN refuses algo={self._name!r} for the {self._direction.name} convolution of {self._dtype} images "
            f"{images} and filters {filters}, with stride {sliding.strides}, dilation {sliding.dilations} and "
            f"groups={sliding.groups}. {refusal} Name another algorithm, or none.",
            refusal.status,
        )

    def _candidates(self) -> Iterator[_Choice]:
        """The best first. Nothing is searched for until it is needed."""
        direction, name = self._direction, self._name
        is_ordered = self._routine.deterministic or name == "deterministic"
        if name in direction.named:
            if is_ordered and direction.named[name] in direction.unordered:
                raise Refused("Its results vary from run to run, and tg.config.deterministic is set.")
            yield _Choice(direction.named[name], self._math)
            return
        if name.endswith("_once") and (earlier := self._handle.recall(self._once)):
            yield earlier
        # Timings vary, so that another process might choose otherwise and get other bits.
        is_timed = name.startswith("time") and not self._routine.deterministic
        for found in self._timed() if is_timed else self._guessed():
            varies = found.determinism != Constant.DETERMINISTIC or found.algo in direction.unordered
            is_barred = name in WITHOUT_TRANSFORMS and found.algo not in direction.direct
            if not (found.status or is_barred or (is_ordered and varies)):
                # Only for half floats is cuDNN's own choice of arithmetic no loss of precision.
                yield _Choice(found.algo, found.mathType if self._dtype.itemsize == 2 else self._math)
        for algo in direction.direct:  # the heuristics are known to leave out some that work
            if not (is_ordered and algo in direction.unordered):
                yield _Choice(algo, self._math)

    def _workspace_bytes(self, choice: _Choice) -> int:
        """Leaves the descriptor set for this choice."""
        nbytes = ctypes.c_size_t()
        self._sliding.set("SetConvolutionMathType", choice.math)
        call = f"GetConvolution{self._direction.call}WorkspaceSize"
        self._handle.ask(call, *self._problem, choice.algo, ctypes.byref(nbytes))
        if nbytes.value > self._spare:
            raise Refused(f"It needs a workspace of {nbytes.value:,} bytes, and {self._spare:,} can be spared.")
        return nbytes.value

    def _ranked(self, call: str, before: Sequence[Any], after: Sequence[Any] = ()) -> list[Performance]:
        count, found = ctypes.c_int(), (Performance * _MOST_RESULTS)()
        self._sliding.set("SetConvolutionMathType", self._math)
        with suppress(Refused):
            self._handle.ask(call, *before, len(found), ctypes.byref(count), found, *after)
            return found[: count.value]
        return []

    def _guessed(self) -> list[Performance]:
        return self._ranked(f"GetConvolution{self._direction.call}Algorithm_v7", self._problem)

    def _timed(self) -> list[Performance]:
        """On arrays of zeros from the pool, with a workspace for the greediest algorithm that has room."""
        device, guessed, needs = self._handle.device, self._guessed(), [0]
        for found in guessed:
            with suppress(Refused):
                needs.append(self._workspace_bytes(_Choice(found.algo, self._math)))
        try:
            a, b, result, workspace = blocks = [device.pool.allocate(nbytes) for nbytes in (*self._sizes, max(needs))]
        except MemoryError:
            return guessed
        for block in blocks[:2]:
            transfers.memset(device.stream, block.address, 0, block.nbytes)
        arrays = (self._a, a.address, self._b, b.address, self._sliding, self._result, result.address)
        with device.capture_lock:  # the search waits for the device, which would spoil another thread's capture
            call = f"FindConvolution{self._direction.call}AlgorithmEx"
            return self._ranked(call, arrays, (workspace.address, workspace.nbytes))
