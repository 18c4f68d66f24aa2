"""cuDNN's C interface, bound with ctypes: `library().call(name, ...)` succeeds or raises."""

from __future__ import annotations

import ctypes
from ctypes import c_double, c_float, c_int, c_size_t, c_uint, c_ulonglong, c_void_p
from enum import IntEnum
from functools import cache
from typing import Any

from tracegrad.configuration import config
from tracegrad.cuda.bindings import Bindings
from tracegrad.cuda.driver import INSTALL, CudaError, Unavailable, out_of_memory


class Refused(CudaError):
    """cuDNN cannot do a case that it is meant for. Nothing was spoilt, so other kernels can."""


class Needless(Refused):
    """The case is none that cuDNN is meant for, such as an empty array. Not even "require" makes this an error."""


class Constant(IntEnum):
    """The names in the headers, less "CUDNN_"."""

    DATA_FLOAT = 0
    DATA_DOUBLE = 1
    DATA_HALF = 2
    DATA_BFLOAT16 = 9
    DEFAULT_MATH = 0
    TENSOR_OP_MATH = 1
    FMA_MATH = 3
    TENSOR_NCHW = 0
    CROSS_CORRELATION = 1
    DETERMINISTIC = 1
    PROPAGATE_NAN = 1
    CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM = 0
    CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM = 1
    CONVOLUTION_FWD_ALGO_GEMM = 2
    CONVOLUTION_FWD_ALGO_FFT = 4
    CONVOLUTION_FWD_ALGO_FFT_TILING = 5
    CONVOLUTION_FWD_ALGO_WINOGRAD = 6
    CONVOLUTION_FWD_ALGO_WINOGRAD_NONFUSED = 7
    CONVOLUTION_BWD_DATA_ALGO_0 = 0
    CONVOLUTION_BWD_DATA_ALGO_1 = 1
    CONVOLUTION_BWD_DATA_ALGO_FFT = 2
    CONVOLUTION_BWD_DATA_ALGO_FFT_TILING = 3
    CONVOLUTION_BWD_DATA_ALGO_WINOGRAD = 4
    CONVOLUTION_BWD_DATA_ALGO_WINOGRAD_NONFUSED = 5
    CONVOLUTION_BWD_FILTER_ALGO_0 = 0
    CONVOLUTION_BWD_FILTER_ALGO_1 = 1
    CONVOLUTION_BWD_FILTER_ALGO_FFT = 2
    CONVOLUTION_BWD_FILTER_ALGO_3 = 3
    CONVOLUTION_BWD_FILTER_ALGO_WINOGRAD_NONFUSED = 5
    POOLING_MAX = 0
    POOLING_AVERAGE_COUNT_INCLUDE_PADDING = 1
    POOLING_AVERAGE_COUNT_EXCLUDE_PADDING = 2
    SOFTMAX_ACCURATE = 1
    SOFTMAX_LOG = 2
    SOFTMAX_MODE_CHANNEL = 1
    BATCHNORM_PER_ACTIVATION = 0
    BATCHNORM_SPATIAL = 1
    LRN_CROSS_CHANNEL_DIM1 = 0
    SAMPLER_BILINEAR = 0
    RNN_ALGO_STANDARD = 0
    RNN_RELU = 0
    RNN_TANH = 1
    LSTM = 2
    GRU = 3
    RNN_DOUBLE_BIAS = 2
    UNIDIRECTIONAL = 0
    BIDIRECTIONAL = 1
    LINEAR_INPUT = 0
    RNN_PADDED_IO_ENABLED = 1
    RNN_DATA_LAYOUT_SEQ_MAJOR_UNPACKED = 0
    FWD_MODE_INFERENCE = 0
    FWD_MODE_TRAINING = 1
    WGRAD_MODE_ADD = 0
    STATUS_INTERNAL_ERROR = 4000  # lower statuses say that a call did not start
    STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED = 4003
    STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED = 4004


class Performance(ctypes.Structure):
    """What is guessed or measured of a convolution's algorithm. The three directions' structs are alike."""

    _fields_ = (
        ("algo", c_int),
        ("status", c_int),
        ("time", c_float),
        ("memory", c_size_t),
        ("determinism", c_int),
        ("mathType", c_int),
        ("reserved", c_int * 3),
    )


