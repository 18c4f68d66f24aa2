"""The calls for recurrent layers. The weights lie in an order of this file's own, so a caller has to ask.

A reserve starts with the number of a `Tape`. What lies past a sequence's end is NaN in results, and spoils the
gradient of the weights if it is NaN in x.
"""

import ctypes
from dataclasses import dataclass

import numpy as np

from tests.gpu.driver.calls import put, require
from tests.gpu.driver.cudnn import cells, descriptors
from tests.gpu.driver.cudnn.descriptors import Tensor, named
from tests.gpu.driver.cudnn.handles import Work, as_tf32, context
from tests.gpu.simulator import Fault


class OutOfOrder(Fault):
    """A backward call did not get the reserve, or the arrays, of the call that has to come before it."""


@dataclass(eq=False)
class Tape:
    seen: dict
    pull_backs: list | None = None  # after the forward call
    dweights: np.ndarray | None = None  # after the call for the data's gradient, which uses up the rest


def cudnnSetDropoutDescriptor(machine, described, handle, share, states, nbytes, seed):
    context(machine, handle)
    require(described and share == 0 and not states, "NOT_SUPPORTED")
    machine.objects["dropout", described] = share


def _network(machine, handle, described):
    """With `places`, the offset in elements and the columns of each matrix and bias, and the whole `space`."""
    context(machine, handle)
    net, end = descriptors.network(described), 0
    require(("dropout", net.dropout) in machine.objects, "BAD_PARAM")
    net.places, gates = {}, cells.GATES[net.cell]
    for layer in reversed(range(net.layers * net.directions)):
        inputs = net.inputs if layer < net.directions else net.hidden * net.directions
        biases, end = end + 3, end + 3 + 2 * gates * net.hidden
        for number in range(2 * gates):
            columns = inputs if number < gates else net.hidden
            net.places[layer, number] = end, columns, biases + (2 * gates - 1 - number) * net.hidden
            end += net.hidden * columns
    net.space = Tensor.packed(net.dtype, (end,))
    return net


def _parts(net, space):
    return {
        key: (space[matrix : matrix + net.hidden * columns].reshape(-1, columns), space[bias : bias + net.hidden])
        for key, (matrix, columns, bias) in net.places.items()
    }


def cudnnGetRNNWeightSpaceSize(machine, handle, described, out):
    put(out, _network(machine, handle, described).space.nbytes)


def cudnnGetRNNWeightParams(machine, handle, described, layer, nbytes, space, number, *answer):
    net = _network(machine, handle, described)
    require((layer, number) in net.places and nbytes >= net.space.nbytes and all(answer), "BAD_PARAM")
    matrix, _, bias = net.places[layer, number]
    put(answer[1], space + matrix * net.dtype.itemsize), put(answer[3], space + bias * net.dtype.itemsize)


def _temporary_bytes(net, x, is_training):
    states = x.shape[0] * x.shape[1] * net.hidden * net.layers * net.dtype.itemsize
    return 40 + states * (1 + is_training), (24 + states + 64 * (net.math != "FMA_MATH")) * is_training


def _is_training(mode):
    return named(mode, "FWD_MODE_", "INFERENCE", "TRAINING") == "TRAINING"


def cudnnGetRNNTempSpaceSizes(machine, handle, described, mode, x_described, *outs):
    sizes = _temporary_bytes(
        _network(machine, handle, described), descriptors.sequences(x_described)[0], _is_training(mode)
    )
    for out, nbytes in zip(outs, sizes, strict=True):
        put(out, nbytes, ctypes.c_size_t)


