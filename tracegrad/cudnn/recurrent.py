"""Recurrent layers. Each call copies the weights into cuDNN's own layout, so that ours is the same on every device."""

from __future__ import annotations

import ctypes
import dataclasses
import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, islice
from typing import Any, NamedTuple

from tracegrad.cuda import transfers
from tracegrad.cuda.streams import Stream
from tracegrad.cudnn.api import Constant, Needless, Refused
from tracegrad.cudnn.descriptors import DATA_TYPES, Descriptor, ints, math_type, require_indexable, tensor
from tracegrad.cudnn.handles import Handle
from tracegrad.cudnn.routines import Array, Plan, Recur, Request
from tracegrad.ir.dtypes import DType, accumulator

# cuDNN has the gates in our order.
_GATES = {"rnn_relu": 1, "rnn_tanh": 1, "gru": 3, "lstm": 4}
_CELLS = {"rnn_relu": Constant.RNN_RELU, "rnn_tanh": Constant.RNN_TANH, "gru": Constant.GRU, "lstm": Constant.LSTM}
_ZERO = ctypes.pointer(ctypes.c_double(0))  # in any dtype
_ALIGNMENT = 256


class _Piece(NamedTuple):
    """Bytes of one of our weights, and where they lie in cuDNN's weight space."""

    weight: int
    start: int
    place: int
    nbytes: int


class _Network:
    """What does not depend on the batch."""

    def __init__(self, handle: Handle, routine: Recur, dtype: DType, inputs: int, math: int) -> None:
        self.handle, self._routine, self._dtype, self._inputs = handle, routine, dtype, inputs
        self._no_dropout = Descriptor(handle.library, "Dropout")
        handle.set_no_dropout(self._no_dropout)
        self.descriptor = Descriptor(handle.library, "RNN").set(
            "SetRNNDescriptor_v8",
            *(Constant.RNN_ALGO_STANDARD, _CELLS[routine.cell], Constant.RNN_DOUBLE_BIAS),
            Constant.BIDIRECTIONAL if routine.directions == 2 else Constant.UNIDIRECTIONAL,
            *(Constant.LINEAR_INPUT, DATA_TYPES[dtype.name], DATA_TYPES[accumulator(dtype).name], math),
            *ints([inputs, routine.hidden, routine.hidden, routine.layers]),  # to project to `hidden` is not to project
            *(self._no_dropout, Constant.RNN_PADDED_IO_ENABLED),
        )
        nbytes = ctypes.c_size_t()
        handle.ask("GetRNNWeightSpaceSize", self.descriptor, ctypes.byref(nbytes))
        self.weight_bytes = nbytes.value
        self.pieces = _joined(sorted(self._ask_for_pieces()))

    def _ask_for_pieces(self) -> Iterator[_Piece]:
        routine, handle, gates = self._routine, self.handle, _GATES[self._routine.cell]
        space = handle.device.pool.allocate(self.weight_bytes)
        described = [Descriptor(handle.library, "Tensor") for _ in range(2)]
        matrix, bias, vector_bytes = ctypes.c_void_p(), ctypes.c_void_p(), routine.hidden * self._dtype.itemsize
        found = described[0], ctypes.byref(matrix), described[1], ctypes.byref(bias)
        for layer in range(routine.layers * routine.directions):
            inputs = self._inputs if layer < routine.directions else routine.hidden * routine.directions
            for number in range(2 * gates):
                of_state, gate = divmod(number, gates)
                asked = self.descriptor, layer, self.weight_bytes, space.address, number
                handle.ask("GetRNNWeightParams", *asked, *found)
                if not (matrix.value and bias.value):
                    raise Refused(f"cuDNN has no place for weight {number} of layer {layer}.")
                nbytes = vector_bytes * (routine.hidden if of_state else inputs)
                yield _Piece(4 * layer + of_state, gate * nbytes, matrix.value - space.address, nbytes)
                yield _Piece(4 * layer + 2 + of_state, gate * vector_bytes, bias.value - space.address, vector_bytes)

    def sequences(self, shape: Sequence[int], lengths: Sequence[int] | None) -> Descriptor:
        require_indexable(shape)
        return Descriptor(self.handle.library, "RNNData").set(
            "SetRNNDataDescriptor",
            *(DATA_TYPES[self._dtype.name], Constant.RNN_DATA_LAYOUT_SEQ_MAJOR_UNPACKED, *shape),
            *(ints(lengths or [shape[0]] * shape[1]), _ZERO),
        )

    def temporary_bytes(self, mode: int, x: Descriptor) -> tuple[int, int]:
        """Of the workspace, and of the reserve."""
        work, reserve = ctypes.c_size_t(), ctypes.c_size_t()
        self.handle.ask("GetRNNTempSpaceSizes", self.descriptor, mode, x, ctypes.byref(work), ctypes.byref(reserve))
        return work.value, reserve.value

    def pack(self, stream: Stream, space: int, weights: Sequence[int]) -> None:
        if sum(piece.nbytes for piece in self.pieces) < self.weight_bytes:
            transfers.memset(stream, space, 0, self.weight_bytes)
        for weight, start, place, nbytes in self.pieces:
            transfers.copy(stream, space + place, weights[weight] + start, nbytes)

    def unpack(self, stream: Stream, space: int, weights: Sequence[int]) -> None:
        for weight, start, place, nbytes in self.pieces:
            transfers.copy(stream, weights[weight] + start, space + place, nbytes)