_TYPES = {"p": c_void_p, "i": c_int, "u": c_uint, "z": c_size_t, "q": c_ulonglong, "f": c_float, "d": c_double}
_DESCRIPTORS = ("Tensor", "Filter", "Convolution", "Pooling", "LRN", "SpatialTransformer", "Dropout", "RNN", "RNNData")
_DIRECTIONS = ("Forward", "BackwardData", "BackwardFilter")
# The parameters of the functions that return a status, by their names less "cudnn".
_PARAMETERS = {
    "Create": "p",
    "SetStream": "pp",
    **{f"{verb}{kind}Descriptor": "p" for kind in _DESCRIPTORS for verb in ("Create", "Destroy")},
    "SetTensorNdDescriptor": "piipp",
    "SetFilterNdDescriptor": "piiip",
    "SetConvolutionNdDescriptor": "pipppii",
    "SetConvolutionGroupCount": "pi",
    "SetConvolutionMathType": "pi",
    **{f"GetConvolution{way}Algorithm_v7": "p pppp ipp" for way in _DIRECTIONS},
    **{f"FindConvolution{way}AlgorithmEx": "p pp pp p pp ipp pz" for way in _DIRECTIONS},
    **{f"GetConvolution{way}WorkspaceSize": "p pppp ip" for way in _DIRECTIONS},
    **{f"Convolution{way}": "p p pp pp pi pz p pp" for way in _DIRECTIONS},
    "SetPoolingNdDescriptor": "piiippp",
    "PoolingForward": "pp p pp p pp",
    "PoolingBackward": "pp p pp pp pp p pp",
    "SoftmaxForward": "pii p pp p pp",
    "SoftmaxBackward": "pii p pp pp p pp",
    "DeriveBNTensorDescriptor": "ppi",
    "BatchNormalizationForwardTraining": "pi pp pp pp ppp dpp d pp",
    "BatchNormalizationForwardInference": "pi pp pp pp ppppp d",
    "BatchNormalizationBackward": "pi pppp pp pp pp pppp d pp",
    "SetLRNDescriptor": "puddd",
    "LRNCrossChannelForward": "ppi p pp p pp",
    "LRNCrossChannelBackward": "ppi p pp pp pp p pp",
    "SetSpatialTransformerNdDescriptor": "piiip",
    "SpatialTfGridGeneratorForward": "pp pp",
    "SpatialTfGridGeneratorBackward": "pp pp",
    "SpatialTfSamplerForward": "pp p pp p p pp",
    "SpatialTfSamplerBackward": "pp p pp p pp p pp p p p",
    "SetDropoutDescriptor": "pp f pz q",
    "SetRNNDescriptor_v8": "p iiiii iii iiii pu",
    "SetRNNDataDescriptor": "p ii iii pp",
    "GetRNNWeightSpaceSize": "pp p",
    "GetRNNWeightParams": "pp i zp i pp pp",
    "GetRNNTempSpaceSizes": "pp ip pp",
    "RNNForward": "pp ip pp pp ppp ppp zp zp zp",
    "RNNBackwardData_v8": "pp p ppp pp pppp pppp zp zp zp",
    "RNNBackwardWeights_v8": "pp ip pp pp pp zp zp zp",
}
# The result's type, and the parameters'.
PROTOTYPES: dict[str, tuple[Any, list[Any]]] = {
    **{name: (c_int, [_TYPES[code] for code in codes.replace(" ", "")]) for name, codes in _PARAMETERS.items()},
    "GetVersion": (c_size_t, []),
    "GetErrorString": (ctypes.c_char_p, [c_int]),
    "GetLastErrorString": (None, [c_void_p, c_size_t]),
}
_OUT_OF_MEMORY = (
    Constant.STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED,
    Constant.STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED,
)


class Library(Bindings):
    title = "cuDNN"
    prototypes = PROTOTYPES

    def __init__(self, dll: Any) -> None:
        super().__init__(dll)
        self.version: int = self._bind("GetVersion")()
        if self.version // 10000 != 9:
            raise Unavailable(f"This cuDNN has the version number {self.version}, but cuDNN 9 is needed: {INSTALL}")
        self.functions = {name: self._bind(name) for name in PROTOTYPES}

    def failure(self, name: str, status: int) -> Exception:
        detail = ctypes.create_string_buffer(512)
        self.functions["GetLastErrorString"](detail, len(detail))
        if status in _OUT_OF_MEMORY:
            return out_of_memory(f"cudnn{name}")
        word, reason = self.functions["GetErrorString"](status).decode(), detail.value.decode(errors="replace").strip()
        kind = Refused if status < Constant.STATUS_INTERNAL_ERROR else CudaError
        return kind(f"cudnn{name} failed with {word}{f' ({reason})' if reason else ''}.", word)


def library() -> Library:
    if config.cudnn == "off":
        raise Unavailable('cuDNN is switched off: set tg.config.cudnn to "auto" or "require".')
    return _loaded()


@cache
def _loaded() -> Library:
    return Library(_open_library())


def _open_library() -> ctypes.CDLL:
    return Library.open()
