"""Reads what the real library has kept in a descriptor."""

import ctypes
import math
from functools import cache
from types import SimpleNamespace
from typing import NamedTuple

import ml_dtypes
import numpy as np

from tests.gpu.driver import headers
from tests.gpu.driver.calls import require

_DTYPES = {"HALF": np.float16, "BFLOAT16": ml_dtypes.bfloat16, "FLOAT": np.float32, "DOUBLE": np.float64}


@cache
def real():
    from cuda.pathfinder import load_nvidia_dynamic_lib

    return ctypes.CDLL(load_nvidia_dynamic_lib("cudnn").abs_path)


def call_real(name, *arguments):
    function = ctypes.CFUNCTYPE(ctypes.c_int, *headers.parameters(name))((name, real()))
    require(function(*arguments) == 0, "BAD_PARAM")


def named(value, prefix, *names):
    """Which of these enumerators it is."""
    found = [name for name in names if headers.constants()[f"CUDNN_{prefix}{name}"] == value]
    require(found, "BAD_PARAM")
    return found[0]


def dtype_of(value):
    return np.dtype(_DTYPES[named(value, "DATA_", *_DTYPES)])


def _read(name, descriptor, *outputs):
    """An int is passed as it is. For each type, the call fills one and this gives its value."""
    arguments = [output if isinstance(output, int) else output() for output in outputs]
    call_real(name, descriptor, *(x if isinstance(x, int) else ctypes.byref(x) for x in arguments))
    return [x[:] if isinstance(x, ctypes.Array) else x.value for x in arguments if not isinstance(x, int)]


_INT, _INTS, _DOUBLE = ctypes.c_int, ctypes.c_int * 8, ctypes.c_double


class Tensor(NamedTuple):
    dtype: np.dtype
    shape: tuple
    strides: tuple

    @classmethod
    def packed(cls, dtype, shape):
        return cls(dtype, tuple(shape), tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))

    @property
    def nbytes(self):
        return math.prod(self.shape) * self.dtype.itemsize

    def view(self, data):
        return np.ndarray(self.shape, self.dtype, data, strides=[s * self.dtype.itemsize for s in self.strides])


def tensor(descriptor, ranks=(4, 5)):
    kind, rank, shape, strides = _read("cudnnGetTensorNdDescriptor", descriptor, 8, _INT, _INT, _INTS, _INTS)
    require(rank in ranks, "NOT_SUPPORTED")
    return Tensor(dtype_of(kind), tuple(shape[:rank]), tuple(strides[:rank]))


def filters(descriptor):
    kind, layout, rank, shape = _read("cudnnGetFilterNdDescriptor", descriptor, 8, _INT, _INT, _INT, _INTS)
    named(layout, "TENSOR_", "NCHW")
    return Tensor.packed(dtype_of(kind), shape[:rank])


def output_shape(name, rank, *descriptors):
    """By the real library's own arithmetic."""
    shape = _INTS()
    call_real(name, *descriptors, rank, shape)
    return tuple(shape[:rank])


def sliding(descriptor):
    rank, *steps, mode, summed = _read("cudnnGetConvolutionNdDescriptor", descriptor, 3, _INT, *[_INTS] * 3, _INT, _INT)
    (groups,), (kind,) = (_read(f"cudnnGetConvolution{x}", descriptor, _INT) for x in ("GroupCount", "MathType"))
    padding, strides, dilations = (tuple(each[:rank]) for each in steps)
    flips = named(mode, "", "CONVOLUTION", "CROSS_CORRELATION") == "CONVOLUTION"
    return SimpleNamespace(
        padding=padding, strides=strides, dilations=dilations, groups=groups, flips=flips, summed=dtype_of(summed),
        math=math_named(kind),
    )  # fmt: skip


def math_named(value):
    return named(value, "", "DEFAULT_MATH", "TENSOR_OP_MATH", "FMA_MATH")


def pooling(descriptor):
    mode, nans, rank, *steps = _read("cudnnGetPoolingNdDescriptor", descriptor, 3, _INT, _INT, _INT, *[_INTS] * 3)
    mode = named(mode, "POOLING_", "MAX", "AVERAGE_COUNT_INCLUDE_PADDING", "AVERAGE_COUNT_EXCLUDE_PADDING")
    keeps_nans = named(nans, "", "PROPAGATE_NAN", "NOT_PROPAGATE_NAN") == "PROPAGATE_NAN"
    return mode, keeps_nans, *(tuple(each[:rank]) for each in steps)


def response(descriptor):
    """The size, alpha, beta and k."""
    return _read("cudnnGetLRNDescriptor", descriptor, ctypes.c_uint, _DOUBLE, _DOUBLE, _DOUBLE)


def network(descriptor):
    found = _read("cudnnGetRNNDescriptor_v8", descriptor, *[_INT] * 12, ctypes.c_void_p, ctypes.c_uint)
    algo, cell, bias, direction, entry, kind, summed, arithmetic, inputs, hidden, projected, layers, *rest = found
    named(algo, "RNN_ALGO_", "STANDARD"), named(bias, "RNN_", "DOUBLE_BIAS"), named(entry, "", "LINEAR_INPUT")
    require(projected == hidden and dtype_of(summed).itemsize >= 4, "NOT_SUPPORTED")
    return SimpleNamespace(
        cell=named(cell, "", "RNN_RELU", "RNN_TANH", "GRU", "LSTM"),
        directions=1 + (named(direction, "", "UNIDIRECTIONAL", "BIDIRECTIONAL") == "BIDIRECTIONAL"),
        dtype=dtype_of(kind), math=math_named(arithmetic), inputs=inputs, hidden=hidden, layers=layers,
        dropout=rest[0], is_padded=bool(rest[1] & headers.constants()["CUDNN_RNN_PADDED_IO_ENABLED"]),
    )  # fmt: skip


def sequences(descriptor):
    """The tensor, and the lengths."""
    name = "cudnnGetRNNDataDescriptor"
    kind, layout, *shape, lengths, _ = _read(name, descriptor, *[_INT] * 5, 4096, _INT * 4096, _DOUBLE)
    named(layout, "RNN_DATA_LAYOUT_", "SEQ_MAJOR_UNPACKED")
    return Tensor.packed(dtype_of(kind), shape), lengths[: shape[1]]
