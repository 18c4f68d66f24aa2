"""Building blocks of neural networks. Each works on traced values, and on plain arrays outside a trace."""

from tracegrad.nn.activations import (
    elu,
    gelu,
    hard_sigmoid,
    leaky_relu,
    log_sigmoid,
    relu,
    safelog,
    sig2,
    sigmoid,
    silu,
    softplus,
    tanh2,
    ultra_fast_sigmoid,
)
from tracegrad.nn.attending import attention
from tracegrad.nn.batch_normalization import batch_norm
from tracegrad.nn.binary import binarize, pack_signs, packed_matmul, shift, unpack_signs, xnor_matmul
from tracegrad.nn.convolution import conv, conv_transpose
from tracegrad.nn.detection import nms, roi_pool
from tracegrad.nn.filtering import conv_outer
from tracegrad.nn.geometry import output_dim
from tracegrad.nn.lookup import embedding
from tracegrad.nn.losses import binary_crossentropy, categorical_crossentropy, one_hot
from tracegrad.nn.masks import dropout
from tracegrad.nn.normalization import layer_norm, local_response_norm, log_softmax, logsumexp, softmax
from tracegrad.nn.patches import combine_patches, extract_patches, images2neibs, neibs2images
from tracegrad.nn.pooling import pool, pool_argmax
from tracegrad.nn.precision import compensated_add, exponent_histogram, stochastic_round
from tracegrad.nn.ranking import top_k
from tracegrad.nn.recurrent import gru, lstm, rnn
from tracegrad.nn.recurrent_params import init_recurrent
from tracegrad.nn.sampling import affine_grid, grid_sample, spatial_transform

__all__ = [
    "affine_grid",
    "attention",
    "batch_norm",
    "binarize",
    "binary_crossentropy",
    "categorical_crossentropy",
    "combine_patches",
    "compensated_add",
    "conv",
    "conv_outer",
    "conv_transpose",
    "dropout",
    "elu",
    "embedding",
    "exponent_histogram",
    "extract_patches",
    "gelu",
    "grid_sample",
    "gru",
    "hard_sigmoid",
    "images2neibs",
    "init_recurrent",
    "layer_norm",
    "leaky_relu",
    "local_response_norm",
    "log_sigmoid",
    "log_softmax",
    "logsumexp",
    "lstm",
    "neibs2images",
    "nms",
    "one_hot",
    "output_dim",
    "pack_signs",
    "packed_matmul",
    "pool",
    "pool_argmax",
    "relu",
    "rnn",
    "roi_pool",
    "safelog",
    "shift",
    "sig2",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "spatial_transform",
    "stochastic_round",
    "tanh2",
    "top_k",
    "ultra_fast_sigmoid",
    "unpack_signs",
    "xnor_matmul",
]
