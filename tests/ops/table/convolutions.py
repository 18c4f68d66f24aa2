"""Convolutions. Each of the three primitives is reached by the derivatives of any."""

import numpy as np

from tests.nn import naive_convolution as naive
from tests.ops.table.entries import entry, real, reseed
from tracegrad import nn

reseed()

OPTIONS = {"stride": (2, 1), "padding": ((1, 0), (1, 1)), "dilation": (1, 2), "groups": 2, "flip": True}
entry(
    "nn.conv",
    lambda x, w, bias: nn.conv(x, w, bias, **OPTIONS),
    *(real(2, 6, 4, 3), real(6, 3, 3, 2), real(6)),
    reference=lambda x, w, bias: naive.conv(x, w, **OPTIONS) + bias[:, None, None],
)
entry(
    "nn.conv_transpose",
    lambda y, w: nn.conv_transpose(y, w, stride=3, padding=1, output_padding=1),
    *(real(2, 2, 3), real(2, 1, 4)),
    reference=lambda y, w: naive.conv_and_gradients(np.zeros((2, 1, 9)), w, y, (3,), ((1, 1),), (1,))[1],
)
