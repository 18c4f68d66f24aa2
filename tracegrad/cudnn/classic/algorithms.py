"""The names of convolution algorithms, in each direction."""

from __future__ import annotations

from typing import NamedTuple

from tracegrad.cudnn.api import Constant


class Direction(NamedTuple):
    call: str
    name: str  # as `algo` has it
    named: dict[str, int]  # the names that stand for one algorithm here. Under another name cuDNN chooses.
    direct: tuple[int, ...]  # those that use no transform, the one that takes the most cases first
    unordered: tuple[int, ...]  # those that add atomically


_BY_IMAGE = Direction(
    "BackwardData",
    "backward_data",
    {
        "none": Constant.CONVOLUTION_BWD_DATA_ALGO_0,
        "fft": Constant.CONVOLUTION_BWD_DATA_ALGO_FFT,
        "fft_tiling": Constant.CONVOLUTION_BWD_DATA_ALGO_FFT_TILING,
        "winograd": Constant.CONVOLUTION_BWD_DATA_ALGO_WINOGRAD,
        "winograd_non_fused": Constant.CONVOLUTION_BWD_DATA_ALGO_WINOGRAD_NONFUSED,
    },
    (Constant.CONVOLUTION_BWD_DATA_ALGO_0, Constant.CONVOLUTION_BWD_DATA_ALGO_1),
    (Constant.CONVOLUTION_BWD_DATA_ALGO_0,),
)
_BY_FILTERS = Direction(
    "BackwardFilter",
    "backward_filter",
    {
        "none": Constant.CONVOLUTION_BWD_FILTER_ALGO_0,
        "small": Constant.CONVOLUTION_BWD_FILTER_ALGO_3,
        "fft": Constant.CONVOLUTION_BWD_FILTER_ALGO_FFT,
        "winograd_non_fused": Constant.CONVOLUTION_BWD_FILTER_ALGO_WINOGRAD_NONFUSED,
    },
    (
        Constant.CONVOLUTION_BWD_FILTER_ALGO_0,
        Constant.CONVOLUTION_BWD_FILTER_ALGO_1,
        Constant.CONVOLUTION_BWD_FILTER_ALGO_3,
    ),
    (Constant.CONVOLUTION_BWD_FILTER_ALGO_0, Constant.CONVOLUTION_BWD_FILTER_ALGO_3),
)
_FORWARD = Direction(
    "Forward",
    "forward",
    {
        "none": Constant.CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM,
        "small": Constant.CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM,
        "large": Constant.CONVOLUTION_FWD_ALGO_GEMM,
        "fft": Constant.CONVOLUTION_FWD_ALGO_FFT,
        "fft_tiling": Constant.CONVOLUTION_FWD_ALGO_FFT_TILING,
        "winograd": Constant.CONVOLUTION_FWD_ALGO_WINOGRAD,
        "winograd_non_fused": Constant.CONVOLUTION_FWD_ALGO_WINOGRAD_NONFUSED,
    },
    (
        Constant.CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM,
        Constant.CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM,
        Constant.CONVOLUTION_FWD_ALGO_GEMM,
    ),
    (),
)
DIRECTIONS = (_BY_IMAGE, _BY_FILTERS, _FORWARD)  # by the role of the result
WITHOUT_TRANSFORMS = ("direct", "small", "large")