def _joined(pieces: Sequence[_Piece]) -> list[_Piece]:
    """Gates that lie side by side take one copy."""
    joined = [pieces[0]]
    for piece in pieces[1:]:
        last = joined[-1]
        if (piece.weight, piece.place) == (last.weight, last.place + last.nbytes):
            joined[-1] = last._replace(nbytes=last.nbytes + piece.nbytes)
        else:
            joined.append(piece)
    return joined


def _network(handle: Handle, routine: Recur, x: Array, allow_tf32: bool) -> _Network:
    key = dataclasses.replace(routine, stage="", has_lengths=False), x.dtype, x.shape[2], math_type(x.dtype, allow_tf32)
    return handle.remembered(key, lambda: _Network(handle, *key))


def reserve_bytes(handle: Handle, routine: Recur, x: Array) -> int:
    """The result of the stage "measure". It is enough whether or not TF32 is allowed later."""
    if 0 in x.shape:
        raise Needless("An array is empty.")

    def ask() -> int:
        networks = {_network(handle, routine, x, allow_tf32) for allow_tf32 in (False, True)}
        sizes = (each.temporary_bytes(Constant.FWD_MODE_TRAINING, each.sequences(x.shape, None)) for each in networks)
        return max(1, *(reserve for _, reserve in sizes))

    return handle.remembered((routine, x), ask)


def plan(handle: Handle, request: Request) -> Plan:
    calls = _Calls(handle, request)
    return Plan(calls.forward if request.routine.stage in ("inference", "training") else calls.backward, calls.nbytes)


class _Calls:
    """The workspace has cuDNN's own, the weight space, and for a gradient a copy of the reserve and a second space.

    No lengths are passed in device memory: since 8.9.1 cuDNN takes them from the descriptors.
    """

    def __init__(self, handle: Handle, request: Request) -> None:
        routine, x = request.routine, request.arrays[0]
        self._handle, self._stage = handle, routine.stage
        self._network = _network(handle, routine, x, request.allow_tf32)
        self._states, self._weights = 1 + (routine.cell == "lstm"), 4 * routine.layers * routine.directions
        self._x = self._network.sequences(x.shape, request.lengths)
        self._y = self._network.sequences((*x.shape[:2], routine.directions * routine.hidden), request.lengths)
        self._h = tensor(handle.library, *request.arrays[1])
        self._mode = Constant.FWD_MODE_INFERENCE if routine.stage == "inference" else Constant.FWD_MODE_TRAINING
        self._work_bytes, self._reserve_bytes = self._network.temporary_bytes(self._mode, self._x)
        kept = sum(math.prod(array.shape) for array in request.arrays if array.dtype == "uint8")
        if self._reserve_bytes > kept:
            raise Refused(f"cuDNN asked for a reserve of {kept:,} bytes, and then for {self._reserve_bytes:,}.")
        space = self._network.weight_bytes
        more = {"data": [self._reserve_bytes], "weights": [self._reserve_bytes, space]}.get(routine.stage, [])
        parts = (-(-nbytes // _ALIGNMENT) * _ALIGNMENT for nbytes in (self._work_bytes, space, *more))
        *self._offsets, self.nbytes = accumulate(parts, initial=0)

    def _take_states(self, addresses: Iterator[int]) -> list[Any]:
        """h, and c or None."""
        return [*islice(addresses, self._states), None][:2]

    def _start(self, stream: Stream, addresses: Iterator[int], workspace: int) -> tuple[Any, ...]:
        x, (h, c) = next(addresses), self._take_states(addresses)
        self._network.pack(stream, workspace + self._offsets[1], [*islice(addresses, self._weights)])
        return x, h, c, next(addresses)

    def _spaces(self, weights: int, work: int, reserve: int | None) -> tuple[Any, ...]:
        return self._network.weight_bytes, weights, self._work_bytes, work, self._reserve_bytes, reserve

    def forward(self, stream: Stream, addresses: Sequence[int], workspace: int) -> None:
        remaining, (work, weights) = iter(addresses), (workspace + offset for offset in self._offsets)
        x, h, c, y = self._start(stream, remaining, workspace)
        last_h, last_c = self._take_states(remaining)
        self._handle.queue(
            *(stream, "RNNForward", self._network.descriptor, self._mode, None, self._x, x, self._y, y),
            *(self._h, h, last_h, self._h, c, last_c, *self._spaces(weights, work, next(remaining, None))),
        )

    def backward(self, stream: Stream, addresses: Sequence[int], workspace: int) -> None:
        remaining, network = iter(addresses), self._network
        work, weights, reserve, *gradients = (workspace + offset for offset in self._offsets)
        x, h, c, y = self._start(stream, remaining, workspace)
        # The first call changes the reserve, which another pullback of the same forward call may still need.
        transfers.copy(stream, reserve, next(remaining), self._reserve_bytes)
        dy, (dlast_h, dlast_c) = next(remaining), self._take_states(remaining)
        dx, (dh, dc) = next(remaining), self._take_states(remaining)
        self._handle.queue(
            *(stream, "RNNBackwardData_v8", network.descriptor, None, self._y, y, dy, self._x, dx),
            *(self._h, h, dlast_h, dh, self._h, c, dlast_c, dc, *self._spaces(weights, work, reserve)),
        )
        if self._stage == "weights":
            transfers.memset(stream, gradients[0], 0, network.weight_bytes)  # cuDNN can only add to them
            self._handle.queue(
                *(stream, "RNNBackwardWeights_v8", network.descriptor, Constant.WGRAD_MODE_ADD, None),
                *(self._x, x, self._h, h, self._y, y, *self._spaces(gradients[0], work, reserve)),
            )
            network.unpack(stream, gradients[0], [*remaining])