class _Call(Work):
    def __init__(self, machine, handle, described, on_device, x_described, y_described, states, spaces, is_training):
        super().__init__(machine, handle)
        net = self.net = _network(machine, handle, described)
        (self.x, self.lengths), (self.y, again) = map(descriptors.sequences, (x_described, y_described))
        steps, batch, _ = self.x.shape
        self.h = Tensor.packed(net.dtype, (net.layers * net.directions, batch, net.hidden))
        require(
            all(descriptors.tensor(each, [3]) == self.h for each in states[: 1 + (net.cell == "LSTM")]), "BAD_PARAM"
        )
        require(self.x == Tensor.packed(net.dtype, (steps, batch, net.inputs)), "BAD_PARAM")
        require(self.y == Tensor.packed(net.dtype, (steps, batch, net.hidden * net.directions)), "BAD_PARAM")
        require(self.lengths == again and net.is_padded and not on_device, "BAD_PARAM")
        require(min(self.lengths) > 0, "EXECUTION_FAILED")
        require(net.dtype.name != "bfloat16", "NOT_SUPPORTED")
        (self.weights, *self._spaces), sizes = spaces[1::2], spaces[::2]
        self._sizes = _temporary_bytes(net, self.x, is_training)
        require(all(map(np.greater_equal, sizes, (net.space.nbytes, *self._sizes))), "BAD_PARAM")
        require(self._spaces[1] or not is_training, "BAD_PARAM")

    def state(self, address):
        return self.read(self.h, address) if address else np.zeros(self.h.shape)

    def write_results(self, tensor, addresses, results):
        """`results` has each sequence's own (x or y, h, c)."""
        self.spoil(self._spaces[0], self._sizes[0])
        whole = np.full(tensor.shape, np.nan)
        for b, (own, _, _) in enumerate(results):
            whole[: len(own), b] = own
        self.write(tensor, addresses[0], whole)
        for k in (1, 2) if self.net.cell == "LSTM" else (1,):
            if addresses[k]:
                self.write(self.h, addresses[k], np.stack([each[k] for each in results], 1))

    def keep(self, tape):
        self.spoil(self._spaces[1], self._sizes[1])
        self._machine.memory.write(self._spaces[1], np.array([self._machine.register(tape)], np.uint64))

    def tape(self, needed, **arrays):
        number = int.from_bytes(self._machine.memory.read(self._spaces[1], self._sizes[1])[:8], "little")
        tape = self._machine.objects.get(number)
        if getattr(tape, needed, None) is None:
            raise OutOfOrder(f"the reserve has no {needed}")
        if changed := [name for name, x in arrays.items() if not np.array_equal(x, tape.seen[name], equal_nan=True)]:
            raise OutOfOrder(f"{changed} differ from those of the forward call")
        return tape


def cudnnRNNForward(machine, handle, described, mode, on_device, x_described, at_x, y_described, at_y, *rest):
    h_described, at_h, at_last_h, c_described, at_c, at_last_c, *spaces = rest
    states, is_training = (h_described, c_described), _is_training(mode)
    call = _Call(machine, handle, described, on_device, x_described, y_described, states, spaces, is_training)
    rounded = as_tf32 if call.net.dtype == np.float32 and call.net.math != "FMA_MATH" else np.asarray

    @call.queue
    def _():
        x, h, c, space = (
            call.read(call.x, at_x),
            call.state(at_h),
            call.state(at_c),
            call.read(call.net.space, call.weights),
        )
        weights = _parts(call.net, rounded(space))
        results = [cells.run(call.net, weights, x[:n, b], h[:, b], c[:, b]) for b, n in enumerate(call.lengths)]
        call.write_results(call.y, (at_y, at_last_h, at_last_c), [result[:3] for result in results])
        if is_training:
            seen = {"x": x, "h": h, "c": c, "weights": space, "y": call.read(call.y, at_y), "lengths": call.lengths}
            call.keep(Tape(seen, pull_backs=[result[3] for result in results]))


def cudnnRNNBackwardData_v8(machine, handle, described, on_device, y_described, at_y, at_dy, x_described, at_dx, *rest):
    h_described, at_h, at_dlast_h, at_dh, c_described, at_c, at_dlast_c, at_dc, *spaces = rest
    call = _Call(
        machine, handle, described, on_device, x_described, y_described, (h_described, c_described), spaces, True
    )

    @call.queue
    def _():
        given = {"y": call.read(call.y, at_y), "h": call.state(at_h), "c": call.state(at_c), "lengths": call.lengths}
        tape = call.tape("pull_backs", weights=call.read(call.net.space, call.weights), **given)
        dy, dh, dc = call.read(call.y, at_dy), call.state(at_dlast_h), call.state(at_dlast_c)
        dweights = np.zeros(call.net.space.shape)
        results = [
            pull_back(dy[:n, b], dh[:, b], dc[:, b], _parts(call.net, dweights))
            for b, (n, pull_back) in enumerate(zip(call.lengths, tape.pull_backs, strict=True))
        ]
        call.write_results(call.x, (at_dx, at_dh, at_dc), results)
        call.keep(Tape(tape.seen, dweights=dweights))


def cudnnRNNBackwardWeights_v8(
    machine, handle, described, mode, on_device, x_described, at_x, h_described, at_h, *rest
):
    y_described, at_y, *spaces = rest
    require(named(mode, "WGRAD_MODE_", "ADD", "SET") == "ADD", "NOT_SUPPORTED")
    call = _Call(machine, handle, described, on_device, x_described, y_described, (h_described,), spaces, True)

    @call.queue
    def _():
        x = call.read(call.x, at_x)
        tape = call.tape("dweights", x=x, h=call.state(at_h), y=call.read(call.y, at_y))
        call.write(call.net.space, call.weights, tape.dweights + 0 * x.sum(), beta=1)
