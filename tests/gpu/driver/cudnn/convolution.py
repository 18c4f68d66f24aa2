"""Convolutions, with the limits that NVIDIA lists for each algorithm."""

import ctypes
import itertools
from functools import partial
from typing import NamedTuple

import numpy as np

from tests.gpu.driver import headers
from tests.gpu.driver.calls import put, require
from tests.gpu.driver.cudnn import descriptors
from tests.gpu.driver.cudnn.handles import Work, as_tf32, context, factors

_TRANSFORMS = ("WINOGRAD", "WINOGRAD_NONFUSED", "FFT_TILING", "FFT")
# The algorithms, the one that is guessed to be fastest first. Timing finds the opposite order.
_ALGORITHMS = {
    "FWD": (*_TRANSFORMS, "IMPLICIT_PRECOMP_GEMM", "IMPLICIT_GEMM", "DIRECT", "GEMM"),
    "BWD_DATA": (*_TRANSFORMS, "0", "1"),
    "BWD_FILTER": (*_TRANSFORMS, "3", "0", "1"),
}
_STRUCTS = {"FWD": "Fwd", "BWD_DATA": "BwdData", "BWD_FILTER": "BwdFilter"}
_ATOMIC = ("0", "3")


class Convolved(NamedTuple):
    direction: str
    algorithm: str
    math: str
    summed: np.dtype


class _Problem:
    """The descriptors come as in the calls: two operands, the convolution, the result."""

    def __init__(self, direction, a, b, sliding, result):
        self.direction, self.how = direction, descriptors.sliding(sliding)
        x, w, y = {"FWD": (a, b, result), "BWD_DATA": (result, a, b), "BWD_FILTER": (a, result, b)}[direction]
        self.x, self.w, self.y = descriptors.tensor(x), descriptors.filters(w), descriptors.tensor(y)
        self.dtype, rank, groups = self.x.dtype, len(self.x.shape), self.how.groups
        require(self.dtype == self.w.dtype == self.y.dtype and rank == len(self.how.strides) + 2, "BAD_PARAM")
        require(self.x.shape[1] == self.w.shape[1] * groups and self.w.shape[0] % groups == 0, "BAD_PARAM")
        shape = descriptors.output_shape("cudnnGetConvolutionNdForwardOutputDim", rank, sliding, x, w)
        require(shape == self.y.shape, "BAD_PARAM")
        sums = {"float16": ("float16", "float32"), "float64": ("float64",)}.get(self.dtype.name, ("float32",))
        require(self.how.summed.name in sums, "NOT_SUPPORTED")

    def takes(self, algorithm):
        how, window, is_flat = self.how, self.w.shape[2:], len(self.x.shape) == 4
        if how.summed == np.float16 and algorithm not in ("IMPLICIT_PRECOMP_GEMM", "1", "WINOGRAD_NONFUSED"):
            return False
        if algorithm in ("IMPLICIT_GEMM", "IMPLICIT_PRECOMP_GEMM", "0", "1"):
            return True
        if algorithm == "DIRECT" or max(how.dilations) > 1 or self.dtype.name == "bfloat16":
            return False
        if algorithm in ("GEMM", "3"):
            return is_flat or algorithm == "3"
        if max(how.strides) > 1 or self.dtype == np.float64 or any(map(np.greater_equal, how.padding, window)):
            return False
        if algorithm == "FFT_TILING":
            return max(window) <= (32 if is_flat else 16) and (self.direction != "BWD_FILTER" or window[0] == 1)
        if algorithm == "FFT":
            return is_flat and all(n + 2 * p <= 256 for n, p in zip(self.x.shape[2:], how.padding, strict=True))
        if algorithm == "WINOGRAD":
            return window == (3, 3) and self.direction != "BWD_FILTER"
        return window in ((3, 3), (5, 5))

    def workspace(self, algorithm):
        if algorithm in ("IMPLICIT_GEMM", "0"):
            return 0
        return 1 << 20 if algorithm.startswith(("FFT", "WINOGRAD")) else self.x.nbytes + 100

    def algorithm(self, number):
        name = descriptors.named(number, f"CONVOLUTION_{self.direction}_ALGO_", *_ALGORITHMS[self.direction])
        require(self.takes(name), "NOT_SUPPORTED")
        return name

    def compute(self, a, b):
        """Position by position of the result of the forward direction."""
        how, groups, space = self.how, self.how.groups, tuple(range(3, len(self.x.shape) + 1))
        zeros = [np.zeros(each.shape) for each in (self.x, self.w, self.y)]
        x, w, y = {"FWD": (a, b, zeros[2]), "BWD_DATA": (zeros[0], a, b), "BWD_FILTER": (a, zeros[1], b)}[
            self.direction
        ]
        padded = np.pad(x, [(0, 0), (0, 0), *((p, p) for p in how.padding)])
        xs, ys = (each.reshape(len(each), groups, -1, *each.shape[2:]) for each in (padded, y))
        ws = np.flip(w.reshape(groups, -1, *w.shape[1:]), space if how.flips else ())
        for place in itertools.product(*map(range, y.shape[2:])):
            steps = zip(place, how.strides, how.dilations, w.shape[2:], strict=True)
            under, out = (
                xs[(..., *(slice(i * s, i * s + (k - 1) * d + 1, d) for i, s, d, k in steps))],
                ys[(..., *place)],
            )
            if self.direction == "FWD":
                out += np.einsum(under, [0, 1, 2, *space], ws, [1, 9, 2, *space], [0, 1, 9])
            elif self.direction == "BWD_DATA":
                under += np.einsum("ngo,goc...->ngc...", out, ws)
            else:
                ws += np.einsum("ngo,ngc...->goc...", out, under)
        inside = padded[(..., *(slice(p, p + n) for p, n in zip(how.padding, x.shape[2:], strict=True)))]
        return {"FWD": y, "BWD_DATA": inside, "BWD_FILTER": w}[self.direction]

    def tensors(self):
        x, w, y = self.x, self.w, self.y
        return {"FWD": (x, w, y), "BWD_DATA": (w, y, x), "BWD_FILTER": (x, y, w)}[self.direction]


