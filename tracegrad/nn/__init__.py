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
from tracegrad.nn.convolution import conv, conv_transpose
from tracegrad.nn.losses import binary_crossentropy, categorical_crossentropy, one_hot
from tracegrad.nn.normalization import layer_norm, log_softmax, logsumexp, softmax
from tracegrad.nn.ranking import top_k
from tracegrad.nn.recurrent import gru, lstm, rnn
from tracegrad.nn.recurrent_params import init_recurrent

__all__ = [
    "binary_crossentropy",
    "categorical_crossentropy",
    "conv",
    "conv_transpose",
    "elu",
    "gelu",
    "gru",
    "hard_sigmoid",
    "init_recurrent",
    "layer_norm",
    "leaky_relu",
    "log_sigmoid",
    "log_softmax",
    "logsumexp",
    "lstm",
    "one_hot",
    "relu",
    "rnn",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "top_k",
]
