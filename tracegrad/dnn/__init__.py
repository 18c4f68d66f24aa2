"""Theano's names and signatures for cuDNN's operations. They work on every device, with or without cuDNN."""

from tracegrad.dnn.convolution import (
    dnn_conv,
    dnn_conv3d,
    dnn_gradinput,
    dnn_gradinput3d,
    dnn_gradweight,
    dnn_gradweight3d,
)
from tracegrad.dnn.layers import (
    dnn_batch_normalization_test,
    dnn_batch_normalization_train,
    dnn_pool,
    dnn_softmax,
    dnn_spatialtf,
)
from tracegrad.dnn.recurrent import RNNBlock
from tracegrad.dnn.versions import version
from tracegrad.pickling import name_publicly

__all__ = [
    "RNNBlock",
    "dnn_batch_normalization_test",
    "dnn_batch_normalization_train",
    "dnn_conv",
    "dnn_conv3d",
    "dnn_gradinput",
    "dnn_gradinput3d",
    "dnn_gradweight",
    "dnn_gradweight3d",
    "dnn_pool",
    "dnn_softmax",
    "dnn_spatialtf",
    "version",
]
__dir__ = __all__.copy
name_publicly(globals())