def _report(problem, algorithms, wanted, count, results, room=float("inf")):
    """Those that fail come last."""
    known, fields = headers.constants(), headers.fields(f"cudnnConvolution{_STRUCTS[problem.direction]}AlgoPerf_t")
    require(wanted >= 1, "BAD_PARAM")
    entries = (type("Performance", (ctypes.Structure,), {"_fields_": fields}) * wanted).from_address(results)
    works = {name: problem.takes(name) and problem.workspace(name) <= room for name in algorithms}
    for entry, name in zip(entries, sorted(algorithms, key=lambda name: not works[name]), strict=False):
        entry.algo = known[f"CUDNN_CONVOLUTION_{problem.direction}_ALGO_{name}"]
        entry.status = known["CUDNN_STATUS_SUCCESS" if works[name] else "CUDNN_STATUS_NOT_SUPPORTED"]
        entry.memory, entry.determinism = problem.workspace(name), name not in _ATOMIC
        entry.mathType = known["CUDNN_TENSOR_OP_MATH" if problem.dtype.itemsize == 2 else "CUDNN_DEFAULT_MATH"]
    put(count, min(wanted, len(algorithms)), ctypes.c_int)


def _guess(direction, machine, handle, a, b, sliding, result, *answer):
    context(machine, handle)
    _report(_Problem(direction, a, b, sliding, result), _ALGORITHMS[direction], *answer)


def _find(direction, machine, handle, a, at_a, b, at_b, sliding, result, at_result, *rest):
    (*answer, workspace, nbytes), problem, work = (
        rest,
        _Problem(direction, a, b, sliding, result),
        Work(machine, handle),
    )
    machine.forbid(machine.captures())  # it waits for the device
    machine.reach(work.stream.end())
    first, second, third = problem.tensors()
    work.read(first, at_a), work.read(second, at_b), work.spoil(at_result, third.nbytes), work.spoil(workspace, nbytes)
    _report(problem, _ALGORITHMS[direction][::-1], *answer, room=nbytes)


def _workspace_size(direction, machine, handle, a, b, sliding, result, algorithm, out):
    context(machine, handle)
    problem = _Problem(direction, a, b, sliding, result)
    put(out, problem.workspace(problem.algorithm(algorithm)))


def _convolve(direction, machine, handle, alpha, a, at_a, b, at_b, sliding, algorithm, *rest):
    workspace, nbytes, beta, result, at_result = rest
    problem, work = _Problem(direction, a, b, sliding, result), Work(machine, handle)
    name, (first, second, third) = problem.algorithm(algorithm), problem.tensors()
    require(nbytes >= problem.workspace(name) and (workspace or not nbytes), "BAD_PARAM")
    blend = factors(problem.dtype, alpha, beta)
    rounded = as_tf32 if problem.dtype == np.float32 and problem.how.math != "FMA_MATH" else np.asarray

    @work.queue
    def _():
        work.spoil(workspace, nbytes)
        values = problem.compute(rounded(work.read(first, at_a)), rounded(work.read(second, at_b)))
        work.write(third, at_result, values, *blend)

    machine.convolved.append(Convolved(direction, name, problem.how.math, problem.how.summed))


for _direction, _word in {"FWD": "Forward", "BWD_DATA": "BackwardData", "BWD_FILTER": "BackwardFilter"}.items():
    globals()[f"cudnnGetConvolution{_word}Algorithm_v7"] = partial(_guess, _direction)
    globals()[f"cudnnFindConvolution{_word}AlgorithmEx"] = partial(_find, _direction)
    globals()[f"cudnnGetConvolution{_word}WorkspaceSize"] = partial(_workspace_size, _direction)
    globals()[f"cudnnConvolution{_word}"] = partial(_convolve, _direction)
