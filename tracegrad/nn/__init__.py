"""Building blocks of neural networks. Each works on traced values, and on plain arrays outside a trace."""

from tracegrad.nn.activations import (
    elu,
    gelu,
    hard_sigmoid,
    leaky_relu,
    log_sigmoid,
    relu,
    sigmoid,
    silu,
    softplus,
)
from tracegrad.nn.batch_normalization import batch_norm
from tracegrad.nn.convolution import conv, conv_transpose
from tracegrad.nn.losses import binary_crossentropy, categorical_crossentropy, one_hot
from tracegrad.nn.normalization import layer_norm, local_response_norm, log_softmax, logsumexp, softmax
from tracegrad.nn.pooling import pool, pool_argmax
from tracegrad.nn.ranking import top_k
from tracegrad.nn.recurrent import gru, lstm, rnn
from tracegrad.nn.recurrent_params import init_recurrent
from tracegrad.nn.sampling import affine_grid, grid_sample, spatial_transform

__all__ = [
    "affine_grid",
    "batch_norm",
    "binary_crossentropy",
    "categorical_crossentropy",
    "conv",
    "conv_transpose",
    "elu",
    "gelu",
    "grid_sample",
    "gru",
    "hard_sigmoid",
    "init_recurrent",
    "layer_norm",
    "leaky_relu",
    "local_response_norm",
    "log_sigmoid",
    "log_softmax",
    "logsumexp",
    "lstm",
    "one_hot",
    "pool",
    "pool_argmax",
    "relu",
    "rnn",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "spatial_transform",
    "top_k",
]
